"""GROOT, a peer that needs numpy 1, run in the environment that `make peers` gives it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from aegislib.errors import InputError

SCRIPT = """import sys, time, numpy as np
from groot.model import GrootRandomForestClassifier
x, y = (np.load(sys.argv[1])[name] for name in "xy")
settings = {"attack_model": [float(sys.argv[2])] * x.shape[1], "n_jobs": -1, "random_state": 0}
GrootRandomForestClassifier(4, **settings).fit(x[:200], y[:200])
started = time.perf_counter()
GrootRandomForestClassifier(int(sys.argv[3]), **settings).fit(x, y)
print(time.perf_counter() - started)"""


def groot_seconds(x: np.ndarray, y: np.ndarray, eps: float, trees: int) -> float:
    """The time that its forest takes to fit, on every core, once it has been compiled."""
    if not (python := Path(sys.prefix, "groot/bin/python")).exists():
        raise InputError("GROOT is not installed: run `make peers`")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(table := Path(folder, "table.npz"), x=x.astype(float), y=np.unique(y, return_inverse=True)[1])
        return float(subprocess.check_output([python, "-c", SCRIPT, table, str(eps), str(trees)]))
