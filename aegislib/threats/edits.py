"""The threat model on flows: edits that a sender can make, and how the receiver reacts (docs/threat-models.md)."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor

from aegislib.errors import InputError
from aegislib.flows.features import Columns
from aegislib.flows.schema import LARGEST, Schema
from aegislib.threats.budget import MOST, Budget, Clock
from aegislib.threats.edit_bounds import column_bounds
from aegislib.threats.intervals import Interval
from aegislib.threats.move_limits import coordinates, edit_at
from aegislib.threats.moves import Edit, edited, one_piece

PIECES = (2, 4)
# Bounds on rates, means, deviations and least sizes are too loose to prove anything with.
BOUNDED = ("protocol", "duration", "packets", "bytes", "_max", "_flags")
NOT_COVERED = (
    "Any other change to a flow: another protocol or service, a reply further from the original than the "
    "budget allows, or merged flows. Splitting a flow is measured, but not proved."
)
NOT_COUNTED = " Nor is an attack that is spread over more addresses, or whose flows are logged in another order."


@dataclass(frozen=True)
class Edits:
    """The `add` attacker or, where the budget allows reshaping, the `reshape` attacker."""

    schema: Schema
    budget: Budget = Budget()
    clock: Clock = Clock()
    kind: ClassVar[str] = "edits"
    rest: ClassVar[float] = 0.0
    draw_range: ClassVar[tuple[float, float]] = (-1, 1.25)

    @classmethod
    def around(cls, schema: Schema, training_rows: Tensor, budget: Budget) -> Self:
        if not schema.meter.of_flows:
            raise InputError("a table that is not flows can only be attacked under the box: give its radius with --eps")
        return cls(schema, budget, Clock.of(schema.named(training_rows)["duration"]))

    def __str__(self) -> str:
        budget = self.budget
        added = f"edits of up to {budget.pad} bytes a packet, {budget.packets} packets and {budget.delay:g} s"
        slower = " at half the rate" * bool(self.schema.counts)
        return added + (f", and reshaping by a factor of {budget.reshape:g}{slower}" if budget.reshape > 1 else "")

    @property
    def not_covered(self) -> str:
        return NOT_COVERED + (NOT_COUNTED if self.schema.counts else "")

    @cached_property
    def coordinates(self) -> list[str]:
        return coordinates(self.schema, self.budget)

    @property
    def dim(self) -> int:
        return len(self.coordinates)

    @property
    def bounded_features(self) -> list[int]:
        bounded = (*BOUNDED, *self.schema.counts)
        return [k for k, name in enumerate(self.schema.feature_names) if name.endswith(bounded)]

    def move(self, **named: float) -> list[float]:
        """The move with these `coordinates`, and the others at rest. Those that this meter lacks do nothing."""
        return [named.get(name, self.rest) for name in self.coordinates]

    def _point(self, moves: Tensor) -> Columns:
        return dict(zip(self.coordinates, moves.movedim(-1, 0).contiguous(), strict=True))

    def edit(self, rows: Tensor, moves: Tensor) -> Edit:
        """What `moves` (n or 1, q, dim) come to on `rows`, in bytes, packets and microseconds."""
        return edit_at(
            self._point(moves.to(rows)), self.schema.named(rows[:, None]), self.budget, self.schema.meter, self.clock
        )

    def columns_after(self, rows: Tensor, moves: Tensor) -> Columns:
        """The measured columns, each (n, q) or, if no move changes it, (n, 1)."""
        flow = edited(self.schema.named(rows[:, None]), self.edit(rows, moves), self.schema.meter, self.clock)
        if self.schema.counts:
            point = self._point(moves.to(rows))
            slowdown, decoys = self.budget.slowdown ** point.get("slowdown", 0), (MOST ** point["decoys"] - 1).floor()
            flow |= {name: (flow[name] / slowdown).ceil() + decoys for name in self.schema.counts}
        return flow

    def among(self, measured: Tensor, rows: Tensor, is_attack: Tensor) -> Self:
        return self

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        return self.schema.stacked(self.schema.derive(self.columns_after(rows, moves)).values())

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        columns = column_bounds(self.schema.named(rows), self.budget, self.schema.meter, self.clock)
        for name in self.schema.counts:  # decoys and splits can raise a count as far as they like
            count = columns[name].low
            columns[name] = Interval((count / self.budget.slowdown).ceil(), count + LARGEST)
        features = self.schema.derive(columns).values()
        return self.schema.stacked(f.low for f in features), self.schema.stacked(f.high for f in features)

    def splits(self, rows: Tensor) -> dict[int, Tensor]:
        pieces = {count: one_piece(self.schema.named(rows), count, self.schema.meter, self.clock) for count in PIECES}
        return {count: self.schema.stacked(self.schema.derive(piece).values()) for count, piece in pieces.items()}

    def attackers(self) -> dict[str, Self]:
        return {"add": self.with_budget(reshape=1)} | ({"reshape": self} if self.budget.reshape > 1 else {})

    def scaled(self, factor: float) -> Self:
        return self.with_budget(**{name: self.budget.scaled(name, factor) for name in asdict(self.budget)})

    def each_scaled(self, factor: float) -> dict[str, Self]:
        scaled = {name: self.with_budget(**{name: self.budget.scaled(name, factor)}) for name in asdict(self.budget)}
        return {name: threat for name, threat in scaled.items() if threat.budget != self.budget}

    def with_budget(self, **changes: Any) -> Self:
        return replace(self, budget=replace(self.budget, **changes))

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"budget": asdict(self.budget), "clock": self.clock._asdict()}, {}

    @classmethod
    def restored(cls, schema: Schema, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(schema, Budget(**settings["budget"]), Clock(**settings["clock"]))
