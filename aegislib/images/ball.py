"""Where an attack may move an input, from the arguments that callers give."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from aegislib.errors import InputError, number_between

ROUNDING = 1e-5  # of the range, by which normalised inputs may lie outside their bounds


@dataclass(frozen=True)
class Ball:
    """eps: the radius. bounds: the range of valid inputs, or None. frozen: True where an input may not move."""

    eps: float
    bounds: tuple[Any, Any] | None = (0.0, 1.0)
    frozen: Tensor | None = None

    @classmethod
    def checked(cls, x: Tensor, eps: float, bounds: Any, frozen: Any = None) -> Self:
        ends = None if bounds is None else _ends(x, bounds)
        return cls(number_between("eps", eps, 0), ends, None if frozen is None else _mask(x, frozen))

    def around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        radius = self.eps if self.frozen is None else self.eps * (~self.frozen).to(x)
        low, high = x - radius, x + radius
        if self.bounds is None:
            return low, high
        return low.clamp(*self.bounds).minimum(x), high.clamp(*self.bounds).maximum(x)


def _like_a_row(x: Tensor, values: Tensor) -> Tensor | None:
    """One value for each channel counts as that, and anything else must broadcast."""
    if values.ndim == 1 and x.ndim > 2 and len(values) == x.shape[1]:
        values = values.view(-1, *[1] * (x.ndim - 2))
    fits = values.ndim <= x.ndim and all(
        a in (1, b) for a, b in zip(values.shape[::-1], (*x.shape[:0:-1], 1), strict=False)
    )
    return values if fits else None


def _ends(x: Tensor, bounds: Any) -> tuple[Tensor, Tensor]:
    try:
        low, high = (_like_a_row(x, torch.as_tensor(end, dtype=x.dtype, device=x.device)) for end in bounds)
    except TypeError, ValueError, RuntimeError:
        low = high = None
    if low is None or high is None:
        raise InputError("bounds must be (low, high), each a number, a value for each channel, or shaped like one row")
    slack = ROUNDING * (high - low).nan_to_num(0, 0, 0)
    if not ((x >= low - slack) & (x <= high + slack)).all():
        raise InputError("x lies outside its bounds, 0 to 1 by default: give bounds=(low, high), or bounds=None")
    return low, high


def _mask(x: Tensor, frozen: Any) -> Tensor:
    try:
        given = torch.as_tensor(frozen, device=x.device)
    except TypeError, ValueError, RuntimeError:
        raise InputError("frozen must be a boolean mask shaped like one row, or a list of column numbers") from None
    zeros_and_ones = given.shape == x.shape[1:] or given.ndim > 1
    if given.dtype == torch.bool or (zeros_and_ones and ((given == 0) | (given == 1)).all()):
        if given.shape == x.shape[1:] or (given.numel() > 1 and _like_a_row(x, given) is not None):
            return _like_a_row(x, given.bool())  # type: ignore[return-value]
    elif not given.numel() or (x.ndim == 2 and not given.is_floating_point() and given.abs().max() < x.shape[1]):
        return torch.zeros(x.shape[1:], dtype=torch.bool, device=x.device).index_fill(0, given.long().flatten(), True)
    raise InputError(
        f"frozen must be a boolean mask of shape {tuple(x.shape[1:])}, or for a table a list of its column numbers"
    )
