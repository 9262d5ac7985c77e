"""A caller's model and inputs, checked and made ready to attack."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aegislib.errors import InputError
from aegislib.images.batching import batches
from aegislib.images.models import logits_in

PROBED_ROWS = 32


def checked_inputs(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """From tensors or arrays. They are never written to."""
    try:
        x = x.detach() if isinstance(x, Tensor) else torch.tensor(np.ascontiguousarray(x))
        y = (y if isinstance(y, Tensor) else torch.tensor(np.ascontiguousarray(y))).to(x.device)
    except TypeError, ValueError:
        raise InputError("x and y must be tensors or arrays of numbers") from None
    if not (x.is_floating_point() and x.ndim >= 2 and len(x)):
        raise InputError("x must be a floating-point tensor of shape (rows, ...), with at least one row")
    if y.shape != x.shape[:1] or y.is_floating_point():
        raise InputError(f"y must be an integer tensor of shape ({len(x)},)")
    if not x.isfinite().all():
        raise InputError("x holds NaN or infinite values")
    return x, y.long()


class Target:
    """The model as a function from inputs like `x` to logits. Make and call it while it is `evaluating`.

    clean: its logits on `x`, in single precision at least.
    """

    def __init__(self, model: Any, x: Tensor, y: Tensor) -> None:
        self.model, self._copies = model, True
        weights = model.parameters() if isinstance(model, nn.Module) else []
        own = next((weight.dtype for weight in weights if weight.is_floating_point()), torch.get_default_dtype())
        with torch.no_grad():
            first = self._first_answer(x, own)
            probe = x[: self._size or PROBED_ROWS]
            given = probe.to(self._dtype, copy=True)
            self._require_fixed(first, self._logits(given)[: len(first)])
            self._copies = given._version > 0 or not given.equal(probe.to(self._dtype))  # it writes to its input
            self.clean = torch.cat([self(x[batch]) for batch in batches(x)])
        self.clean = self.clean.to(torch.promote_types(self.clean.dtype, torch.float32))
        if y.min() < 0 or y.max() >= self.clean.shape[1]:
            raise InputError(f"y must hold classes from 0 to {self.clean.shape[1] - 1}")

    def _first_answer(self, x: Tensor, own: torch.dtype) -> Tensor:
        """Find the precision that it takes, and whether it takes only batches the size of `x`."""
        errors = []
        for size, dtype in itertools.product((0, len(x)), dict.fromkeys((x.dtype, own))):
            self._size, self._dtype = size, dtype
            try:
                self(x[:3])
                return self(x[:PROBED_ROWS])
            except RuntimeError as error:
                errors.append(error)
        raise errors[0]

    def _logits(self, x: Tensor) -> Tensor:
        logits = logits_in(self.model(x))
        return logits[None] if len(x) == logits.ndim == 1 else logits  # it may squeeze a batch of one

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._dtype, copy=self._copies)
        if not self._size or len(x) == self._size:
            return self._logits(x)
        filled = (torch.arange(start, start + self._size) % len(x) for start in range(0, len(x), self._size))
        return torch.cat([self._logits(x[rows]) for rows in filled])[: len(x)]

    @staticmethod
    def _require_fixed(first: Tensor, again: Tensor) -> None:
        if first.ndim != 2 or first.shape[1] < 2:
            raise InputError(f"the model must return logits of shape (rows, classes), not {tuple(first.shape)}")
        first, again = (each.double().nan_to_num(0, 0, 0) for each in (first, again))
        if (first - again).abs().max() > 1e-4 * first.abs().max():
            raise InputError(
                "the model gave two answers for the same input, and one draw says nothing of its robustness: pass a "
                "function that averages it over a fixed set of random draws"
            )
