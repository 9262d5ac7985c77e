"""Choosing an ensemble's weights against a bank of its members' outputs on attacked validation rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aegislib.attacks.bank import cutting_plane
from aegislib.attacks.table_search import Score, worst_moves
from aegislib.attacks.threats import Threat
from aegislib.defence.cap import capped_threshold
from aegislib.defence.rows import Labelled
from aegislib.devices import best_device
from aegislib.models.ensemble import Detector, Member, blend, member_bounds, member_outputs, sharpened
from aegislib.search.driver import minimize

QUERIES, ROUNDS = 32, 5
FULL_FAMILY = 20  # smaller families count for less in the average, in proportion
CLEAN_SHARE = 0.2  # of the aim, so that a few proofs are not bought with most of the recall on unedited attacks
EDITED_BENIGN_COST = 0.25  # points of recall that one point of alerts on edited benign flows is worth


@dataclass
class FlowBank:
    """The members' outputs, each (rows, members), so that any weights are scored without running a model.

    attacked: on the attack rows, unedited and then after each attack so far. bounds: their proved lower bounds.
    benign: on calibration rows that the members did not train on. edited_benign: after aimless edits.
    importance: (attack rows,), summing to one; half pools the rows and half averages the families.

    The tensors are on the GPU if there is one. The members, and the detectors made of them, stay where they were.
    """

    members: dict[str, Member]
    threat: Threat
    rows: Tensor
    importance: Tensor
    attacked: list[Tensor]
    bounds: Tensor
    benign: Tensor
    edited_benign: Tensor
    max_fpr: float
    seed: int

    @classmethod
    def build(
        cls, members: dict[str, Member], threat: Threat, data: Labelled, benign: Tensor, max_fpr: float, seed: int
    ) -> "FlowBank":
        """Start with each member's own worst case on the validation rows `data`."""
        attacks, device = data.attacks, best_device()
        rows, harmless = attacks.rows.to(device), data.benign.rows.to(device)
        family, pooled = attacks.about["family"], attacks.about["weight"].to_numpy()
        averaged = 1 / family.map(family.value_counts()).to_numpy().clip(FULL_FAMILY)
        importance = torch.tensor(np.mean([pooled / pooled.sum(), averaged / averaged.sum()], 0), device=device)
        limits = threat.limits(rows)
        moves = threat.random_moves(harmless, 2, torch.Generator().manual_seed(seed))
        bank = cls(
            members,
            threat,
            rows,
            importance,
            [member_outputs(members, threat.schema.features(rows))],
            member_bounds(members, *threat.bound(rows, 0 * limits, limits)),
            benign.to(device),
            member_outputs(members, threat.apply(harmless, moves).flatten(0, 1)),
            max_fpr,
            seed,
        )
        for member in members.values():
            bank.add(member.on(device).probability)
        return bank

    def _with(self, members: dict[str, Member], convert: Callable[[Tensor], Tensor]) -> "FlowBank":
        tables: dict[str, Any] = {name: convert(getattr(self, name)) for name in ("bounds", "benign", "edited_benign")}
        return replace(self, members=members, attacked=[convert(each) for each in self.attacked], **tables)

    def only(self, names: list[str]) -> "FlowBank":
        kept = [list(self.members).index(name) for name in names]
        return self._with({name: self.members[name] for name in names}, lambda outputs: outputs[:, kept])

    def sharpened(self) -> "FlowBank":
        return self._with(*sharpened(self.members, self.benign, self.max_fpr))

    def add(self, score: Score) -> None:
        seed = self.seed + 100 + len(self.attacked)
        _, moves = worst_moves(score, self.threat, self.rows, queries=QUERIES, seed=seed)
        self.attacked.append(member_outputs(self.members, self.threat.apply(self.rows, moves[:, None])[:, 0]))

    def threshold(self, weights: Tensor) -> Tensor:
        """weights (..., members) -> (..., 1), the lowest threshold that keeps the false-positive cap."""
        return capped_threshold(blend(self.benign, weights), self.max_fpr)[..., None]

    def worst(self, weights: Tensor) -> Tensor:
        """(..., attack rows): each row's lowest score in the bank."""
        return reduce(torch.minimum, (blend(outputs, weights) for outputs in self.attacked))

    def recall(self, scores: Tensor, threshold: Tensor) -> Tensor:
        return ((scores > threshold) * self.importance).sum(-1)

    def edited_benign_rate(self, weights: Tensor, threshold: Tensor) -> Tensor:
        return (blend(self.edited_benign, weights) > threshold).double().mean(-1)

    def detector(self, weights: Tensor) -> Detector:
        return Detector(self.members, weights.cpu(), float(self.threshold(weights.to(self.rows.device))))

    def evenly_weighted(self) -> Detector:
        return self.detector(torch.full((len(self.members),), 1 / len(self.members), dtype=torch.float64))

    def challenge(self, detector: Detector) -> int:
        """Attack `detector` afresh and bank the result. Returns how many rows newly fell."""
        detector = detector.on(self.rows.device)
        stood = self.worst(detector.weights) > detector.threshold
        self.add(detector.pruned().score)
        return int((stood & (self.worst(detector.weights) <= detector.threshold)).sum())


def missed_attacks(bank: FlowBank) -> Callable[[Tensor], Tensor]:
    """The papers' aim: weights (..., members) -> the worst-case miss rate at the capped threshold."""
    return lambda weights: 1 - bank.recall(bank.worst(weights), bank.threshold(weights))


def missed_or_unproved(bank: FlowBank, edited_benign_limit: float) -> Callable[[Tensor], Tensor]:
    """Our aim: worst-case and proved misses count alike, and clean ones half as much.

    Alerts on edited benign flows are a cost. Past `edited_benign_limit`, each point of them costs two of recall.
    """

    def objective(weights: Tensor) -> Tensor:
        threshold = bank.threshold(weights)
        recall = bank.recall(bank.worst(weights), threshold) + bank.recall(blend(bank.bounds, weights), threshold)
        recall = torch.lerp(recall / 2, bank.recall(blend(bank.attacked[0], weights), threshold), CLEAN_SHARE)
        noise = bank.edited_benign_rate(weights, threshold)
        # A member has to earn its place by a tenth of a point, since each one slows scoring and proof.
        clutter = 1e-3 * (weights > 0).sum(-1)
        return 1 - recall + EDITED_BENIGN_COST * noise + 2 * (noise - edited_benign_limit).clamp(min=0) + clutter

    return objective


def tune_weights(
    bank: FlowBank, objective: Callable[[Tensor], Tensor], method: str = "aapo"
) -> tuple[Detector, list[int]]:
    """The cutting-plane loop over the simplex. Returns the detector, and the rows that newly fell in each round."""
    count = len(bank.members)
    starts = [*torch.eye(count, dtype=torch.float64), bank.evenly_weighted().weights]

    def solve() -> Detector:
        result = minimize(
            objective,
            bank.rows.new_zeros(count),
            bank.rows.new_ones(count),
            method=method,
            evaluations=900,
            runs=2,
            seed=bank.seed + len(starts),
            simplex=count,
            start=torch.stack(starts).clamp(0, 1),
        )
        starts.append(result.x[result.fun.argmin()].cpu())
        return bank.detector(starts[-1])

    detector, fallen = cutting_plane(solve, bank.challenge, ROUNDS)
    return detector.pruned(), fallen
