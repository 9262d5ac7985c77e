"""Edited flows written back in the meter's own columns, rates and means included.

A row here is a flow's measurements and its number in the table of the model's inputs. Its features are that number,
each input that an edit changes, and for each free input the benign flow whose value it takes, or 0 for its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.auditing.inputs import Inputs
from aegislib.flows.features import TCP, Columns, derived_features, packet_count
from aegislib.flows.formats import columns_of
from aegislib.flows.meters import Meter
from aegislib.flows.schema import Schema
from aegislib.threats.edits import Edits
from aegislib.threats.intervals import Interval

NUMBER, PAYLOAD = "number", "fwd_payload_bytes"
RATES = ("per_second", "rate", "load")
FITS = 0.95  # of rows on which our formula must give the meter's own value, to be used as it is
DONORS = 64


def quantities(flow: Columns, meter: Meter) -> Columns:
    """Everything that follows from a flow's measurements: our own features, and some that only a meter writes."""
    found, seconds = derived_features(flow, meter), flow["duration"].clamp(min=1) / 1e6
    found["bytes"], found["packets"] = flow["fwd_bytes"] + flow["bwd_bytes"], packet_count(flow)
    found |= {f"bidirectional_{name}": found[name] for name in ("bytes", "packets")}
    if "fwd_packets" not in flow:
        return found
    found["rate"] = (found["packets"] - 1).clamp(min=0) / seconds
    for name, side in (("sload", "fwd"), ("dload", "bwd")):  # Argus leaves the first packet out
        found[name] = 8 * found[f"{side}_length_mean"] * (flow[f"{side}_packets"] - 1).clamp(min=0) / seconds
    if "protocol" in flow:
        is_tcp = 1 - (flow["protocol"] - TCP).square().clamp(max=1)
        header = meter.headers.other + (meter.headers.tcp - meter.headers.other) * is_tcp
        found[PAYLOAD] = flow["fwd_bytes"] - header * flow["fwd_packets"]
    return found


class Rewriter(NamedTuple):
    """How one input follows its quantity. Each tensor has a value for each numbered flow.

    place: among the inputs. written: the meter's value. before: the quantity. The new value is `gain` times the new
    quantity, plus `shift`, and then rounded by the torch method `rounding`, if there is one.
    needs_time: the meter gives it no new value while the flow takes no time.
    """

    place: int
    quantity: str
    written: Tensor
    before: Tensor
    gain: Tensor
    shift: Tensor
    rounding: str
    needs_time: Tensor

    def value(self, after: Tensor, number: Tensor) -> Tensor:
        gain, shift = (each.to(after.device)[number] for each in (self.gain, self.shift))
        value = (after * gain + shift).clamp(min=0)
        return getattr(value, self.rounding)() if self.rounding else value


def _rewriter(place: int, inputs: Inputs, schema: Schema, before: Columns) -> Rewriter:
    name, meter = inputs.names[place], schema.meter
    written, ours = torch.tensor(inputs.table.iloc[:, place].to_numpy(float, na_value=np.nan)), before[name]
    gain, shift, known = torch.ones_like(ours), torch.zeros_like(ours), written.isfinite()
    is_whole = bool((written[known] % 1 == 0).all()) and (name in schema.columns or bool((ours % 1 != 0).any()))
    rounding = "round" if is_whole and name != "duration" else ""
    if name in schema.columns:
        gain, shift = (
            gain / inputs.scales[place],
            shift + (name == "fwd_packets" and inputs.as_written and meter.first_twice),
        )
    elif name == PAYLOAD:
        shift = written.nan_to_num(0) - ours
    else:
        timed = known & (before["duration"] > 0)

        def fits(values: Tensor) -> bool:
            return bool(torch.isclose(values, written, rtol=1e-4, atol=1e-4)[timed].double().mean() >= FITS)

        if rounding and fits(ours.floor()):
            rounding = "floor"
        elif not fits(ours.round() if rounding else ours):  # the meter's formula differs, so keep its proportion
            ratio, usable = written / ours, timed & (ours > 0) & (written > 0)
            gain = torch.where(usable, ratio, ratio[usable].median() if usable.any() else 1)
    unset = name in (*meter.unset, PAYLOAD) and inputs.as_written
    needs_time = (written.isnan() & unset) | (name.endswith(RATES) and inputs.as_written)
    return Rewriter(place, name, written, ours, gain, shift, rounding, needs_time)


