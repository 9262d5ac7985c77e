"""The random-forest surrogate of Eq. (4): one forest a run, from both strategies to both payoffs."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from aegislib.game.forest import Forest, fit_forest


@dataclass
class Surrogate:
    """A forest over a sliding window of true evaluations. The defaults are the paper's Table 2.

    The paper does not say how many features a split may try. The square root is seven times faster than all.
    """

    seed: int
    window: int = 5_000
    trees: int = 100
    depth: int = 12
    leaf: int = 5
    seen: list[np.ndarray] = field(default_factory=list)
    forest: Forest = field(init=False)

    def add(self, evaluated: np.ndarray) -> None:
        """(k, inputs + 2), float32: red's strategy, blue's, and their two payoffs."""
        self.seen.append(evaluated)

    def fit(self) -> None:
        self.seen = [np.concatenate(self.seen)[-self.window :]]
        pairs, payoffs = self.seen[0][:, :-2], self.seen[0][:, -2:]
        self.forest = fit_forest(pairs, payoffs, trees=self.trees, depth=self.depth, leaf=self.leaf, seed=self.seed)

    def predict(self, pairs: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the spread across trees of one side's payoff, each (k,)."""
        votes = self.forest.votes(pairs)[..., side]
        return votes.mean(0), votes.std(0)


def worth_evaluating(mean: Tensor, spread: Tensor, *, kappa: float, tau: float, sigma_max: float) -> Tensor:
    """Eq. (4) and its override, on (runs, n): the upper bound reaches the `tau` quantile, or the forest is unsure."""
    return (mean + kappa * spread >= mean.quantile(tau, dim=1, keepdim=True)) | (spread >= sigma_max)
