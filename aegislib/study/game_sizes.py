"""The sizes that the BRC notebooks share, by profile."""

from collections.abc import Sequence
from typing import Any

from aegislib.study.contests import arena
from aegislib.study.run import Run
from aegislib.study.sweep import Cell, grid, seed_blocks


def game_seeds(run: Run) -> int:
    return run.choose(3, 51)


def game_budget(run: Run) -> int:
    """True evaluations a side. The paper's 500 generations of 50 are 25,000."""
    return run.choose(300, 1_000, 25_000)


def arena_blocks(run: Run, datasets: Sequence[str], stamp: Any = None) -> list[Cell]:
    """For each dataset and block of seeds, the `arenas`, `data` and `block` that a contest takes."""
    blocks = []
    for dataset in datasets:
        built = run.cells(arena, grid(dataset=dataset, seed=range(game_seeds(run)), stamp=stamp))
        name = "darpa-e3" if stamp else dataset
        blocks += [
            {"arenas": built[b.start : b.stop], "data": name, "block": b}
            for b in seed_blocks(game_seeds(run), run.choose(3, 17))
        ]
    return blocks
