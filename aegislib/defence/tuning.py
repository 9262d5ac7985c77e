"""From labelled flows to a measured policy: `prepare`, `build_candidates`, `assess`."""

from functools import partial
from typing import Any

from aegislib.data.flows import Flows
from aegislib.data.formats import columns_of
from aegislib.defence.calibration import calibration_record
from aegislib.defence.candidates import Candidates, build_candidates, without_family
from aegislib.defence.hardening import MONOTONE
from aegislib.defence.measures import FULL_FAMILY, QUERIES, RECALLS, SIZES, measure, outcomes
from aegislib.defence.policy import Policy
from aegislib.defence.rows import has_times, joined
from aegislib.defence.task import Task, prepare
from aegislib.errors import whole_number
from aegislib.progress import progress

METRICS_VERSION = 1
BASELINE_ROWS = 2_000  # little is proved of a baseline, so nearly every row costs the whole query budget
UNSEEN_FAMILIES, UNSEEN_ROWS = 15, 300


def column_roles(task: Task) -> list[dict[str, str]]:
    """What became of each of the input's columns, and why."""
    schema = task.threat.schema
    known = {column.name: (column.role, column.reason) for column in columns_of(schema.meter)}
    roles = []
    for name in (name for name in task.columns if name not in ("meter", "source")):
        fallback = (
            ("perturbed", "within the box")
            if name in schema.columns
            else ("left out", "it is no measurement that we know")
        )
        role, reason = known.get(name, fallback)
        roles.append({"column": name, "role": role, "reason": reason})
    return roles


def unseen_families(task: Task, candidates: Candidates, queries: int) -> list[dict[str, Any]]:
    """The recall on each of the largest families, of a detector that was refitted without it."""
    everything = joined(task.train, task.validation, task.test).attacks
    sizes = everything.about["family"].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    if candidates.trainer is None or candidates.trainer.data.attacks.about["family"].nunique() < 2:
        return []
    sample, found = everything.at_most(UNSEEN_ROWS, 0, task.seed), []
    for family in progress(sizes[sizes >= FULL_FAMILY].index[:UNSEEN_FAMILIES], "leaving families out"):
        detector, rows = (
            without_family(candidates.deployed, candidates.trainer, family),
            sample[(sample.about["family"] == family).to_numpy()],
        )
        table = outcomes(detector, task.threat, rows, sizes=[1], queries=queries, seed=task.seed)
        found.append({"family": family, "rows": len(rows), **table[list(RECALLS)].mean().to_dict()})
    return sorted(found, key=lambda row: row["worst_case_recall"])


def assess(task: Task, candidates: Candidates, *, queries: int = QUERIES, thorough: bool = True) -> Policy:
    """Attack the candidates afresh on the test rows, and return the deployed one as a policy with its metrics."""
    figures, queries = {}, whole_number("queries", queries, 1)
    for name, detector in progress(candidates.detectors.items(), "attacking the test rows"):
        attack = partial(measure, detector, task.threat, task.test, queries=queries, seed=task.seed)
        if detector is candidates.deployed:
            figures[name] = attack()
        elif thorough:
            figures[name] = attack(sizes=SIZES if name == "plain" else [1], attacked_rows=BASELINE_ROWS)
    *earlier, deployed = figures
    metrics = figures[deployed] | {
        "version": METRICS_VERSION,
        "detector": deployed,
        "before": {name: figures[name] for name in earlier},
        "proved_at_any_size": candidates.trainer is not None and set(candidates.deployed.members) <= set(MONOTONE),
        "unseen_families": unseen_families(task, candidates, queries) if thorough else [],
        "calibration": calibration_record(candidates.calibration, candidates.calibration_scores, task.max_fpr),
        "rounds": candidates.rounds,
        "threat": str(task.threat),
        "meter": task.threat.schema.meter.name,
        "max_fpr": task.max_fpr,
        "queries": queries,
        "seed": task.seed,
        "sources": sorted(set(task.train.about["source"]) | set(task.test.about["source"])),
        "chronological": has_times(task.train),
        "rows": task.account | task.counts().sum().to_dict(),
        "columns": column_roles(task),
    }
    return Policy(candidates.deployed, task.threat, task.max_fpr, task.dialect, task.benign, task.ignore, metrics)


def tune(flows: Flows, *, models: Any = None, queries: int = QUERIES, thorough: bool = True, **options: Any) -> Policy:
    """Train, harden and calibrate a detector on labelled flows, and measure it on held-out ones (`policy.metrics`).

    flows: a DataFrame, a path or a list of paths.
    models: your own fitted torch modules or `predict_proba` estimators over `flow_features`, in place of ours.
        They are weighted, calibrated and attacked, but not retrained. Give flows that they were not fitted on.
    queries: the evaluation attacker's budget for each flow.
    thorough: also measure the plain and the merely tuned detector, and each family left out of training.
    max_fpr: the cap on the false-positive rate.
    pad, packets, delay: the sender's edit budget, in bytes a packet, packets and seconds.
    eps: use the papers' box of this radius in place of edits.
    label, benign, ignore: the label column, and the patterns of benign labels and of labels to ignore.
    format, columns, dates: as for `read_flows`.
    seed: moves the split, the training and the attackers.
    """
    task = prepare(flows, **options)
    candidates = build_candidates(
        task.train,
        task.validation,
        task.threat,
        max_fpr=task.max_fpr,
        seed=task.seed,
        models=models,
        baselines=thorough,
    )
    return assess(task, candidates, queries=queries, thorough=thorough)
