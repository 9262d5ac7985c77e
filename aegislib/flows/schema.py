"""From a table of flows to rows of measurements, and from those to the features that detectors see."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.flows.features import NO_PROTOCOL, Columns, derived_features
from aegislib.flows.formats import Dialect, measured, spelling
from aegislib.flows.meters import Meter
from aegislib.flows.reading import Flows, matching_batches, meter_of

LARGEST = 1e15  # stands in for infinity; whole numbers up to it are exact in float64
ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class Schema:
    """The measured columns of a meter that make up a row. Rows are float64, and features float32."""

    meter: Meter
    columns: tuple[str, ...]

    def named(self, rows: Tensor) -> Columns:
        """rows: (..., columns). A meter's total of bytes is given as the reply's part of it."""
        flow = dict(zip(self.columns, rows.unbind(-1), strict=True))
        if "bytes" in flow and self.meter.of_flows:
            flow["bwd_bytes"] = (flow.pop("bytes") - flow["fwd_bytes"]).clamp(min=0)
        return flow

    def derive(self, flow: Columns) -> Columns:
        return derived_features(flow, self.meter) if self.meter.of_flows else flow

    @cached_property
    def feature_names(self) -> list[str]:
        return list(self.derive(self.named(torch.ones(len(self.columns)))))

    def features(self, rows: Tensor) -> Tensor:
        """(n, columns) -> (n, features)."""
        return stacked(self.derive(self.named(rows)).values())

    def scores(self, score: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
        """`score` of each row's features, which are never all held at once."""
        return torch.cat([score(self.features(part)) for part in rows.split(ROWS_AT_ONCE)])


def stacked(columns: Iterable[Tensor]) -> Tensor:
    """(..., features), stored column by column, which is both how they are made and how trees read them."""
    return torch.stack(torch.broadcast_tensors(*(column.float() for column in columns))).movedim(0, -1)


def require(meter: Meter, needed: Iterable[str], present: Iterable[str], source: str = "the input") -> None:
    if missing := [spelling(meter, name) for name in needed if name not in present]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise InputError(f"{source} lacks a column that the detector needs: {', '.join(missing[:3])}{more}")


def schema_of(flows: pd.DataFrame) -> Schema:
    """The measured columns of `flows`. Those that edits are worked out from must all be there."""
    meter = meter_of(flows)
    columns = measured(meter, flows.columns)
    require(meter, meter.needs[-1 if {"packets", "bytes"} & set(columns) else 0], columns)
    if not columns:
        raise InputError("the table has no column of numbers")
    return Schema(meter, tuple(columns))


def repaired_rows(flows: pd.DataFrame, schema: Schema) -> tuple[Tensor, np.ndarray]:
    """The measured columns as a tensor (n, columns), and which rows had to be repaired.

    A missing value becomes 0 and an infinite one 1e15. In flows a negative one becomes 0 too, and a missing
    protocol means "may be TCP".
    """
    rows, repaired = np.empty((len(schema.columns), len(flows))), np.zeros(len(flows), bool)
    for row, name in zip(rows, schema.columns, strict=True):
        raw = flows[name].to_numpy(float)
        row[:] = np.where(np.isnan(raw), 0, raw).clip(0 if schema.meter.of_flows else -LARGEST, LARGEST) + 0.0
        if name == "protocol":
            row[row != raw] = NO_PROTOCOL
        else:
            repaired |= row != raw
    return torch.from_numpy(rows.T), repaired


def flow_features(flows: Flows) -> pd.DataFrame:
    """The features that detectors see, a row per flow. Fit your own models on these to pass them to `tune`."""
    batches = matching_batches(flows, Dialect(), keep=())
    schema, sizes = schema_of(batches[0]), [len(batch) for batch in batches]
    features = torch.empty(len(schema.feature_names), sum(sizes), dtype=torch.float32).T
    for part, batch in zip(features.split(sizes), batches, strict=True):
        part.copy_(schema.features(repaired_rows(batch, schema)[0]))
    index = flows.index if isinstance(flows, pd.DataFrame) else None
    return pd.DataFrame(features.numpy(), index, schema.feature_names, copy=False)
