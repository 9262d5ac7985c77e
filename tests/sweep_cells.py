"""A cell that worker processes can import."""

import os
import time
from pathlib import Path

import pandas as pd

from aegislib.search.driver import minimize
from aegislib.search.functions import rastrigin


def cell(method, block):
    if gate := os.environ.get("SWEEP_GATE"):  # lets a test act while a sweep is surely half done
        (Path(gate) / f"{method}-{block[0]}-{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while method == "pso" and not (Path(gate) / "open").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    result = minimize(rastrigin, [-5] * 6, [5] * 6, method=method, evaluations=1000, runs=len(block), seed=block[0])
    return pd.DataFrame({"seed": block, "error": result.fun.numpy()})
