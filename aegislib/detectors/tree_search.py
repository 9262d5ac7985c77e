"""The loops of `TreeSum`, compiled by Numba. Nodes are numbered across all trees, and a leaf is its own child."""

import numpy as np
from numpy import ndarray

from aegislib.compiling import compiled

EVADED, UNDECIDED, PROVED = -1, 0, 1
BLOCK = 64  # rows that go down a tree together, so that the processor overlaps their steps
DEEPEST = 400  # of the branches


@compiled
def sum_leaves(
    x: ndarray,
    roots: ndarray,
    depths: ndarray,
    feature: ndarray,
    threshold: ndarray,
    children: ndarray,
    missing_right: ndarray,
    value: ndarray,
) -> ndarray:
    totals, nodes = np.zeros(len(x)), np.empty(BLOCK, np.uint32)
    for start in range(0, len(x), BLOCK):
        rows, sums = x[start : start + BLOCK], totals[start : start + BLOCK]
        for tree in range(len(roots)):
            nodes[:] = roots[tree]
            for _ in range(depths[tree]):
                for k in range(len(rows)):
                    node = nodes[k]
                    given = rows[k, feature[node]]
                    right = (given > threshold[node]) | (np.isnan(given) & missing_right[node])
                    nodes[k] = children[node, np.uint32(right)]
            for k in range(len(rows)):
                sums[k] += value[nodes[k]]
    return totals


@compiled
def _best_cut(left_gain: ndarray, right_gain: ndarray, cut_feature: ndarray) -> tuple[int, bool]:
    """The cut that raises the bound most on both of its sides, or -1 if no trees disagree, and whether its left side
    is the lower. A gain is what one tree loses if a box lies wholly on that side of a cut. The gains are cleared."""
    best, best_score, left_first, later = -1, 0.0, True, 0.0
    for cut in range(len(cut_feature) - 1, -1, -1):
        if cut + 1 == len(cut_feature) or cut_feature[cut + 1] != cut_feature[cut]:
            later = 0.0
        later += left_gain[cut]
        left_gain[cut] = later
    earlier = 0.0
    for cut in range(len(cut_feature)):
        if cut == 0 or cut_feature[cut - 1] != cut_feature[cut]:
            earlier = 0.0
        earlier += right_gain[cut]
        if earlier * left_gain[cut] > best_score:
            best, best_score, left_first = cut, earlier * left_gain[cut], left_gain[cut] < earlier
        left_gain[cut] = right_gain[cut] = 0.0
    return best, left_first


@compiled
def decide_boxes(
    lows: ndarray,
    highs: ndarray,
    bar: float,
    steps: int,
    roots: ndarray,
    cut_feature: ndarray,
    feature: ndarray,
    cut: ndarray,
    children: ndarray,
    missing_right: ndarray,
    value: ndarray,
) -> ndarray:
    """Depth-first branch and bound on each box of bins. A box's bound is the sum of each tree's least leaf within
    reach. If those leaves can all be reached at once, the bound is met. If not, the box is cut where they differ."""
    verdicts = np.full(len(lows), UNDECIDED)
    # The part of the trees that a box leaves open: its nodes, where each one's two children are, and its least leaf.
    nodes, below, least = np.empty(len(value), np.uint32), np.empty(len(value), np.uint32), np.empty(len(value))
    left_gain, right_gain = np.zeros(len(cut_feature)), np.zeros(len(cut_feature))
    # The boxes that wait: their ends, the first open node of each open tree, and the sum of the other trees.
    low, high = np.empty((DEEPEST, lows.shape[1]), np.int32), np.empty((DEEPEST, lows.shape[1]), np.int32)
    tops, open_trees, settled = (
        np.empty((DEEPEST, len(roots)), np.uint32),
        np.empty(DEEPEST, np.int64),
        np.empty(DEEPEST),
    )

    def first_open(node: int, at: int) -> int:
        while cut[node] >= 0:
            start, end = low[at, feature[node]], high[at, feature[node]]
            if start <= cut[node] < end:
                break
            node = children[node, np.uint32(missing_right[node] if start < 0 else start > cut[node])]
        return node

    for row in range(len(lows)):
        low[0], high[0], tops[0], open_trees[0], settled[0], at = lows[row], highs[row], roots, len(roots), 0.0, 0
        for _ in range(steps):
            trees = 0
            for k in range(open_trees[at]):
                node = first_open(tops[at, k], at)
                if cut[node] < 0:
                    settled[at] += value[node]
                else:
                    nodes[trees] = tops[at, trees] = node
                    trees += 1
            open_trees[at], size, k = trees, trees, 0
            while k < size:
                if cut[nodes[k]] >= 0:
                    nodes[size], nodes[size + 1] = (
                        first_open(children[nodes[k], 0], at),
                        first_open(children[nodes[k], 1], at),
                    )
                    below[k], size = size, size + 2
                k += 1
            for k in range(size - 1, -1, -1):
                least[k] = value[nodes[k]] if cut[nodes[k]] < 0 else min(least[below[k]], least[below[k] + 1])

            if settled[at] + least[:trees].sum() > bar:
                at -= 1
                if at < 0:
                    verdicts[row] = PROVED
                    break
                continue
            for k in range(trees):  # down to each tree's least leaf
                while cut[nodes[k]] >= 0:
                    difference = least[below[k] + 1] - least[below[k]]
                    gains = right_gain if difference >= 0 else left_gain
                    gains[cut[nodes[k]]] += abs(difference) + 1e-9
                    k = below[k] + (difference < 0)
            chosen, left_first = _best_cut(left_gain, right_gain, cut_feature)
            if chosen < 0:
                verdicts[row] = EVADED
            if chosen < 0 or at + 1 == DEEPEST:
                break
            low[at + 1], high[at + 1], tops[at + 1, :trees] = low[at], high[at], tops[at, :trees]
            open_trees[at + 1], settled[at + 1] = trees, settled[at]
            high[at + left_first, cut_feature[chosen]], low[at + 1 - left_first, cut_feature[chosen]] = (
                chosen,
                chosen + 1,
            )
            at += 1
    return verdicts
