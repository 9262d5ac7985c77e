"""What each `aegis` command does. Each imports what it needs, so that none waits for the others' libraries."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aegislib import catalog
from aegislib.errors import InputError
from aegislib.files import require_writable, same_file, shipped, write_all, write_atomically
from aegislib.policy.summary import labels_text, percent, summary_text

if TYPE_CHECKING:
    from aegislib.flows.lines import Pipe

# What each file that we write has near its start. Any other file is someone else's, and is never replaced.
MARKS = {
    "policy.safetensors": rb'"aegislib":',
    "metrics.json": rb'^{\s*"(verdict|clean_recall)":',
    "report.html": rb"<title>How much recall survives an adaptive attacker</title>",
    "tune.ipynb": rb"# (The run that made this policy|Tune your own detector)",
}
ALERTS_MARK = (
    rb'^source,row,[a-z_,]*score,alert,repaired(,family,reason,policy)?\n|^{"@timestamp".*"module": "aegislib"'
)
EARLIER_POLICY = "earlier-policy.safetensors"


def _run_folder(path: str) -> Path:
    require_writable(Path(path) / "results" / "provenance" / "new", b"")
    return Path(path)


def _policy_folder(path: str) -> Path:
    for name, mark in MARKS.items():
        require_writable(Path(path) / name, mark)
    return Path(path)


def tune(out: str, flows: list[str] | None = None, **options: Any) -> int:
    """train, harden and calibrate a detector on labelled flows, and report the recall that survives an attacker"""
    from aegislib.policy import tuning
    from aegislib.policy.policy_file import save_policy
    from aegislib.policy.report import report_files
    from aegislib.policy.rerun import rerun_notebook

    folder = _policy_folder(out)
    policy = tuning.tune(flows, **options)
    summary = summary_text(policy.metrics)
    try:
        save_policy(
            policy, folder, report_files(policy) | {"tune.ipynb": rerun_notebook(flows, options, folder, summary)}
        )
    finally:
        print(summary)
    print(f"The {out} folder holds policy {policy.id}, metrics.json and the report: {folder / 'report.html'}")
    if useless := policy.metrics["verdict"]["no_better_than_chance"]:
        print("aegis: the detector is no better than chance: check the labels, and any held-out files", file=sys.stderr)
    return int(useless)


@contextmanager
def _followed(flows: list[str]) -> Iterator[Pipe | None]:
    """The pipe that `flows` names, if any. Ctrl-C, or a request to terminate, then ends it as if it had closed."""
    if not any(path == "-" or Path(path).is_fifo() for path in flows):
        yield None
        return
    from aegislib.flows.lines import Pipe

    if len(flows) > 1:
        raise InputError("a pipe must be the only input")
    with open(0 if flows == ["-"] else flows[0], "rb", 0, closefd=flows != ["-"]) as file:
        pipe = Pipe(file.fileno())

        def stop(number: int, _: object) -> None:
            pipe.stopped = True
            signal.signal(number, signal.SIG_DFL)  # a second one does not wait

        earlier = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield pipe
        except InputError:
            if pipe.has_rows or not pipe.stopped:
                raise
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def score(folder: str, flows: list[str], out: str, alerts_only: bool = False, jsonl: bool = False) -> None:
    """score flows with a saved policy, from files or as they arrive on a pipe"""
    target, ending = None if out == "-" else Path(out), Path(out.lower().removesuffix(".gz")).suffix
    if target is not None:
        require_writable(target, ALERTS_MARK)
        if ending in (".parquet", ".xlsx", ".zip", ".zst", ".bz2", ".xz"):
            raise InputError(f"alerts are not written as {ending}: end --out with .csv or .jsonl, and .gz if you like")
    with _followed(flows) as pipe:
        import torch

        from aegislib.heap import reuse_freed_blocks
        from aegislib.policy.alerts import write_alerts
        from aegislib.policy.policy_file import load_policy

        policy, threads = load_policy(folder), torch.get_num_threads()
        if pipe is not None:
            policy.stream()
        options = {"alerts_only": alerts_only, "jsonl": jsonl or ending in (".jsonl", ".ndjson", ".json")}
        reuse_freed_blocks()
        torch.set_num_threads(1)  # whole batches are scored side by side
        try:
            totals = write_alerts(policy, pipe or flows, target, live=pipe is not None, **options)
        except BrokenPipeError:  # the reader has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return
        finally:
            torch.set_num_threads(threads)
        summary = totals.text(f"in {out}" if target else "on standard output", policy.id)
        print(summary, file=sys.stdout if target else sys.stderr)


def evaluate(folder: str, flows: list[str] | None = None, out: str | None = None, **options: Any) -> None:
    """attack a saved policy on new labelled flows"""
    from aegislib.policy import evaluation
    from aegislib.policy.policy_file import load_policy, policy_path
    from aegislib.policy.report import metrics_json

    if out is not None:
        require_writable(Path(out), MARKS["metrics.json"])
        if same_file(out, policy_path(folder).with_name("metrics.json")):
            raise InputError(f"{out} holds the policy's own figures: choose another --out")
    metrics = evaluation.evaluate(load_policy(folder), flows, **options)
    if out is not None:
        write_atomically(out, metrics_json(metrics))
    print(summary_text(metrics))
    for row in metrics.get("by_size", [])[1:]:
        print(f"At {row['size']} times the budget, worst-case recall is {percent(row['worst_case_recall'])}.")


def audit(model: str, out: str, flows: list[str] | None = None, quick: bool = False, **options: Any) -> None:
    """attack a model that you already run, as it is deployed, and report the recall that survives"""
    from aegislib.auditing import audit as auditing
    from aegislib.auditing.report import audit_page, audit_text
    from aegislib.policy.report import metrics_json

    folder = Path(out)
    if (folder / "policy.safetensors").exists():
        raise InputError(f"{out} holds a policy and its report: choose another --out")
    for name in ("report.html", "metrics.json"):
        require_writable(folder / name, MARKS[name])
    metrics = auditing.audit(model, flows, thorough=not quick, **options)
    write_all({folder / "report.html": audit_page(metrics), folder / "metrics.json": metrics_json(metrics)})
    print(audit_text(metrics))
    print(f"The {out} folder holds metrics.json and the report: {folder / 'report.html'}")


def calibrate(folder: str, flows: list[str] | None = None, **options: Any) -> None:
    """reset a saved policy's threshold on your own benign traffic"""
    from aegislib.policy import calibration
    from aegislib.policy.policy_file import load_policy, policy_path, save_policy
    from aegislib.policy.report import report_files

    target, old = _policy_folder(folder), load_policy(folder)
    require_writable(target / EARLIER_POLICY, MARKS["policy.safetensors"])
    new = calibration.calibrate(old, flows, **options)
    record, report = new.metrics["recalibration"], report_files(new)
    save_policy(new, target, {**report, EARLIER_POLICY: policy_path(folder).read_bytes()})
    shutil.copymode(policy_path(folder), target / EARLIER_POLICY)
    print(labels_text(record["labels"]))
    print(
        f"The threshold moved from {old.threshold:.6g} to {new.threshold:.6g}, for a cap of {percent(new.max_fpr)} on "
        f"{record['benign_rows']:,} benign flows. The policy as it was is in {target / EARLIER_POLICY}."
    )
    if "clean_recall" in record:
        print(
            f"On its own attacks, clean recall is now about {record['clean_recall']:.0%}; "
            f"it was {record['clean_recall_before']:.0%}."
        )
        if record["clean_recall"] < record["clean_recall_before"] / 2:
            print("This traffic is much like those attacks. Tune again with it among --benign-files, or go back.")
    if report:
        print(f"{target / 'report.html'} lists the benign rows that set the new threshold.")
    print("Run `aegis evaluate` for the recall under attack at this threshold.")


