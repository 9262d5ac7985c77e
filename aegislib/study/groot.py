"""GROOT, a peer of certified boosting, which `make peers` installs."""

import sys
import time

import joblib
import numpy as np


def _as_numpy_1() -> None:
    """GROOT imports `iterable` from a module that numpy 2 has dropped."""
    sys.modules.setdefault("numpy.lib.function_base", np)


def groot_seconds(x: np.ndarray, y: np.ndarray, eps: float, trees: int) -> float:
    """The time that its forest takes to fit, on every core, once it has been compiled."""
    _as_numpy_1()
    from groot.model import GrootRandomForestClassifier

    x, y = x.astype(float), np.unique(y, return_inverse=True)[1]
    settings = {"attack_model": [eps] * x.shape[1], "n_jobs": -1, "random_state": 0}
    with joblib.parallel_config("loky", initializer=_as_numpy_1):
        GrootRandomForestClassifier(4, **settings).fit(x[:200], y[:200])
        started = time.perf_counter()
        GrootRandomForestClassifier(trees, **settings).fit(x, y)
        return time.perf_counter() - started
