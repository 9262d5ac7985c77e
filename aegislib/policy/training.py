"""What each head is trained on: a plain booster on flows as captured, and a certified one for each attacker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController

from aegislib.detectors.boosting import Binned
from aegislib.detectors.trees import Trees
from aegislib.flows.dataset import Dataset
from aegislib.threats.threat import Threat

PLAIN = "plain"
SMALL_FAMILY = 50  # smaller families are weighted as if they had this many flows
MOST_THREADS = 4  # a fit holds Python's lock for much of its time


class Recipe(NamedTuple):
    """A row's weight is the flows that it stands for, divided by its family's total to the power `balance`.

    benign: the weight of all benign rows, if that of all attacks is 1. booster: scikit-learn's settings.
    """

    balance: float
    benign: float
    booster: dict[str, Any]


_SHARED = {"min_samples_leaf": 5, "max_features": 0.5, "l2_regularization": 1.0}
PLAIN_RECIPE = Recipe(0.5, 4, _SHARED | {"max_iter": 60, "learning_rate": 0.2})
# A certified head cannot separate everything, so it must rank boxes by the flows that they hold, whatever their
# family. Its constraints slow it down, so it takes more and longer steps.
CERTIFIED_RECIPE = Recipe(0, 1, _SHARED | {"max_iter": 150, "learning_rate": 0.4, "max_leaf_nodes": 24})


@dataclass(frozen=True)
class Learner:
    """One head, ready to fit. inputs: one for each of the distinct `rows`."""

    rows: Dataset
    inputs: Binned
    recipe: Recipe

    def fit(self, flows: np.ndarray, seed: int, **changes: Any) -> Trees:
        """flows: (rows,), how many each row stands for in this fit, or 0 to leave it out."""
        is_attack, family = self.rows.is_attack, self.rows.about["family"].cat.codes.to_numpy()
        attack, benign = flows * is_attack, flows * ~is_attack
        attack = attack / np.bincount(family, attack).clip(SMALL_FAMILY)[family] ** self.recipe.balance
        # The benign rows' weights average one, so that the booster's penalties mean the same on any data.
        total = np.count_nonzero(benign)
        weight = total * (attack / attack.sum() / self.recipe.benign + benign / benign.sum())
        return self.inputs.fit(is_attack, weight, seed, **self.recipe.booster | changes)


def learners(rows: Dataset, threat: Threat) -> dict[str, Learner]:
    """By head, the plain one first. A certified head sees each attack as its attacker's box, which holds the attack
    as captured, and each benign row as a point."""
    x, is_attack = rows.features(), torch.tensor(rows.is_attack)[:, None]
    found = {PLAIN: Learner(rows, Binned.points(x), PLAIN_RECIPE)}
    for name, attacker in threat.attackers().items():
        low, high = (torch.where(is_attack, end, x) for end in attacker.bounds(rows.rows))
        found[name] = Learner(rows, Binned.boxes(low, high, threat.bounded_features), CERTIFIED_RECIPE)
    return found


def side_by_side(fits: Sequence[Callable[[], Any]]) -> list[Any]:
    """Small fits gain little from OpenMP, and its threads spin on a busy machine, so each fit gets one thread."""
    import sklearn.ensemble  # noqa: F401  (so that its OpenMP library is there to be limited)

    openmp, threads = ThreadpoolController().select(user_api="openmp"), torch.get_num_threads()

    def alone(fit: Callable[[], Any]) -> Any:
        with openmp.limit(limits=1):
            return fit()

    return Parallel(min(threads, MOST_THREADS), backend="threading")(map(delayed(alone), fits))
