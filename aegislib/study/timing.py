"""Timing rivals side by side."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch

from aegislib.devices import best_device

REST = 0.2  # seconds, for the last library's threads to stop spinning


def in_turns(works: Mapping[Any, Callable[[], Any]], repeats: int) -> tuple[dict[Any, float], dict[Any, Any]]:
    """Each named work's median seconds, and its last result. They take turns, so that a slow spell hits all alike."""
    seconds: dict[Any, list[float]] = {name: [] for name in works}
    results = {}
    for _ in range(repeats):
        for name, work in works.items():
            time.sleep(REST * (len(works) > 1))
            started = time.perf_counter()
            results[name] = work()
            torch.get_device_module(best_device()).synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(times) for name, times in seconds.items()}, results
