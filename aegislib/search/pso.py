"""Global-best particle swarm (Kennedy and Eberhart 1995) with constriction (Clerc and Kennedy 2002)."""

from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem


def pso(problem: Problem, population: int = 40) -> Optimizer:
    own_best = x = problem.sample(population)
    velocity = (problem.sample(population) - x) / 2
    fitness = yield Ask(x)
    while True:
        x, velocity = op.fly(problem, x, velocity, own_best, op.best_of(own_best, fitness)[0])
        values = yield Ask(x)
        own_best, fitness = op.replace_where(values <= fitness, x, values, own_best, fitness)
