"""How much of a detector's recall survives an attacker who adapts, and how to get it back.

The public names load on first use, so that `import aegislib` and `aegis --help` start at once.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "InputError": "errors",
    "read_flows": "data.flows",
    "simulate_flows": "data.simulator",
    "flow_features": "defence.rows",
    "Search": "search.driver",
    "minimize": "search.driver",
    "pgd": "attacks.pgd",
    "load_classifier": "models.classifier",
    "tune_thresholds": "defence.thresholds",
    "tune": "defence.tuning",
    "evaluate": "defence.evaluation",
    "calibrate": "defence.calibration",
    "load_policy": "defence.policy_file",
    "compare": "study.statistics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aegislib' has no attribute {name!r}")
    return getattr(import_module(f"aegislib.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
