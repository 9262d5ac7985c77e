"""Running cells, which are pure functions of their settings, in parallel and resumably."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import joblib
import torch
from threadpoolctl import threadpool_limits

from aegislib.errors import InputError
from aegislib.progress import progress
from aegislib.study.fingerprint import cell_key, code_fingerprint
from aegislib.study.store import Store, Stored, decode, encode

Cell = dict[str, Any]


def grid(**axes: Any) -> list[Cell]:
    """Every combination of the lists and ranges given. Any other value is the same in all cells."""
    values = [axis if isinstance(axis, list | range) else [axis] for axis in axes.values()]
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*values)]


def seed_blocks(seeds: int, size: int) -> list[range]:
    """Whole blocks that cover seeds 0 to `seeds` - 1.

    Kernels round differently by batch shape, so a seed must always run in the same block for its result to
    survive a sweep being split or extended. The last block may overshoot; `Run.sweep` drops the extra seeds.
    """
    return [range(first, first + size) for first in range(0, seeds, size)]


def _compute(function: Callable[..., Any], key: str, settings: Cell) -> tuple[str, bytes]:
    """On one thread, so that sums round alike however many workers there are."""
    threads, started = torch.get_num_threads(), time.thread_time()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            return key, encode(function(**settings), time.thread_time() - started)
    finally:
        torch.set_num_threads(threads)


def _on_dask(function: Callable[..., Any], cells: dict[str, Cell], address: str) -> Iterator[tuple[str, bytes]]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError('--scheduler needs Dask: install this package with its "dask" extra') from None
    with Client(address) as client:
        futures = [client.submit(_compute, function, key, settings, key=key) for key, settings in cells.items()]
        for _, result in as_completed(futures, with_results=True):
            yield result


def run_cells(
    function: Callable[..., Any],
    cells: Iterable[Cell],
    store: Store,
    *,
    jobs: int = 0,
    scheduler: str = "",
    force: bool = False,
) -> list[Stored]:
    """`function(**settings)` for each cell, in order. Each is stored as it ends, and only the missing ones run.

    function: returns a DataFrame or a dictionary of tensors.
    jobs: local processes; 0 is one for each core. scheduler: a Dask scheduler's address, in their place.
    """
    code = code_fingerprint(function)
    keyed = [(cell_key(code, settings), settings) for settings in cells]
    done = {key: None if force else store.get(key) for key, _ in keyed}
    missing = {key: settings for key, settings in keyed if done[key] is None}
    if scheduler and missing:
        results = _on_dask(function, missing, scheduler)
    else:
        warnings.filterwarnings("ignore", "A worker stopped")  # joblib replaces one that has grown by loading a dataset
        parallel = joblib.Parallel(
            1 if len(missing) < 2 else jobs or -1,
            return_as="generator_unordered",
            batch_size=1,
            pre_dispatch="n_jobs",
            max_nbytes=None,
        )
        results = parallel(joblib.delayed(_compute)(function, *cell) for cell in missing.items())
    for key, raw in progress(results, function.__name__, total=len(missing)) if missing else ():
        store.put(key, raw)
        done[key] = decode(raw)
    return [stored for key, _ in keyed if (stored := done[key]) is not None]
