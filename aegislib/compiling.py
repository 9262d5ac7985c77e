"""Loops that torch cannot vectorise are compiled by Numba, and run in as many threads as torch has."""

from collections.abc import Callable
from typing import Any

import numba
import torch
from joblib import Parallel, delayed

compiled = numba.njit(nogil=True, cache=True, error_model="numpy")


def in_threads(work: Callable[[slice], Any], items: int, size: int) -> list[Any]:
    """`work` on each slice of `size` items, in order."""
    parts = [slice(start, start + size) for start in range(0, max(items, 1), size)]
    return Parallel(min(torch.get_num_threads(), len(parts)), backend="threading")(map(delayed(work), parts))
