"""A weighted average of members' attack probabilities: the AAPO paper's detector, or one over a user's own models."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.boosting import Binned
from aegislib.detectors.detector import numbered, part_of
from aegislib.detectors.families import FamilyNetwork
from aegislib.detectors.perceptron import Perceptron, train_perceptron
from aegislib.detectors.trees import MAX_LEAVES, Trees, from_forest
from aegislib.errors import InputError

EXPLAINED_AT_ONCE = 512
BOOSTING = {"learning_rate": 0.15, "l2_regularization": 1}
RESTORERS: dict[str, Callable[[dict[str, Tensor]], Member]] = {
    "logit trees": lambda tensors: Trees(tensors, logistic=True),
    "probability trees": lambda tensors: Trees(tensors, logistic=False),
    "perceptron": Perceptron.of,
    "family network": FamilyNetwork.of,
}


class Member(Protocol):
    def on(self, device: torch.device) -> Member:
        """Itself if it can score rows on `device`, or else a copy that can."""

    def probability(self, x: Tensor) -> Tensor:
        """(n, features) -> (n,), float32 in [0, 1]."""

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        """A proved lower bound on `probability` for every row between `low` and `high`."""

    def stored(self) -> tuple[str | None, dict[str, Tensor]]:
        """Its key in RESTORERS, or None if it is not saved, and its tensors."""


def blend(outputs: Tensor, weights: Tensor) -> Tensor:
    """outputs (n, members), weights (..., members) -> (..., n), in float64.

    Members are added one at a time, so that tuning, calibration and scoring round alike.
    """
    return sum(weights[..., k, None].double() * outputs[:, k].double() for k in range(outputs.shape[1]))  # type: ignore[return-value]


def member_outputs(members: dict[str, Member], x: Tensor) -> Tensor:
    return torch.stack([member.on(x.device).probability(x) for member in members.values()], 1)


@dataclass(frozen=True)
class Ensemble:
    """powers: those that some members' probabilities are raised to first, in policies of format 1."""

    members: dict[str, Member]
    weights: Tensor
    threshold: float
    powers: dict[str, float] = field(default_factory=dict)
    kind: ClassVar[str] = "ensemble"

    @property
    def parts(self) -> dict[str, float]:
        return dict(zip(self.members, self.weights.tolist(), strict=True))

    def _blended(self, outputs: list[Tensor]) -> Tensor:
        pairs = zip(self.members, outputs, strict=True)
        raised = [each.double().pow(self.powers[name]).float() if name in self.powers else each for name, each in pairs]
        return blend(torch.stack(raised, 1), self.weights)

    def score(self, x: Tensor) -> Tensor:
        return self._blended([member.probability(x) for member in self.members.values()])

    def explained(self, x: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
        """A feature's credit is how far the score falls when it alone takes its usual value."""
        scores, swapped = self.score(x), torch.eye(x.shape[1], dtype=torch.bool)
        above = scores > self.threshold
        parts = x[above].split(EXPLAINED_AT_ONCE)
        without = torch.cat([self.score(torch.where(swapped, usual, part[:, None]).flatten(0, 1)) for part in parts])
        return scores, scores[above, None] - without.view(-1, x.shape[1])

    def proves(self, low: Tensor, high: Tensor) -> Tensor:
        return self._blended([member.lowest(low, high) for member in self.members.values()]) > self.threshold

    def on(self, device: torch.device) -> Self:
        members = {name: member.on(device) for name, member in self.members.items()}
        return replace(self, members=members, weights=self.weights.to(device))

    def at(self, threshold: float) -> Self:
        return replace(self, threshold=threshold)

    def pruned(self) -> Self:
        """The same detector without its members of zero weight."""
        kept = {name: self.members[name] for name, weight in self.parts.items() if weight > 0}
        return replace(self, members=kept, weights=self.weights[self.weights > 0])

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        kinds, tensors = zip(*(member.stored() for member in self.members.values()), strict=True)
        members = [
            {"name": name, "kind": kind, "power": self.powers.get(name), "weight": weight}
            for (name, weight), kind in zip(self.parts.items(), kinds, strict=True)
        ]
        return {"members": members, "threshold": self.threshold}, numbered(list(tensors))

    @classmethod
    def restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], supplied: dict[str, Any]) -> Self:
        members, listed = {}, settings["members"]
        for k, (name, kind) in enumerate((each["name"], each["kind"]) for each in listed):
            if kind not in RESTORERS and name not in supplied:
                raise InputError(
                    f"the policy was tuned over your own {name!r}: open it with load_policy(folder, models=...)"
                )
            members[name] = RESTORERS[kind](part_of(tensors, k)) if kind in RESTORERS else supplied[name]
        weights = torch.tensor([each["weight"] for each in listed], dtype=torch.float64)
        powers = {each["name"]: each["power"] for each in listed if each["power"] is not None}
        return cls(members, weights, settings["threshold"], powers)


def paper_members(x: Tensor, is_attack: np.ndarray, seed: int) -> dict[str, Member]:
    """The AAPO paper's three models, fitted."""
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(60, max_leaf_nodes=MAX_LEAVES, random_state=seed, n_jobs=torch.get_num_threads())
    return {
        "forest": from_forest(forest.fit(x.numpy(), is_attack), np.arange(x.shape[1])),
        "boosting": Binned.points(x).fit(is_attack, np.ones(len(x)), seed, **BOOSTING),
        "perceptron": train_perceptron(x, torch.tensor(is_attack), seed),
    }
