"""A random forest for regression (Breiman 2001), compiled by Numba, for a surrogate that is refitted all the time.

It grows scikit-learn's trees, with one difference. A node tries `PLACES` thresholds for a feature, spread evenly over
the ranks that its rows hold, where scikit-learn sorts the rows and tries them all.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from aegislib.compiling import compiled, in_threads

PLACES = 32
TREES_AT_ONCE = 10
# A row is summed as two integers, which is quicker than four floats. Their high bits hold its weighted targets, rounded
# to TARGET_BITS. The low bits of the first hold its weight, and of the second 1, so there must be under 2 ** 20 rows.
LOW_BITS, TARGET_BITS = 20, 22
COUNTS = 2**LOW_BITS - 1


class Forest(NamedTuple):
    """Each is (trees, nodes), with the root first. A row goes left if its feature is at most the threshold.

    left: the left child, which the right one follows, or 0 at a leaf. value: (trees, nodes, 2), the mean targets.
    weight: the bootstrap's draws that reach the node, or 0 where the tree has no such node.
    """

    feature: ndarray
    threshold: ndarray
    left: ndarray
    value: ndarray
    weight: ndarray

    def votes(self, x: ndarray) -> ndarray:
        """(n, features) -> each tree's prediction, (trees, n, 2)."""
        return _votes(np.ascontiguousarray(x, np.float32), self.feature, self.threshold, self.left, self.value)

    def for_shap(self, output: int) -> dict[str, list[dict[str, ndarray]]]:
        """One output's model, as `shap.TreeExplainer` takes it."""
        trees = []
        for each in zip(*self, strict=True):
            feature, threshold, left, value, weight = (part[each[-1] > 0] for part in each)
            children = np.where(left > 0, left.astype(int) + np.array([[0], [1]]), -1)
            sides = {"children_left": children[0], "children_right": children[1], "children_default": children[0]}
            tests = {"features": feature.astype(int), "thresholds": threshold.astype(float)}
            trees.append(sides | tests | {"values": value[:, [output]] / len(self.left), "node_sample_weight": weight})
        return {"trees": trees}


