"""Tuning a classifier's class thresholds against an adaptive attacker, on the bank of worst margins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from aegislib.errors import number_between, whole_number
from aegislib.images.ball import Ball
from aegislib.images.margins import MarginBank, share_safe, shortfall
from aegislib.images.target import checked_inputs
from aegislib.search.cutting_plane import cutting_plane
from aegislib.search.driver import minimize

FLOOR_CONFIDENCE = 0.99
# Every margin gets the first, short attack. The longer ones go only where they could change a verdict.
FIRST_STEPS, LATER_STEPS = 2, (6, 40)
ROUNDS = 3


@dataclass(frozen=True)
class TunedThresholds:
    """Predict argmax(logits - thresholds).

    The accuracies are on the rows that were tuned on, the robust ones from the bank. For a figure to report,
    attack held-out rows afresh. `fallen`: the rows that each round's attack newly broke.
    """

    thresholds: Tensor
    clean_accuracy: float
    robust_accuracy: float
    untuned_clean_accuracy: float
    untuned_robust_accuracy: float
    fallen: list[int]
    sample_steps: int


def rows_to_spare(rows: int, max_clean_drop: float) -> int:
    """The most rows that tuning may lose while a binomial test still puts the true drop under `max_clean_drop`."""
    return rows if max_clean_drop == 1 else max(0, int(binom.ppf(1 - FLOOR_CONFIDENCE, rows, max_clean_drop)) - 1)


def threshold_reach(clean: Tensor, worst: Tensor) -> Tensor:
    """The half-width of the box that thresholds are searched in, (classes,): twice a typical margin."""
    typical = torch.cat([clean.amax(1), worst.amax(1)]).nan_to_num(0, 0, 0).abs().mean()
    return (2 * typical).clamp_min(1e-6).expand(clean.shape[1])


def threshold_objective(clean: Tensor, worst: Tensor, y: Tensor, max_clean_drop: float) -> Callable[[Tensor], Tensor]:
    """Thresholds (..., classes) -> the robust error rate on the table `worst`, to be minimised.

    A candidate under the clean floor scores above 1, behind every candidate that respects it. Among equal
    error rates, those with wider margins come first, by less than one row's worth.
    """
    floor = int((clean.amax(1) < 0).sum()) - rows_to_spare(len(y), max_clean_drop)
    softness = threshold_reach(clean, worst)[0] / 20

    def objective(thresholds: Tensor) -> Tensor:
        missing = floor - (shortfall(clean, y, thresholds) < 0).sum(-1)
        attacked = shortfall(worst, y, thresholds)
        errors = (attacked >= 0).sum(-1) + (attacked / softness).sigmoid().mean(-1) / 2
        return torch.where(missing > 0, len(y) + missing, errors) / len(y)

    return objective


@torch.inference_mode(False)
def tune_thresholds(
    model: Any,
    x: Any,
    y: Any,
    *,
    eps: float,
    seed: int = 0,
    max_clean_drop: float = 0.05,
    method: str = "aapo",
    evaluations: int = 6_000,
    bounds: Any = (0.0, 1.0),
) -> TunedThresholds:
    """The class thresholds with the best accuracy under an L∞ attack of radius `eps`.

    x, y: rows that the model did not train on. The model is not changed.
    max_clean_drop: the clean accuracy that may be given up on new rows. Less is spent on `x`, to allow for its size.
    method, evaluations: the optimizer, and the budget of each of its four runs a round.
    """
    x, y = checked_inputs(x, y)
    seed, ball = whole_number("seed", seed), Ball.checked(x, eps, bounds)
    max_clean_drop = number_between("max_clean_drop", max_clean_drop, 0, 1)
    bank = MarginBank(model, x, y, ball, seed).fill(FIRST_STEPS)
    untuned = bank.clean.new_zeros(bank.clean.shape[1])
    reach, winners = threshold_reach(bank.clean, bank.worst), [untuned]

    def solve() -> Tensor:
        objective = threshold_objective(bank.clean, bank.expected(), bank.y, max_clean_drop)
        search = {"method": method, "evaluations": evaluations, "runs": 4, "seed": seed + len(winners)}
        result = minimize(objective, -reach, reach, start=torch.stack(winners), **search)  # type: ignore[arg-type]
        winners.append(result.x[result.fun.argmin()])
        return winners[-1]

    def attack(thresholds: Tensor) -> int:
        return sum(bank.challenge(thresholds, steps) for steps in LATER_STEPS)

    attack(untuned)
    best, fallen = cutting_plane(solve, attack, ROUNDS)
    accuracies = [float(share_safe(table, bank.y, t)) for t in (best, untuned) for table in (bank.clean, bank.worst)]
    return TunedThresholds(best - best.mean(), *accuracies, fallen, bank.sample_steps)  # type: ignore[call-arg,arg-type]
