"""Tree ensembles as plain tensors: scores, and lower bounds over boxes, from one table look-up a feature.

Each tree's leaves (64 at most) are bits of one word, ordered by value. A table gives the leaves that a feature's
value, or range, leaves possible. What survives every feature is the row's leaf; for a box, its lowest bit is the
worst leaf within reach. The bit trick is QuickScorer's (Lucchese et al. 2015).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from aegislib.detectors.credit import LEAF, leaf_credits
from aegislib.heap import reuse_freed_blocks

MAX_LEAVES = 64
UNIT = 2.0**-20  # leaves are whole multiples of this, so that their sum is the same in any order
CPU_BATCH, GPU_BATCH = 1 << 18, 1 << 26  # rows × trees at a time
FEW_ROWS, MANY_ROWS = 16, 512
MIXER = 6364136223846793005  # an odd multiplier for hashing


class Trees:
    """A sum of trees. `nodes` holds, each (trees, nodes):

    feature: the column tested, or -1 at a leaf. threshold: a row goes left if its value is at most this.
    left, right: the children. value: a leaf's share of the sum, in UNITs.
    `logistic` says that the sum is a logit, and not already a probability.
    """

    def __init__(self, nodes: dict[str, Tensor], logistic: bool) -> None:
        reuse_freed_blocks()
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
        padded = np.full((len(used), 1 << max(map(len, cuts), default=0).bit_length()), np.inf, np.float32)
        begun, unfinished = ([np.empty((0, len(feature)), word)] for _ in range(2))
        for k, column_cuts in enumerate(cuts):
            padded[k, : len(column_cuts)] = column_cuts
            begun.append(table(first[:, k], len(column_cuts) + 1))
            unfinished.append(~table(last[:, k] + 1, len(column_cuts) + 1))
        device = nodes["value"].device
        starts = np.cumsum([len(each) for each in begun], dtype=np.int32)[:-1, None]
        ends = np.concatenate([*unfinished, *begun])
        holding = np.bitwise_and(*np.split(ends, 2))
        self._ends, self._holding, self._starts, self._used, self._cuts, self._values = (
            torch.as_tensor(each, device=device)
            for each in (ends, holding, starts, used.astype(np.int64), padded, values.ravel())
        )
        self._leaves = tree, node, tree * MAX_LEAVES + place
        self._sum_type = torch.int32 if np.abs(values).max(1).sum(dtype=np.int64) < 2**31 else torch.int64
        # A power of two as a float has its logarithm, plus 127, in the exponent bits.
        self._offsets = torch.arange(len(feature), dtype=torch.int32, device=device) * MAX_LEAVES - 127

    def on(self, device: torch.device) -> Trees:
        if device == self._cuts.device:
            return self
        return Trees({name: tensor.to(device) for name, tensor in self.nodes.items()}, self.logistic)

    def total(self, x: Tensor) -> Tensor:
        """x: (n, features), float32 -> the sum, (n,), exact in float64."""
        return _once_each(self._point_total, self._bins(x))

    def least_total(self, low: Tensor, high: Tensor) -> Tensor:
        """A lower bound on `total` between `low` and `high`: the sum of each tree's worst leaf within reach."""
        bins = torch.cat([self._bins(low), self._bins(high) + len(self._holding)])
        return _once_each(self._box_total, bins)

    def knowing(self, benign: Tensor) -> Trees:
        """With `benign`, how many of these rows end at each leaf, among its nodes."""
        tree, node, places = self._leaves
        reached = torch.cat(list(self._reached(self._bins(benign)))).flatten().bincount(minlength=len(self._values))
        counts = torch.zeros_like(self.nodes["value"])
        counts[tree, node] = reached[places].int()
        return Trees(self.nodes | {"benign": counts}, self.logistic)

    def credit(self, x: Tensor) -> Tensor:
        """(n, features): how much each feature raised `total` above its mean on the rows that it is `knowing`."""

        def credits(bins: Tensor) -> Tensor:
            return torch.cat([embedding_bag(part, self._credits, mode="sum") for part in self._reached(bins)])

        found = x.new_zeros(x.shape)
        if len(self._used):
            found.index_copy_(1, self._used, _once_each(credits, self._bins(x)))
        return found

    @cached_property
    def _credits(self) -> Tensor:
        """(trees × MAX_LEAVES, used features)."""
        tree, node, places = self._leaves
        nodes, used = {name: each.cpu().numpy() for name, each in self.nodes.items()}, self._used.cpu().numpy()
        table = np.zeros((len(self._values), len(used)), np.float32)
        table[places] = leaf_credits(nodes, used)[tree, node] * UNIT
        return torch.as_tensor(table, device=self._used.device)

    def probability(self, x: Tensor) -> Tensor:
        return self._as_probability(self.total(x))

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        return self._as_probability(self.least_total(low, high))

    def stored(self) -> tuple[str, dict[str, Tensor]]:
        return "logit trees" if self.logistic else "probability trees", self.nodes

    def _as_probability(self, total: Tensor) -> Tensor:
        return (total.sigmoid() if self.logistic else total.clamp(0, 1)).float()

    def _bins(self, x: Tensor) -> Tensor:
        """(used features, n): for each value, its row in the tables."""
        parts = x.split(max(1, (CPU_BATCH if x.is_cpu else GPU_BATCH) // x.shape[1]))
        found = [_places(self._cuts, part.T.index_select(0, self._used)).add_(self._starts) for part in parts]
        return torch.cat(found, 1) if len(found) > 1 else found[0]

    def _point_total(self, bins: Tensor) -> Tensor:
        return self._sum(self._reached(bins))

    def _box_total(self, bins: Tensor) -> Tensor:
        return self._sum(self._reached(bins, boxes=True))

    def _reached(self, bins: Tensor, *, boxes: bool = False) -> Iterator[Tensor]:
        """For some rows at a time, (rows, trees): the place in `_values` of each tree's leaf, or its worst in reach."""
        step = max(1, (CPU_BATCH if bins.is_cpu else GPU_BATCH) // len(self._offsets))
        for part in bins.split(step, 1) if bins.shape[1] > step else [bins]:
            possible = _common_bits(self._ends if boxes else self._holding, part)
            possible = possible if len(part) else possible.fill_(1)  # with no test, each tree is one leaf
            worst = possible.bitwise_and_(-possible) if boxes else possible
            yield worst.float().abs_().view(torch.int32).bitwise_right_shift_(23).add_(self._offsets)

    def _sum(self, leaves: Iterator[Tensor]) -> Tensor:
        values = (self._values.index_select(0, each.view(-1)).view_as(each) for each in leaves)
        totals = [each.sum(1, dtype=self._sum_type) for each in values]
        return (torch.cat(totals) if len(totals) > 1 else totals[0]).double().mul_(UNIT)


def _places(cuts: Tensor, values: Tensor) -> Tensor:
    """`searchsorted`. cuts: (k, a power of two), each row ending in infinity. values: (k, n).

    On a CPU, halving all the ranges in step is over twice as fast, since no branch is mispredicted.
    """
    if values.shape[1] < MANY_ROWS or not values.is_cpu or not len(cuts):
        return torch.searchsorted(cuts, values, out_int32=True)
    places, width = torch.zeros(values.shape, dtype=torch.int32), cuts.shape[1]
    for step in (width >> k for k in range(1, width.bit_length())):
        passed = cuts[:, step - 1 :].gather(1, places).lt_(values).view(torch.int32)
        places.add_(passed.clamp_max_(step))  # the bits of 1.0 are a larger number than any step
    return places


def _common_bits(table: Tensor, rows: Tensor) -> Tensor:
    """rows: (k, n), into `table` -> (n, trees), the bits that all k of them have."""
    if not len(rows) or (rows.is_cpu and rows.shape[1] <= FEW_ROWS):  # these take as long as their calls do
        return torch.from_numpy(np.bitwise_and.reduce(table.cpu().numpy()[rows.cpu().numpy()])).to(table.device)
    common = table.index_select(0, rows[0])
    for row in rows[1:]:
        common &= table.index_select(0, row)
    return common


def _once_each(work: Callable[[Tensor], Tensor], bins: Tensor) -> Tensor:
    """`work` on bins (k, n) -> (n, ...). Many flows fall in the same bins, and are worked on once."""
    if bins.shape[1] < MANY_ROWS or not bins.is_cpu:
        return work(bins)
    hashed = torch.zeros(bins.shape[1], dtype=torch.int64)
    for row in bins:
        torch.add(row, hashed, alpha=MIXER, out=hashed)
    place, hashes = pd.factorize(hashed.numpy())
    if len(hashes) > 0.9 * len(place):
        return work(bins)
    chosen = np.empty(len(hashes), np.int64)
    chosen[place] = np.arange(len(place))
    distinct = bins.numpy().take(chosen, 1)
    if not np.array_equal(distinct.take(place, 1), bins.numpy()):
        return work(bins)
    return work(torch.from_numpy(distinct)).index_select(0, torch.from_numpy(place))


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


def joined_nodes(sums: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The nodes of one sum that has all the trees of these."""
    size = max(each["value"].shape[1] for each in sums)
    return {
        name: torch.cat([pad(each[name], (0, size - each[name].shape[1]), value=LEAF) for each in sums])
        for name in sums[0]
    }


def averaged(boosters: Sequence[Trees]) -> Trees:
    """One sum of trees whose logit is the mean of theirs."""
    nodes = joined_nodes([each.nodes for each in boosters])
    return Trees(nodes | {"value": (nodes["value"].double() / len(boosters)).round().int()}, logistic=True)


def from_forest(forest: Any, columns: np.ndarray) -> Trees:
    """A fitted scikit-learn forest of two classes, whose inputs were the features `columns`."""
    trees = []
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        feature = np.where(tree.children_left < 0, LEAF, columns[tree.feature.clip(0)])
        share = tree.value[:, 0, 1] / len(forest.estimators_)
        trees.append((feature, tree.threshold, tree.children_left, tree.children_right, share))
    return packed(trees, logistic=False)
