"""The bank for class thresholds: each input's worst margin towards every other class.

A prediction argmax(z - t) is safe exactly when every worst z_c - z_y is under t_c - t_y. Those margins do not
depend on t, so one table scores any number of candidates.
"""

import math

import torch
from torch import Tensor

from aegislib.images.ball import Ball
from aegislib.images.batching import batches
from aegislib.images.models import Model, evaluating
from aegislib.images.pgd import Attacker, aimed_at, random_start, refuse_masked

PILOT = 128  # margins


def class_margins(logits: Tensor, y: Tensor) -> Tensor:
    """z_c - z_y, (n, classes); -inf for the true class, and +inf where a logit is NaN."""
    margins = logits - logits.gather(1, y[:, None])
    return margins.masked_fill(margins.isnan(), math.inf).scatter(1, y[:, None], -math.inf)


def shortfall(margins: Tensor, y: Tensor, thresholds: Tensor) -> Tensor:
    """The worst margin under each candidate: thresholds (..., classes) -> (..., n). Negative is safe."""
    worst = margins[:, 0] - thresholds[..., :1]
    for rival in range(1, margins.shape[1]):  # class by class, which keeps the work in cache
        torch.maximum(worst, margins[:, rival] - thresholds[..., rival, None], out=worst)
    return worst + thresholds.index_select(-1, y)


def share_safe(margins: Tensor, y: Tensor, thresholds: Tensor) -> Tensor:
    """Accuracy on a table of margins: thresholds (..., classes) -> (...)."""
    return (shortfall(margins, y, thresholds) < 0).sum(-1) / len(y)


class MarginBank:
    """clean, worst: (n, classes). Every entry of `worst` was reached by a real input in the ball."""

    def __init__(self, model: Model, x: Tensor, y: Tensor, ball: Ball, seed: int = 0) -> None:
        self.model, self.x, self.y, self.ball = model, x.detach(), y.long(), ball
        with evaluating(model):
            self._attacker = Attacker(model, self.x, self.y, ball)
        self.clean = class_margins(self._attacker.target.clean, self.y)
        self.worst = self.clean.clone()
        self.sample_steps = 0
        self._has_gradient = torch.zeros_like(self.y, dtype=torch.bool)
        self._steps = torch.zeros_like(self.worst, dtype=torch.long)  # of the longest attack aimed at each margin
        self._gains: dict[int, Tensor] = {}  # what the challenges of each length added to their margins
        self._generator = torch.Generator(x.device).manual_seed(seed)

    def fill(self, steps: int) -> MarginBank:
        """Attack every input towards every other class."""
        rows, targets = (self.clean > -math.inf).nonzero().unbind(1)
        self._attack(rows, targets, steps)
        refuse_masked(~self._has_gradient & (self.worst.amax(1) < 0) & (self.ball.eps > 0))
        return self

    def challenge(self, thresholds: Tensor, steps: int) -> int:
        """Attack harder the margins that could decide a verdict under `thresholds`. Returns how many inputs fell.

        Those are the margins of safe inputs that lie closer to an error than the most that an attack of `steps`
        has yet added to any margin. The closest go first, to find out how much that is. None is attacked twice alike.
        """
        stood = safe = shortfall(self.worst, self.y, thresholds) < 0
        while True:
            room = thresholds - thresholds[self.y, None] - self.worst
            room = room.masked_fill(~safe[:, None] | (self._steps >= steps), math.inf)
            gains = self._gains.get(steps)
            reach = room.flatten().kthvalue(min(PILOT, room.numel())).values if gains is None else gains.max()
            rows, targets = ((room <= reach) & room.isfinite()).nonzero().unbind(1)
            if not len(rows):
                return int((stood & ~safe).sum())
            before = self.worst[rows, targets]
            self._attack(rows, targets, steps)
            gained = (self.worst[rows, targets] - before).nan_to_num(0, 0, 0)
            self._gains[steps] = gained if gains is None else torch.cat([gains, gained])
            safe = shortfall(self.worst, self.y, thresholds) < 0

    def expected(self) -> Tensor:
        """`worst`, plus the mean gain of each longer attack that a margin has not had yet.

        Tuned on `worst` itself, thresholds would drift to wherever the attack has been lightest.
        """
        return self.worst + sum(gains.mean() * (self._steps < steps) for steps, gains in self._gains.items())

    def _attack(self, rows: Tensor, targets: Tensor, steps: int) -> None:
        with evaluating(self.model):
            for batch in batches(self.x, len(rows), self._attacker.target):
                x, y = self.x[rows[batch]], self.y[rows[batch]]
                offsets, start = aimed_at(targets[batch], y, self.clean.shape[1]), random_start(x, self._generator)
                _, logits, has_gradient = self._attacker.ascend(x, y, offsets, steps=steps, start=start)
                found = class_margins(logits, y).to(self.worst)
                self.worst.scatter_reduce_(0, rows[batch, None].expand_as(found), found, "amax")
                self._has_gradient.index_put_((rows[batch],), has_gradient, accumulate=True)
        self._steps[rows, targets] = steps
        self.sample_steps += len(rows) * steps
