"""Attacking a saved policy on new labelled flows."""

from dataclasses import replace
from typing import Any

import pandas as pd

from aegislib.attacks.threats import Edits
from aegislib.data.flows import Flows, gather_flows
from aegislib.data.formats import LABELS
from aegislib.data.labels import families, require_label
from aegislib.defence.measures import QUERIES, measure
from aegislib.defence.policy import Policy
from aegislib.defence.rows import distinct_rows
from aegislib.errors import InputError, whole_number


def flows_for(policy: Policy, flows: Flows, label: str | None, keep: tuple[str, ...] = LABELS) -> pd.DataFrame:
    """Read `flows` the way the policy's own were read, and check that it can score them."""
    if policy.windows:
        raise InputError("this policy scores windows, and only a policy on single flows can be evaluated or calibrated")
    renamed = isinstance(flows, pd.DataFrame) and "meter" in flows and policy.dialect.label not in flows
    dialect = replace(policy.dialect, label=label or (None if renamed else policy.dialect.label))
    table = gather_flows(flows, dialect, keep, policy.threat.schema.columns, parse_times=False)
    policy.check(table)
    require_label(table, label)
    return table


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
    queries: int = QUERIES,
    seed: int = 0,
) -> dict[str, Any]:
    """The figures of metrics.json for `flows`, all of which count as test rows. One class alone is enough.

    The labelling and the edit budget default to those that the policy was tuned with.
    """
    threat = policy.threat
    changes: dict[str, Any] = {"pad": pad, "packets": packets, "delay": delay}
    if changes := {name: value for name, value in changes.items() if value is not None}:
        if not isinstance(threat, Edits):
            raise InputError("pad, packets and delay do not apply to a policy that was tuned under the box")
        threat = Edits(threat.schema, replace(threat.budget, **changes))
    queries, seed = whole_number("queries", queries, 1), whole_number("seed", seed)
    table = flows_for(policy, flows, label)
    family = families(table, benign or policy.benign, ignore or policy.ignore, needs_benign=benign is not None)
    data, account = distinct_rows(table, family, threat.schema)
    if not len(data):
        raise InputError("every row is unlabelled or ignored, so there is nothing to evaluate")
    figures = measure(policy.detector, threat, data, queries=queries, seed=seed)
    return figures | {"threat": str(threat), "queries": queries, "rows": account}
