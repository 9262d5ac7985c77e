"""The trees inside scikit-learn, XGBoost, LightGBM and ONNX models. Each reader gives None for what it cannot hold,
such as a split on categories. An audit checks the result against the model itself before it relies on it."""

import json
from typing import Any, NamedTuple

import numpy as np

from aegislib.detectors.tree_sum import Tree


class Forest(NamedTuple):
    """The model's outputs are `base` plus its trees'. One output is the second class's; otherwise each class has one.

    logits: they are log-odds, and not probabilities. single: it rounds its inputs to single precision.
    """

    trees: list[Tree]
    base: np.ndarray
    logits: bool
    single: bool


def _of_class(values: Any, output: int, outputs: int) -> np.ndarray:
    return np.outer(np.asarray(values, float), np.arange(outputs) == output)


def _just_below(thresholds: Any) -> np.ndarray:
    """For a test of `less than` in single precision."""
    return np.nextafter(np.asarray(thresholds, np.float32), np.float32(-np.inf))


def _from_tree(tree: Any, value: np.ndarray) -> Tree:
    return Tree(tree.feature, tree.threshold, tree.children_left, tree.children_right, tree.missing_go_to_left, value)


def from_scikit_learn(model: Any) -> Forest | None:
    from sklearn import ensemble, tree

    if isinstance(model, tree.DecisionTreeClassifier | ensemble.RandomForestClassifier | ensemble.ExtraTreesClassifier):
        each = [estimator.tree_ for estimator in getattr(model, "estimators_", [model])]
        trees = [_from_tree(one, one.value[:, 0] / len(each)) for one in each]
        return Forest(trees, np.zeros(len(model.classes_)), logits=False, single=True)
    if isinstance(model, ensemble.GradientBoostingClassifier) and model.init is None:
        outputs, rate = model.estimators_.shape[1], model.learning_rate
        trees = [
            _from_tree(each.tree_, _of_class(rate * each.tree_.value[:, 0, 0], k, outputs))
            for (_, k), each in np.ndenumerate(model.estimators_)
        ]
        return Forest(trees, model._raw_predict_init(np.zeros((1, model.n_features_in_)))[0], logits=True, single=True)
    if isinstance(model, ensemble.HistGradientBoostingClassifier) and model.is_categorical_ is None:
        trees = [
            Tree(
                each.nodes["feature_idx"],
                each.nodes["num_threshold"],
                np.where(each.nodes["is_leaf"], -1, each.nodes["left"].astype(int)),
                each.nodes["right"].astype(int),
                each.nodes["missing_go_to_left"],
                _of_class(each.nodes["value"], k, len(predictors)),
            )
            for predictors in model._predictors
            for k, each in enumerate(predictors)
        ]
        return Forest(trees, model._baseline_prediction.ravel(), logits=True, single=False)
    return None


def from_xgboost(booster: Any) -> Forest | None:
    learner = json.loads(booster.save_raw("json"))["learner"]
    objective, model = learner["objective"]["name"], learner["gradient_booster"].get("model", {})
    known = objective in ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")
    if not known or "trees" not in model or any(any(tree["split_type"]) for tree in model["trees"]):
        return None
    outputs = max(1, int(learner["learner_model_param"]["num_class"]))
    base = np.resize(np.array(json.loads(learner["learner_model_param"]["base_score"]), float), outputs)
    trees = [
        Tree(
            np.array(tree["split_indices"]),
            _just_below(tree["split_conditions"]),
            np.array(tree["left_children"]),
            np.array(tree["right_children"]),
            np.array(tree["default_left"]),
            _of_class(np.float32(tree["split_conditions"]), k, outputs),
        )
        for tree, k in zip(model["trees"], model["tree_info"], strict=True)
    ]
    return Forest(trees, np.log(base / (1 - base)) if outputs == 1 else base, logits=True, single=True)


def from_lightgbm(booster: Any) -> Forest | None:
    model, trees = booster.dump_model(), []
    outputs = model["num_tree_per_iteration"]
    if not model.get("objective", "").startswith(("binary sigmoid:1", "multiclass ")) or model["average_output"]:
        return None
    for k, tree in enumerate(model["tree_info"]):
        nodes, rows = [tree["tree_structure"]], []
        for node in nodes:  # which grows as it is read
            if "leaf_value" in node:
                rows.append((0, 0, -1, -1, False, node["leaf_value"]))
            elif node["decision_type"] != "<=" or node["missing_type"] == "Zero":
                return None
            else:  # where it never saw a missing value, it reads one as 0
                missing_left = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
                rows.append((node["split_feature"], node["threshold"], len(nodes), len(nodes) + 1, missing_left, 0))
                nodes += [node["left_child"], node["right_child"]]
        feature, threshold, left, right, missing, value = map(np.array, zip(*rows, strict=True))
        trees.append(Tree(feature, threshold, left, right, missing, _of_class(value, k % outputs, outputs)))
    return Forest(trees, np.zeros(outputs), logits=True, single=False)


def from_onnx(graph: Any) -> Forest | None:
    """Only for a classifier that reads the graph's one input as it is."""
    import onnx

    given = {each.name for each in graph.input}
    for node in graph.node:
        given |= set(node.output) if node.op_type in ("Identity", "Cast") and node.input[0] in given else set()
    found = [node for node in graph.node if node.op_type == "TreeEnsembleClassifier" and node.input[0] in given]
    if len(found) != 1 or len(graph.input) != 1:
        return None
    at = {each.name: np.array(onnx.helper.get_attribute_value(each)) for each in found[0].attribute}
    modes, transform = at["nodes_modes"], at.get("post_transform", b"NONE")
    if not np.isin(modes, [b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT"]).all() or not {"nodes_values", "class_weights"} <= set(
        at
    ):
        return None
    classes = np.unique(at["class_ids"])
    threshold = np.where(modes == b"BRANCH_LT", _just_below(at["nodes_values"]), at["nodes_values"])
    left = np.where(modes == b"LEAF", -1, at["nodes_truenodeids"])
    missing_left = at.get("nodes_missing_value_tracks_true", np.zeros(len(modes)))
    columns, trees = (at["nodes_featureids"], threshold, left, at["nodes_falsenodeids"], missing_left), []
    for tree in np.unique(at["nodes_treeids"]):
        own, leaves = np.flatnonzero(at["nodes_treeids"] == tree), at["class_treeids"] == tree
        own, value = own[at["nodes_nodeids"][own].argsort()], np.zeros((len(own), len(classes)))
        if at["nodes_nodeids"][own[-1]] != len(own) - 1:
            return None
        places = at["class_nodeids"][leaves], classes.searchsorted(at["class_ids"][leaves])
        np.add.at(value, places, at["class_weights"][leaves])
        feature, *rest = (column[own] for column in columns)
        trees.append(Tree._make([feature, *rest, value]))
    base = np.resize(at.get("base_values", 0.0), len(classes))
    return Forest(trees, base, logits=bool(transform != b"NONE"), single=True)
