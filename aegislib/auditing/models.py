"""A user's model, from any library or file, behind one interface. Nothing here loads a pickle."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib.auditing.tree_readers import Forest, from_lightgbm, from_onnx, from_scikit_learn, from_xgboost
from aegislib.errors import InputError
from aegislib.images.models import evaluating, logits_in

ONNX_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
TORCH = "torch module"
PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".sav")


@dataclass(frozen=True)
class Model:
    """outputs: a table of its inputs -> (n,) or (n, classes). kind: what it is, in words.

    inputs: the names of the columns that it reads, if it knows them. width: how many, if it takes a bare array.
    classes: what each output is called, if it says. threshold: its own, if that is not the usual one.
    verdicts: its own decisions, as classes. forest: its trees, if it is nothing else.
    """

    kind: str
    outputs: Callable[[pd.DataFrame], Any]
    inputs: list[str] | None = None
    width: int | None = None
    classes: list[Any] | None = None
    threshold: float | None = None
    verdicts: Callable[[pd.DataFrame], Any] | None = None
    forest: Forest | None = None
    numbers_only: bool = False


def _library(name: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"this model needs {name}: run `pip install {package}`") from None


def _named(names: Any) -> list[str] | None:
    """None for the names that libraries make up for a bare array."""
    names = [] if names is None else list(map(str, names))
    return names if not all(re.fullmatch(r"(f|Column_)?\d+", name) for name in names) else None


def _with_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Both boosting libraries take text only as categories, and match those by name to the ones that they know."""
    return table.astype({name: "category" for name, kind in table.dtypes.items() if kind.kind == "O"})


def _xgboost(booster: Any) -> Model:
    names = booster.feature_names
    softmax = json.loads(booster.save_config())["learner"]["objective"]["name"] == "multi:softmax"

    def outputs(table: pd.DataFrame) -> Any:
        table = table.set_axis(names or range(table.shape[1]), axis=1)
        table = _with_categories(table) if hasattr(booster, "get_categories") else table  # older ones go by position
        return booster.inplace_predict(table, predict_type="margin" if softmax else "value", validate_features=False)

    return Model("XGBoost booster", outputs, _named(names), booster.num_features(), forest=from_xgboost(booster))


def _as_fitted(booster: Any) -> Any:
    """XGBoost's estimators stop at their best round, and its boosters do not."""
    best = booster.attr("best_iteration")
    return booster if best is None else booster[: int(best) + 1]


def _lightgbm(booster: Any) -> Model:
    names = _named(booster.feature_name())

    def outputs(table: pd.DataFrame) -> Any:
        return booster.predict(_with_categories(table))

    return Model("LightGBM booster", outputs, names, booster.num_feature(), forest=from_lightgbm(booster))


def _forest_of(estimator: Any) -> Forest | None:
    if len(getattr(estimator, "steps", ())) == 1:
        return _forest_of(estimator.steps[0][1])
    if type(estimator).__name__ in ("FixedThresholdClassifier", "TunedThresholdClassifierCV", "FrozenEstimator"):
        return _forest_of(getattr(estimator, "estimator_", estimator.estimator))
    if hasattr(estimator, "best_estimator_"):
        return _forest_of(estimator.best_estimator_)
    if hasattr(estimator, "get_booster"):
        return from_xgboost(_as_fitted(estimator.get_booster()))
    return from_lightgbm(estimator.booster_) if hasattr(estimator, "booster_") else from_scikit_learn(estimator)


def _estimator(estimator: Any) -> Model:
    names = getattr(estimator, "feature_names_in_", None)
    by_name = hasattr(estimator, "classes_") and hasattr(getattr(estimator, "get_booster", list)(), "get_categories")

    def calling(method: str, sign: int | None = None) -> Callable[[pd.DataFrame], Any]:
        def call(table: pd.DataFrame) -> Any:
            table = _with_categories(table) if hasattr(estimator, "booster_") or by_name else table
            found = getattr(estimator, method)(table.to_numpy() if names is None else table.set_axis(names, axis=1))
            return found if sign is None else sign * found

        return call

    width = getattr(estimator, "n_features_in_", None)
    model = Model(type(estimator).__name__, calling("predict"), _named(names), width)
    if hasattr(estimator, "__sklearn_tags__") and estimator.__sklearn_tags__().estimator_type == "outlier_detector":
        return replace(model, outputs=calling("decision_function", -1), threshold=0.0)
    if not hasattr(estimator, "classes_"):
        if hasattr(estimator, "fit") and width is None:
            raise InputError(f"the {type(estimator).__name__} has not been fitted")
        return replace(model, outputs=calling("predict_proba")) if hasattr(estimator, "predict_proba") else model
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    own = getattr(last, "best_threshold_", getattr(last, "threshold", None))
    # Those that hold a threshold alert at it too, and we alert only above ours.
    method = next(name for name in ("predict_proba", "decision_function", "predict") if hasattr(estimator, name))
    return replace(
        model,
        outputs=calling(method),
        classes=np.asarray(estimator.classes_).tolist(),
        threshold=np.nextafter(own, -np.inf).item()
        if isinstance(own, float)
        else 0.0
        if method == "decision_function"
        else None,
        verdicts=calling("predict") if hasattr(estimator, "predict") else None,
        forest=_forest_of(estimator),
    )


