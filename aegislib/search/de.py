"""Differential evolution, DE/rand/1/bin (Storn and Price 1997)."""

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem


def de(problem: Problem, population: int = 100, *, scale: float = 0.5, rate: float = 0.9) -> Optimizer:
    x = problem.sample(population)
    fitness = yield Ask(x)
    while True:
        trial = op.binomial_crossover(problem, x, op.rand_1(problem, x, scale), rate)
        trial = op.midpoint_repair(problem, trial, x)
        values = yield Ask(trial)
        x, fitness = op.replace_where(values <= fitness, trial, values, x, fitness)
