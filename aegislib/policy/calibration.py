"""Resetting a policy's threshold on the user's own benign traffic."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from aegislib.detectors.cap import (
    CONFIDENCE,
    LARGEST_CAP,
    benign_rows_needed,
    capped_threshold,
    checked_cap,
    require_benign,
)
from aegislib.errors import InputError, number_between
from aegislib.flows.dataset import Dataset, dataset_of
from aegislib.flows.labels import BENIGN, benign_rows, label_account, require_label
from aegislib.flows.parsing import DAY
from aegislib.flows.sources import Flows, opened
from aegislib.policy.evaluation import dialect_for, flows_for
from aegislib.policy.measures import SHORTEST_TIME
from aegislib.policy.policy import Policy

LISTED_ROWS = 20


def calibration_record(benign: Dataset, scores: np.ndarray, threshold: float) -> dict[str, Any]:
    """How the threshold was set, with the file and row of the highest-scoring flows, which are often mislabelled."""
    pattern = benign.about["pattern"].to_numpy()
    top = benign.about[["source", "row"]].assign(score=scores, pattern=pattern)[scores >= threshold]
    top = top.sort_values("score", ascending=False, kind="stable").drop_duplicates("pattern").head(LISTED_ROWS)
    top.insert(2, "repeats", np.bincount(pattern)[top.pop("pattern")])
    return {
        "benign_rows": len(scores),
        "allowed_above_threshold": int((scores > threshold).sum()),
        "confidence": CONFIDENCE,
        "highest_benign_rows": top.to_dict("records"),
    }


def _daily_cap(alerts_per_day: float, benign: Dataset, distinct: int) -> float:
    """The false-positive rate that comes to this many alerts a day, at the volume of these flows."""
    alerts_per_day = number_between("alerts_per_day", alerts_per_day, 1e-3)
    if (seconds := benign.seconds_covered()) < SHORTEST_TIME:
        raise InputError("a number of alerts a day needs benign flows whose times span at least a minute")
    flows_a_day = len(benign) * DAY / seconds
    if distinct < benign_rows_needed(max_fpr := min(alerts_per_day / flows_a_day, LARGEST_CAP)):
        raise InputError(
            f"{alerts_per_day:g} alerts a day among {flows_a_day:,.0f} flows needs {benign_rows_needed(max_fpr):,} "
            f"distinct benign rows to calibrate on, and there are {distinct:,}: add flows, or allow more alerts"
        )
    return max_fpr


def calibrate(
    policy: Policy,
    flows: Flows | None = None,
    *,
    benign_files: Flows | None = None,
    max_fpr: float | None = None,
    alerts_per_day: float | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
) -> Policy:
    """A copy of `policy` whose threshold keeps the false-positive cap on traffic like `flows`.

    Of labelled files only the benign rows count. Unlabelled ones are taken as all benign or, where the names of only
    some say so, just those. They should be rows that the policy did not train on. The new threshold is described in
    `metrics["recalibration"]`; the other metrics still describe the threshold that they were measured at.

    alerts_per_day: in place of `max_fpr`, the most false alerts a day, at the volume of these flows.
    """
    if max_fpr is not None and alerts_per_day is not None:
        raise InputError("give either a cap on the false-positive rate or a number of alerts a day, not both")
    max_fpr = checked_cap(policy.max_fpr if max_fpr is None else max_fpr)
    dialect, schema = dialect_for(policy, flows, label), policy.threat.schema
    flows = None if flows is None else opened(flows, dialect)
    table, marks = flows_for(policy, flows, {"benign_files": benign_files}, dialect)
    require_label(table, label)
    family, rest = pd.Series(BENIGN, table.index), ~marks["benign_files"]
    if flows is not None and rest.any():
        family[rest] = benign_rows(table[rest], flows.columns, benign or policy.benign, ignore or policy.ignore).array
    data, account = dataset_of(table, family.where(family == BENIGN), schema)
    if alerts_per_day is not None:
        max_fpr = _daily_cap(alerts_per_day, data, account["distinct"])
    require_benign(account["distinct"], max_fpr)
    scores = schema.scores(policy.detector.score, data.rows).numpy()
    detector = policy.detector.at(float(capped_threshold(scores, data.blocks(), max_fpr)))
    record = calibration_record(data, scores, detector.threshold)
    record |= {
        "threshold": detector.threshold,
        "max_fpr": max_fpr,
        "alerts_per_day": alerts_per_day,
        "rows": account,
        "labels": label_account(table, family),
    }
    if quantiles := policy.metrics.get("attack_score_quantiles"):
        at_same_cap = capped_threshold(scores, data.blocks(), policy.max_fpr)
        was, would_be, now = (np.array(quantiles)[:, None] > [policy.threshold, at_same_cap, detector.threshold]).mean(
            0
        )
        unlabelled = rest & (table["label"].fillna("").eq("").to_numpy() if "label" in table else True)
        if would_be < was / 2 and unlabelled.any() and account["distinct"] >= benign_rows_needed(policy.max_fpr):
            raise InputError(
                f"these flows would take clean recall from about {was:.0%} to {would_be:.0%}, so they may hold "
                "attacks: if you are sure that they do not, give them with --benign-files"
            )
        record |= {"clean_recall": float(now), "clean_recall_before": float(was)}
    return replace(policy, detector=detector, max_fpr=max_fpr, metrics=policy.metrics | {"recalibration": record})
