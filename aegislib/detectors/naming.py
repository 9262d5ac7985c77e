"""A small tree that names the attack family that a row is most like."""

import numpy as np
from torch import Tensor

from aegislib.detectors.credit import LEAF
from aegislib.detectors.trees import MAX_LEAVES, Trees, packed


def naming_tree(attacks: Tensor, family: np.ndarray, weight: np.ndarray) -> Trees:
    """attacks: (n, features). family: (n,), whole numbers. The tree's `total` is a row's likeliest family."""
    from sklearn.tree import DecisionTreeClassifier

    model = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=MAX_LEAVES, random_state=0)
    tree = model.fit(attacks.numpy(), family, sample_weight=weight).tree_
    feature, named = np.where(tree.children_left < 0, LEAF, tree.feature), model.classes_[tree.value[:, 0].argmax(1)]
    return packed([(feature, tree.threshold, tree.children_left, tree.children_right, named)], logistic=False)
