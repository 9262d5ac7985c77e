"""Mutation, crossover, repair and selection, shared by the optimizers. Populations are (runs, n, dim)."""

import math

import torch
from torch import Tensor

from aegislib.search.problem import Problem

# Clerc and Kennedy's (2002) constriction, written as an inertia weight and a pull.
INERTIA, PULL = 0.7298, 1.49618


def take(x: Tensor, index: Tensor) -> Tensor:
    """Rows `index` (runs, k) of each run's `x` (runs, n, dim)."""
    runs, n, dim = x.shape
    flat = index + torch.arange(0, runs * n, n, device=x.device)[:, None]
    return x.reshape(-1, dim).index_select(0, flat.flatten()).view(runs, -1, dim)


def best_of(x: Tensor, fitness: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
    """The k best rows and their fitness, best first. Ties go to the earlier row."""
    order = fitness.argsort(dim=1, stable=True)[:, :k]
    return take(x, order), fitness.gather(1, order)


def partners(problem: Problem, n: int, pools: list[int | Tensor]) -> list[Tensor]:
    """For each of n targets, one index from each pool size, distinct from the target and each other."""
    index = torch.arange(n, device=problem.lower.device)
    taken: list[Tensor] = []
    chosen = []
    for pool in pools:
        for place, earlier in enumerate(taken):
            taken[place], index = torch.minimum(earlier, index), torch.maximum(earlier, index)
        taken.append(index)
        index = problem.integers(pool - len(taken), n)
        for earlier in taken:  # in ascending order, so stepping over each keeps the draw uniform
            index += index >= earlier
        chosen.append(index)
    return chosen


def rand_1(problem: Problem, x: Tensor, scale: Tensor | float) -> Tensor:
    """DE/rand/1: x_r1 + F (x_r2 - x_r3)."""
    n = x.shape[1]
    base, plus, minus = (take(x, index) for index in partners(problem, n, [n, n, n]))
    return base + scale * (plus - minus)


def crossing(problem: Problem, n: int, rate: Tensor | float) -> Tensor:
    """(runs, n, dim): each coordinate is 1 with probability `rate`, at least one in a row is, and the rest are 0."""
    return problem.coin(rate, n, problem.dim).scatter_(2, problem.integers(problem.dim, n, 1), 1).to(problem.lower)


def binomial_crossover(problem: Problem, x: Tensor, mutant: Tensor, rate: Tensor | float) -> Tensor:
    """Take each coordinate from `mutant` with probability `rate`, and always at least one."""
    # At weights of 0 and 1 lerp is exact, and unlike `where` it does not branch on a random mask.
    return torch.lerp(x, mutant, crossing(problem, x.shape[1], rate))


def midpoint_repair(problem: Problem, trial: Tensor, parent: Tensor) -> Tensor:
    """Move each coordinate that left the box to halfway between its parent and the bound it crossed.

    `trial` is overwritten.
    """
    inside = problem.clamp(trial)
    return inside.lerp_(parent, trial.ne_(inside).mul_(0.5))


def draw_scale_and_rate(problem: Problem, scale: Tensor, rate: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """F ~ Cauchy(scale, 0.1) given F > 0, cut at 1, and CR ~ Normal(rate, 0.1) cut to [0, 1]. Each (runs, n)."""
    angle = torch.lerp(torch.atan(-10 * scale), scale.new_full((), math.pi / 2), problem.uniform(n))
    return (scale + 0.1 * angle.tan()).clamp(1e-12, 1), (rate + 0.1 * problem.normal(n)).clamp(0, 1)


def improvement(before: Tensor, after: Tensor) -> Tensor:
    """How far each value fell. Zero where it rose, or where either is infinite and the size says nothing."""
    return (before - after).nan_to_num(0, 0, 0).clamp(0, torch.finfo(after.dtype).max / 1e6)


def weighted_mean(values: Tensor, weights: Tensor, otherwise: Tensor) -> Tensor:
    """Mean along each run, (runs, 1). With weights of w * values, this is the Lehmer mean."""
    total = weights.sum(1, keepdim=True)
    return torch.where(total > 0, (weights * values).sum(1, keepdim=True) / total, otherwise)


def replace_where(won: Tensor, trial: Tensor, values: Tensor, x: Tensor, fitness: Tensor) -> tuple[Tensor, Tensor]:
    """One-to-one selection: the next population and its fitness."""
    return torch.where(won[..., None], trial, x), torch.where(won, values, fitness)


def fly(problem: Problem, x: Tensor, velocity: Tensor, own_best: Tensor, leader: Tensor) -> tuple[Tensor, Tensor]:
    """One particle-swarm step: new positions and velocities. A particle stops at a wall."""
    own, social = problem.uniform(*x.shape[1:]), problem.uniform(*x.shape[1:])
    velocity = INERTIA * velocity + PULL * (own * (own_best - x) + social * (leader - x))
    moved = problem.clamp(x + velocity)
    return moved, velocity * (moved == x + velocity)


def levy_steps(problem: Problem, n: int, alpha: float = 1.5) -> Tensor:
    """Heavy-tailed steps of index `alpha` by Mantegna's (1994) method, (runs, n, dim)."""
    spread = math.gamma(1 + alpha) * math.sin(math.pi * alpha / 2)
    spread /= math.gamma((1 + alpha) / 2) * alpha * 2 ** ((alpha - 1) / 2)
    divisor = problem.normal(n, problem.dim).abs().clamp_min(1e-30)
    return problem.normal(n, problem.dim) * (spread / divisor) ** (1 / alpha)
