"""Attacking a saved policy on new labelled flows."""

from dataclasses import replace
from typing import Any

import pandas as pd

from aegislib.errors import InputError, whole_number
from aegislib.flows.dataset import ABOUT, dataset_of
from aegislib.flows.formats import LABELS
from aegislib.flows.labels import families, require_label
from aegislib.flows.reading import Flows, gather_flows, with_times
from aegislib.policy.effort import Effort
from aegislib.policy.measures import measure
from aegislib.policy.policy import METRICS_VERSION, Policy
from aegislib.policy.verdict import verdict


def flows_for(policy: Policy, flows: Flows, label: str | None) -> pd.DataFrame:
    """Read `flows` the way the policy's own were read, and check that it can score them.

    No rate depends on times, so flows whose times cannot be read are taken as having none.
    """
    if policy.windows:
        raise InputError("this policy scores windows, and only a policy on single flows can be evaluated or calibrated")
    renamed = isinstance(flows, pd.DataFrame) and "meter" in flows and policy.dialect.label not in flows
    dialect = replace(policy.dialect, label=label or (None if renamed else policy.dialect.label))
    table = gather_flows(flows, dialect, (*LABELS, *ABOUT), policy.threat.schema.columns, parse_times=False)
    policy.check(table)
    require_label(table, label)
    try:
        return with_times(table, dialect)
    except InputError:
        return table.drop(columns="timestamp")


def evaluate(
    policy: Policy,
    flows: Flows,
    *,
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
    table = flows_for(policy, flows, label)
    family = families(table, benign or policy.benign, ignore or policy.ignore, needs_benign=benign is not None)
    data, account = dataset_of(table, family, threat.schema)
    if not len(data):
        raise InputError("every row is unlabelled or ignored, so there is nothing to evaluate")
    metrics = measure(policy.detector, threat, data, effort, seed) | {
        "version": METRICS_VERSION,
        "threat": str(threat),
        "max_fpr": policy.max_fpr,
        "queries": effort.queries,
        "chronological": data.has_times,
        "rows": account,
    }
    return {"verdict": verdict(metrics, policy.max_fpr)} | metrics
