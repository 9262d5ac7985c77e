"""From labelled flows to a measured policy: `prepare`, `harden`, `assess`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from aegislib.detectors.detector import Detector
from aegislib.errors import InputError
from aegislib.flows.counts import READS
from aegislib.flows.dataset import Dataset, joined
from aegislib.flows.formats import columns_of
from aegislib.flows.sources import Flows
from aegislib.policy.calibration import calibration_record
from aegislib.policy.effort import Effort
from aegislib.policy.hardening import Trained, harden, harden_in_context, usual_rows, weight_own_models
from aegislib.policy.measures import measure
from aegislib.policy.outcomes import alerts, proved
from aegislib.policy.policy import METRICS_VERSION, Policy
from aegislib.policy.reasons import Explainer
from aegislib.policy.task import Task, prepare
from aegislib.policy.unseen import unseen_families
from aegislib.policy.verdict import verdict
from aegislib.progress import progress
from aegislib.threats.budget import MOST
from aegislib.threats.threat import Threat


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


def _values(column: str, *parts: Dataset) -> set[Any]:
    return {value for part in parts for value in part.about[column].unique()}


def _about_the_input(task: Task) -> dict[str, Any]:
    seen = (task.train, task.validation)
    repeats = task.test.about["pattern"].isin(pd.concat([part.about["pattern"] for part in seen]))
    return {
        "meter": task.threat.schema.meter.name,
        "sources": sorted(_values("source", *seen, task.test)),
        "held_out": sorted(_values("source", task.test)) if task.held_out else [],
        "untrained_families": sorted(_values("family", task.test) - _values("family", *seen)),
        "chronological": task.train.has_times,
        "rows": task.account | task.counts().sum().to_dict() | {"test_repeats": int(repeats.sum())},
        "labels": task.labels,
        "columns": column_roles(task),
    }


def _proofs_ignore_size(detector: Detector, threat: Threat, data: Dataset) -> bool:
    """Whether every attack that is proved is also proved under the largest budget that can be given."""
    parts, largest = data.attacks.rows.split(1024), threat.scaled(MOST)
    return all(proved(detector, threat, rows).equal(proved(detector, largest, rows)) for rows in parts)


def _score_quantiles(detector: Detector, attacks: Dataset) -> list[float]:
    """The scores in the middle of each hundredth of the flows, from which `calibrate` tells what a threshold costs."""
    if not len(attacks):
        return []
    scores, levels = attacks.schema.scores(detector.score, attacks.rows).numpy(), (np.arange(100) + 0.5) / 100
    return np.quantile(scores, levels, weights=attacks.about["weight"], method="inverted_cdf").tolist()


def _explainer(task: Task, effort: Effort) -> Explainer:
    data = joined(task.train, task.validation)
    attacks = data.thinned(effort.named_attacks, 0, task.seed)
    usual, about = usual_rows(data, effort, task.seed), attacks.about
    return Explainer.fitted(data.schema, usual, attacks.features(), about["family"], about["weight"].to_numpy())


def _family_named(detector: Detector, explainer: Explainer, attacks: Dataset) -> float | None:
    """The share of the alerts on these attacks that name the right family."""
    attacks = attacks.distinct()[0]
    if not len(attacks) or not len(caught := attacks[alerts(detector, attacks)]):
        return None
    right = np.asarray(explainer.family(caught.features())) == caught.about["family"].to_numpy()
    return float(np.average(right, weights=caught.about["weight"]))


def assess(
    task: Task,
    trained: Trained,
    effort: Effort,
    unseen: list[dict[str, Any]] | None = None,
    *,
    baseline: bool = True,
    context: dict[str, Any] | None = None,
) -> Policy:
    """Attack the detectors afresh on the test flows, and return the deployed one as a policy with its metrics."""
    detector, threat, seed = trained.deployed, task.threat, task.seed
    fewer_rows = replace(effort, attacked_rows=effort.side_rows)  # little is proved of it, so every row costs queries
    explainer = _explainer(task, effort)
    before = {"plain": measure(trained.plain, threat, task.test, fewer_rows, seed)} if baseline else {}
    metrics = measure(detector, threat, task.test, effort, seed) | _about_the_input(task)
    metrics |= {
        "version": METRICS_VERSION,
        "detector": trained.name,
        "before": before,
        "attack_score_quantiles": _score_quantiles(detector, task.test.thinned(effort.larger_budget_rows, 0, seed)),
        "validation": {"clean_recall": trained.validation_recall, "attack_rows": int(task.validation.is_attack.sum())},
        "proved_at_any_size": bool(metrics["certified_recall"]) and _proofs_ignore_size(detector, threat, task.test),
        "unseen_families": unseen or [],
        "calibration": calibration_record(trained.benign, trained.benign_scores, detector.threshold),
        "rounds": trained.rounds,
        "context": context,
        "context_possible": set(READS) <= set(task.columns) and threat.schema.meter.of_flows,
        "family_named": _family_named(detector, explainer, task.test.attacks),
        "threat": str(threat),
        "max_fpr": task.max_fpr,
        "max_clean_drop": task.max_clean_drop,
        "queries": effort.queries,
        "seed": seed,
    }
    metrics = {"verdict": verdict(metrics, task.max_fpr)} | metrics
    return Policy(detector, threat, task.max_fpr, task.dialect, task.benign, task.ignore, metrics, explainer)


def tune(
    flows: Flows | None = None,
    *,
    models: Any = None,
    queries: int = Effort.queries,
    thorough: bool = True,
    **options: Any,
) -> Policy:
    """Train, harden and calibrate a detector on labelled flows, and measure it on held-out ones (`policy.metrics`).

    flows: a DataFrame, a path or a list of paths.
    benign_files, attack_files: the same, for flows that are all of that class. Each attack file is a family.
    hold_out: the same, to test on in place of the last part of each family. It is never trained on.
    context: also count the flows that start around each one. The input must be whole logs, with times and addresses.
    models: your own fitted torch modules or `predict_proba` estimators over `flow_features`, in place of ours.
        They are weighted, calibrated and attacked, but not retrained. Give flows that they were not fitted on.
    queries: the evaluation attacker's budget for each flow.
    thorough: also measure the plain detector, and each family left out of training.
    max_fpr: the cap on the false-positive rate.
    max_clean_drop: the most recall on unedited attacks that hardening may cost, on validation flows.
    pad, packets, delay: the sender's edit budget, in bytes a packet, packets and seconds.
    reshape: the factor by which it may change its reply and shrink its flow. 1 is the `add` attacker.
    eps: use the papers' box of this radius in place of edits.
    label, benign, ignore: the label column, and the patterns of benign labels and of labels to ignore.
    format, columns, dates: as for `read_flows`.
    seed: moves the split, the training and the attackers.
    """
    effort = Effort(queries)
    if models is not None and options.get("context"):
        raise InputError("your own models do not see the counts of flows, so they cannot be given with context")
    with progress(None, "tuning", total=4) as steps:
        task = prepare(flows, **options)
        steps.update()
        context = None
        if task.threat.schema.counts:
            task, trained, context = harden_in_context(task, effort)
        else:
            trained = harden(task, effort) if models is None else weight_own_models(task, models, effort)
        steps.update()
        unseen = unseen_families(task, trained.deployed.parts, effort) if thorough and models is None else []
        steps.update()
        return assess(task, trained, effort, unseen, baseline=thorough, context=context)
