"""What every detector offers, so that no caller needs to know which one it has."""

from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor


class Scorer(Protocol):
    """All that attacking and measuring need. A flow alerts where its score is strictly above the threshold."""

    @property
    def threshold(self) -> float: ...

    @property
    def parts(self) -> dict[str, float]:
        """What it is made of, and each part's weight or share. They sum to one."""

    def score(self, x: Tensor) -> Tensor:
        """(n, features) -> (n,), float64."""

    def proves(self, low: Tensor, high: Tensor) -> Tensor:
        """(n,), True where every row between `low` and `high` (n, features) is proved to alert."""

    def on(self, device: torch.device) -> Self:
        """The same detector, for rows on `device`."""


class Detector(Scorer, Protocol):
    """One that a policy can hold. kind: its name in a saved policy."""

    kind: ClassVar[str]

    def explained(self, x: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
        """`score`, and for the rows above the threshold how much each feature raised it, (alerts, features).

        usual: (features,), a typical benign row.
        """

    def at(self, threshold: float) -> Self: ...

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings and tensors that `restored` takes."""

    @classmethod
    def restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], supplied: dict[str, Any]) -> Self:
        """supplied: the user's own models, which are never saved, by name."""


def numbered(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Several parts' tensors in one dictionary."""
    return {f"{k}/{name}": tensor.cpu().contiguous() for k, part in enumerate(parts) for name, tensor in part.items()}


def part_of(tensors: dict[str, Tensor], k: int) -> dict[str, Tensor]:
    """One part's tensors, from `numbered`."""
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{k}/")}
