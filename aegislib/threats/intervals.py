"""Interval arithmetic with the method names of a tensor, so that one formula gives both a value and its bounds.

Each operation here is monotone under IEEE rounding, so the bounds hold for the computed floats too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Interval:
    low: Tensor
    high: Tensor

    def __add__(self, other: Any) -> Interval:
        low, high = _ends(other)
        return Interval(self.low + low, self.high + high)

    def __sub__(self, other: Any) -> Interval:
        low, high = _ends(other)
        return Interval(self.low - high, self.high - low)

    def __rsub__(self, other: float) -> Interval:
        return Interval(other - self.high, other - self.low)

    def __mul__(self, other: Any) -> Interval:
        return _hull([mine * theirs for mine in (self.low, self.high) for theirs in _ends(other)])

    def __truediv__(self, other: Any) -> Interval:
        """The divisor must be positive throughout."""
        return _hull([mine / theirs for mine in (self.low, self.high) for theirs in _ends(other)])

    __radd__, __rmul__ = __add__, __mul__

    def square(self) -> Interval:
        nearest_zero = self.low.clamp_min(0) + self.high.clamp_max(0)
        return Interval(nearest_zero.square(), torch.maximum(self.low.square(), self.high.square()))

    def sqrt(self) -> Interval:
        return Interval(self.low.sqrt(), self.high.sqrt())

    def clamp(self, min: float | None = None, max: float | None = None) -> Interval:
        return Interval(self.low.clamp(min, max), self.high.clamp(min, max))

    def maximum(self, other: Interval) -> Interval:
        return Interval(self.low.maximum(other.low), self.high.maximum(other.high))

    def minimum(self, other: Interval) -> Interval:
        return Interval(self.low.minimum(other.low), self.high.minimum(other.high))


def _ends(value: Any) -> tuple[Any, Any]:
    return (value.low, value.high) if isinstance(value, Interval) else (value, value)


def _hull(values: list[Tensor]) -> Interval:
    a, b, c, d = values
    return Interval(a.minimum(b).minimum(c.minimum(d)), a.maximum(b).maximum(c.maximum(d)))
