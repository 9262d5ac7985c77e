"""From a table of flows to rows of measurements, and from those to the features that detectors see."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.flows.batch import Batch
from aegislib.flows.context import Context, Follower
from aegislib.flows.counts import Counts
from aegislib.flows.features import NO_PROTOCOL, Columns
from aegislib.flows.formats import Dialect, lacking, measured
from aegislib.flows.meters import Meter
from aegislib.flows.reading import matching_batches, meter_of
from aegislib.flows.sources import Flows

LARGEST = 1e15  # stands in for infinity; whole numbers up to it are exact in float64
OFTEN = 0.001  # of rows
ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class Schema:
    """What a row holds: a meter's measured `columns`, and its context's. Rows are float64, and features float32.

    optional: those that are so often unknown that a detector learns it as a value like any other.
    """

    meter: Meter
    columns: tuple[str, ...]
    optional: tuple[str, ...] = ()
    context: Context = field(default_factory=Counts)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.context.names(self.columns)

    @cached_property
    def counts(self) -> tuple[str, ...]:
        return self.context.counts

    @cached_property
    def alone(self) -> Schema:
        """Without its context."""
        return replace(self, context=Counts())

    def named(self, rows: Tensor) -> Columns:
        """rows: (..., columns). A meter's total of bytes is given as the reply's part of it."""
        flow = dict(zip(self.names, rows.unbind(-1), strict=True))
        if "bytes" in flow and self.meter.of_flows:
            flow["bwd_bytes"] = (flow.pop("bytes") - flow["fwd_bytes"]).clamp(min=0)
        return flow

    def derive(self, flow: Columns) -> Columns:
        return self.context.features(flow, self.meter)

    @cached_property
    def feature_names(self) -> list[str]:
        return list(self.derive(self.named(torch.ones(len(self.names)))))

    def features(self, rows: Tensor) -> Tensor:
        """(n, columns) -> (n, features)."""
        return torch.stack(list(self.derive(self.named(rows)).values())).float().movedim(0, -1)

    def stacked(self, columns: Iterable[Tensor]) -> Tensor:
        """(..., features), stored column by column, which is both how they are made and how trees read them."""
        return torch.stack(torch.broadcast_tensors(*(column.float() for column in columns))).movedim(0, -1)

    def scores(self, score: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`score` of each row's features, which are never all held at once."""
        return torch.cat([score(self.features(part)) for part in rows.split(ROWS_AT_ONCE)])


def require(meter: Meter, needed: Iterable[str], present: Iterable[str], source: str = "the input") -> None:
    if missing := [name for name in needed if name not in present]:
        raise InputError(f"{source} {lacking(meter, missing)}")


def schema_of(flows: pd.DataFrame) -> Schema:
    """The measured columns of `flows`. Those that edits are worked out from must all be there."""
    meter = meter_of(flows)
    columns = measured(meter, flows.columns)
    require(meter, meter.needs[-1 if {"packets", "bytes"} & set(columns) else 0], columns)
    if not columns:
        raise InputError("the table has no column of numbers")
    may_lack = [name for name in columns if name == "protocol" or not meter.of_flows]
    optional = (name for name in may_lack if np.mean(~np.isfinite(flows[name].to_numpy(float))) > OFTEN)
    return Schema(meter, tuple(columns), tuple(optional))


def _took_no_time(raw: dict[str, np.ndarray], unset: list[str]) -> np.ndarray:
    """A flow of one packet did. So did one of two, if the meter left everything unset that it would."""
    packets = raw["fwd_packets"] + raw["bwd_packets"]
    return (packets <= 1) | ((packets == 2) & np.isnan([raw[name] for name in unset]).all(0))


def repaired_rows(flows: pd.DataFrame | dict[str, Any], schema: Schema) -> tuple[Tensor, np.ndarray]:
    """The measured columns as a tensor (n, columns), and which rows are damaged. Those always alert.

    A missing value becomes 0 and an infinite one 1e15. In flows a negative one becomes 0 too, and an unknown
    protocol means "may be TCP". Each is damage, unless the column is optional or the meter leaves it unset.
    """
    meter, names = schema.meter, schema.columns
    raw, least = {name: np.asarray(flows[name], float) for name in names}, 0 if meter.of_flows else -LARGEST
    rows, unset = np.array(list(raw.values())), [name for name in meter.unset if name in names]
    rows += 0.0  # -0.0 would hash as another value
    changed = ~((rows >= least) & (rows <= LARGEST))
    for k in np.flatnonzero(changed.any(1)):
        name, row, damaged = names[k], rows[k], changed[k]
        row[:] = np.where(np.isnan(row), 0, row).clip(least, LARGEST)
        if name == "protocol" and meter.of_flows:
            row[damaged] = NO_PROTOCOL
        if name in schema.optional:
            damaged[:] = False
        elif name in unset:
            damaged &= ~(np.isnan(raw[name]) & _took_no_time(raw, unset))
    return torch.from_numpy(rows.T), np.logical_or.reduce(changed)


def rows_in_context(flows: pd.DataFrame | Batch, schema: Schema, follower: Follower) -> tuple[Tensor, np.ndarray]:
    """`repaired_rows`, as the schema's whole rows. flows: the next lines of the log that `follower` has been given."""
    rows, damaged = repaired_rows(flows.columns if isinstance(flows, Batch) else flows, schema)
    if not schema.context.reads:
        return rows, damaged
    flows = flows.frame() if isinstance(flows, Batch) else flows
    columns = dict(zip(schema.columns, rows.T, strict=True)) | follower(flows, schema.alone.named(rows))
    return torch.stack([columns[name] for name in schema.names]).T, damaged


def flow_features(flows: Flows) -> pd.DataFrame:
    """The features that detectors see, a row per flow. Fit your own models on these to pass them to `tune`."""
    batches = matching_batches(flows, Dialect(), keep=())
    schema, sizes = schema_of(batches[0]), [len(batch) for batch in batches]
    features = torch.empty(len(schema.feature_names), sum(sizes), dtype=torch.float32).T
    for part, batch in zip(features.split(sizes), batches, strict=True):
        part.copy_(schema.features(repaired_rows(batch, schema)[0]))
    index = flows.index if isinstance(flows, pd.DataFrame) else None
    return pd.DataFrame(features.numpy(), index, schema.feature_names, copy=False)
