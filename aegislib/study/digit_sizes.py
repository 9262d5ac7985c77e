"""The sizes of the networks, margin tables and searches that the AAPO notebooks share, by profile."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from aegislib.study.certified_thresholds import with_certified_thresholds
from aegislib.study.digit_networks import margin_table, trained_weights
from aegislib.study.literal import PAPER_SIZE, literal_search
from aegislib.study.run import Run
from aegislib.study.sweep import Cell


def training_settings(run: Run) -> dict[str, dict[str, Any]]:
    """The arguments of `train_digits` for each named network. "best" is the certified regime on a wider network."""
    return {
        "best": {"regime": "certified", "eps": 0.15, "epochs": run.choose(6, 24, 200), "widths": (32, 64, 256)},
        "certified": {"regime": "certified", "eps": 0.13, "epochs": run.choose(10, 12, 100)},
        "madry": {"regime": "madry", "eps": 0.1, "epochs": run.choose(4, 3, 30)},
        "noise": {"regime": "noise", "eps": 0.25, "epochs": run.choose(5, 5, 30)},
        "standard": {"regime": "standard", "epochs": run.choose(5, 3)},
    }


def network_count(run: Run) -> int:
    """Seed k trains its own network. With under eleven, no Holm-adjusted p of six tests could be below 0.01."""
    return run.choose(2, 11, 30)


def networks(run: Run, names: Sequence[str], count: int = 1) -> dict[str, list[Any]]:
    """For each name, the weights of `count` independent trainings, done once and then served from the store."""
    settings = [training_settings(run)[name] | {"seed": seed} for name in names for seed in range(count)]
    trained = iter(run.cells(trained_weights, [{"dataset": run.data.digits, **each} for each in settings]))
    return {name: [next(trained) for _ in range(count)] for name in names}


def table_size(run: Run, part: str) -> dict[str, int]:
    """The attack on the "validation" images that tuning sees is weaker than the one on the "test" images."""
    if part == "validation":
        return {"rows": run.choose(150, 1_000, 5_000), "steps": run.choose(3, 15, 50)}
    return {"rows": run.choose(150, 1_000, 10_000), "steps": run.choose(5, 30, 100)}


def margin_tables(
    run: Run, weights: dict[str, list[Any]], radii: Sequence[float], part: str
) -> dict[tuple[str, float], list[Any]]:
    """For each name and radius, each network's `margin_table` of the "validation" or "test" images."""
    shared = {"dataset": run.data.digits, "part": part, **table_size(run, part)}
    keys = [(name, eps) for name in weights for eps in radii]
    cells = [{"weights": each, "eps": eps, **shared} for name, eps in keys for each in weights[name]]
    tables = iter(run.cells(margin_table, cells))
    return {(name, eps): [next(tables) for _ in weights[name]] for name, eps in keys}


def best_network(run: Run) -> Any:
    """The weights of "best", thresholds included."""
    cell = {"weights": networks(run, ["best"])["best"][0], "dataset": run.data.digits}
    return run.cells(with_certified_thresholds, [cell])[0]


def literal_size(run: Run) -> dict[str, int]:
    quick = {"population": 10, "generations": 6, "batch": 8, "restarts": 2, "steps": 3}
    return run.choose(quick, quick | {"population": 20, "generations": 60, "batch": 32}, PAPER_SIZE)


def literal_searches(run: Run, name: str, variants: list[tuple[str, float]]) -> pd.DataFrame:
    """`literal_search` on every standard network, for each variant and radius."""
    weights = networks(run, ["standard"], network_count(run))
    test = margin_tables(run, weights, sorted({eps for _, eps in variants}), "test")
    shared = {"dataset": run.data.digits, "pool": table_size(run, "validation")["rows"], "size": literal_size(run)}
    cells = [
        shared | {"weights": own, "test": test["standard", eps][seed], "eps": eps, "variant": variant, "seed": seed}
        for variant, eps in variants
        for seed, own in enumerate(weights["standard"])
    ]
    return run.sweep(name, literal_search, cells).drop(columns=["dataset", "pool"])


def by_network(**lists: list[Any]) -> list[Cell]:
    """A cell for each seed, with that seed's item of each list."""
    return [
        {"seed": k, **dict(zip(lists, own, strict=True))} for k, own in enumerate(zip(*lists.values(), strict=True))
    ]
