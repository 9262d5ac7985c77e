"""Harris hawks optimization (Heidari et al. 2019). It drifts to the origin: test it on shifted functions."""

import torch

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem


def hho(problem: Problem, population: int = 30) -> Optimizer:
    """A generation is two asks: every hawk's move, then a Lévy dive for each diver whose move failed."""
    n = population
    x = problem.sample(n)
    fitness = yield Ask(x)
    rabbit, rabbit_fitness = op.best_of(x, fitness)
    while True:
        q, escape, r1, r2, r3, r4, r5, first_energy = problem.uniform(8, n, 1).unbind(1)
        energy = 2 * (2 * first_energy - 1) * (1 - problem.progress)
        jump, centre = 2 * (1 - r5), x.mean(1, keepdim=True)
        exploring, soft = energy.abs() >= 1, energy.abs() >= 0.5
        diving = ~exploring & (escape < 0.5)

        peer = op.take(x, problem.integers(n, n))
        by_peer = peer - r1 * (peer - 2 * r2 * x).abs()
        by_flock = rabbit - centre - r3 * (problem.lower + r4 * (problem.upper - problem.lower))
        soft_besiege = rabbit - x - energy * (jump * rabbit - x).abs()
        hard_besiege = rabbit - energy * (rabbit - x).abs()
        dive = rabbit - energy * (jump * rabbit - torch.where(soft, x, centre)).abs()
        attack = torch.where(diving, dive, torch.where(soft, soft_besiege, hard_besiege))
        moved = problem.clamp(torch.where(exploring, torch.where(q >= 0.5, by_peer, by_flock), attack))

        values = yield Ask(moved)
        failed = diving[..., 0] & (values >= fitness)
        x, fitness = op.replace_where(~failed, moved, values, x, fitness)

        zigzag = problem.clamp(dive + problem.uniform(n, problem.dim) * 0.01 * op.levy_steps(problem, n))
        values = yield Ask(zigzag, active=failed)
        x, fitness = op.replace_where(values < fitness, zigzag, values, x, fitness)
        rabbit, rabbit_fitness = op.best_of(torch.cat([rabbit, x], 1), torch.cat([rabbit_fitness, fitness], 1))
