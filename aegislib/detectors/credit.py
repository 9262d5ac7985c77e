"""How much each feature raised a sum of trees above what benign flows get.

A node's value is the mean of its leaves over benign flows. Each step down a tree changes that value, and the change
is credited to the feature that the step tested (Saabas 2014). A row's credits add up to its sum less the benign mean.
"""

import numpy as np

LEAF = -1


def leaf_credits(nodes: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """(trees, nodes, features): the credits on the way to each node, in the units of `value`.

    nodes: as in `Trees`, with `benign`, the benign flows that ended at each leaf. features: those tested, sorted.
    """
    feature, left, right = nodes["feature"], nodes["left"], nodes["right"]
    levels, tree, node = [], np.arange(len(feature)), np.zeros(len(feature), int)
    while (inner := feature[tree, node] != LEAF).any():
        tree, node = tree[inner], node[inner]
        levels.append((tree, node))
        tree, node = np.r_[tree, tree], np.r_[left[tree, node], right[tree, node]]

    # Where no benign flow goes, the leaves count alike.
    weight = nodes["benign"].clip(0) + 1e-3
    total = weight * nodes["value"]
    for tree, node in reversed(levels):
        for each in (weight, total):
            each[tree, node] = each[tree, left[tree, node]] + each[tree, right[tree, node]]
    mean, credits = total / weight, np.zeros((*feature.shape, len(features)), np.float32)
    for tree, node in levels:
        for child in (left[tree, node], right[tree, node]):
            credits[tree, child] = credits[tree, node]
            credits[tree, child, features.searchsorted(feature[tree, node])] += mean[tree, child] - mean[tree, node]
    return credits
