"""SHADE (Tanabe and Fukunaga 2013) and L-SHADE (2014): F and CR are drawn from a memory of successes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aegislib.search import operators as op
from aegislib.search.pbest import Pool, pbest_trials, select, shrunk
from aegislib.search.problem import Ask, Optimizer, Problem

TERMINAL = -1.0  # ten deviations below zero, so a slot that holds it always draws CR = 0
SMALLEST_POPULATION = 4


@dataclass
class Memory:
    """scale, rate: (runs, slots). position: (runs, 1), the next slot to write."""

    scale: Tensor
    rate: Tensor
    position: Tensor

    @classmethod
    def fresh(cls, problem: Problem, slots: int) -> Memory:
        half = problem.empty(slots).fill_(0.5)
        return cls(half, half, torch.zeros_like(half[:, :1], dtype=torch.long))

    def draw(self, problem: Problem, n: int) -> tuple[Tensor, Tensor]:
        slot = problem.integers(self.scale.shape[1], n)
        return op.draw_scale_and_rate(problem, self.scale.gather(1, slot), self.rate.gather(1, slot), n)

    def record(self, scale: Tensor, rate: Tensor, gain: Tensor, *, lehmer_rate: bool) -> None:
        """Write the gain-weighted means into the next slot, in runs where anything improved."""
        old_scale, old_rate = self.scale.gather(1, self.position), self.rate.gather(1, self.position)
        improved = (gain > 0).any(1, keepdim=True)
        if lehmer_rate:
            new_rate = op.weighted_mean(rate, gain * rate, old_rate.new_full((), TERMINAL))
            new_rate = torch.where(improved & (old_rate != TERMINAL), new_rate, old_rate)
        else:
            new_rate = op.weighted_mean(rate, gain, old_rate)
        self.scale = self.scale.scatter(1, self.position, op.weighted_mean(scale, gain * scale, old_scale))
        self.rate = self.rate.scatter(1, self.position, new_rate)
        self.position = (self.position + improved) % self.scale.shape[1]

    def notes(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "rate": self.rate}


def shade(problem: Problem, population: int = 100) -> Optimizer:
    """Memory and archive are the size of the population; each trial draws its p from [2/N, 0.2]."""
    n = population
    x = problem.sample(n)
    pool, memory = Pool.of(x, (yield Ask(x)), n), Memory.fresh(problem, n)
    while True:
        scale, rate = memory.draw(problem, n)
        elite = (2 + problem.uniform(n) * max(0.2 * n - 2, 0)).round().long()
        trial = pbest_trials(problem, pool, scale, rate, elite)
        values = yield Ask(trial, notes=pool.notes() | memory.notes())
        memory.record(scale, rate, op.improvement(pool.fitness, values), lehmer_rate=False)
        select(problem, pool, trial, values, values <= pool.fitness)


def lshade(
    problem: Problem,
    population: int | None = None,
    *,
    slots: int = 6,
    greed: float = 0.11,
    archive_ratio: float = 2.6,
) -> Optimizer:
    """The population shrinks linearly in evaluations, from `population` (default 18 dim) to 4."""
    first = spent = population or 18 * problem.dim
    x = problem.sample(first)
    pool, memory = Pool.of(x, (yield Ask(x)), max(1, round(archive_ratio * first))), Memory.fresh(problem, slots)
    while True:
        scale, rate = memory.draw(problem, pool.size)
        trial = pbest_trials(problem, pool, scale, rate, max(2, round(greed * pool.size)))
        values = yield Ask(trial, notes=pool.notes() | memory.notes())
        memory.record(scale, rate, op.improvement(pool.fitness, values), lehmer_rate=True)
        spent += pool.size
        size = round(first + (SMALLEST_POPULATION - first) * min(1, spent / problem.evaluations))
        select(problem, pool, trial, values, values <= pool.fitness)
        if size < pool.size:
            pool = shrunk(problem, pool, size, max(1, round(archive_ratio * size)))
