"""Other ways to play the game: any optimizer against a fixed or a coevolving attacker, and the judge."""

import math
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aegislib.game.emulator import Emulator, Outcome
from aegislib.search.driver import Search, minimize


class Played(NamedTuple):
    """path: (runs, steps, dim), the blue champion after each step. spent: (runs, steps), blue's evaluations by then."""

    path: Tensor
    spent: Tensor


class Mixture(NamedTuple):
    """strategies: (runs, k, dim). chances: (runs, k)."""

    strategies: Tensor
    chances: Tensor

    @classmethod
    def evenly(cls, strategies: Tensor) -> "Mixture":
        return cls(strategies, strategies.new_full(strategies.shape[:2], 1 / strategies.shape[1]))

    def in_use(self) -> "Mixture":
        """Without the strategies that no run plays."""
        used = self.chances.any(0)
        return Mixture(self.strategies[:, used], self.chances[:, used])


def expected(game: Emulator, red: Tensor | Mixture, blue: Tensor | Mixture) -> Outcome:
    """The outcome of (runs, n, dim) strategies against the other side's mixture."""
    mixture = red if isinstance(red, Mixture) else blue
    assert isinstance(mixture, Mixture)
    each = mixture.strategies.split(1, 1)
    outcomes = [game(one, blue) if mixture is red else game(red, one) for one in each]  # type: ignore[arg-type]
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
    searches = [Search(*game.box, seed=2 * seed + side, **settings) for side in (0, 1)]
    halls = [deque([first], hall_of_fame) for first in (game.passive_red(), game.untuned_blue())]
    records = [game.box[0].new_full((game.runs, 1), math.inf) for _ in halls]
    searches[0].done = not coevolve
    path, spent = [], []
    while not searches[1].done:
        for side, search in enumerate(searches):
            if search.done:
                continue
            x, active, others = search.ask(), search.active, Mixture.evenly(torch.cat(list(halls[1 - side]), 1))
            losses = -(expected(game, others, x).blue if side else expected(game, x, others).red)
            search.tell(losses)
            best, index = losses.masked_fill(~active, math.inf).min(1, keepdim=True)
            halls[side].append(
                torch.where((best < records[side])[..., None], x.take_along_dim(index[..., None], 1), halls[side][-1])
            )
            records[side] = records[side].minimum(best)
        path.append(halls[1][-1])
        spent.append(searches[1].problem.spent * hall_of_fame)
    return Played(torch.cat(path, 1), torch.stack(spent, 1))


def best_response(game: Emulator, blue: Mixture, *, evaluations: int, seed: int) -> Outcome:
    """What a fresh attacker, who knows the defender, achieves. Its strategy is discarded."""
    blue = blue.in_use()
    search = {"evaluations": evaluations, "runs": game.runs, "seed": seed, "start": game.passive_red()}
    found = minimize(lambda red: -expected(game, red, blue).red, *game.box, method="jade", **search)  # type: ignore[arg-type]
    return expected(game, found.x[:, None], blue)