def fit_forest(x: ndarray, y: ndarray, *, trees: int, depth: int, leaf: int, seed: int) -> Forest:
    """x: (n, features). y: (n, 2). A split tries the square root of the features, and a leaf holds `leaf` distinct
    rows or more. The forest does not depend on the number of threads."""
    columns, y = np.ascontiguousarray(x.T, np.float32), np.ascontiguousarray(y, float)
    ranks, shape = _ranks(columns, columns.argsort(1)), (trees, 2 * max(1, len(x) // leaf))
    kinds = {"feature": np.uint32, "threshold": np.float32, "left": np.uint32, "weight": float}
    forest = Forest(**{name: np.zeros(shape, kind) for name, kind in kinds.items()}, value=np.zeros((*shape, 2)))
    states, tried = np.random.SeedSequence(seed).generate_state(trees, np.uint64), max(1, math.isqrt(len(columns)))

    def grow(some: slice) -> None:
        for k in range(trees)[some]:
            _grow(columns, ranks, y, depth, leaf, tried, states[k : k + 1], *(part[k] for part in forest))

    in_threads(grow, trees, TREES_AT_ONCE)
    return forest


@compiled
def _ranks(columns: ndarray, order: ndarray) -> ndarray:
    """Each value's place among its column's distinct values."""
    ranks = np.zeros(columns.shape, np.uint32)
    for k in range(len(columns)):
        for place in range(1, columns.shape[1]):
            row, before = order[k, place], order[k, place - 1]
            ranks[k, row] = ranks[k, before] + (columns[k, row] > columns[k, before])
    return ranks


@compiled
def _below(limit: int, state: ndarray) -> int:
    """A random whole number, from the high bits of Knuth's 64-bit congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return int(np.int64(state[0] >> np.uint64(33))) * limit >> 31


@compiled
def _worth(one: int, two: int) -> float:
    """Of some rows, from their sums: the squared error that their mean explains."""
    return (float(one >> LOW_BITS) ** 2 + float(two >> LOW_BITS) ** 2) / (one & COUNTS)


@compiled
def _best_cut(
    ranks: ndarray, rows: ndarray, sums: ndarray, total: tuple, leaf: int, held: ndarray, bins: ndarray
) -> tuple:
    """For one feature: the best split's score and the lowest rank that goes right. The score is 0 if no split leaves
    `leaf` rows on each side, and -1 if the feature is constant.

    sums: (rows, 2), each row's two integers. total: their sums. held, bins: space to work in.
    """
    least, most = ranks[rows[0]], ranks[rows[0]]
    for k in range(len(rows)):
        held[k] = ranks[rows[k]]
        least, most = min(least, held[k]), max(most, held[k])
    if least == most:
        return -1.0, 0
    scale = (min(PLACES, 2 * len(rows)) << 32) // (np.int64(most - least) + 1)
    used = (np.int64(most - least) * scale >> 32) + 1
    bins[:used] = 0
    for k in range(len(rows)):
        own = np.uint32(np.int64(held[k] - least) * scale >> 32)
        bins[own, 0] += sums[k, 0]
        bins[own, 1] += sums[k, 1]

    best, chosen, one, two = 0.0, 0, 0, 0
    for place in range(used - 1):
        one, two = one + bins[place, 0], two + bins[place, 1]
        count = two & COUNTS
        score = _worth(one, two) + _worth(total[0] - one, total[1] - two)
        better = (score > best) & (leaf <= count) & (count <= len(rows) - leaf)
        best, chosen = (score if better else best), (place if better else chosen)
    return best, least + (((chosen + 1) << 32) + scale - 1) // scale


@compiled
def _partition(column: ndarray, ranks: ndarray, cut: int, rows: ndarray, sums: ndarray) -> tuple:
    """Move the rows that rank below `cut` to the front. Returns their number, and a threshold halfway to the rest."""
    front, below, above = 0, np.float32(-np.inf), np.float32(np.inf)
    for k in range(len(rows)):
        row = rows[k]
        goes_left = ranks[row] < cut
        below = max(below, column[row] if goes_left else below)
        above = min(above, above if goes_left else column[row])
        rows[k], rows[front] = rows[front], row
        for part in range(2):
            sums[k, part], sums[front, part] = sums[front, part], sums[k, part]
        front += goes_left
    middle = np.float32(below / 2 + above / 2)
    return front, middle if middle < above else below


@compiled
def _grow(
    columns: ndarray,
    ranks: ndarray,
    y: ndarray,
    depth: int,
    leaf: int,
    tried: int,
    state: ndarray,
    feature: ndarray,
    threshold: ndarray,
    left: ndarray,
    value: ndarray,
    weight: ndarray,
) -> None:
    """Fill one tree's arrays from a bootstrap sample. Each node owns a stretch of `rows` and `sums`."""
    draws = np.zeros(len(y), np.int64)
    for _ in range(len(y)):
        draws[_below(len(y), state)] += 1
    rows = np.flatnonzero(draws).astype(np.uint32)
    sums, lowest = np.empty((len(rows), 2), np.int64), y.min()
    scale = 2**TARGET_BITS / max(y.max() - lowest, 1e-30)
    for k, row in enumerate(rows):
        sums[k, 0] = (draws[row] * int((y[row, 0] - lowest) * scale) << LOW_BITS) + draws[row]
        sums[k, 1] = (draws[row] * int((y[row, 1] - lowest) * scale) << LOW_BITS) + 1
    held, bins, order = np.empty(len(rows), np.uint32), np.empty((PLACES, 2), np.int64), np.arange(len(columns))

    waiting, size = [(0, 0, len(rows), 0, 0)], 1
    while waiting:
        node, start, end, level, constant = waiting.pop()  # the first `constant` of `order` do not vary here
        one, two = 0, 0
        for k in range(start, end):
            one, two = one + sums[k, 0], two + sums[k, 1]
        weight[node] = one & COUNTS
        value[node, 0] = lowest + (one >> LOW_BITS) / weight[node] / scale
        value[node, 1] = lowest + (two >> LOW_BITS) / weight[node] / scale
        if level == depth or end - start < 2 * leaf:
            continue
        own_rows, own_sums = rows[start:end], sums[start:end]
        best, cut, varied = _worth(one, two) * (1 + 1e-12), 0, 0
        while varied < tried and constant + varied < len(order):
            k = constant + varied
            other = k + _below(len(order) - k, state)
            order[k], order[other] = order[other], order[k]
            score, rank = _best_cut(ranks[order[k]], own_rows, own_sums, (one, two), leaf, held, bins)
            if score > best:
                best, cut, feature[node] = score, rank, order[k]
            if score < 0:
                order[k], order[constant] = order[constant], order[k]
            constant, varied = constant + (score < 0), varied + (score >= 0)
        if cut:
            front, threshold[node] = _partition(columns[feature[node]], ranks[feature[node]], cut, own_rows, own_sums)
            waiting.append((size, start, start + front, level + 1, constant))
            waiting.append((size + 1, start + front, end, level + 1, constant))
            left[node], size = size, size + 2


@compiled
def _votes(x: ndarray, feature: ndarray, threshold: ndarray, left: ndarray, value: ndarray) -> ndarray:
    votes = np.empty((len(left), len(x), 2))
    for tree in range(len(left)):
        for row in range(len(x)):
            node = 0
            while left[tree, node]:
                node = left[tree, node] + (x[row, feature[tree, node]] > threshold[tree, node])
            votes[tree, row, 0], votes[tree, row, 1] = value[tree, node, 0], value[tree, node, 1]
    return votes
