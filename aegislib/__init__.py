"""How much of a detector's recall survives an attacker who adapts, and how to get it back.

The public names load on first use, so that `import aegislib` and `aegis --help` start at once.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0.dev0"

_HOMES = {
    "InputError": "errors",
    "read_flows": "flows.reading",
    "simulate_flows": "flows.simulator",
    "flow_features": "flows.schema",
    "Search": "search.driver",
    "minimize": "search.driver",
    "pgd": "images.pgd",
    "load_classifier": "images.classifier",
    "tune_thresholds": "images.thresholds",
    "tune": "policy.tuning",
    "evaluate": "policy.evaluation",
    "calibrate": "policy.calibration",
    "CertifiedBoosting": "detectors.estimator",
    "audit": "auditing.audit",
    "load_policy": "policy.policy_file",
    "compare": "study.statistics",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'aegislib' has no attribute {name!r}")
    return getattr(import_module(f"aegislib.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
