"""The AAPO paper's own scoring: a fresh PGD for every candidate, on a fresh batch every generation."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.images.ball import Ball
from aegislib.images.batching import batches
from aegislib.images.models import Model, evaluating
from aegislib.images.pgd import ascend, random_start


@dataclass
class PerCandidateLoss:
    """An objective for `minimize`: thresholds (runs, n, classes) -> attacked cross-entropy (runs, n).

    Each call draws one batch and one set of random starts a run, which all of that run's candidates share.
    aggregate: "mean" over restarts, as in the paper, or "worst" restart for each input.
    warm: start the first restart where the last attack on that input ended, and not at random.
    sample_steps: the gradient steps taken so far, counted per input.
    """

    model: Model
    x: Tensor
    y: Tensor
    eps: float
    batch: int = 64
    restarts: int = 10
    steps: int = 100
    aggregate: str = "mean"
    warm: bool = False
    seed: int = 0
    sample_steps: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.aggregate not in ("mean", "worst"):
            raise InputError(f"aggregate must be mean or worst, not {self.aggregate!r}")
        self._generator = torch.Generator(self.x.device).manual_seed(self.seed)
        self._last: Tensor | None = None  # (runs, inputs, ...), as places within the ball

    def __call__(self, thresholds: Tensor) -> Tensor:
        runs, n, _ = thresholds.shape
        device, steps = self.x.device, self.steps if self.eps else 0
        drawn = torch.rand(runs, len(self.x), generator=self._generator, device=device).argsort(1)[:, : self.batch]
        starts = torch.stack([random_start(self.x[drawn], self._generator) for _ in range(self.restarts)], 2)
        if self.warm:
            if self._last is None:
                self._last = random_start(self.x.expand(runs, *self.x.shape), self._generator)
            starts[:, :, 0] = self._last[torch.arange(runs, device=device)[:, None], drawn]
        shape = (runs, n, drawn.shape[1], self.restarts)
        attacks = torch.arange(torch.Size(shape).numel(), device=device)
        losses = []
        with evaluating(self.model):
            for part in batches(self.x, len(attacks), self.model):
                run, candidate, row, restart = torch.unravel_index(attacks[part], shape)
                x, y, offsets = self.x[drawn[run, row]], self.y[drawn[run, row]], -thresholds[run, candidate]
                start = starts[run, row, restart]
                found, logits, _ = ascend(self.model, x, y, offsets, Ball(self.eps), steps=steps, start=start)
                if self._last is not None:
                    first, (low, high) = (candidate == 0) & (restart == 0), Ball(self.eps).around(x)
                    self._last[run[first], drawn[run, row][first]] = ((found - low) / (high - low)).nan_to_num()[first]
                losses.append(torch.nn.functional.cross_entropy(logits + offsets, y, reduction="none"))
        self.sample_steps += len(attacks) * steps
        loss = torch.cat(losses).view(shape)
        return (loss.mean(3) if self.aggregate == "mean" else loss.amax(3)).mean(2)
