"""The sizes of the networks and margin tables that the AAPO notebooks share, by profile."""

from collections.abc import Sequence
from typing import Any

from aegislib.study.certified_thresholds import with_certified_thresholds
from aegislib.study.digit_networks import margin_table, trained_weights
from aegislib.study.run import Run

# The attack that tuning sees is weaker than the one on test rows that is reported.
TUNING_STEPS, TEST_STEPS = 20, 50


def training_settings(run: Run) -> dict[str, dict[str, Any]]:
    """The arguments of `train_digits` for each named network. "best" is the certified regime on a wider network."""
    return {
        "best": {"regime": "certified", "eps": 0.15, "epochs": run.choose(6, 24, 200), "widths": (32, 64, 256)},
        "certified": {"regime": "certified", "eps": 0.13, "epochs": run.choose(10, 12, 100)},
        "madry": {"regime": "madry", "eps": 0.1, "epochs": run.choose(5, 5, 30)},
        "noise": {"regime": "noise", "eps": 0.25, "epochs": run.choose(5, 5, 30)},
        "standard": {"regime": "standard", "epochs": run.choose(5, 3)},
    }


def networks(run: Run, names: Sequence[str]) -> dict[str, Any]:
    """Their weights, trained once and then served from the store."""
    cells = [{"dataset": run.data.digits, **training_settings(run)[name]} for name in names]
    return dict(zip(names, run.cells(trained_weights, cells), strict=True))


def margin_tables(run: Run, weights: dict[str, Any], radii: Sequence[float], part: str) -> dict[tuple[str, float], Any]:
    """A `margin_table` of the "validation" or "test" images for each network and radius."""
    rows = run.choose(300, 2_000, 5_000 if part == "validation" else 10_000)
    shared = {
        "dataset": run.data.digits,
        "part": part,
        "rows": rows,
        "steps": TEST_STEPS if part == "test" else TUNING_STEPS,
    }
    keys = [(name, eps) for name in weights for eps in radii]
    tables = run.cells(margin_table, [{"weights": weights[name], "eps": eps, **shared} for name, eps in keys])
    return dict(zip(keys, tables, strict=True))


def best_network(run: Run) -> Any:
    """The weights of "best", thresholds included."""
    cell = {"weights": networks(run, ["best"])["best"], "dataset": run.data.digits}
    return run.cells(with_certified_thresholds, [cell])[0]
