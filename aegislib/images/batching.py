"""How many inputs go through a model at once: what fits a processor's cache, or a few GB of a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU_VALUES, GPU_VALUES = 30_000_000, 500_000_000  # that a batch may compute on its way through a model
FEWEST_ROWS = 16


class _Counting(TorchFunctionMode):
    """Adds up the values of every intermediate result that leads with `rows`."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.values = rows, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.ndim and len(result) % self.rows == 0:
            self.values += result.numel()
        return result


def batches(x: Tensor, rows: int | None = None, model: Callable[[Tensor], Tensor] | None = None) -> list[slice]:
    """Even slices over `rows` inputs shaped like those of `x`.

    model: size them for a gradient through this model, which is run once on a few rows to see what it computes.
    """
    rows, each = len(x) if rows is None else rows, 24 * math.prod(x.shape[1:])
    if model is not None and min(rows, len(x)) > FEWEST_ROWS:
        with torch.no_grad(), _Counting(13) as counted:  # a prime, which no weight is likely to lead with
            model(x[: counted.rows])
        each = max(counted.values // counted.rows, each // 4)
    largest = max(FEWEST_ROWS, (CPU_VALUES if x.is_cpu else GPU_VALUES) // each)
    size = max(1, math.ceil(rows / max(1, math.ceil(rows / largest))))
    return [slice(start, start + size) for start in range(0, rows, size)]
