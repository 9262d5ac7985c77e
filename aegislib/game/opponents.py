"""Other ways to play the game: any optimizer against a fixed or a coevolving attacker, and the judge."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aegislib.game.arena import LEVELS
from aegislib.game.emulator import BLUE, EDIT_COST, MISSES, RED, Emulator, Outcome
from aegislib.search.driver import Search, minimize
from aegislib.search.operators import best_of

RESPONSE_EVALUATIONS = 2_000


class Played(NamedTuple):
    """path: (runs, steps, dim), the blue champion after each step. spent: (runs, steps), blue's evaluations by then."""

    path: Tensor
    spent: Tensor


class Mixture(NamedTuple):
    """strategies: (runs, k, dim). chances: (runs, k)."""

    strategies: Tensor
    chances: Tensor

    @classmethod
    def evenly(cls, strategies: Tensor) -> Mixture:
        return cls(strategies, strategies.new_full(strategies.shape[:2], 1 / strategies.shape[1]))

    def in_use(self) -> Mixture:
        """Without the strategies that no run plays."""
        used = self.chances.any(0)
        return Mixture(self.strategies[:, used], self.chances[:, used])


def in_order(side: int, own: Any, other: Any) -> tuple[Any, Any]:
    """Red's and then blue's."""
    return (own, other) if side == RED else (other, own)


def expected(game: Emulator, red: Tensor | Mixture, blue: Tensor | Mixture) -> Outcome:
    """The outcome of (runs, n, dim) strategies against the other side's mixture."""
    mixture = red if isinstance(red, Mixture) else blue
    assert isinstance(mixture, Mixture)
    each = mixture.strategies.split(1, 1)
    outcomes = [game(one, blue) if mixture is red else game(red, one) for one in each]  # type: ignore[arg-type]
    if len(outcomes) == 1:
        return outcomes[0]
    return Outcome(
        *(torch.einsum("kr...,rk->r...", torch.stack(parts), mixture.chances) for parts in zip(*outcomes, strict=True))
    )


def play(
    game: Emulator, method: str, *, evaluations: int, coevolve: bool, seed: int, hall_of_fame: int = 1, **options: Any
) -> Played:
    """Tune blue with `method`, at `evaluations` a side.

    coevolve: red runs the same optimizer, and they take turns. Otherwise red makes no edits.
    hall_of_fame: score each candidate against this many of the latest champions, and count each as an evaluation.
    """
    settings = {"method": method, "evaluations": evaluations // hall_of_fame, "runs": game.runs, **options}
    searches = [Search(*box, seed=2 * seed + side, **settings) for side, box in enumerate(game.boxes)]
    first = game.passive_red()
    if coevolve:  # as in `brc_ashade_rf`, a first round picks the red for blue to meet
        reds = searches[RED].ask()
        first = best_of(reds, -game(reds, searches[BLUE].ask()[:, :1]).red)[0]
    halls = [deque([first], hall_of_fame), deque([game.untuned_blue()], hall_of_fame)]
    records = [first.new_full((game.runs, 1), math.inf) for _ in halls]
    searches[RED].done = not coevolve
    path, spent = [], []
    while not searches[BLUE].done:
        for side in (BLUE, RED):
            if (search := searches[side]).done:
                continue
            x, active, others = search.ask(), search.active, Mixture.evenly(torch.cat(list(halls[1 - side]), 1))
            losses = -expected(game, *in_order(side, x, others))[side]
            search.tell(losses)
            best, index = losses.masked_fill(~active, math.inf).min(1, keepdim=True)
            halls[side].append(
                torch.where((best < records[side])[..., None], x.take_along_dim(index[..., None], 1), halls[side][-1])
            )
            records[side] = records[side].minimum(best)
        path.append(halls[BLUE][-1])
        spent.append(searches[BLUE].problem.spent * hall_of_fame)
    return Played(torch.cat(path, 1), torch.stack(spent, 1))


def by_edit(game: Emulator, blue: Mixture) -> Tensor:
    """Each family's expected detection under each of red's edits, (runs, edits, families)."""
    return torch.einsum("rk,rkef->ref", blue.chances, game.by_edit(blue.strategies))


def best_response(game: Emulator, blue: Mixture, seed: int) -> Outcome:
    """What a fresh attacker, who knows the defender, achieves. Its strategy is discarded.

    It tries every edit on every family, and keeps the one that pays best by the leading terms. JADE starts from those
    edits, with mixes that lean ever further towards the families that then get through most.
    """
    blue = blue.in_use()
    detected = by_edit(game, blue)
    levels = torch.cartesian_prod(*[torch.arange(LEVELS, device=detected.device)] * 3)
    loss, edit = (MISSES * detected + EDIT_COST * levels.sum(1, keepdim=True) / (LEVELS - 1)).min(1)
    above_weakest = (loss - loss[:, None].masked_fill(~game.shares_a_stage, math.inf).amin(2)).relu()
    leans = torch.cat([loss.new_zeros(1), torch.logspace(0, 3, 19, device=loss.device)])[:, None]
    weights = (1 - leans * above_weakest[:, None]).clamp(0, 1)[..., None]
    controls = ((levels[edit] + 0.5) / LEVELS)[:, None].expand(-1, len(leans), -1, -1)
    start = torch.cat([game.passive_red(), torch.cat([controls, weights], 3).flatten(2)], 1)
    search: dict[str, Any] = {"evaluations": RESPONSE_EVALUATIONS, "population": 30, "seed": seed, "start": start}
    found = minimize(
        lambda red: -expected(game, red, blue).red, *game.boxes[RED], method="jade", runs=game.runs, **search
    )
    return expected(game, found.x[:, None], blue)
