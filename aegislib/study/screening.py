"""Morris screening through SALib, with effects scaled to each setting's whole range."""

from typing import Any

import numpy as np
import pandas as pd
from SALib.analyze import morris as analysis
from SALib.sample import morris as sampling

Ranges = dict[str, tuple[float, float]]


def _problem(ranges: Ranges) -> dict[str, Any]:
    return {"num_vars": len(ranges), "names": list(ranges), "bounds": [list(each) for each in ranges.values()]}


def morris_design(ranges: Ranges, trajectories: int) -> np.ndarray:
    """(trajectories, settings + 1, settings), on four levels."""
    return sampling.sample(_problem(ranges), trajectories, seed=1).reshape(trajectories, -1, len(ranges))


def morris_effects(ranges: Ranges, design: np.ndarray, outputs: Any) -> pd.DataFrame:
    """mu_star, its 95% half-width mu_star_conf, and sigma, for each setting. outputs: in the design's order."""
    found = analysis.analyze(_problem(ranges), design.reshape(-1, len(ranges)), np.asarray(outputs, float), seed=1)
    return pd.DataFrame({name: np.asarray(found[name]) for name in ("mu_star", "mu_star_conf", "sigma")}, list(ranges))
