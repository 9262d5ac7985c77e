"""Grey wolf optimizer (Mirjalili, Mirjalili and Lewis 2014). It drifts to the origin: test it on shifted functions."""

import torch

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem


def gwo(problem: Problem, population: int = 30) -> Optimizer:
    x = problem.sample(population)
    leaders, leading = op.best_of(x, (yield Ask(x)), 3)  # alpha, beta, delta: the best three so far
    while True:
        reach = 2 * (1 - problem.progress[..., None])  # the paper's a
        stride = reach * (2 * problem.uniform(3, population, problem.dim) - 1)  # A
        emphasis = 2 * problem.uniform(3, population, problem.dim)  # C
        prey = leaders[:, :, None]
        x = problem.clamp((prey - stride * (emphasis * prey - x[:, None]).abs()).mean(1))
        values = yield Ask(x)
        leaders, leading = op.best_of(torch.cat([leaders, x], 1), torch.cat([leading, values], 1), 3)
