"""JADE with archive (Zhang and Sanderson 2009)."""

import torch

from aegislib.search import operators as op
from aegislib.search.pbest import Pool, pbest_trials, select
from aegislib.search.problem import Ask, Optimizer, Problem


def jade(problem: Problem, population: int = 100, *, greed: float = 0.05, learning_rate: float = 0.1) -> Optimizer:
    """`greed` is the paper's p, and `learning_rate` its c."""
    n = population
    x = problem.sample(n)
    pool = Pool.of(x, (yield Ask(x)), n)
    mean_scale = mean_rate = problem.empty(1).fill_(0.5)
    while True:
        scale, rate = op.draw_scale_and_rate(problem, mean_scale, mean_rate, n)
        trial = pbest_trials(problem, pool, scale, rate, max(1, round(greed * n)))
        values = yield Ask(trial, notes=pool.notes() | {"scale": mean_scale, "rate": mean_rate})
        won = values < pool.fitness
        mean_scale = torch.lerp(mean_scale, op.weighted_mean(scale, won * scale, mean_scale), learning_rate)
        mean_rate = torch.lerp(mean_rate, op.weighted_mean(rate, won.to(rate), mean_rate), learning_rate)
        select(problem, pool, trial, values, won)
