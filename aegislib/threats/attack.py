"""The gradient-free attacker on tables: a space-filling start, then differential evolution on each surviving row."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from aegislib.heap import reuse_freed_blocks
from aegislib.threats.threat import Threat

Score = Callable[[Tensor], Tensor]  # features (n, features) -> (n,); the attacker wants it low

POPULATION = 32
GENERATIONS = 32  # before a fresh start
FIRST_DRAWS = 2  # generations of each start that fill the space
MUTATIONS = 2  # coordinates of a trial that are redrawn, on average
QUERIES_AT_ONCE = 32_768


def towards_faces(threat: Threat, unit: Tensor) -> Tensor:
    """Even draws, pushed to where evasions hide: at the limits, and with many parts of an edit left at rest."""
    start, end = threat.draw_range
    return (start + unit * (end - start)).clamp(0, 1)


def scores_of(score: Score, threat: Threat, rows: Tensor, moves: Tensor) -> Tensor:
    """The score of every row after every move. moves: (n or 1, q, dim) -> (n, q)."""
    step, moves = max(1, QUERIES_AT_ONCE // moves.shape[1]), moves.expand(len(rows), -1, -1)
    parts = zip(rows.split(step), moves.split(step), strict=True)
    return torch.cat([score(threat.apply(*part).flatten(0, 1)).view(part[1].shape[:2]) for part in parts]).double()


def _trials(moves: Tensor, scores: Tensor, generator: torch.Generator) -> Tensor:
    """moves: (n, population, dim) -> a trial for each. The rows share their random draws.

    Half of a trial comes from one of the best quarter, plus half the difference of two others. Trees are flat almost
    everywhere, so a few coordinates are then redrawn: to a face, anywhere, or nearby.
    """
    size, dim = moves.shape[1:]
    crossed, redrawn, kind, value = moves.new_empty(4, size, dim).uniform_(generator=generator)
    leader, one, other = torch.randint(size, (3, size), generator=generator, device=moves.device)
    best = moves.take_along_dim(scores.argsort(dim=1, stable=True)[:, leader // 4, None], 1)
    trials = torch.where(crossed < 0.5, best + (moves[:, one] - moves[:, other]) / 2, moves)
    drawn = torch.where(kind < 0.5, value.round(), torch.where(kind < 0.75, value, trials + (2 * value - 1) ** 3 / 4))
    return torch.where(redrawn < MUTATIONS / dim, drawn, trials).clamp(0, 1)


def worst_moves(
    score: Score, threat: Threat, rows: Tensor, *, queries: int, seed: int, good_enough: float = -math.inf
) -> tuple[Tensor, Tensor]:
    """The lowest score found for each row, (n,), and the move that gives it, (n, dim).

    The unedited row comes first. Then up to `queries` scores a row are spent, stopping at `good_enough` or less.
    """
    reuse_freed_blocks()
    best = rows.new_full((len(rows), threat.dim), threat.rest)
    lowest = scores_of(score, threat, rows, best[:, None])[:, 0]
    spread = torch.quasirandom.SobolEngine(threat.dim, scramble=True, seed=seed)
    generator = torch.Generator(rows.device).manual_seed(seed)
    moves, scores = best[:, None].repeat(1, POPULATION, 1), lowest[:, None].repeat(1, POPULATION)
    for generation, spent in enumerate(range(0, queries, POPULATION)):
        live, count = (lowest > good_enough).nonzero()[:, 0], min(POPULATION, queries - spent)
        if not len(live):
            break
        if generation % GENERATIONS == 0:
            scores.fill_(math.inf)
        if generation % GENERATIONS < FIRST_DRAWS:
            trials = towards_faces(threat, spread.draw(count).to(rows)).expand(len(live), -1, -1)
        else:
            trials = _trials(moves[live], scores[live], generator)[:, :count]
        found = scores_of(score, threat, rows[live], trials)
        moves[live, :count] = torch.where((found <= scores[live, :count])[..., None], trials, moves[live, :count])
        scores[live, :count] = scores[live, :count].minimum(found)
        least, index = found.min(1)
        leader = trials.take_along_dim(index[:, None, None], 1)[:, 0]
        best[live] = torch.where((least < lowest[live])[:, None], leader, best[live])
        lowest[live] = lowest[live].minimum(least)
    return lowest, best
