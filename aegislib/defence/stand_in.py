"""Under the box, trees have no gradient. A network learns to imitate the detector, and PGD attacks that."""

import torch
from torch import Tensor

from aegislib.attacks.batching import batches
from aegislib.attacks.pgd import Ball, climb, random_start
from aegislib.attacks.threats import Box
from aegislib.models.ensemble import Detector
from aegislib.models.perceptron import train_perceptron

TRAINING_POINTS = 40_000


def stand_in_hints(detector: Detector, box: Box, rows: Tensor, seed: int, restarts: int = 3) -> Tensor:
    """Moves for `worst_moves` to try first, (n, restarts, dim). The true detector judges them."""
    generator = torch.Generator(rows.device).manual_seed(seed)
    moves = box.random_moves(rows, -(-TRAINING_POINTS // len(rows)), generator)
    nearby = torch.cat([box.schema.features(rows), box.apply(rows, moves).flatten(0, 1)])
    imitator = train_perceptron(nearby, detector.score(nearby), seed)

    def attack(some: Tensor) -> Tensor:
        def logits(unit: Tensor) -> Tensor:
            attack_logit = imitator(box.apply(some, unit[:, None])[:, 0])
            return torch.stack([torch.zeros_like(attack_logit), attack_logit], 1)

        rest = some.new_full((len(some), box.dim), box.rest)
        y, offsets = torch.ones_like(some[:, 0], dtype=torch.long), some.new_zeros(len(some), 2)
        starts = (random_start(rest, generator) for _ in range(restarts))
        return torch.stack([climb(logits, rest, y, offsets, Ball(0.5), steps=20, start=s)[0] for s in starts], 1)

    return torch.cat([attack(rows[batch]) for batch in batches(rows)])