def _run_notebooks(folder: Path, notebooks: list[Path], parameters: dict[str, Any], at_once: int = 1) -> None:
    from joblib import Parallel, delayed

    from aegislib.study.notebooks import execute

    def timed(notebook: Path) -> str:
        started = time.perf_counter()
        execute(notebook, folder / "executed" / notebook.name, parameters | {"out": str(folder)})
        return f"{notebook.stem}: {time.perf_counter() - started:.0f} s"

    # Threads are enough, since each notebook has its own kernel process.
    for line in Parallel(at_once, backend="threading", return_as="generator")(map(delayed(timed), notebooks)):
        print(line, flush=True)
    print(
        f"Figures and tables are in {folder / 'figures'}, raw results in {folder / 'results'}, "
        f"and the notebooks as run in {folder / 'executed'}"
    )


def reproduce(profile: str, only: str | None = None, out: str | None = None, data: str = "", **sweep: Any) -> None:
    """compute every result, table and figure of the study"""
    from aegislib.study.notebooks import notebook_paths

    folder = _run_folder(out or f"runs/{profile}")
    _run_notebooks(folder, notebook_paths(only), {"profile": profile, "mode": "compute", "data": data, **sweep})


def figures(folder: str | None = None, only: str | None = None) -> None:
    """redraw every table and figure from stored results; needs no data"""
    from aegislib.study.notebooks import is_lesson, notebook_paths

    target = _run_folder(folder or "runs/committed")
    if folder is None:
        shutil.copytree(shipped("results"), target / "results", dirs_exist_ok=True)
    stored = {path.stem for path in (target / "results/provenance").glob("*.json")}
    computed = [path for path in notebook_paths(only) if only or path.stem in stored or is_lesson(path)]
    if not (only or stored):
        raise InputError(f"{target} holds no results: give the folder that `aegis reproduce` wrote")
    _run_notebooks(target, computed, {"mode": "render"}, at_once=min(4, os.cpu_count() or 1, len(computed)))


def verify(folder: str) -> int:
    """compare your own run with the committed one, claim by claim"""
    from aegislib.study import verify as checking

    table = checking.verify(Path(folder) / "results", shipped("results"))
    for row in table.itertuples():
        print(
            f"{'agrees ' if row.agrees else 'DIFFERS'}  {row.finding}: {row.yours}"
            + ("" if row.agrees else f"; committed: {row.committed}")
        )
    print(
        f"{table['agrees'].sum()} of {len(table)} agree: "
        f"the same verdict, and figures within {checking.POINTS:g} points and {checking.SHARE:.0%}."
    )
    return 0 if table["agrees"].all() else 1


def data(action: str, name: str | None = None, data: str | None = None) -> int:
    """list, download or check the public datasets"""
    everything = [each for each in catalog.DATASETS if action == "list" or each not in catalog.LARGE]
    faults = 0
    for dataset in [name] if name else everything:
        if action == "fetch":
            catalog.fetch(dataset, data)
        if action == "list":
            present = all((catalog.data_root(data) / entry.file).is_file() for entry in catalog.entries(dataset))
            print(f"{dataset:<20}{'present' if present else 'absent':<9}{catalog.DATASETS[dataset]}")
            continue
        bad = [f"{file} is {state}" for file, state in catalog.verify(dataset, data).items() if state != "ok"]
        print(
            f"{dataset}: {bad[0] if bad else 'ok'}"
            + (f", and {len(bad) - 1} more files are not right" if len(bad) > 1 else "")
        )
        faults += len(bad)
    print(f"The data folder is {catalog.data_root(data)}")
    return 2 if faults else 0
