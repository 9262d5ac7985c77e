"""Duplicates, and chronological splits whose cuts move with the seed."""

import numpy as np
import pandas as pd

TRAIN, VALIDATION, TEST = 0, 1, 2
CUT_JITTER = 0.03  # both cuts move together by up to this share of a group


def distinct_in_order(values: np.ndarray, labels: pd.Series, times: pd.Series | None) -> np.ndarray:
    """Indices of the rows that differ in `values` (n, k) or label, earliest copy first.

    Ties in time go by a hash of the row, so the order of the input does not matter. Rows without a time come first.
    """
    fingerprint = pd.util.hash_pandas_object(pd.DataFrame(values).assign(label=labels.array), index=False).to_numpy()
    order = np.lexsort([fingerprint] if times is None else [fingerprint, times.to_numpy().view(np.int64)])
    return order[~pd.Series(fingerprint[order]).duplicated().to_numpy()]


def split(
    groups: np.ndarray, *, chronological: bool, seed: int, shares: tuple[float, float] = (0.7, 0.15)
) -> np.ndarray:
    """TRAIN, VALIDATION or TEST for each row, cutting every group by `shares` (train, validation).

    chronological: the rows are in time order, and each group's latest are its test rows. Otherwise the
    split is random, stratified by group.
    """
    draws = np.random.default_rng(seed)
    cuts = np.cumsum(shares) + (draws.uniform(-CUT_JITTER, CUT_JITTER) if chronological else 0)
    order = np.arange(len(groups)) if chronological else draws.permutation(len(groups))
    grouped = pd.Series(order).groupby(groups[order])
    parts = np.empty(len(groups), np.int8)
    parts[order] = np.searchsorted(cuts, (grouped.cumcount() + 0.5) / grouped.transform("size"))
    return parts
