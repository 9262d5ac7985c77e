"""Chronological splits whose cuts move with the seed, folds, and blocks of time."""

import numpy as np
import pandas as pd

TRAIN, VALIDATION, TEST = 0, 1, 2
SHARES = (0.7, 0.15)  # of training and validation rows
TURNS = 5  # runs of consecutive rows that each fold gets from a group
BLOCKS = 90  # stretches of time in the middle nine tenths of a group
CUT_JITTER = 0.03  # both cuts move together by up to this share of a group


def _positions(groups: np.ndarray, chronological: bool, draws: np.random.Generator) -> np.ndarray:
    """Each row's place in its group, between 0 and 1: in the order given, or else in a random one."""
    order = np.arange(len(groups)) if chronological else draws.permutation(len(groups))
    grouped, positions = pd.Series(order).groupby(groups[order]), np.empty(len(groups))
    positions[order] = (grouped.cumcount() + 0.5) / grouped.transform("size")
    return positions


def split(groups: np.ndarray, *, chronological: bool, seed: int, shares: tuple[float, float] = SHARES) -> np.ndarray:
    """TRAIN, VALIDATION or TEST for each row, cutting every group by `shares` (train, validation).

    chronological: the rows are in time order, and each group's latest are its test rows. Otherwise the
    split is random, stratified by group.
    """
    draws = np.random.default_rng(seed)
    cuts = np.cumsum(shares) + (draws.uniform(-CUT_JITTER, CUT_JITTER) if chronological else 0)
    return np.searchsorted(cuts, _positions(groups, chronological, draws)).astype(np.int8)


def interleaved_folds(groups: np.ndarray, folds: int, *, chronological: bool, seed: int) -> np.ndarray:
    """A fold for each row. Each group is dealt out in runs of consecutive rows, TURNS of them to each fold."""
    return (_positions(groups, chronological, np.random.default_rng(seed)) * folds * TURNS).astype(int) % folds


def time_blocks(times: pd.Series, groups: np.ndarray) -> np.ndarray:
    """A number for each stretch of time in each group, or -1 where a row has no time or a group's times are all one.

    The stretches' length ignores each group's first and last times, which may be far from the rest.
    """
    seconds = (times - times.min()).dt.total_seconds()
    first, last = (seconds.groupby(groups).transform("quantile", share) for share in (0.05, 0.95))
    stretch = np.floor((seconds - first) / (last - first).where(last > first) * BLOCKS)
    return stretch.groupby([groups, stretch]).ngroup().fillna(-1).to_numpy(int)
