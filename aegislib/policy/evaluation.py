"""Attacking a saved policy on new labelled flows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib.errors import InputError, whole_number
from aegislib.flows.dataset import dataset_of
from aegislib.flows.formats import Dialect
from aegislib.flows.inputs import gather_inputs
from aegislib.flows.labels import BENIGN, families, label_account, require_label
from aegislib.flows.reading import meter_of, with_times
from aegislib.flows.schema import repaired_rows, rows_in_context
from aegislib.flows.sources import Flows, opened
from aegislib.policy.effort import Effort
from aegislib.policy.measures import measure
from aegislib.policy.policy import METRICS_VERSION, Policy
from aegislib.policy.verdict import verdict


def dialect_for(policy: Policy, flows: Flows | None, label: str | None) -> Dialect:
    """The way that the policy's own flows were read. `read_flows` has already renamed the label column."""
    renamed = isinstance(flows, pd.DataFrame) and "meter" in flows and policy.dialect.label not in flows
    return replace(policy.dialect, label=label or (None if renamed else policy.dialect.label))


def flows_for(
    policy: Policy, flows: Flows | None, marked: dict[str, Flows | None], dialect: Dialect
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """`gather_inputs`, if the policy can score them.

    Without context no rate depends on times, so flows whose times cannot be read are taken as having none.
    """
    schema = policy.threat.schema
    table, marks = gather_inputs(flows, marked, dialect, schema.columns, also=schema.context.reads, parse_times=False)
    policy.check(meter_of(table), table.columns, table["source"].iat[0])
    try:
        return with_times(table, dialect), marks
    except InputError:
        if schema.context.reads:
            raise
        return table.drop(columns="timestamp"), marks


def evaluate(
    policy: Policy,
    flows: Flows | None = None,
    *,
    benign_files: Flows | None = None,
    attack_files: Flows | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
    pad: int | None = None,
    packets: int | None = None,
    delay: float | None = None,
    reshape: float | None = None,
    queries: int = Effort.queries,
    seed: int = 0,
) -> dict[str, Any]:
    """The figures of metrics.json for `flows`, all of which count as test flows. One class alone is enough.

    The labelling and the edit budget default to those that the policy was tuned with.
    """
    changes = {"pad": pad, "packets": packets, "delay": delay, "reshape": reshape}
    threat = policy.threat.with_budget(**{name: value for name, value in changes.items() if value is not None})
    effort, seed = Effort(queries), whole_number("seed", seed)
    marked = {"benign_files": benign_files, "attack_files": attack_files}
    dialect = dialect_for(policy, flows, label)
    flows = None if flows is None else opened(flows, dialect)
    table, marks = flows_for(policy, flows, marked, dialect)
    require_label(table, label)
    known = [row["family"] for row in policy.metrics.get("families", [])]
    benign, ignore, columns = benign or policy.benign, ignore or policy.ignore, flows.columns if flows else ()
    family = families(table, benign, ignore, known_attacks=known, columns=columns, **marks)
    data, account = dataset_of(table, family, schema := threat.schema)
    if not schema.context.streams:
        rows = rows_in_context(table, schema, schema.context.follower(None))[0]
        threat = threat.among(
            repaired_rows(table, schema)[0], rows, torch.tensor(family.fillna(BENIGN).ne(BENIGN).to_numpy())
        )
    if not len(data):
        raise InputError("every row is unlabelled or ignored, so there is nothing to evaluate")
    metrics = measure(policy.detector, threat, data, effort, seed) | {
        "version": METRICS_VERSION,
        "threat": str(threat),
        "max_fpr": policy.max_fpr,
        "queries": effort.queries,
        "chronological": data.has_times,
        "rows": account,
        "labels": label_account(table, family),
    }
    return {"verdict": verdict(metrics, policy.max_fpr)} | metrics
