"""Resetting a policy's threshold on the user's own benign traffic."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from aegislib.detectors.cap import CONFIDENCE, capped_threshold, checked_cap, require_benign
from aegislib.flows.dataset import Dataset, dataset_of
from aegislib.flows.labels import BENIGN, benign_rows, label_account, require_label
from aegislib.flows.sources import Flows, opened
from aegislib.policy.evaluation import dialect_for, flows_for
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


def calibrate(
    policy: Policy,
    flows: Flows | None = None,
    *,
    benign_files: Flows | None = None,
    max_fpr: float | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
) -> Policy:
    """A copy of `policy` whose threshold keeps the false-positive cap on traffic like `flows`.

    Of labelled files only the benign rows count. Unlabelled ones are taken as all benign or, where the names of only
    some say so, just those. They should be rows that the policy did not train on. The new threshold is described in
    `metrics["recalibration"]`; the other metrics still describe the threshold that they were measured at.
    """
    max_fpr = checked_cap(policy.max_fpr if max_fpr is None else max_fpr)
    dialect, schema = dialect_for(policy, flows, label), policy.threat.schema
    flows = None if flows is None else opened(flows, dialect)
    table, marks = flows_for(policy, flows, {"benign_files": benign_files}, dialect)
    require_label(table, label)
    family, rest = pd.Series(BENIGN, table.index), ~marks["benign_files"]
    if flows is not None and rest.any():
        family[rest] = benign_rows(table[rest], flows.columns, benign or policy.benign, ignore or policy.ignore).array
    data, account = dataset_of(table, family.where(family == BENIGN), schema)
    require_benign(account["distinct"], max_fpr)
    scores = schema.scores(policy.detector.score, data.rows).numpy()
    detector = policy.detector.at(float(capped_threshold(scores, data.blocks(), max_fpr)))
    record = calibration_record(data, scores, detector.threshold)
    record |= {
        "threshold": detector.threshold,
        "max_fpr": max_fpr,
        "rows": account,
        "labels": label_account(table, family),
    }
    if quantiles := policy.metrics.get("attack_score_quantiles"):
        record["clean_recall"] = float(np.mean(np.array(quantiles) > detector.threshold))
    return replace(policy, detector=detector, max_fpr=max_fpr, metrics=policy.metrics | {"recalibration": record})
