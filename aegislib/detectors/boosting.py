"""Gradient boosting, plain and certified.

A certified booster gets every feature twice, as the low and the high end of a box, and may only rise with the first
and fall with the second. A real row is the box (x, x). Widening a box can then only lower the score, so an ordinary fit
on attackers' boxes raises their worst case, and cannot learn that a wide box means attack.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from aegislib.detectors.trees import Trees, from_boosting

MOST_EDGES = 254


def bin_edges(values: np.ndarray) -> np.ndarray:
    """At most 254 midpoints between neighbouring values: half spread evenly over rows, half over distinct values."""
    distinct, counts = np.unique(values, return_counts=True)
    gaps = np.arange(len(distinct) - 1)
    if len(gaps) > MOST_EDGES:
        steps = np.arange(1, 128) / 128
        by_rows = np.searchsorted(counts.cumsum(), steps * len(values))
        gaps = np.unique(np.r_[by_rows, steps * len(gaps)].astype(int).clip(max=gaps[-1]))
    return (distinct[gaps].astype(float) + distinct[gaps + 1]) / 2


@dataclass(frozen=True)
class Binned:
    """A booster's inputs, binned once for any number of fits. scikit-learn's weighted binning is slower than a fit.

    bins: (n, inputs). For each input: the feature that it is, its bins' edges, and 1 if the score may only rise with
    it, -1 if it may only fall, or 0.
    """

    bins: np.ndarray
    features: np.ndarray
    edges: list[np.ndarray]
    trends: np.ndarray

    @classmethod
    def _of(cls, inputs: list[np.ndarray], features: np.ndarray, trends: np.ndarray) -> Self:
        edges = [bin_edges(column) for column in inputs]
        bins = [np.searchsorted(cuts, column).astype(np.uint8) for cuts, column in zip(edges, inputs, strict=True)]
        return cls(np.stack(bins, 1), features, edges, trends)

    @classmethod
    def points(cls, x: Tensor, features: Sequence[int] | None = None) -> Self:
        """For a plain booster. x: (n, features), of which it sees `features`, or all."""
        chosen = np.arange(x.shape[1]) if features is None else np.array(features)
        return cls._of([x.numpy()[:, k] for k in chosen], chosen, 0 * chosen)

    @classmethod
    def boxes(cls, low: Tensor, high: Tensor, features: Sequence[int]) -> Self:
        """For a certified booster. low, high: (n, features)."""
        inputs = [end.numpy()[:, k] for end in (low, high) for k in features]
        return cls._of(inputs, np.tile(features, 2), np.repeat([1, -1], len(features)))

    def fit(self, is_attack: np.ndarray, weight: np.ndarray, seed: int, **settings: Any) -> Trees:
        """Trees over real rows' features. Rows of no weight are left out. settings: the booster's."""
        from sklearn.ensemble import HistGradientBoostingClassifier

        kept = weight > 0
        booster = HistGradientBoostingClassifier(
            early_stopping=False, monotonic_cst=self.trends, random_state=seed, **settings
        )
        booster.fit(self.bins[kept], is_attack[kept], sample_weight=weight[kept])
        return from_boosting(booster, self.features, self.edges)
