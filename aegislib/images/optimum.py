"""The best class thresholds for a table of margins, by mixed-integer programming."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from torch import Tensor

from aegislib.images.thresholds import rows_to_spare, threshold_reach


class Optimum(NamedTuple):
    """found: the safe rows under the solver's best thresholds. bound: no thresholds in the box keep more."""

    found: int
    bound: int

    @property
    def proved(self) -> bool:
        return self.found == self.bound


def best_thresholds(clean: Tensor, worst: Tensor, y: Tensor, *, max_clean_drop: float, seconds: float) -> Optimum:
    """The problem of `threshold_objective`, in the box of `threshold_reach`, with ties counted as safe.

    The variables are the thresholds t, then a binary for each attacked row and each clean row that says it is
    safe: margin_c - t_c + t_y <= M (1 - safe) for every rival c, with M as small as the box allows.
    """
    rows, classes = worst.shape
    reach, margins = float(threshold_reach(clean, worst)[0]), np.r_[worst.cpu().double(), clean.cpu().double()]
    row, rival = np.nonzero(margins > -2 * reach)
    margin, truth, k = margins[row, rival], np.tile(y.cpu().numpy(), 2)[row], np.arange(len(row))
    slack = margin + 2 * reach
    matrix = sparse.coo_array(
        (np.r_[-np.ones(len(k)), np.ones(len(k)), slack], (np.r_[k, k, k], np.r_[rival, truth, classes + row])),
        shape=(len(k), classes + 2 * rows),
    )
    kind = np.repeat([0, 1, 2], [classes, rows, rows])
    floor = int((clean.amax(1) < 0).sum()) - rows_to_spare(rows, max_clean_drop)
    result = optimize.milp(
        -1.0 * (kind == 1),
        integrality=kind > 0,
        bounds=optimize.Bounds(np.where(kind > 0, 0, -reach), np.where(kind > 0, 1, reach)),
        constraints=[
            optimize.LinearConstraint(matrix, ub=slack - margin),
            optimize.LinearConstraint(kind == 2, lb=floor),
        ],
        options={"time_limit": seconds, "mip_rel_gap": 0},
    )
    if result.fun is None:
        return Optimum(0, rows)
    return Optimum(round(-result.fun), int(-result.mip_dual_bound + 1e-6))
