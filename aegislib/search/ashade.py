"""Archived SHADE, Eqs. (1) to (3) of the BRC-ASHADE-RF paper.

Despite the name it is not SHADE: the archive holds winners, which attract the mutants, and there is no memory.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem

EVICTED_BELOW = 0.01  # share of the credit that an entry came in with


@dataclass
class CreditArchive:
    """Winning trials, richest first. x: (runs, slots, dim). credit, floor: (runs, slots); no credit is empty."""

    x: Tensor
    credit: Tensor
    floor: Tensor

    @classmethod
    def empty(cls, problem: Problem, slots: int) -> CreditArchive:
        nothing = problem.empty(slots).zero_()
        return cls(problem.empty(slots, problem.dim).zero_(), nothing, nothing)

    @property
    def count(self) -> Tensor:
        return (self.credit > 0).sum(1, keepdim=True)

    def tournament(self, problem: Problem, n: int) -> Tensor:
        """For each of n mutants, the slot of the richer of two random entries."""
        return problem.integers(self.count[..., None], n, 2).amin(2)

    def absorb(self, trial: Tensor, gain: Tensor, guide: Tensor) -> None:
        """Pay each guide the gain of its trial, then let winners in over the poorest entries."""
        earned = self.credit.scatter_add(1, guide, gain) * (self.credit > 0)
        credit = torch.cat([earned, gain], 1)
        newcomers_first = torch.cat([earned / earned.amax(1, keepdim=True).clamp_min(1e-30), 2 * (gain > 0)], 1)
        kept = newcomers_first.topk(earned.shape[1]).indices
        self.credit, order = credit.gather(1, kept).sort(dim=1, descending=True, stable=True)
        kept = kept.gather(1, order)
        self.x = op.take(torch.cat([self.x, trial], 1), kept)
        self.floor = torch.cat([self.floor, EVICTED_BELOW * gain], 1).gather(1, kept)

    def decay(self, factor: float) -> None:
        credit = self.credit * factor
        self.credit, order = (credit * (credit >= self.floor)).sort(dim=1, descending=True, stable=True)
        self.x, self.floor = op.take(self.x, order), self.floor.gather(1, order)


def guided_trials(
    problem: Problem, x: Tensor, archive: CreditArchive, scale: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Eq. (1), crossover and repair: the trials, and the archive slot that guided each."""
    guide = archive.tournament(problem, x.shape[1])
    pull = (op.take(archive.x, guide) - x) * (archive.count > 0)[..., None]
    mutant = op.rand_1(problem, x, scale[..., None]) + scale[..., None] * pull
    return op.midpoint_repair(problem, op.binomial_crossover(problem, x, mutant, rate[..., None]), x), guide


def ashade(problem: Problem, population: int = 50, *, decay: float = 0.95) -> Optimizer:
    """`decay` is the paper's η."""
    x = problem.sample(population)
    fitness = yield Ask(x)
    archive = CreditArchive.empty(problem, population)
    mean_scale = mean_rate = problem.empty(1).fill_(0.5)
    while True:
        scale, rate = op.draw_scale_and_rate(problem, mean_scale, mean_rate, population)  # Eq. (2)
        trial, guide = guided_trials(problem, x, archive, scale, rate)
        notes = {"archive": archive.x, "credit": archive.credit, "scale": mean_scale, "rate": mean_rate}
        values = yield Ask(trial, notes=notes)
        gain = op.improvement(fitness, values)
        mean_scale = op.weighted_mean(scale, gain * scale, mean_scale)  # Eq. (3)
        mean_rate = op.weighted_mean(rate, gain, mean_rate)
        archive.absorb(trial, gain, guide)
        archive.decay(decay)
        x, fitness = op.replace_where(values <= fitness, trial, values, x, fitness)
