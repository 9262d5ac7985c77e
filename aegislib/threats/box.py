"""The papers' threat model: an L∞ ball."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from aegislib.errors import InputError, number_between
from aegislib.flows.schema import Schema


@dataclass(frozen=True)
class Box:
    """Every feature may move by `eps` of its range in the training rows, from `least` to `most`.

    On flows it is only a stress test, since it yields rows that no packets could produce. Each coordinate of a move
    runs from 0 (down by `eps`) to 1 (up by `eps`).
    """

    schema: Schema
    eps: float
    least: Tensor
    most: Tensor
    kind: ClassVar[str] = "box"
    rest: ClassVar[float] = 0.5
    draw_range: ClassVar[tuple[float, float]] = (-2, 3)
    not_covered = "Real traffic. The box moves every feature freely, so it is a stress test and not a sender."

    @classmethod
    def around(cls, schema: Schema, training_rows: Tensor, eps: float) -> Self:
        return cls(schema, number_between("eps", eps, 0, 1), *schema.features(training_rows).aminmax(dim=0))

    def __str__(self) -> str:
        return f"a box of {self.eps:g} of each feature's range"

    @property
    def dim(self) -> int:
        return len(self.least)

    @property
    def bounded_features(self) -> list[int]:
        return list(range(self.dim))

    def among(self, measured: Tensor, rows: Tensor, is_attack: Tensor) -> Self:
        return self

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        """A feature stays within the training range, or no further outside it than it was."""
        x = self.schema.features(rows)[:, None].double()
        least, most = (end.to(rows, non_blocking=True) for end in (self.least, self.most))
        moved = x + (2 * moves - 1) * (self.eps * (most - least))
        return moved.clamp(least.minimum(x), most.maximum(x)).float()

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        down = rows.new_zeros(1, 1, self.dim)
        return self.apply(rows, down)[:, 0], self.apply(rows, down + 1)[:, 0]

    def splits(self, rows: Tensor) -> dict[int, Tensor]:
        return {}

    def attackers(self) -> dict[str, Self]:
        return {"box": self}

    def scaled(self, factor: float) -> Self:
        return replace(self, eps=self.eps * factor)

    def each_scaled(self, factor: float) -> dict[str, Self]:
        return {}

    def with_budget(self, **changes: Any) -> Self:
        if changes:
            raise InputError(f"{next(iter(changes))} does not apply to a policy that was tuned under the box")
        return self

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"eps": self.eps}, {"least": self.least, "most": self.most}

    @classmethod
    def restored(cls, schema: Schema, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(schema, settings["eps"], tensors["least"], tensors["most"])
