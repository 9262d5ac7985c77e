"""A real-coded genetic algorithm with Deb's operators and settings, keeping the best of parents and children."""

import torch
from torch import Tensor

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem


def simulated_binary_crossover(problem: Problem, mother: Tensor, father: Tensor, rate: float, index: float) -> Tensor:
    """One child a pair (Deb and Agrawal 1995). A pair crosses with probability `rate`, in half its genes."""
    _, n, dim = mother.shape
    u = problem.uniform(n, dim)
    spread = torch.where(u <= 0.5, 2 * u, 0.5 / (1 - u)) ** (1 / (index + 1))
    side = 2 * problem.integers(2, n, dim) - 1
    crossed = (problem.uniform(n, 1) < rate) & (problem.uniform(n, dim) < 0.5)
    return torch.where(crossed, (mother + father + side * spread * (mother - father)) / 2, mother)


def polynomial_mutation(problem: Problem, x: Tensor, index: float) -> Tensor:
    """Perturb one gene in `dim`, on average (Deb and Goyal 1996)."""
    _, n, dim = x.shape
    u = 2 * problem.uniform(n, dim) - 1
    step = u.sign() * (1 - (1 - u.abs()) ** (1 / (index + 1)))
    return x + (problem.uniform(n, dim) < 1 / dim) * step * (problem.upper - problem.lower)


def ga(problem: Problem, population: int = 100, *, rate: float = 0.9, index: float = 20) -> Optimizer:
    """`index` is the distribution index of both crossover and mutation."""
    n = population
    x = problem.sample(n)
    x, fitness = op.best_of(x, (yield Ask(x)), n)
    while True:
        # The population is sorted, so the lower of two places wins a binary tournament.
        mother, father = (op.take(x, problem.integers(n, n, 2).amin(2)) for _ in range(2))
        children = simulated_binary_crossover(problem, mother, father, rate, index)
        children = problem.clamp(polynomial_mutation(problem, children, index))
        values = yield Ask(children)
        x, fitness = op.best_of(torch.cat([children, x], 1), torch.cat([values, fitness], 1), n)
