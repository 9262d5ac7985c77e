"""Flow detectors: members that each give an attack probability, under a decision layer of weights and a threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from aegislib.models.perceptron import train_perceptron
from aegislib.models.trees import MAX_LEAVES, Trees, from_boosting, from_forest

AT_THRESHOLD = 0.03  # what a sharpened member gives where it would just start to alert


class Member(Protocol):
    def on(self, device: torch.device) -> "Member":
        """Itself if it can score rows on `device`, or else a copy that can."""

    def probability(self, x: Tensor) -> Tensor:
        """(n, features) -> (n,), float32 in [0, 1]."""

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        """A proved lower bound on `probability` for every row between `low` and `high`."""


@dataclass(frozen=True)
class Sharpened:
    """A member raised to a power, so that its output is near zero wherever it would not alert by itself.

    An average of plain probabilities alerts only where its members agree. An average of these alerts where any one
    is sure, so a plain member can add recall without taking a monotone one's proofs away.
    """

    member: Member
    power: float

    @classmethod
    def beside(cls, member: Member, benign: Tensor, max_fpr: float) -> "Sharpened":
        """benign: its outputs on benign rows that it did not train on."""
        own_threshold = benign.topk(int(max_fpr * len(benign)) + 1).values[-1].clamp(1e-3, 1 - 1e-4)
        return cls(member, math.log(AT_THRESHOLD) / math.log(own_threshold))

    def on(self, device: torch.device) -> "Sharpened":
        return Sharpened(self.member.on(device), self.power)

    def raised(self, outputs: Tensor) -> Tensor:
        return outputs.double().pow(self.power).float()

    def probability(self, x: Tensor) -> Tensor:
        return self.raised(self.member.probability(x))

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        return self.raised(self.member.lowest(low, high))


def sharpened(
    members: dict[str, Member], benign: Tensor, max_fpr: float
) -> tuple[dict[str, Member], Callable[[Tensor], Tensor]]:
    """The members sharpened, and the function that does the same to a table of their outputs like `benign`."""
    sharp = [
        Sharpened.beside(member, column, max_fpr) for member, column in zip(members.values(), benign.T, strict=True)
    ]

    def raised(outputs: Tensor) -> Tensor:
        return torch.stack([each.raised(column) for each, column in zip(sharp, outputs.T, strict=True)], 1)

    return dict(zip(members, sharp, strict=True)), raised


def blend(outputs: Tensor, weights: Tensor) -> Tensor:
    """outputs (n, members), weights (..., members) -> (..., n), in float64.

    Members are added one at a time, so that tuning, calibration and scoring round alike.
    """
    return sum(weights[..., k, None].double() * outputs[:, k].double() for k in range(outputs.shape[1]))  # type: ignore[return-value]


def member_outputs(members: dict[str, Member], x: Tensor) -> Tensor:
    return torch.stack([member.on(x.device).probability(x) for member in members.values()], 1)


def member_bounds(members: dict[str, Member], low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([member.on(low.device).lowest(low, high) for member in members.values()], 1)


@dataclass(frozen=True)
class Detector:
    """Alerts where the weighted probability is strictly above the threshold."""

    members: dict[str, Member]
    weights: Tensor
    threshold: float

    def on(self, device: torch.device) -> "Detector":
        members = {name: member.on(device) for name, member in self.members.items()}
        return Detector(members, self.weights.to(device), self.threshold)

    def score(self, x: Tensor) -> Tensor:
        return blend(member_outputs(self.members, x), self.weights)

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        return blend(member_bounds(self.members, low, high), self.weights)

    def alerts(self, x: Tensor) -> Tensor:
        return self.score(x) > self.threshold

    def pruned(self) -> "Detector":
        """The same detector without its members of zero weight."""
        kept = {name: member for (name, member), w in zip(self.members.items(), self.weights, strict=True) if w > 0}
        return Detector(kept, self.weights[self.weights > 0], self.threshold)


def train_forest(x: Tensor, is_attack: Tensor, seed: int) -> Trees:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(60, max_leaf_nodes=MAX_LEAVES, random_state=seed, n_jobs=torch.get_num_threads())
    return from_forest(forest.fit(x.numpy(), is_attack.numpy()), np.arange(x.shape[1]))


def bin_edges(values: np.ndarray) -> np.ndarray:
    """At most 254 midpoints between neighbouring values: half spread evenly over rows, half over distinct values."""
    distinct, counts = np.unique(values, return_counts=True)
    gaps = np.arange(len(distinct) - 1)
    if len(gaps) > 254:
        steps = np.arange(1, 128) / 128
        by_rows = np.searchsorted(counts.cumsum(), steps * len(values))
        gaps = np.unique(np.r_[by_rows, steps * len(gaps)].astype(int).clip(max=gaps[-1]))
    return (distinct[gaps].astype(float) + distinct[gaps + 1]) / 2


def train_boosting(
    x: Tensor,
    is_attack: Tensor,
    seed: int,
    *,
    weight: Tensor | None = None,
    columns: Sequence[int] | None = None,
    monotone: Sequence[int] | None = None,
) -> Trees:
    """columns: the features to use. monotone: for each, 1 if the score may only rise with it, -1 fall, 0 either."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    chosen = np.arange(x.shape[1]) if columns is None else np.array(columns)
    boosting = HistGradientBoostingClassifier(
        learning_rate=0.15, l2_regularization=1, early_stopping=False, monotonic_cst=monotone, random_state=seed
    )
    # Binned here, because scikit-learn's weighted binning takes longer than the boosting itself.
    edges = [bin_edges(x.numpy()[:, column]) for column in chosen]
    bins = np.stack(
        [np.searchsorted(cuts, x.numpy()[:, column]) for column, cuts in zip(chosen, edges, strict=True)], 1
    )
    boosting.fit(bins, is_attack.numpy(), sample_weight=None if weight is None else weight.numpy())
    return from_boosting(boosting, chosen, edges)


# The AAPO paper's three models: (features, is_attack, seed) -> Member.
PLAIN = {"forest": train_forest, "boosting": train_boosting, "perceptron": train_perceptron}
