"""Threat models on tables: each turns a row and an attacker's move into the features that a detector sees.

rows: (n, columns), float64. moves: (n, q, dim), between zero and `limits(rows)`. Features are float32.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aegislib.attacks.edits import Edit, edited
from aegislib.attacks.features import NO_PROTOCOL, Columns, derived_features, never_acknowledged, packet_count
from aegislib.attacks.intervals import Interval
from aegislib.data.formats import Meter
from aegislib.errors import number_between, whole_number

DELAY = Edit._fields.index("delay")


@dataclass(frozen=True)
class Schema:
    """The measured columns of a meter that make up a row, and the features that follow from them."""

    meter: Meter
    columns: tuple[str, ...]

    def named(self, rows: Tensor) -> Columns:
        flow = dict(zip(self.columns, rows.unbind(-1), strict=True))
        if "bytes" in flow and self.meter.format != "table":
            flow["bwd_bytes"] = (flow.pop("bytes") - flow["fwd_bytes"]).clamp(min=0)
        return flow

    def derive(self, flow: Columns) -> Columns:
        return flow if self.meter.format == "table" else derived_features(flow, self.meter)

    @cached_property
    def feature_names(self) -> list[str]:
        return list(self.derive(self.named(torch.ones(len(self.columns)))))

    def features(self, rows: Tensor) -> Tensor:
        """(n, features), unedited."""
        return _stacked(self.derive(self.named(rows)).values())


def _stacked(columns: Any) -> Tensor:
    """Stored column by column, which is both how they are made and how trees read them."""
    return torch.stack(torch.broadcast_tensors(*(column.float() for column in columns))).movedim(0, -1)


def _unit_draws(rows: Tensor, count: int, dim: int, generator: torch.Generator) -> Tensor:
    return torch.rand(len(rows), count, dim, generator=generator, dtype=rows.dtype, device=generator.device).to(rows)


@dataclass(frozen=True)
class Budget:
    """pad: bytes a packet. packets: appended packets. delay: seconds."""

    pad: int = 250
    packets: int = 10
    delay: float = 5.0

    def __post_init__(self) -> None:
        whole_number("pad", number_between("pad", self.pad, 0, 1e6))
        whole_number("packets", number_between("packets", self.packets, 0, 1e6))
        number_between("delay", self.delay, 0, 1e6)


@dataclass(frozen=True)
class Edits:
    """Padding, appended packets and delay, within a budget (see `edits.py`)."""

    schema: Schema
    budget: Budget = Budget()
    rest = 0.0  # the point of the unit cube that changes nothing

    def __str__(self) -> str:
        budget = self.budget
        return f"edits of up to {budget.pad} bytes a packet, {budget.packets} packets and {budget.delay:g} s"

    @property
    def dim(self) -> int:
        return len(Edit._fields)

    def scaled(self, factor: float) -> "Edits":
        pad, packets, delay = (min(v * factor, 1e6) for v in (self.budget.pad, self.budget.packets, self.budget.delay))
        return replace(self, budget=Budget(int(pad), int(packets), delay))

    def limits(self, rows: Tensor) -> Tensor:
        """The largest value of each part of an edit, (n, dim)."""
        flow, meter, budget = self.schema.named(rows), self.schema.meter, self.budget
        one = torch.ones_like(flow["duration"])
        if "packets" in flow:  # the attacker's best case: every packet is forward, bar one that carried any reply
            forward = (packet_count(flow) - flow["bwd_bytes"].clamp(max=1)).clamp(min=1)
            pad = (forward * budget.pad).minimum(forward * meter.size_cap - flow["fwd_bytes"])
        else:
            largest = flow.get("fwd_length_max", flow["fwd_bytes"] / flow["fwd_packets"].clamp(min=1))
            pad = (meter.size_cap - largest).clamp(max=budget.pad) * flow["fwd_packets"].clamp(max=1)
        may_be_tcp = 1 - never_acknowledged(flow.get("protocol", one * NO_PROTOCOL))
        timed = 100 * one * ("iat_max" in flow)
        limits = Edit(
            pad=pad,
            packets=one * budget.packets,
            size=one * (min(meter.header[1] + budget.pad, meter.size_cap) - meter.header[0]),
            acks=may_be_tcp * budget.packets,
            ack_size=may_be_tcp * (meter.ack[1] - meter.ack[0]),
            delay=(meter.timeout - flow["duration"]).clamp(max=round(budget.delay * 1e6)),
            tail=timed,
            jitter=timed,
        )
        return torch.stack(limits, -1).clamp(min=0).floor()

    def decode(self, rows: Tensor, unit: Tensor) -> Tensor:
        """Points of the unit cube as moves. Delay is warped, so that a search tries microseconds and seconds."""
        unit = unit.to(rows, copy=True)
        unit[..., DELAY] = unit[..., DELAY].square().square()
        return self._whole(rows, unit)

    def random_moves(self, rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """Moves drawn evenly from the budget, with no aim."""
        unit = _unit_draws(rows, count, self.dim, generator)
        unit[..., 3] *= unit[..., 1]  # acknowledgements, of the packets appended
        return self._whole(rows, unit)

    def _whole(self, rows: Tensor, unit: Tensor) -> Tensor:
        limits = self.limits(rows)[:, None]
        return (unit * (limits + 1)).floor().minimum(limits)

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        """(n, q, features)."""
        flow = edited(self.schema.named(rows[:, None]), Edit(*moves.movedim(-1, 0).contiguous()), self.schema.meter)
        return _stacked(self.schema.derive(flow).values())

    def bound(self, rows: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds, each (n, features), that hold for every move from `low` to `high` (n, dim)."""
        flow = {name: Interval(column, column) for name, column in self.schema.named(rows).items()}
        edit = Edit(*map(Interval, low.unbind(-1), high.unbind(-1)))
        features = self.schema.derive(edited(flow, edit, self.schema.meter)).values()
        return _stacked(each.low for each in features), _stacked(each.high for each in features)


@dataclass(frozen=True)
class Box:
    """The papers' L∞ ball, on features min-max scaled by the training rows (`least`, `most`).

    On flows it is only a stress test, since it yields rows that no packets could produce. Each part of a move
    runs from 0 (down by `eps`) to 1 (up by `eps`).
    """

    schema: Schema
    eps: float
    least: Tensor
    most: Tensor
    rest = 0.5

    @classmethod
    def around(cls, schema: Schema, training_rows: Tensor, eps: float) -> "Box":
        return cls(schema, number_between("eps", eps, 0, 1), *schema.features(training_rows).aminmax(dim=0))

    def __str__(self) -> str:
        return f"a box of {self.eps:g} of each feature's range"

    @property
    def dim(self) -> int:
        return len(self.least)

    def scaled(self, factor: float) -> "Box":
        return replace(self, eps=self.eps * factor)

    def limits(self, rows: Tensor) -> Tensor:
        return rows.new_ones(len(rows), self.dim)

    def decode(self, rows: Tensor, unit: Tensor) -> Tensor:
        return unit.to(rows).expand(len(rows), -1, -1)

    def random_moves(self, rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
        return _unit_draws(rows, count, self.dim, generator)

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        """A feature stays within the training range, or no further outside it than it was."""
        x = self.schema.features(rows)[:, None].double()
        least, most = (end.to(rows, non_blocking=True) for end in (self.least, self.most))
        moved = x + (2 * moves - 1) * (self.eps * (most - least))
        return moved.clamp(least.minimum(x), most.maximum(x)).float()

    def bound(self, rows: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self.apply(rows, low[:, None])[:, 0], self.apply(rows, high[:, None])[:, 0]


Threat = Edits | Box
