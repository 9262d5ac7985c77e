"""Tree ensembles as plain tensors: scores, and lower bounds over boxes, from one table look-up a feature.

Each tree's leaves (64 at most) are bits of one word, ordered by value. A table gives the leaves that a feature's
value, or range, leaves possible. What survives every feature is the row's leaf; for a box, its lowest bit is the
worst leaf within reach. The bit trick is QuickScorer's (Lucchese et al. 2015).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_LEAVES = 64
UNIT = 2.0**-20  # leaves are whole multiples of this, so that their sum is the same in any order
CPU_BATCH, GPU_BATCH = 1 << 19, 1 << 26  # rows × trees at a time
LEAF = -1


class Trees:
    """A sum of trees. `nodes` holds, each (trees, nodes):

    feature: the column tested, or -1 at a leaf. threshold: a row goes left if its value is at most this.
    left, right: the children. value: a leaf's share of the sum, in UNITs.
    `logistic` says that the sum is a logit, and not already a probability.
    """

    def __init__(self, nodes: dict[str, Tensor], logistic: bool) -> None:
        self.nodes, self.logistic = nodes, logistic
        feature, threshold, left, right, value = (
            nodes[name].cpu().numpy() for name in ("feature", "threshold", "left", "right", "value")
        )
        used = np.unique(feature[feature != LEAF])
        cuts = [np.unique(threshold[feature == column]) for column in used]
        tree, node, first, last = _leaf_bins(feature, threshold, left, right, used, cuts)
        order = np.lexsort([value[tree, node], tree])
        order = order[(first[order] <= last[order]).all(1)]  # a certified booster has leaves that only a box can reach
        tree, node, first, last = tree[order], node[order], first[order], last[order]
        place = np.arange(len(tree)) - np.searchsorted(tree, tree)
        word = np.int32 if place.max() < 32 else np.int64
        bit = np.left_shift(word(1), place.astype(word))

        def table(bins: np.ndarray, size: int) -> np.ndarray:
            """Row b: the leaves whose entry in `bins` is at most b."""
            marks = np.zeros((size + 1, len(feature)), word)
            np.add.at(marks, (bins, tree), bit)
            return marks.cumsum(0, dtype=word)[:size]

        values = np.zeros((len(feature), MAX_LEAVES), np.int32)
        values[tree, place] = value[tree, node]
        padded = np.full((len(used), max(map(len, cuts), default=0) + 1), np.inf, np.float32)
        self._begun, self._unfinished = [], []
        device = nodes["value"].device
        for k, column_cuts in enumerate(cuts):
            padded[k, : len(column_cuts)] = column_cuts
            self._begun.append(torch.as_tensor(table(first[:, k], len(column_cuts) + 1), device=device))
            self._unfinished.append(torch.as_tensor(~table(last[:, k] + 1, len(column_cuts) + 1), device=device))
        self._holding = [begun & unfinished for begun, unfinished in zip(self._begun, self._unfinished, strict=True)]
        self._used, self._cuts, self._values = (torch.as_tensor(a, device=device) for a in (used, padded, values))
        self._used = self._used.long()
        self._sum_type = torch.int32 if np.abs(values).max(1).sum(dtype=np.int64) < 2**31 else torch.int64
        # A power of two as a float has its logarithm, plus 127, in the exponent bits.
        self._offsets = torch.arange(len(feature), dtype=torch.int32, device=device) * MAX_LEAVES - 127

    def on(self, device: torch.device) -> "Trees":
        if device == self._cuts.device:
            return self
        return Trees({name: tensor.to(device) for name, tensor in self.nodes.items()}, self.logistic)

    def total(self, x: Tensor) -> Tensor:
        """x: (n, features), float32 -> the sum, (n,), exact in float64."""
        return self._sum(self._holding, self._bins(x), one_leaf=True)

    def least_total(self, low: Tensor, high: Tensor) -> Tensor:
        """A lower bound on `total` between `low` and `high`: the sum of each tree's worst leaf within reach."""
        return self._sum(self._unfinished + self._begun, torch.cat([self._bins(low), self._bins(high)]))

    def probability(self, x: Tensor) -> Tensor:
        return self._as_probability(self.total(x))

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        return self._as_probability(self.least_total(low, high))

    def stored(self) -> tuple[str, dict[str, Tensor]]:
        return "logit trees" if self.logistic else "probability trees", self.nodes

    def _as_probability(self, total: Tensor) -> Tensor:
        return (total.sigmoid() if self.logistic else total.clamp(0, 1)).float()

    def _bins(self, x: Tensor) -> Tensor:
        return torch.searchsorted(self._cuts, x.T.index_select(0, self._used), out_int32=True)

    def _sum(self, tables: list[Tensor], bins: Tensor, *, one_leaf: bool = False) -> Tensor:
        totals = []
        for part in bins.split(max(1, (CPU_BATCH if bins.is_cpu else GPU_BATCH) // len(self._values)), 1):
            shape = part.shape[1], len(self._values)
            possible = tables[0].index_select(0, part[0]) if tables else self._offsets.new_ones(shape)
            for table, row in zip(tables[1:], part[1:], strict=True):
                possible &= table.index_select(0, row)
            worst = possible if one_leaf else possible.bitwise_and_(-possible)
            leaf = worst.float().abs_().view(torch.int32).bitwise_right_shift_(23).add_(self._offsets)
            values = self._values.flatten().index_select(0, leaf.flatten()).view_as(leaf)
            totals.append(values.sum(1, dtype=self._sum_type))
        return torch.cat(totals).double() * UNIT


def _leaf_bins(
    feature: np.ndarray, threshold: np.ndarray, left: np.ndarray, right: np.ndarray, used: np.ndarray, cuts: list[Any]
) -> tuple[np.ndarray, ...]:
    """Each leaf's tree and node, and its first and last bin (leaves, used features), found level by level."""
    cut = np.zeros(feature.shape, np.int64)
    for column, column_cuts in zip(used, cuts, strict=True):
        cut[feature == column] = np.searchsorted(column_cuts, threshold[feature == column])
    tree, node = np.arange(len(feature)), np.zeros(len(feature), np.int64)
    last = np.tile(np.array([len(column_cuts) for column_cuts in cuts], np.int64), (len(tree), 1))
    level, leaves = (tree, node, np.zeros_like(last), last), []
    for _ in range(MAX_LEAVES):
        is_leaf = feature[level[0], level[1]] == LEAF
        leaves.append([part[is_leaf] for part in level])
        tree, node, first, last = (part[~is_leaf] for part in level)
        if not len(tree):
            return tuple(np.concatenate(parts) for parts in zip(*leaves, strict=True))
        if len(tree) > len(feature) * MAX_LEAVES:
            break
        tested = np.arange(len(tree)), np.searchsorted(used, feature[tree, node])
        left_last, right_first = last.copy(), first.copy()
        left_last[tested] = np.minimum(last[tested], cut[tree, node])
        right_first[tested] = np.maximum(first[tested], cut[tree, node] + 1)
        children = np.r_[left[tree, node], right[tree, node]]
        level = (np.r_[tree, tree], children, np.r_[first, right_first], np.r_[left_last, last])
    raise ValueError(f"a tree has more than {MAX_LEAVES} leaves")


def packed(trees: Sequence[Sequence[np.ndarray]], logistic: bool) -> Trees:
    """From each tree's feature, threshold, left, right and value arrays, with float64 thresholds and values."""
    size = max(len(tree[0]) for tree in trees)
    feature, threshold, left, right, value = (
        torch.tensor(np.stack([np.pad(np.asarray(a, float), (0, size - len(a)), constant_values=LEAF) for a in part]))
        for part in zip(*trees, strict=True)
    )
    # Rounded down, a threshold splits float32 values just as it did in float64.
    rounded = threshold.float()
    rounded = torch.where(rounded > threshold, rounded.nextafter(torch.tensor(-math.inf)), rounded)
    value = (value * (feature == LEAF) / UNIT).round().clamp(-(2**30), 2**30)
    nodes = {"feature": feature.short(), "left": left.short(), "right": right.short(), "value": value.int()}
    return Trees(nodes | {"threshold": rounded}, logistic)


def averaged(boosters: Sequence[Trees]) -> Trees:
    """One sum of trees whose logit is the mean of theirs."""
    size = max(each.nodes["value"].shape[1] for each in boosters)

    def together(name: str) -> Tensor:
        parts = [each.nodes[name] for each in boosters]
        return torch.cat([torch.nn.functional.pad(part, (0, size - part.shape[1]), value=LEAF) for part in parts])

    nodes = {name: together(name) for name in boosters[0].nodes}
    return Trees(nodes | {"value": (nodes["value"].double() / len(boosters)).round().int()}, logistic=True)


def from_forest(forest: Any, columns: np.ndarray) -> Trees:
    """A fitted scikit-learn forest of two classes, whose inputs were the features `columns`."""
    trees = []
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        feature = np.where(tree.children_left < 0, LEAF, columns[tree.feature.clip(0)])
        share = tree.value[:, 0, 1] / len(forest.estimators_)
        trees.append((feature, tree.threshold, tree.children_left, tree.children_right, share))
    return packed(trees, logistic=False)


def from_boosting(boosting: Any, columns: np.ndarray, edges: list[np.ndarray]) -> Trees:
    """A HistGradientBoostingClassifier of two classes, fitted on the bin numbers of the features `columns`."""
    edge = np.stack([np.pad(cuts, (0, 256 - len(cuts))) for cuts in edges])
    trees = []
    for k, (predictor,) in enumerate(boosting._predictors):
        nodes = predictor.nodes
        feature = np.where(nodes["is_leaf"], LEAF, columns[nodes["feature_idx"]])
        value = nodes["value"] + (k == 0) * boosting._baseline_prediction.item()
        trees.append(
            (
                feature,
                edge[nodes["feature_idx"], nodes["num_threshold"].astype(int)],
                nodes["left"],
                nodes["right"],
                value,
            )
        )
    return packed(trees, logistic=True)
