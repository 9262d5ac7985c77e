"""Figures as a sentence, for a notebook's closing words."""

from typing import Any


def listed(values: Any, unit: str = "") -> str:
    """A number for each dataset, as "1.2% on CTU-13 sample and −3.4% on UNSW-NB15"."""
    *others, last = (f"{value:z.1f}{unit}".replace("-", "−") + f" on {name}" for name, value in dict(values).items())
    return f"{', '.join(others)} and {last}" if others else last
