"""The notebooks as users run them. nbval checks the committed outputs; these tests compute, and try to break it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pandas as pd
import pytest
from scipy.stats import wilcoxon

import aegislib
from aegislib.cli import main
from aegislib.files import file_digest
from aegislib.flows.formats import column_tables
from aegislib.images.certificates import proved_margins
from aegislib.images.mnist import load_digits
from aegislib.images.pgd import accuracy
from aegislib.study.claims import VERDICTS
from aegislib.study.notebooks import is_lesson, notebook_paths

ROOT = Path(__file__).parents[1]
CLAIMS = {f"{paper}{number}" for paper in "AB" for number in range(1, 15)}


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def assert_whole_ledger(path):
    ledger = pd.read_csv(path)
    assert ledger["id"].is_unique and set(ledger["id"].str.rstrip("abcdefghx")) == CLAIMS
    assert set(ledger.query("kind in ['claim', 'attacked']")["verdict"]) <= set(VERDICTS)
    assert set(ledger["kind"]) == {"claim", "attacked", "admitted", "ours", "context"}
    assert not ledger["ours"].str.contains(r"\bnan\b").any()
    return ledger.set_index("id")["verdict"]


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """The whole quick profile, from another folder and with no data."""
    folder = tmp_path_factory.mktemp("quick")
    done = python("-m", "aegislib", "reproduce", "--data", "no such folder", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert str(Path("runs/quick/figures")) in done.stdout.splitlines()[-1]
    return folder / "runs/quick"


def test_the_quick_profile_computes_everything(quick):
    verdicts = assert_whole_ledger(quick / "results/claims.csv")
    assert set(verdicts[["B5d", "B14a", "B14b"]]) == {"not reproduced"} and verdicts["A4d"] == "not counted"
    for path in (quick / "figures").iterdir():
        twin = {".png": ".pdf", ".pdf": ".png", ".csv": ".tex", ".tex": ".csv"}[path.suffix]
        assert path.with_suffix(twin).stat().st_size > 30
    digits = (
        pd.read_csv(quick / "results/11_digits.csv")
        .query("eps == 0.1")
        .groupby(["training", "method"])["robust"]
        .mean()
    )
    assert digits["madry", "none"] > digits["standard", "none"] + 5
    recall = pd.read_csv(quick / "results/31_default.csv").set_index("detector")["worst case"]
    assert recall["hardened"] > recall["plain"] + 0.15


def test_figures_redraws_the_same_tables(quick):
    table = quick / "figures/13_ablation.csv"
    computed = table.read_text()
    table.unlink()
    assert main(["figures", str(quick), "--only", "13"]) == 0 and table.read_text() == computed


def test_figures_names_results_that_other_code_computed(quick, tmp_path, capfd):
    shutil.copytree(quick / "results", tmp_path / "results")
    path = tmp_path / "results/provenance/13_aapo_ablation.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"code": record["code"] | {"margin_table": "another"}}))
    assert main(["figures", str(tmp_path), "--only", "13"]) == 0
    assert re.findall(r"(\w+) has changed", capfd.readouterr().err) == ["margin_table"]


def test_a_profile_never_swaps_in_other_data(tmp_path, capfd):
    assert (
        main(["reproduce", "--profile", "standard", "--only", "1", "--out", str(tmp_path), "--data", str(tmp_path)])
        == 2
    )
    assert "aegis data fetch mnist" in capfd.readouterr().err


def test_a_misspelt_parameter_fails_plain_papermill(tmp_path):
    done = python(
        "-m", "papermill", ROOT / "notebooks/01_data.ipynb", "out.ipynb", "-p", "profil", "paper", cwd=tmp_path
    )
    assert done.returncode != 0 and "unknown parameter 'profil'" in done.stderr


def test_a_notebook_that_is_run_in_its_own_folder_uses_the_data_and_runs_above_it(tmp_path, monkeypatch):
    """As JupyterLab runs it. It shows progress, and bad input gets one line."""
    (folder := tmp_path / "notebooks").mkdir()
    name, environment = (
        Path(shutil.copy(ROOT / "notebooks/01_data.ipynb", folder)).name,
        ("AEGIS_DATA", "AEGIS_PROGRESS"),
    )
    for variable in environment:
        monkeypatch.delenv(variable, raising=False)

    def outputs(profile):
        python("-m", "papermill", name, "../out.ipynb", "-p", "mode", "compute", "-p", "profile", profile, cwd=folder)
        return [each for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for each in cell.get("outputs", ())]

    assert any("count_digits:" in each.get("text", "") for each in outputs("quick"))
    assert (tmp_path / "runs/quick/results/01_digits.csv").is_file() and [*folder.iterdir()] == [folder / name]
    (line,) = outputs("standard")[-1]["traceback"]
    assert f"is missing in {tmp_path / 'data'}:" in line


def test_a_corrupted_result_fails_nbval(tmp_path):
    for folder in ("aegislib", "results", "notebooks"):
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("models" * (folder == "results"))
        )
    result = tmp_path / "results/13_ablation.csv"
    table = pd.read_csv(result)
    table.assign(robust=table["robust"] + (table["variant"] == "full")).to_csv(result, index=False)
    # Even with its checksum forged, the stored outputs give it away.
    record = json.loads((path := tmp_path / "results/provenance/13_aapo_ablation.json").read_text())
    record["files"][result.name] = file_digest(result)
    path.write_text(json.dumps(record))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        done = python("-m", "pytest", "--nbval", "notebooks/13_aapo_ablation.ipynb", cwd=tmp_path)
    assert done.returncode == 1 and "Cell outputs differ" in done.stdout and " passed" in done.stdout


def test_verify_refuses_another_profile(quick, capsys):
    assert main(["verify", str(quick)]) == 2 and "--profile standard" in capsys.readouterr().err


def test_verify_accepts_small_differences_and_names_large_ones(tmp_path, capsys):
    shutil.copytree(ROOT / "results", tmp_path / "results")
    claims, record = tmp_path / "results/11_claims.csv", tmp_path / "results/provenance/11_aapo_comparison.json"
    table = pd.read_csv(claims, dtype=str).set_index("id")
    for change, status in ((1, 0), (3, 1)):
        moved = table.copy()
        moved.loc["A4c", "ours"] = str(float(table.loc["A4c", "ours"].split()[0]) - change)
        moved.to_csv(claims)
        assert main(["verify", str(tmp_path)]) == 2
        described = json.loads(record.read_text())
        described["files"][claims.name] = file_digest(claims)
        record.write_text(json.dumps(described))
        assert main(["verify", str(tmp_path)]) == status
    assert re.findall(r"DIFFERS +(\w+)", capsys.readouterr().out) == ["A4c"]


def test_the_committed_study_is_whole_and_names_no_machine():
    assert_whole_ledger(ROOT / "results/claims.csv")
    for path in notebook_paths():
        if not is_lesson(path):
            record = json.loads((ROOT / "results/provenance" / f"{path.stem}.json").read_text())
            assert record["profile"] == "standard" and record["hardware"] and record["versions"]["torch"]
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        assert all(cell.execution_count for cell in cells) and any(cell.outputs for cell in cells)
        assert not re.search(r"[\s\"'](/(home|root|tmp|work|Users)/)", json.dumps(cells))


def test_each_committed_verdict_has_a_control_that_gets_another():
    ledger = pd.read_csv(ROOT / "results/claims.csv", keep_default_na=False).set_index("id")
    tested = ledger.query("kind in ['claim', 'attacked'] and verdict != 'not testable' and data != 'arithmetic'")
    other = tested["control"].str.rpartition(": ")[2]
    assert len(tested) > 60 and list(tested.index[(other == "") | (other == tested["verdict"])]) == []


def test_tuning_can_help_in_the_committed_game_and_chance_does_not():
    """A red that is aimed at no tuning alone is no test of a random policy against it."""
    table = pd.read_csv(ROOT / "results/20_controls.csv")
    for _, own in table.groupby("data"):
        payoff = own.pivot(index="seed", columns=["red", "blue"], values="payoff")
        pairs = [(red, "best reply", "no tuning") for red in ("as captured", "aimed at no tuning")]
        pairs += [(red, "no tuning", "random") for red in ("as captured", "aimed at each policy")]
        for red, better, worse in pairs:
            ahead = payoff[red, better] - payoff[red, worse]
            assert ahead.mean() > 0 and wilcoxon(ahead).pvalue < 0.01, (red, better)


def test_every_notebook_ends_in_words_and_its_links_lead_somewhere():
    def prose(path):
        return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")

    for path in notebook_paths():
        last = nbformat.read(path, 4).cells[-1]
        assert last.cell_type == "markdown" or "text/markdown" in last.outputs[-1].data, path.name
        for file, heading in re.findall(r"\]\(([\w./-]+)#?([^)]*)\)", prose(path)):
            target = path.parent / file
            assert target.is_file(), file
            if heading and target.suffix == ".ipynb":  # JupyterLab's anchor is the heading, with dashes for spaces
                assert f"##-{unquote(heading)}" in prose(target).replace(" ", "-").splitlines(), heading


def test_the_committed_best_model_is_as_reported(real_data):
    model, (x, y) = (
        aegislib.load_classifier(ROOT / "results/models/mnist-best.safetensors"),
        load_digits("mnist", real_data).test,
    )
    reported = pd.read_csv(ROOT / "results/12_intervals.csv").set_index("name").loc["best"]
    proved = (proved_margins(model.network, x, y, 0.1) - model.thresholds + model.thresholds[y, None]).amax(1) < 0
    assert 100 * accuracy(model, x, y) == pytest.approx(reported["clean"], abs=0.02)
    assert 100 * proved.double().mean() == pytest.approx(reported["certified"], abs=0.02)


def test_the_committed_record_is_as_reported(real_data):
    path, (x, y) = ROOT / "results/models/mnist-record.safetensors", load_digits("mnist", real_data).test
    model, reported = aegislib.load_classifier(path), pd.read_csv(ROOT / "results/34_accuracy.csv").iloc[0]
    proved = proved_margins(model.network, x, y, 0.1).amax(1) < 0
    assert 100 * accuracy(model, x, y) == pytest.approx(reported["clean"], abs=0.02) and path.stat().st_size < 8e6
    assert 100 * proved.double().mean() == pytest.approx(reported["by intervals alone"], abs=0.02)


def test_the_python_in_the_readme_and_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = "".join(
        path.read_text(encoding="utf-8") for path in (*sorted((ROOT / "docs").glob("*.md")), ROOT / "README.md")
    )
    examples = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    flows, names = aegislib.simulate_flows(2000), {}  # the files that the examples read
    flows.to_csv("conn.csv", index=False)
    Path("flows").mkdir()
    flows.to_parquet("flows/part.parquet")
    aegislib.tune(flows, thorough=False).save("policy")
    for example in examples:
        exec(example, names)
    assert 0 < names["policy"].metrics["certified_recall"] < 1 and names["alerts"]["alert"].any()
    assert names["answers"].compute()["alert"].any() and names["metrics"]["clean_recall"] > 0.5
    assert names["result"].fun.max() < 1e-6


def test_the_docs_list_every_column():
    page = (ROOT / "docs/formats.md").read_text(encoding="utf-8")
    for column in (column for table in column_tables().values() for column in table):
        assert re.search(
            rf"\| {column.role} \| {re.escape(column.reason)} \|.*`{re.escape(column.spellings[0])}`", page
        ), column


def test_the_core_imports_without_jupyter_or_the_peers():
    heavy = {"IPython", "papermill", "nbformat", "distributed", "minionpy", "torchattacks", "shap", "matplotlib"}
    code = "import sys, aegislib.cli; early = 'torch' in sys.modules; "
    code += "[getattr(aegislib, n) for n in aegislib.__all__]; print(early, *sys.modules)"
    early, *loaded = python("-c", code).stdout.split()
    assert early == "False" and heavy.isdisjoint(loaded)


def test_each_package_imports_only_from_those_above_it():
    order = ["search", "images", "flows", "threats", "detectors", "policy", "auditing", "game", "study"]
    for place, package in enumerate(order):
        source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "aegislib" / package).glob("*.py"))
        assert source and not set(re.findall(r"from aegislib\.(\w+)", source)) & set(order[place + 1 :]), package
