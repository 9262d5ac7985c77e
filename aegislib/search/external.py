"""CMA-ES from `cma` and NSGA-II from `pymoo` behind our protocol: one of their solvers a run, in the unit cube."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aegislib.search.problem import Ask, Optimizer, Problem

WORST = 1e150  # stands in for +inf, which neither library accepts; its square is still finite


def _in_box(problem: Problem, unit: Any) -> Tensor:
    unit = torch.as_tensor(np.asarray(unit)).to(problem.lower)
    return problem.clamp(problem.lower + unit * (problem.upper - problem.lower))


def _in_cube(problem: Problem, x: Tensor) -> np.ndarray:
    return ((x - problem.lower) / (problem.upper - problem.lower).clamp_min(1e-30)).double().cpu().numpy()


def _finite(values: Tensor) -> np.ndarray:
    return values.double().clamp(-WORST, WORST).cpu().numpy()


def cmaes(problem: Problem, population: int | None = None, *, step: float = 0.3) -> Optimizer:
    """Hansen's defaults, with a first step of `step` of the range. A run that converges starts again elsewhere."""
    with warnings.catch_warnings(action="ignore"):
        import cma

    def solver(mean: np.ndarray, draws: np.random.Generator) -> Any:
        options = {"bounds": [0, 1], "verbose": -9, "seed": np.nan, "tolfun": 0, "tolfunhist": 0}
        options["randn"] = lambda *shape: draws.standard_normal(shape)
        if population is not None:
            options["popsize"] = population
        # cma needs two dimensions, so a lone coordinate gets an idle companion.
        return cma.CMAEvolutionStrategy(np.resize(mean, max(2, problem.dim)), step, options)

    generators = [np.random.default_rng(seed) for seed in problem.seeds()]
    first = problem.sample(1)
    solvers = [solver(*pair) for pair in zip(_in_cube(problem, first)[:, 0], generators, strict=True)]
    if problem.start is not None:
        yield Ask(problem.sample(problem.start.shape[-2]))
    while True:
        asked = [each.ask() for each in solvers]
        values = _finite((yield Ask(_in_box(problem, np.asarray(asked)[..., : problem.dim]))))
        for run, draws in enumerate(generators):
            with warnings.catch_warnings(action="ignore"):  # it remarks on flat objectives
                solvers[run].tell(asked[run], values[run].tolist())
                if solvers[run].stop():
                    solvers[run] = solver(draws.random(problem.dim), draws)


def nsga2(problem: Problem, population: int = 100) -> Optimizer:
    """Deb et al. (2002), at the paper's operator settings. Values may be (runs, n, objectives)."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem as Box
    from pymoo.core.termination import NoTermination
    from pymoo.operators.crossover.sbx import SBX
    from pymoo.operators.mutation.pm import PM

    x = problem.sample(population)
    values = _finite((yield Ask(x))).reshape(problem.runs, population, -1)
    box = Box(n_var=problem.dim, n_obj=values.shape[2], xl=0.0, xu=1.0)
    solvers = [
        NSGA2(
            population, sampling=first, crossover=SBX(prob=0.9, eta=20), mutation=PM(eta=20), eliminate_duplicates=False
        ).setup(box, seed=seed, termination=NoTermination())
        for first, seed in zip(_in_cube(problem, x), problem.seeds(), strict=True)
    ]
    asked = [each.ask() for each in solvers]
    while True:
        for each, children, scores in zip(solvers, asked, values, strict=True):
            nothing = np.empty((population, 0))
            each.tell(infills=children.set("F", scores, "G", nothing, "H", nothing))
        asked = [each.ask() for each in solvers]
        x = _in_box(problem, [children.get("X") for children in asked])
        values = _finite((yield Ask(x))).reshape(problem.runs, population, -1)
