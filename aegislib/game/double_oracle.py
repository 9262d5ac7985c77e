"""Double oracle (McMahan, Gordon and Blum 2003): solve the game among the strategies found, add both best responses."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

from aegislib.game.emulator import BLUE, RED, Emulator
from aegislib.game.opponents import Mixture, expected
from aegislib.search.driver import minimize


def maximin(payoffs: np.ndarray) -> np.ndarray:
    """The row player's best mixture in a zero-sum matrix game, by linear programming."""
    rows, columns = payoffs.shape
    solved = linprog(
        np.r_[np.zeros(rows), -1],
        np.c_[-payoffs.T, np.ones(columns)],
        np.zeros(columns),
        [np.r_[np.ones(rows), 0]],
        [1],
        [(0, 1)] * rows + [(None, None)],
    )
    chances = solved.x[:rows].clip(0)
    return chances / chances.sum()


def double_oracle(
    value: Callable[[Tensor, Tensor], Tensor],
    respond_red: Callable[[Mixture], Tensor],
    respond_blue: Callable[[Mixture], Tensor],
    red: Tensor,
    blue: Tensor,
    rounds: int,
) -> Mixture:
    """Blue's equilibrium mixture over the strategies found.

    value: red (runs, k, dim) against one blue (runs, 1, dim) -> (runs, k), which red raises.
    respond_red, respond_blue: the other side's mixture -> (runs, 1, dim). red, blue: the first strategies.
    """

    def equilibrium() -> tuple[Mixture, Mixture]:
        tables = torch.stack([value(red, one) for one in blue.split(1, 1)], 2).double().cpu().numpy()
        reds, blues = (np.stack([maximin(table) for table in side]) for side in (tables, -tables.swapaxes(1, 2)))
        return Mixture(red, torch.tensor(reds).to(red)), Mixture(blue, torch.tensor(blues).to(blue))

    for _ in range(rounds):
        reds, blues = equilibrium()
        red, blue = torch.cat([red, respond_red(blues)], 1), torch.cat([blue, respond_blue(reds)], 1)
    return equilibrium()[1]


def solve_game(game: Emulator, *, evaluations: int, seed: int, rounds: int = 5) -> Mixture:
    """Double oracle on the emulator, with JADE as both oracles and at most `evaluations` a side.

    A candidate costs one evaluation for each strategy that the opposing mixture really plays.
    """

    def respond(side: int, others: Mixture, loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
        budget = max(1, (evaluations // rounds - rounds) // int((others.chances > 0).sum(1).max()))
        settings = {
            "evaluations": budget,
            "runs": game.runs,
            "population": 20,
            "seed": 100 * seed + len(others.chances[0]),
        }
        return minimize(loss, *game.boxes[side], method="jade", start=start, **settings).x[:, None]

    found = [game.untuned_blue()]

    def respond_blue(reds: Mixture) -> Tensor:
        played = reds.in_use()
        found.append(respond(BLUE, reds, lambda blue: -expected(game, played, blue).blue, torch.cat(found, 1)))
        return found[-1]

    def respond_red(blues: Mixture) -> Tensor:
        played = blues.in_use()
        return respond(RED, blues, lambda red: -expected(game, red, played).red, game.passive_red())

    return double_oracle(
        lambda red, blue: game(red, blue).value, respond_red, respond_blue, game.passive_red(), found[0], rounds
    )
