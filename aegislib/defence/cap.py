"""The false-positive cap: a threshold that is an order statistic of benign scores (Tong, Feng and Li 2018)."""

import math
from functools import cache

import numpy as np
from torch import Tensor

from aegislib.errors import InputError, number_between

CONFIDENCE = 0.95


def checked_cap(max_fpr: float) -> float:
    return number_between("max_fpr, a fraction (0.01 is 1%),", max_fpr, 1e-7, 0.5)


def benign_rows_needed(max_fpr: float) -> int:
    """The fewest rows for which even the highest score keeps the cap with the stated confidence."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_fpr))


@cache
def allowed_alerts(rows: int, max_fpr: float) -> int:
    """The most of `rows` benign scores that may lie above the threshold.

    With k above it, the true rate exceeds `max_fpr` with probability at most P(Binomial(rows, max_fpr) <= k).
    """
    from scipy.stats import binom

    if rows < benign_rows_needed(max_fpr):
        raise InputError(
            f"a false-positive cap of {max_fpr:g} needs at least {benign_rows_needed(max_fpr):,} distinct benign "
            f"rows to calibrate on, and there are {rows:,}: add benign flows or raise --max-fpr"
        )
    return int((binom.cdf(np.arange(math.ceil(rows * max_fpr) + 1), rows, max_fpr) <= 1 - CONFIDENCE).sum()) - 1


def capped_threshold(benign_scores: Tensor, max_fpr: float) -> Tensor:
    """(..., rows) -> (...). Alerting strictly above it keeps the cap, if new traffic is like these rows."""
    return benign_scores.topk(allowed_alerts(benign_scores.shape[-1], max_fpr) + 1).values[..., -1]
