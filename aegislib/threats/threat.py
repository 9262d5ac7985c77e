"""What every threat model offers, so that no caller needs to know which one it has."""

from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from aegislib.flows.schema import Schema


class Threat(Protocol):
    """What an attacker may do to a row. rows: (n, columns). A move is a point of the unit cube.

    kind: its name in a saved policy. rest: the value of every coordinate of the move that changes nothing.
    draw_range: a search draws each coordinate from this range, and clamps it onto the cube's faces.
    """

    kind: ClassVar[str]
    rest: ClassVar[float]
    draw_range: ClassVar[tuple[float, float]]

    @property
    def schema(self) -> Schema: ...

    @property
    def dim(self) -> int:
        """The coordinates of a move."""

    @property
    def bounded_features(self) -> list[int]:
        """The features whose bounds are tight enough to train a certified head on."""

    @property
    def not_covered(self) -> str:
        """What lies outside it, for the report."""

    def among(self, measured: Tensor, rows: Tensor, is_attack: Tensor) -> Self:
        """Ready for the flows of one log, where editing one flow can change another's row. Each has a line a flow."""

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        """moves: (n or 1, q, dim) -> the features after each, (n, q, features)."""

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest value, each (n, features), that the attacker can give each feature."""

    def splits(self, rows: Tensor) -> dict[int, Tensor]:
        """For each number of pieces that a flow may be split into, the features of one piece, (n, features)."""

    def attackers(self) -> dict[str, Self]:
        """The attackers that it includes, by name: the weakest first, and itself last."""

    def scaled(self, factor: float) -> Self:
        """With its whole budget multiplied."""

    def each_scaled(self, factor: float) -> dict[str, Self]:
        """With one part of its budget multiplied, for each part, if it has several."""

    def with_budget(self, **changes: Any) -> Self: ...

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings and tensors that `restored` takes."""

    @classmethod
    def restored(cls, schema: Schema, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self: ...


def after_random_moves(threat: Threat, rows: Tensor, count: int, seed: int) -> Tensor:
    """The features after `count` aimless moves of each row, (n × count, features). Counts of flows stay as they are."""
    moves = torch.rand(len(rows), count, threat.dim, generator=torch.Generator().manual_seed(seed))
    x, schema = threat.apply(rows, moves.to(rows)), threat.schema
    for name in schema.counts:
        x[..., schema.feature_names.index(name)] = rows[:, schema.names.index(name), None]
    return x.flatten(0, 1)
