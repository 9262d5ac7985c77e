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

from aegislib.detectors.credit import LEAF
from aegislib.detectors.trees import Trees, packed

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
    def of(cls, inputs: list[np.ndarray], features: np.ndarray, trends: np.ndarray, edges: Any = None) -> Self:
        edges = [bin_edges(column) for column in inputs] if edges is None else edges
        bins = [np.searchsorted(cuts, column).astype(np.uint8) for cuts, column in zip(edges, inputs, strict=True)]
        return cls(np.stack(bins, 1), features, edges, trends)

    @classmethod
    def points(cls, x: Tensor, features: Sequence[int] | None = None) -> Self:
        """For a plain booster. x: (n, features), of which it sees `features`, or all."""
        chosen = np.arange(x.shape[1]) if features is None else np.array(features)
        return cls.of([x.numpy()[:, k] for k in chosen], chosen, 0 * chosen)

    @classmethod
    def boxes(cls, low: Tensor, high: Tensor, features: Sequence[int]) -> Self:
        """For a certified booster. low, high: (n, features)."""
        inputs = [end.numpy()[:, k] for end in (low, high) for k in features]
        return cls.of(inputs, np.tile(features, 2), np.repeat([1, -1], len(features)))

    def grow(self, is_attack: np.ndarray, weight: np.ndarray, seed: int, **settings: Any) -> list[list[np.ndarray]]:
        """Each tree's feature, threshold, left, right and value arrays, over real rows' features.

        Rows of no weight are left out. settings: the booster's.
        """
        from sklearn.ensemble import HistGradientBoostingClassifier

        kept, most_bins = weight > 0, max(2, 1 + max(map(len, self.edges)))  # every histogram is that long
        booster = HistGradientBoostingClassifier(
            early_stopping=False, max_bins=most_bins, monotonic_cst=self.trends, random_state=seed, **settings
        )
        booster.fit(self.bins[kept], is_attack[kept], sample_weight=weight[kept])
        edge = np.stack([np.pad(cuts, (0, 256 - len(cuts))) for cuts in self.edges])
        trees = []
        for k, (predictor,) in enumerate(booster._predictors):
            nodes, tested = predictor.nodes, predictor.nodes["feature_idx"]
            feature = np.where(nodes["is_leaf"], LEAF, self.features[tested])
            value = nodes["value"] + (k == 0) * booster._baseline_prediction.item()
            trees.append(
                [feature, edge[tested, nodes["num_threshold"].astype(int)], nodes["left"], nodes["right"], value]
            )
        return trees

    def fit(self, is_attack: np.ndarray, weight: np.ndarray, seed: int, **settings: Any) -> Trees:
        return packed(self.grow(is_attack, weight, seed, **settings), logistic=True)
