import json
import math
import subprocess
import sys
from dataclasses import replace

import nbformat
import pandas as pd
import papermill
import pytest
import safetensors.torch
import torch

import aegislib
from aegislib import InputError
from aegislib.cli import main
from aegislib.detectors.ensemble import Ensemble, paper_members
from aegislib.flows.schema import repaired_rows
from aegislib.policy import policy_file
from aegislib.policy.outcomes import proved
from aegislib.threats.attack import worst_moves


def test_every_kind_of_detector_reloads_bit_for_bit(policy, flows, tmp_path):
    members = paper_members(
        torch.tensor(aegislib.flow_features(flows).to_numpy()), (flows["label"] != "BENIGN").to_numpy(), 0
    )
    mixed = replace(policy, detector=Ensemble(members, torch.tensor([0.1, 0.2, 0.7], dtype=torch.float64), 0.4))
    for each in (policy, mixed):
        each.save(tmp_path)
        reloaded = aegislib.load_policy(tmp_path)
        assert reloaded.score(flows).equals(each.score(flows))
        assert reloaded.metrics == policy.metrics and reloaded.threat == policy.threat


def test_nothing_saved_holds_an_address(saved):
    assert not any(b"192.0.2." in path.read_bytes() or b"198.51.100." in path.read_bytes() for path in saved.iterdir())


def test_the_listed_benign_rows_are_the_ones_that_score_highest(policy, flows):
    record = aegislib.calibrate(policy, flows).metrics["recalibration"]
    listed, scores = pd.DataFrame(record["highest_benign_rows"]), policy.score(flows)["score"]
    assert scores[listed["row"] - 1].tolist() == listed["score"].tolist()
    assert listed["score"][0] == scores[flows["label"] == "BENIGN"].max()


def test_detector_attack_certificate_and_file_agree_beside_the_threshold(policy, flows, tmp_path):
    row, still = flows.iloc[[7]], policy.threat.scaled(0)
    score, rows = policy.score(row)["score"].item(), repaired_rows(row, still.schema)[0]
    for threshold, alert in ((math.nextafter(score, -99), True), (score, False), (math.nextafter(score, 99), False)):
        detector = policy.detector.at(threshold)
        replace(policy, detector=detector).save(tmp_path)
        assert aegislib.load_policy(tmp_path).score(flows)["alert"][7] == alert
        assert (worst_moves(detector.score, still, rows, queries=4, seed=0)[0] > threshold) == alert
        assert proved(detector, still, rows) == alert


def test_damaged_and_newer_files_are_refused(policy, saved, monkeypatch):
    path = saved / "policy.safetensors"
    whole = path.read_bytes()
    for spoilt in (
        whole[:-9],
        whole[:-9] + bytes(9 * [77]),
        safetensors.torch.save({"a": torch.ones(1)}),
        b"\x80\x04K\x01.",
    ):
        path.write_bytes(spoilt)
        with pytest.raises(InputError, match="damaged"):
            aegislib.load_policy(saved)
    with monkeypatch.context() as later:
        later.setattr(policy_file, "FORMAT_VERSION", 3)
        policy.save(saved)
    with pytest.raises(InputError, match="format version 3"):
        aegislib.load_policy(saved)


def test_score_takes_any_frame_and_keeps_its_index(policy, flows, as_written):
    shuffled = as_written.drop(columns="Label").sample(50, random_state=0)
    assert policy.score(shuffled)["score"].equals(policy.score(flows)["score"][shuffled.index])
    assert policy.score(flows[:0]).empty


def test_every_row_gets_an_answer_and_text_stays_text(policy, saved, as_written, tmp_path):
    table = as_written.head(6).drop(columns="Label").astype({"Flow Duration": object})
    table.loc[:3, "Flow Duration"] = ["Infinity", "NaN", -5, ""]
    table["Src IP"] = ["=1+1", "@SUM(A1)", "-2+3", 'a,"b"\nc', "-1", "10.0.0.1"]
    table.to_csv(tmp_path / "=a.csv", index=False)
    as_written[6:9].drop(columns="Dst IP").to_parquet(tmp_path / "b.parquet")
    assert (
        main(
            [
                "score",
                str(saved),
                str(tmp_path / "=a.csv"),
                str(tmp_path / "b.parquet"),
                "--out",
                str(tmp_path / "o.csv"),
            ]
        )
        == 0
    )
    alerts = pd.read_csv(tmp_path / "o.csv")
    assert alerts["src_ip"][:6].tolist() == ["'=1+1", "'@SUM(A1)", "'-2+3", 'a,"b"\nc', "-1", "10.0.0.1"]
    assert alerts["source"][0] == "'=a.csv" and alerts["row"].tolist() == [1, 2, 3, 4, 5, 6, 1, 2, 3]
    assert alerts["repaired"].tolist() == [1] * 4 + [0] * 5 and alerts["score"].notna().all()
    assert alerts["score"][4:].tolist() == policy.score(as_written[4:9])["score"].tolist()
    assert alerts["alert"].tolist() == (alerts["score"] > policy.threshold).tolist()


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        (["Flow Duration"], "lacks a column that the detector needs: 'Flow Duration'"),
        (["Fwd RST Flags", "Bwd RST Flags"], "cicflowmeter-original"),
    ],
)
def test_score_refuses_what_it_cannot_read_and_keeps_old_alerts(saved, as_written, tmp_path, capsys, dropped, message):
    as_written.to_csv(tmp_path / "good.csv", index=False)
    as_written.drop(columns=dropped).to_csv(tmp_path / "bad.csv", index=False)
    (out := tmp_path / "alerts.csv").write_text(earlier := "source,row,score,alert,repaired\n")
    assert main(["score", str(saved), str(tmp_path / "good.csv"), str(tmp_path / "bad.csv"), "--out", str(out)]) == 2
    error = capsys.readouterr().err
    assert message in error and "bad.csv" in error and error.count("\n") == 1 and out.read_text() == earlier


