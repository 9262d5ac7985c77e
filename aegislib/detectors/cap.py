"""The false-positive cap, and intervals for rates, where flows come in repeats and bursts.

The threshold is an order statistic of benign scores (Tong, Feng and Li 2018). Flows within a block are not taken as
independent: a count is worth as many draws as its spread between blocks shows (Korn and Graubard 1998).
"""

import math

import numpy as np
from scipy import special

from aegislib.errors import InputError, number_between

CONFIDENCE = 0.95
LARGEST_CAP = 0.5


def checked_cap(max_fpr: float) -> float:
    return number_between("max_fpr, a fraction (0.01 is 1%),", max_fpr, 1e-7, LARGEST_CAP)


def benign_rows_needed(max_fpr: float) -> int:
    """The fewest rows for which even the highest score keeps the cap with the stated confidence."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_fpr))


def require_benign(distinct: int, max_fpr: float) -> None:
    if distinct < benign_rows_needed(max_fpr):
        raise InputError(
            f"a false-positive cap of {max_fpr:g} needs at least {benign_rows_needed(max_fpr):,} distinct benign "
            f"rows to calibrate on, and there are {distinct:,}: add benign flows or raise --max-fpr"
        )


def _earlier_alike(values: np.ndarray) -> np.ndarray:
    """For each entry, how many before it on the last axis are equal to it."""
    order, place = values.argsort(-1, kind="stable"), np.arange(values.shape[-1])
    starts = np.diff(np.take_along_axis(values, order, -1), prepend=-1) != 0
    counts = np.empty_like(order)
    np.put_along_axis(counts, order, place - np.maximum.accumulate(place * starts, -1), -1)
    return counts


def capped_threshold(
    scores: np.ndarray, blocks: np.ndarray, max_fpr: float, sizes: np.ndarray | None = None
) -> np.ndarray:
    """(..., n) -> (...). Alerting strictly above it keeps the cap with CONFIDENCE, if new traffic is like these flows.

    scores: of benign flows. blocks: (n,), each flow's, numbered from 0. With a block for each flow, this is the
        exact binomial bound. With too few flows for any bound, the threshold is the highest score.
    sizes: the flows in each block, where `scores` leaves out some that are too low to matter.
    """
    sizes = (np.bincount(blocks) if sizes is None else sizes).astype(float)
    flows = sizes.sum()
    most = min(int(max_fpr * flows), scores.shape[-1] - 1)
    order = (-scores).argsort(-1, kind="stable")[..., : most + 1]

    # For each number of alerts, the sum over blocks of (the block's alerts - its size × the rate)².
    block, rate = blocks[order[..., :most]], np.arange(1, most + 1) / flows
    squares = (
        (2 * _earlier_alike(block) + 1).cumsum(-1) - 2 * rate * sizes[block].cumsum(-1) + rate**2 * (sizes @ sizes)
    )
    draws = flows / np.maximum(1, squares / (flows * rate * (1 - rate)))
    holds = special.betainc(rate * draws + 1, (1 - rate) * draws, max_fpr) >= CONFIDENCE
    allowed = (holds * np.arange(1, most + 1)).max(-1, keepdims=True, initial=0)
    return np.take_along_axis(scores, np.take_along_axis(order, allowed, -1), -1)[..., 0]


def wilson(rate: float, draws: float) -> list[float]:
    """The 95% Wilson score interval."""
    z2 = 1.959964**2 / draws
    centre, half = (rate + z2 / 2) / (1 + z2), math.sqrt(z2 * rate * (1 - rate) + z2**2 / 4) / (1 + z2)
    return [float(max(0, centre - half)), float(min(1, centre + half))]


def block_interval(outcomes: np.ndarray, blocks: np.ndarray) -> list[float]:
    """A 95% interval for the mean of `outcomes`, each from 0 to 1.

    Outcomes that are all alike show nothing of how they cluster, so each block then counts as one draw.
    """
    rate, sizes = float(outcomes.mean()), np.bincount(blocks)
    count, squares = int(np.count_nonzero(sizes)), np.square(np.bincount(blocks, outcomes) - rate * sizes).sum()
    if count < 2 or not 0 < rate < 1:
        return wilson(rate, count)
    return wilson(rate, len(outcomes) / max(1, squares * count / (count - 1) / (len(outcomes) * rate * (1 - rate))))
