"""The AAPO study's tuners at equal evaluations: the optimizers, and the baselines that the paper lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aegislib.images.margins import share_safe
from aegislib.images.thresholds import threshold_objective, threshold_reach
from aegislib.search.driver import minimize
from aegislib.search.problem import checked_problem

Objective = Callable[[Tensor], Tensor]
OPTIMIZERS = ["aapo", "ga", "pso", "de", "shade", "cmaes"]
TUNERS = [*OPTIMIZERS, "gradient", "random", "clean-only", "none"]
POPULATION = 30
GRADIENT_COST = 3  # evaluations a step: the smooth loss, its gradient, and the true objective


def fit(
    method: str, objective: Objective, smooth: Objective, lower: Tensor, upper: Tensor, **settings: Any
) -> tuple[Tensor, int]:
    """The best point found, and the evaluations used. settings: those of `minimize`, with `start` the untuned point.

    "gradient" runs Adam on `smooth` from ten starts, and keeps the step that `objective` likes best.
    The population methods all have the paper's 30 candidates, but CMA-ES keeps its own smaller default.
    """
    if method == "none":
        return settings["start"], 0
    if method not in ("random", "gradient"):
        defaults = {"aapo": {"patience": None}, "cmaes": {"population": None}}.get(method, {})
        result = minimize(objective, lower, upper, method=method, **{"population": POPULATION} | defaults | settings)  # type: ignore[arg-type]
        return result.x[result.fun.argmin()], int(result.evaluations.sum())

    problem = checked_problem(lower, upper, **settings)
    if method == "random":
        tried = problem.sample(problem.evaluations)[0]
    else:
        x, steps = problem.sample(10)[0].requires_grad_(), problem.evaluations // (10 * GRADIENT_COST)
        adam, path = torch.optim.Adam([x]), []
        for step in range(steps):
            path.append(x.detach().clone())
            adam.param_groups[0]["lr"] = 0.05 * float((upper - lower).mean()) * (1 - step / steps)
            adam.zero_grad()
            smooth(x).sum().backward()
            adam.step()
            x.data = problem.onto_simplex(problem.clamp(x.data))
        tried = torch.cat(path)
    return tried[torch.cat([objective(part) for part in tried.split(100)]).argmin()], problem.evaluations


def smooth_threshold_loss(clean: Tensor, worst: Tensor, y: Tensor, max_clean_drop: float) -> Objective:
    """A differentiable stand-in for `threshold_objective`, with the clean floor as a penalty."""
    softness = threshold_reach(clean, worst)[0] / 30

    def errors(margins: Tensor, thresholds: Tensor) -> Tensor:
        gaps = (margins - thresholds[..., None, :]).amax(-1) + thresholds[..., y]
        return (gaps / softness).sigmoid().mean(-1)

    allowed = errors(clean, torch.zeros_like(clean[0])) + 0.6 * max_clean_drop
    return lambda thresholds: errors(worst, thresholds) + 10 * (errors(clean, thresholds) - allowed).relu()


def fit_thresholds(method: str, table: dict[str, Tensor], *, max_clean_drop: float = 0.05, **settings: Any) -> Tensor:
    """Class thresholds for a margin table. "clean-only" is AAPO with the attack taken out."""
    return counted_thresholds(method, table, max_clean_drop=max_clean_drop, **settings)[0]


def counted_thresholds(
    method: str, table: dict[str, Tensor], *, max_clean_drop: float = 0.05, **settings: Any
) -> tuple[Tensor, int]:
    clean, y = table["clean"], table["y"]
    method, worst = ("aapo", clean) if method == "clean-only" else (method, table["worst"])
    losses = (make(clean, worst, y, max_clean_drop) for make in (threshold_objective, smooth_threshold_loss))
    reach = threshold_reach(clean, worst)
    return fit(method, next(losses), next(losses), -reach, reach, start=0 * reach, **settings)


def accuracies(table: dict[str, Tensor], thresholds: Tensor) -> dict[str, float]:
    """Clean and robust accuracy on a margin table, in percent."""
    safe = {
        name: share_safe(table[part], table["y"], thresholds)
        for name, part in (("clean", "clean"), ("robust", "worst"))
    }
    return {name: 100 * float(share) for name, share in safe.items()}
