"""A sum of trees of any depth: its value at points, and whether it stays above zero throughout a box."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from aegislib.compiling import in_threads
from aegislib.detectors.tree_search import PROVED, UNDECIDED, decide_boxes, sum_leaves

TOLERANCE = 1e-5  # a library adds its leaves in single precision, so sums this near zero are left to the model itself
MOST_STEPS = 2_000  # of branch and bound, for one box
MOST_MISSING = 4  # inputs of one box that may be either missing or a number


class Tree(NamedTuple):
    """Arrays over its nodes, the root first. A row goes left if its feature is at most the threshold.

    left: negative at a leaf. missing_left: where NaN goes. value: (nodes, outputs), read at the leaves.
    """

    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    missing_left: np.ndarray
    value: np.ndarray


def _depth(tree: Tree) -> int:
    depth, nodes = 0, np.zeros(1, int)
    while len(nodes := nodes[tree.left[nodes] >= 0]):
        depth, nodes = depth + 1, np.r_[tree.left[nodes], tree.right[nodes]]
    return depth


class TreeSum:
    """`constant` plus each tree's leaf, where a leaf is worth its outputs times `weights`.

    single: the library rounds its inputs to single precision.
    """

    def __init__(self, trees: Sequence[Tree], weights: np.ndarray, constant: float, single: bool) -> None:
        trees = [tree for tree in trees if (tree.value @ weights).any()] or trees[:1]
        self.constant, self.single = constant, single
        self._roots = np.cumsum([0, *(len(tree.left) for tree in trees[:-1])]).astype(np.int32)
        self._depths = np.array([_depth(tree) for tree in trees])
        whole = Tree(
            *(
                np.concatenate(parts)
                for parts in zip(*(t._replace(value=t.value @ weights) for t in trees), strict=True)
            )
        )
        is_leaf, first = whole.left < 0, np.repeat(self._roots, [len(tree.left) for tree in trees])
        children = np.stack([whole.left, whole.right], 1) + first[:, None]
        self._children = np.where(is_leaf[:, None], np.arange(len(first))[:, None], children).astype(np.uint32)
        self._feature = np.where(is_leaf, 0, whole.feature).astype(np.uint32)
        self._threshold, self._value = whole.threshold.astype(float), whole.value.astype(float)
        self._missing_right = ~whole.missing_left.astype(bool)
        # Each distinct test is a cut, numbered by feature and then by threshold.
        tests = np.stack([self._feature, self._threshold], 1)[~is_leaf]
        cuts, cut = np.unique(tests, axis=0, return_inverse=True)
        self._cut = np.full(len(first), -1, np.int32)
        self._cut[~is_leaf] = cut
        self._cut_feature, self._cut_threshold = cuts[:, 0].astype(np.int32), cuts[:, 1]

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(x, np.float32 if self.single else float)

    def at(self, x: np.ndarray) -> np.ndarray:
        """(n, features) -> (n,)."""
        nodes = (self._feature, self._threshold, self._children, self._missing_right, self._value)

        def part(rows: slice) -> np.ndarray:
            return sum_leaves(self._rounded(x[rows]).astype(float, copy=False), self._roots, self._depths, *nodes)

        return self.constant + np.concatenate(
            in_threads(part, len(x), max(4_096, -(-len(x) // torch.get_num_threads())))
        )

    def _bins(self, x: np.ndarray) -> np.ndarray:
        """For each value, the first of its feature's cuts at which it goes left. NaN is -1."""
        x, bins = self._rounded(x), np.zeros(x.shape, np.int32)
        starts = self._cut_feature.searchsorted(np.arange(x.shape[1] + 1))
        for k in np.unique(self._cut_feature):
            bins[:, k] = starts[k] + self._cut_threshold[starts[k] : starts[k + 1]].searchsorted(x[:, k])
        return np.where(np.isnan(x), -1, bins)

    def decide(self, low: np.ndarray, high: np.ndarray, steps: int = MOST_STEPS) -> np.ndarray:
        """For each box (n, features): PROVED if the sum is above zero throughout, EVADED if not, or UNDECIDED."""
        lows, highs = self._bins(low), self._bins(high)
        nodes = (self._feature, self._cut, self._children, self._missing_right, self._value)

        def part(rows: slice) -> np.ndarray:
            bar = TOLERANCE - self.constant
            return decide_boxes(lows[rows], highs[rows], bar, steps, self._roots, self._cut_feature, *nodes)

        return np.concatenate(in_threads(part, len(low), 128))

    def decide_with_missing(self, low: np.ndarray, high: np.ndarray, optional: np.ndarray) -> np.ndarray:
        """`decide`, where the `optional` inputs (n, features) may also be missing."""
        optional = optional & np.isin(np.arange(low.shape[1]), self._cut_feature) & ~np.isnan(low)
        count, place = optional.sum(1), optional.cumsum(1) - 1
        verdicts = np.where(count > MOST_MISSING, UNDECIDED, PROVED)
        for case in range(1 << min(MOST_MISSING, count.max(initial=0))):
            rows = np.flatnonzero((verdicts == PROVED) & (case < 1 << count.clip(max=MOST_MISSING)))
            missing = optional[rows] & (case >> place[rows].clip(0) & 1 > 0)
            verdicts[rows] = self.decide(np.where(missing, np.nan, low[rows]), np.where(missing, np.nan, high[rows]))
        return verdicts
