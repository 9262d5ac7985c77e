"""Choosing an ensemble's weights against a bank of its members' outputs on attacked validation rows."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.cap import capped_threshold
from aegislib.detectors.ensemble import Ensemble, Member, blend, member_outputs
from aegislib.devices import best_device
from aegislib.flows.dataset import Dataset
from aegislib.policy.measures import FULL_FAMILY
from aegislib.search.cutting_plane import cutting_plane
from aegislib.search.driver import minimize
from aegislib.threats.attack import Score, worst_moves
from aegislib.threats.threat import Threat

QUERIES, ROUNDS = 32, 5


@dataclass
class FlowBank:
    """The members' outputs, each (rows, members), so that any weights are scored without running a model.

    attacked: on the attack rows, unedited and then after each attack so far.
    benign: on benign flows that the members did not train on, whose blocks are `blocks`.
    importance: (attack rows,), summing to one; half pools the flows and half averages the families.

    The tensors are on the GPU if there is one. The members, and the detectors made of them, stay where they were.
    """

    members: dict[str, Member]
    threat: Threat
    rows: Tensor
    importance: Tensor
    attacked: list[Tensor]
    benign: Tensor
    blocks: np.ndarray
    max_fpr: float
    seed: int

    @classmethod
    def build(
        cls,
        members: dict[str, Member],
        threat: Threat,
        attacks: Dataset,
        benign: Tensor,
        blocks: np.ndarray,
        max_fpr: float,
        seed: int,
    ) -> FlowBank:
        """Start with each member's own worst case on the distinct rows `attacks`."""
        device, weight = best_device(), attacks.about["weight"]
        rows, averaged = (
            attacks.rows.to(device),
            weight / weight.groupby(attacks.about["family"]).transform("sum").clip(FULL_FAMILY),
        )
        importance = torch.tensor(np.mean([weight / weight.sum(), averaged / averaged.sum()], 0), device=device)
        clean = member_outputs(members, threat.schema.features(rows))
        bank = cls(members, threat, rows, importance, [clean], benign.to(device), blocks, max_fpr, seed)
        for member in members.values():
            bank.add(member.on(device).probability)
        return bank

    def add(self, score: Score) -> None:
        seed = self.seed + 100 + len(self.attacked)
        _, moves = worst_moves(score, self.threat, self.rows, queries=QUERIES, seed=seed)
        self.attacked.append(member_outputs(self.members, self.threat.apply(self.rows, moves[:, None])[:, 0]))

    def benign_scores(self, weights: Tensor) -> np.ndarray:
        return blend(self.benign.cpu(), weights.cpu()).numpy()

    def detector(self, weights: Tensor) -> Ensemble:
        """With the threshold that keeps the false-positive cap."""
        threshold = capped_threshold(self.benign_scores(weights), self.blocks, self.max_fpr)
        return Ensemble(self.members, weights.cpu(), float(threshold))

    def evenly_weighted(self) -> Ensemble:
        return self.detector(torch.full((len(self.members),), 1 / len(self.members), dtype=torch.float64))

    @cached_property
    def _allowed(self) -> int:
        even = self.evenly_weighted()
        return int((self.benign_scores(even.weights) > even.threshold).sum())

    def threshold(self, weights: Tensor) -> Tensor:
        """weights (..., members) -> (..., 1). For the search: as many benign flows pass it as with even weights."""
        return blend(self.benign, weights).topk(self._allowed + 1).values[..., -1:]

    def worst(self, weights: Tensor) -> Tensor:
        """(..., attack rows): each row's lowest score in the bank."""
        return reduce(torch.minimum, (blend(outputs, weights) for outputs in self.attacked))

    def recall(self, scores: Tensor, threshold: Tensor) -> Tensor:
        return ((scores > threshold) * self.importance).sum(-1)

    def missed(self, weights: Tensor) -> Tensor:
        """The AAPO paper's aim: weights (..., members) -> the worst-case miss rate under the cap."""
        return 1 - self.recall(self.worst(weights), self.threshold(weights))

    def challenge(self, detector: Ensemble) -> int:
        """Attack `detector` afresh and bank the result. Returns how many rows newly fell."""
        detector = detector.on(self.rows.device)
        stood = self.worst(detector.weights) > detector.threshold
        self.add(detector.pruned().score)
        return int((stood & (self.worst(detector.weights) <= detector.threshold)).sum())


def tune_weights(bank: FlowBank) -> tuple[Ensemble, list[int]]:
    """The cutting-plane loop over the simplex. Returns the detector, and the rows that newly fell in each round."""
    count = len(bank.members)
    starts = [*torch.eye(count, dtype=torch.float64), bank.evenly_weighted().weights]

    def solve() -> Ensemble:
        result = minimize(
            bank.missed,
            bank.rows.new_zeros(count),
            bank.rows.new_ones(count),
            method="aapo",
            evaluations=900,
            runs=2,
            seed=bank.seed + len(starts),
            simplex=count,
            start=torch.stack(starts).clamp(0, 1),
        )
        starts.append(result.x[result.fun.argmin()].cpu())
        return bank.detector(starts[-1])

    return cutting_plane(solve, bank.challenge, ROUNDS)