class Free(NamedTuple):
    """places: of the inputs that the sender sets for free. values: (donors, places), from common benign flows."""

    places: list[int]
    values: pd.DataFrame


@dataclass(frozen=True, eq=False)
class WrittenSchema(Schema):
    """durations: of each numbered flow."""

    durations: Tensor = field(default_factory=Tensor)
    rewriters: tuple[Rewriter, ...] = ()
    free: Free = field(default_factory=lambda: Free([], pd.DataFrame()))

    __eq__, __hash__ = object.__eq__, object.__hash__

    @classmethod
    def of(cls, schema: Schema, rows: Tensor, inputs: Inputs, is_benign: np.ndarray) -> Self:
        """rows, inputs, is_benign: a line for each numbered flow."""
        meter, before = schema.meter, quantities(schema.named(rows), schema.meter)
        fixed = {"protocol", *meter.unread, *["duration"] * (meter.gives_end and inputs.as_written)}
        numeric = [kind.kind in "iuf" for kind in inputs.table.dtypes]
        changing = (k for k, name in enumerate(inputs.names) if name in before.keys() - fixed and numeric[k])
        free = {c.name for c in columns_of(meter) if c.reason.startswith(("the sender sets", "the sender steers"))}
        places = [k for k, name in enumerate(inputs.names) if name in free]
        benign = inputs.table.iloc[is_benign, places]
        kinds = pd.util.hash_pandas_object(benign, index=False) if places else pd.Series([], dtype=int)
        commonest = kinds.map(kinds.value_counts())[~kinds.duplicated()].nlargest(DONORS).index
        rewriters = tuple(_rewriter(place, inputs, schema, before) for place in changing)
        return cls(
            meter,
            schema.columns,
            schema.optional,
            durations=before["duration"],
            rewriters=rewriters,
            free=Free(places, benign.loc[commonest]),
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.columns, NUMBER)

    @cached_property
    def feature_names(self) -> list[str]:
        return list(self.derive(self.named(torch.zeros(len(self.names), dtype=torch.float64))))

    def derive(self, flow: Columns) -> Columns:
        found, duration, own = quantities(flow, self.meter), flow["duration"], 0 * flow[NUMBER]
        features = {NUMBER: flow[NUMBER]}
        for each in self.rewriters:
            after = found[each.quantity]
            number = (flow[NUMBER].low if isinstance(after, Interval) else flow[NUMBER]).long()
            written, before, needs_time = (
                t.to(number.device)[number] for t in (each.written, each.before, each.needs_time)
            )
            if isinstance(after, Interval):
                low, high = (each.value(end, number) for end in (after.low, after.high))
                moves = (after.low < before) | (after.high > before) | (written.isnan() & needs_time)
                moves &= ~needs_time | (duration.high > 0)
                features[str(each.place)] = Interval(
                    low.fmin(written).where(moves, written), high.fmax(written).where(moves, written)
                )
            else:
                moves = (after != before) | (
                    written.isnan() & needs_time & (duration != self.durations.to(number.device)[number])
                )
                features[str(each.place)] = each.value(after, number).where(
                    moves & (~needs_time | (duration > 0)), written
                )
        return features | {f"free {place}": own for place in self.free.places}

    def stacked(self, columns: Iterable[Tensor]) -> Tensor:
        return torch.stack(torch.broadcast_tensors(*columns), -1)

    def features(self, rows: Tensor) -> Tensor:
        return self.stacked(self.derive(self.named(rows)).values())


@dataclass(frozen=True)
class FreeEdits(Edits):
    """The edits, and also any of the free inputs set to values from benign flows: from one, or each from its own."""

    schema: WrittenSchema

    @property
    def dim(self) -> int:
        return len(self.coordinates) + 1 + len(self.schema.free.places)

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        edits, count = len(self.coordinates), len(self.schema.free.places)
        x, donors = super().apply(rows, moves[..., :edits]), (moves[..., edits:] * len(self.schema.free.values)).ceil()
        x[..., -count:] = donors[..., 1:].where(donors[..., 1:] > 0, donors[..., :1])
        return x

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super().bounds(rows)
        high[:, -len(self.schema.free.places) :] = len(self.schema.free.values)
        return low, high
