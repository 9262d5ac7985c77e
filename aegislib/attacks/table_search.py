"""The gradient-free attacker on tables: a space-filling start, then differential evolution on each surviving row."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from aegislib.attacks.threats import Threat
from aegislib.heap import reuse_freed_blocks
from aegislib.search.driver import minimize

Score = Callable[[Tensor], Tensor]  # features (n, features) -> (n,); the attacker wants it low

OVERSHOOT = 0.25  # points may lie this far outside the cube, and are clamped onto its faces
POPULATION, RESTART_EVERY = 16, 512
QUERIES_AT_ONCE = 32_768


def towards_faces(threat: Threat, unit: Tensor) -> Tensor:
    """Even draws, pushed to where evasions hide: at the limits, and with most parts of an edit left at rest."""
    start = -1.0 if threat.rest == 0 else -OVERSHOOT
    return (start + unit * (1 + OVERSHOOT - start)).clamp(0, 1)


def scores_of(score: Score, threat: Threat, rows: Tensor, unit: Tensor) -> Tensor:
    """The score of every row after every move. unit: (n or 1, q, dim) -> (n, q)."""
    step, unit = max(1, QUERIES_AT_ONCE // unit.shape[1]), unit.expand(len(rows), -1, -1)
    parts = []
    for some, points in zip(rows.split(step), unit.split(step), strict=True):
        features = threat.apply(some, threat.decode(some, points.clamp(0, 1)))
        parts.append(score(features.flatten(0, 1)).view(points.shape[:2]))
    return torch.cat(parts).double()


def worst_moves(
    score: Score,
    threat: Threat,
    rows: Tensor,
    *,
    queries: int,
    seed: int,
    good_enough: float = -math.inf,
    hints: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The lowest score found for each row, (n,), and the move that gives it, (n, dim).

    The unedited row and any `hints` (n, k, dim, in the unit cube) come first. Then up to `queries` scores a
    row are spent, stopping at a score of `good_enough` or less.
    """
    reuse_freed_blocks()
    best = rows.new_full((len(rows), threat.dim), threat.rest)
    lowest = rows.new_full((len(rows),), math.inf)

    def live() -> Tensor:
        return (lowest > good_enough).nonzero()[:, 0]

    def keep(chosen: Tensor, values: Tensor, points: Tensor) -> None:
        better = values < lowest[chosen]
        best[chosen] = torch.where(better[:, None], points.clamp(0, 1), best[chosen])
        lowest[chosen] = torch.where(better, values, lowest[chosen])

    def try_points(chosen: Tensor, unit: Tensor) -> None:
        if len(chosen):
            values, index = scores_of(score, threat, rows[chosen], unit).min(1)
            keep(chosen, values, unit.take_along_dim(index[:, None, None], 1)[:, 0])

    try_points(live(), best[:1, None].clone())
    if hints is not None:
        try_points(live(), hints[live()])
    restarts = (3 * queries // 4) // RESTART_EVERY
    spread = torch.quasirandom.SobolEngine(threat.dim, scramble=True, seed=seed).draw(
        queries - restarts * RESTART_EVERY
    )
    for points in towards_faces(threat, spread.to(rows)).split(32):
        try_points(live(), points[None])

    edge = rows.new_full((threat.dim,), OVERSHOOT)
    for restart in range(restarts):
        for chosen in filter(len, live().split(QUERIES_AT_ONCE // POPULATION)):
            result = minimize(
                lambda unit: scores_of(score, threat, rows[chosen], unit),  # noqa: B023
                -edge,
                1 + edge,
                method="de",
                evaluations=RESTART_EVERY,
                runs=len(chosen),
                population=POPULATION,
                seed=seed * 1_000 + restart,
                start=best[chosen, None] if restart % 2 == 0 else None,  # refine, then look elsewhere
            )
            keep(chosen, result.fun, result.x)
    return lowest, threat.decode(rows, best[:, None])[:, 0]