def _module(module: torch.nn.Module) -> Model:
    def outputs(table: pd.DataFrame) -> Any:
        like = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(0))
        with evaluating(module), torch.no_grad():
            return logits_in(module(torch.tensor(table.to_numpy(float)).to(like))).double().cpu().numpy()

    width = next((each.in_features for each in module.modules() if isinstance(each, torch.nn.Linear)), None)
    return Model(TORCH, outputs, width=width, numbers_only=True)


def _onnx(path: Path) -> Model:
    stored = _library("onnx", "onnx onnxruntime").load(path, load_external_data=False)
    runtime = _library("onnxruntime", "onnxruntime")
    runtime.set_default_logger_severity(3)
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    given, results = session.get_inputs(), session.get_outputs()
    by_column = len(given) > 1 or given[0].shape[1:] in ([], [1])
    scores = [each.name for each in results if "float" in each.type or "double" in each.type]
    if len(scores) > 1:
        raise InputError(f"it is unclear which of the outputs {', '.join(scores)} is the score: export only that one")

    size = given[0].shape[0] if given[0].shape and isinstance(given[0].shape[0], int) else 0

    def outputs(table: pd.DataFrame) -> Any:
        if not size:
            return at_once(table)
        starts = range(0, len(table), size)  # it was exported for batches of one size
        batches = (table.take(np.arange(start, start + size) % len(table)) for start in starts)
        return np.concatenate([at_once(batch) for batch in batches])[: len(table)]

    def at_once(table: pd.DataFrame) -> Any:
        parts = [table.iloc[:, [k]] for k in range(len(given))] if by_column else [table]
        arrays = (part.to_numpy(ONNX_TYPES.get(each.type, object)) for each, part in zip(given, parts, strict=True))
        feed = {each.name: a if len(each.shape) > 1 else a[:, 0] for each, a in zip(given, arrays, strict=True)}
        (found,) = session.run(scores or [results[0].name], feed)
        return [list(row.values()) for row in found] if isinstance(found, list) else found

    attributes = [each for node in stored.graph.node for each in node.attribute if each.name.startswith("classlabels")]
    classes = next(([*each.ints, *(name.decode() for name in each.strings)] for each in attributes), None)
    if classes and any(node.op_type == "ZipMap" for node in stored.graph.node):
        classes = sorted(classes)
    names = [each.name for each in given] if by_column else None
    width = given[0].shape[-1] if isinstance(given[0].shape[-1], int) else None
    return Model("ONNX model", outputs, names, width, classes, forest=from_onnx(stored.graph), numbers_only=True)


def _from_file(path: Path) -> Model:
    with path.open("rb") as file:
        start = file.read(64).lstrip()
    if path.suffix.lower() in PICKLES or start[:1] == b"\x80":
        raise InputError(
            f"{path} is a pickle, which can run code when it is loaded: export the model as ONNX, XGBoost JSON or "
            "LightGBM text, or load it yourself and give module:function"
        )
    try:
        if path.suffix.lower() == ".onnx":
            return _onnx(path)
        if start.startswith(b"tree"):
            return _lightgbm(_library("lightgbm", "lightgbm").Booster(model_file=str(path)))
        if start.startswith(b"{"):
            booster = _library("xgboost", "xgboost").Booster(model_file=bytearray(path.read_bytes()))
            return _xgboost(_as_fitted(booster) if booster.attr("scikit_learn") else booster)
    except InputError:
        raise
    except Exception as error:  # each library has its own
        raise InputError(f"{path} cannot be loaded: {first_line(error)}") from error
    raise InputError(f"{path} is not an .onnx file, an XGBoost model in JSON or a LightGBM model in text")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _imported(name: str) -> Any:
    """`module:object`, from the current folder or an installed package."""
    module, _, attribute = name.rpartition(":")
    sys.path.insert(0, str(Path(module).absolute().parent))
    try:
        return getattr(importlib.import_module(Path(module).name.removesuffix(".py")), attribute)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{name} cannot be imported: {first_line(error)}") from error
    finally:
        sys.path.pop(0)


def model_of(model: Any) -> Model:
    """From an object, the path of a file, or `module:function`."""
    if isinstance(model, str | os.PathLike):
        if (path := Path(model).expanduser()).is_file():
            return _from_file(path)
        if not re.fullmatch(r".+:\w+", str(model)):
            raise InputError(f"{model}: no such file. A function is given as module:function")
        return model_of(_imported(str(path)))
    libraries = {each.__module__.partition(".")[0] for each in type(model).__mro__ if each.__name__ == "Booster"}
    if libraries & {"xgboost", "lightgbm"}:
        return _xgboost(model) if "xgboost" in libraries else _lightgbm(model)
    if isinstance(model, torch.nn.Module):
        return _module(model)
    if hasattr(model, "predict") or hasattr(model, "predict_proba"):
        return _estimator(model)
    if callable(model):
        owner = getattr(model, "__self__", None)  # such as forest.predict_proba
        return Model("function", model, _named(getattr(owner, "feature_names_in_", None)))
    raise InputError(f"{type(model).__name__} is not an estimator, a booster, a torch module, a function or a path")
