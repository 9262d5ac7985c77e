"""Certified boosting as a scikit-learn classifier, for any two-class table under an L∞ attacker."""

from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from aegislib.detectors.boosting import Binned, bin_edges
from aegislib.detectors.credit import LEAF
from aegislib.detectors.tree_search import PROVED
from aegislib.detectors.tree_sum import Tree, TreeSum
from aegislib.errors import InputError

FINEST = 0.25  # of eps: about the least distance between two thresholds of one feature


def useful_edges(column: np.ndarray, above: np.ndarray, eps: float) -> np.ndarray:
    """Thresholds with a row of `above` over them and another row under them. A monotone split needs both."""
    least, most = column[~above].min(), column[above].max()
    edges = bin_edges(column.clip(least, most)) if least < most else np.empty(0)
    places = int((most - least) / (FINEST * eps)) if eps else len(edges)
    if not len(edges) or places >= len(edges):
        return edges
    wanted = np.linspace(least, most, 2 * max(1, places) + 1)[1::2]
    return np.unique(edges[np.abs(edges - wanted[:, None]).argmin(1)])


def worst_corners(low: np.ndarray, high: np.ndarray, positive: np.ndarray, eps: np.ndarray) -> Binned:
    """Each row at its own worst: a positive one as (low, high), and a negative one as (high, low)."""
    kept = []
    for trend, above in ((1, positive), (-1, ~positive)):
        for k, column in enumerate(np.where(above, low.T, high.T)):
            if len(edges := useful_edges(column, above, eps[k])):
                kept.append((column, k, trend, edges))
    inputs, features, trends, cuts = zip(*kept or [(low[:, 0], 0, 1, np.empty(0))], strict=True)
    return Binned.of(list(inputs), np.array(features), np.array(trends), list(cuts))


class CertifiedBoosting(ClassifierMixin, BaseEstimator):
    """Boosted trees, trained for the worst case when each feature may move by `eps`.

    eps: a number, or one for each feature, in the features' own units. 0 means that a feature cannot move.
    bounds: (low, high), each a number or one for each feature, which no input can leave; or None.
    The rest are those of scikit-learn's `HistGradientBoostingClassifier`.
    """

    def __init__(
        self,
        eps: Any = 0.0,
        bounds: Any = None,
        *,
        max_iter: int = 200,
        learning_rate: float = 0.2,
        max_leaf_nodes: int = 31,
        min_samples_leaf: int = 10,
        l2_regularization: float = 0.0,
        max_features: float = 0.3,
        random_state: Any = 0,
    ) -> None:
        self.eps, self.bounds, self.random_state = eps, bounds, random_state
        self.max_iter, self.learning_rate, self.l2_regularization = max_iter, learning_rate, l2_regularization
        self.max_leaf_nodes, self.min_samples_leaf, self.max_features = max_leaf_nodes, min_samples_leaf, max_features

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=float)
        check_classification_targets(y)
        self.classes_, index = np.unique(y, return_inverse=True)
        if (count := len(self.classes_)) != 2:
            raise InputError(f"Only binary classification is supported, and y holds {count} class{'es' * (count > 1)}")
        settings, eps = self.get_params(), self._for_each_feature("eps", self.eps)
        del settings["eps"], settings["bounds"]
        seed = check_random_state(settings.pop("random_state")).randint(2**31)
        binned = worst_corners(*self._box(X, eps), index == 1, eps)
        trees = [
            Tree(
                feature, threshold, np.where(feature == LEAF, -1, left.astype(int)), right, feature < 0, value[:, None]
            )
            for feature, threshold, left, right, value in binned.grow(index, np.ones(len(y)), seed, **settings)
        ]
        self.n_iter_ = len(trees)
        # For each class, the log-odds in its favour.
        self._margins = [TreeSum(trees, np.array([sign]), 0.0, single=False) for sign in (-1.0, 1.0)]
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of the second class, (n,)."""
        check_is_fitted(self)
        return self._margins[1].at(validate_data(self, X, dtype=float, reset=False))

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, 2). They are fitted to worst cases, so on unmoved rows they are not calibrated."""
        return expit(self.decision_function(X)[:, None] * [-1, 1])

    def predict(self, X: Any) -> np.ndarray:
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]

    def certify(self, X: Any, y: Any, eps: Any = None) -> np.ndarray:
        """For each row, True if `predict` is proved to give its label throughout its box.

        eps: another radius than the one trained for. A row that branch and bound leaves undecided is False.
        """
        check_is_fitted(self)
        X, y = validate_data(self, X, dtype=float, reset=False), column_or_1d(y)
        check_consistent_length(X, y)
        if unknown := [label for label in dict.fromkeys(y.tolist()) if label not in self.classes_.tolist()]:
            raise InputError(f"y holds {unknown[0]!r}, and the classes are {self.classes_.tolist()}")
        low, high = self._box(X, self._for_each_feature("eps", self.eps if eps is None else eps))
        proved = np.zeros(len(y), bool)
        for label, margin in zip(self.classes_, self._margins, strict=True):
            proved[y == label] = margin.decide(low[y == label], high[y == label]) == PROVED
        return proved

    def _for_each_feature(self, name: str, given: Any) -> np.ndarray:
        """A dictionary or a pandas Series is matched to the columns by name, and never by position."""
        if hasattr(given, "keys"):
            given, columns = dict(given), list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
            if odd := [key for key in (*given, *columns) if (key in given) != (key in columns)]:
                hint = 'give X as a DataFrame; in a pipeline, use set_output(transform="pandas")'
                fix = "name each column once" if hasattr(self, "feature_names_in_") else f"X has no names, so {hint}"
                raise InputError(f"{name} and X differ in the column {odd[0]!r}: {fix}")
            given = [given[column] for column in columns]
        try:
            values = np.broadcast_to(np.asarray(given, float), self.n_features_in_)
        except TypeError, ValueError:
            raise InputError(
                f"{name} must be a number, or one for each of the {self.n_features_in_} features"
            ) from None
        if np.isnan(values).any():
            raise InputError(f"{name} holds None or NaN: give numbers, with inf for a bound that does not apply")
        return values

    def _box(self, X: np.ndarray, eps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not (np.isfinite(eps) & (eps >= 0)).all():
            raise InputError("eps must be finite, and at least 0")
        if self.bounds is None:
            return X - eps, X + eps
        if not isinstance(self.bounds, tuple | list | np.ndarray) or len(self.bounds) != 2:
            raise InputError("bounds must be (low, high), or None")
        least, most = (self._for_each_feature("an end of bounds", end) for end in self.bounds)
        if (least > most).any():
            raise InputError("bounds must be (low, high), in that order")
        for row, k in np.argwhere((least > X) | (most < X))[:1]:
            feature = self.feature_names_in_[k] if hasattr(self, "feature_names_in_") else int(k)
            raise InputError(
                f"feature {feature!r} holds {X[row, k]:g}, outside its bounds of {least[k]:g} to {most[k]:g}"
            )
        return np.maximum(X - eps, least), np.minimum(X + eps, most)