def test_calibrate_and_evaluate_commands(policy, saved, as_written, tmp_path, capsys):
    as_written.to_csv(path := tmp_path / "flows.csv", index=False)
    assert main(["calibrate", str(saved), str(path), "--max-fpr", "0.1"]) == 0
    assert aegislib.load_policy(saved).threshold < policy.threshold
    assert "has since been reset" in (saved / "report.html").read_text(encoding="utf-8")
    assert main(["evaluate", str(saved), str(path), "--queries", "16", "--out", str(tmp_path / "m.json")]) == 0
    assert 0.07 < json.loads((tmp_path / "m.json").read_text())["false_positive_rate"] <= 0.1
    assert "worst-case recall" in capsys.readouterr().out


def test_tune_command_end_to_end(as_written, tmp_path, capsys):
    """With one file per class, markup in a family's name and a column's, and a budget of its own."""
    table = as_written.head(1500).assign(**{"<img src=x>": 1})
    (folder := tmp_path / "my flows").mkdir()
    for name, labels in {"benign": ["BENIGN"], "<script>$x^$": ["Flood", "Beacon"]}.items():
        table[table["Label"].isin(labels)].drop(columns="Label").to_csv(folder / f"{name}.csv", index=False)
    out = tmp_path / "out"
    assert main(["tune", str(folder), "--out", str(out), "--pad", "9", "--queries", "32", "--max-fpr", "0.02"]) == 0
    assert "9 bytes a packet" in capsys.readouterr().out
    assert {path.name for path in out.iterdir()} == {"policy.safetensors", "metrics.json", "report.html", "tune.ipynb"}
    assert 0 < json.loads((out / "metrics.json").read_text())["certified_recall"] <= 1
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "&lt;img" in page and "<script" not in page and "<img" not in page

    # The notebook beside the policy makes the same one again, from any folder.
    nbformat.validate(nbformat.read(out / "tune.ipynb", 4))
    papermill.execute_notebook(out / "tune.ipynb", None, {"policy_folder": "again"}, cwd=tmp_path, progress_bar=False)
    assert (tmp_path / "again/metrics.json").read_text() == (out / "metrics.json").read_text()


def test_tuning_needs_neither_the_study_nor_a_kernel(as_written, tmp_path):
    as_written.head(1000).to_csv(tmp_path / "flows.csv", index=False)
    code = (
        "import sys, aegislib.cli; aegislib.cli.main('tune flows.csv --out p --queries 8'.split()); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True).stdout.split()
    assert (tmp_path / "p/report.html").is_file() and {"aegislib.study", "papermill", "matplotlib"}.isdisjoint(loaded)


def test_bad_input_to_tune_is_one_line_and_spares_the_old_policy(saved, as_written, tmp_path, capfd):
    before = {path.name: path.read_bytes() for path in saved.iterdir()}
    as_written.query("Label == 'BENIGN'").to_csv(tmp_path / "flows.csv", index=False)
    assert main(["tune", str(tmp_path / "flows.csv"), "--out", str(saved)]) == 2
    error = capfd.readouterr().err
    assert "only benign rows" in error and error.count("\n") == 1
    assert {path.name: path.read_bytes() for path in saved.iterdir()} == before


@pytest.mark.parametrize(
    ("choose", "options", "message"),
    [
        (lambda t: t.query("label != 'BENIGN'"), {}, "only one class"),
        (lambda t: t, {"benign": "harmless"}, "no label matches 'harmless'"),
        (lambda t: t, {"label": "verdict"}, "verdict"),
        (lambda t: t.drop(columns="label"), {}, "no label column"),
        (lambda t: t.drop(columns="iat_max"), {}, "Flow IAT Max"),
        (lambda t: t.head(300), {}, "needs 299 distinct benign rows"),
        (lambda t: t[(t["label"] == "BENIGN") | (t.index < 8)], {"max_fpr": 0.1}, "too few to split|only benign"),
        (lambda t: t, {"max_fpr": 1}, "0.01 is 1%"),
    ],
)
def test_flows_that_cannot_be_tuned_on(flows, choose, options, message):
    with pytest.raises(InputError, match=message):
        aegislib.tune(choose(flows), **options)
