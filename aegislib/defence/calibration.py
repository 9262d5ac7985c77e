"""Resetting a policy's threshold on the user's own benign traffic."""

from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor

from aegislib.data.flows import Flows
from aegislib.data.formats import IDENTIFIERS, LABELS
from aegislib.data.labels import BENIGN, families
from aegislib.defence.cap import CONFIDENCE, allowed_alerts, capped_threshold, checked_cap
from aegislib.defence.evaluation import flows_for
from aegislib.defence.policy import Policy
from aegislib.defence.rows import distinct_rows, scored

LISTED_ROWS = 50


def calibration_record(about: pd.DataFrame, scores: Tensor, max_fpr: float) -> dict[str, Any]:
    """How the threshold was set, with the highest-scoring benign rows, which are often mislabelled."""
    allowed = allowed_alerts(len(scores), max_fpr)
    top = scores.argsort(descending=True, stable=True)[: min(allowed + 1, LISTED_ROWS)].numpy()
    listed = about.iloc[top].drop(columns=["family", "weight"]).astype("str").fillna("")
    return {
        "benign_rows": len(scores),
        "allowed_above_threshold": allowed,
        "confidence": CONFIDENCE,
        "highest_benign_rows": listed.assign(score=scores[top].tolist()).to_dict("records"),
    }


def calibrate(
    policy: Policy,
    flows: Flows,
    *,
    max_fpr: float | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
) -> Policy:
    """A copy of `policy` whose threshold keeps the false-positive cap on traffic like `flows`.

    Unlabelled files are taken as all benign; of labelled ones, only the benign rows count. They should be
    rows that the policy did not train on. The new threshold is described in `metrics["recalibration"]`; the other
    metrics still describe the threshold that they were measured at.
    """
    max_fpr = checked_cap(policy.max_fpr if max_fpr is None else max_fpr)
    table, schema = flows_for(policy, flows, label, (*LABELS, *IDENTIFIERS)), policy.threat.schema
    # CICFlowMeter writes a placeholder where nobody has labelled the flows.
    written = table["label"].fillna("") if "label" in table else pd.Series("", table.index)
    blank = written.str.fullmatch(r"(?i)|no ?label|needmanuallabel")
    unlabelled = blank.groupby(table["source"].array).transform("all").to_numpy()
    family = pd.Series(BENIGN, table.index)
    if not unlabelled.all():
        named = families(table.assign(label=written.array), benign or policy.benign, ignore or policy.ignore)
        family = family.where((named == BENIGN).to_numpy() | unlabelled)
    data, account = distinct_rows(table, family, schema)
    allowed_alerts(len(data), max_fpr)
    scores = scored(policy.detector.score, schema, data.rows)
    detector = replace(policy.detector, threshold=float(capped_threshold(scores, max_fpr)))
    record = calibration_record(data.about, scores, max_fpr)
    record |= {"threshold": detector.threshold, "max_fpr": max_fpr, "rows": account}
    return replace(policy, detector=detector, max_fpr=max_fpr, metrics=policy.metrics | {"recalibration": record})
