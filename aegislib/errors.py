"""Our errors, and checks of numbers. The command line turns an InputError into exit status 2."""

import math
import operator
from typing import Any


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and, where there is one, the fix."""

    def _render_traceback_(self) -> list[str]:
        """IPython's hook: in a notebook too, the message is shown without a traceback."""
        return [f"InputError: {self}"]


class NotSaved(RuntimeError):
    """A result was too poor to take an earlier one's place."""


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """Return `value` as an int, or raise InputError unless it is a whole number of at least `least`."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return number


def number_between(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """Return `value` as a float, or raise InputError unless it is finite and from `least` to `most`."""
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most):
        wanted = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be a number {wanted}, not {value!r}")
    return number
