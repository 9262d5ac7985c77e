"""The sizes that the BRC notebooks share, by profile, and their sweep of contests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib.study.contests import arena, contest, exported
from aegislib.study.run import Run
from aegislib.study.sweep import Cell, grid, seed_blocks

E3 = "darpa-e3"


def game_seeds(run: Run) -> int:
    return run.choose(3, 51)


def game_budget(run: Run) -> int:
    """True evaluations a side. The paper's 500 generations of 50 are 25,000."""
    return run.choose(300, 25_000)


def arena_blocks(run: Run, datasets: Sequence[str], e3: str = "") -> list[Cell]:
    """For each dataset and block of seeds, the `arenas`, `data` and `block` that a contest takes.

    e3: a folder of DARPA E3 files, to be one more dataset.
    """
    sources: dict[str, dict[str, Any]] = {name: {"dataset": name} for name in datasets}
    if e3:
        stamp = tuple((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(Path(e3).rglob("*")))
        sources[E3] = {"dataset": str(Path(e3).resolve()), "stamp": stamp}
    blocks = []
    for name, source in sources.items():
        built = run.cells(arena, grid(**source, seed=range(game_seeds(run))))
        blocks += [
            {"arenas": built[b.start : b.stop], "data": name, "block": b}
            for b in seed_blocks(game_seeds(run), run.choose(3, 17))
        ]
    return blocks


def contests(
    run: Run, name: str, blocks: list[Cell], entrants: dict[str, Cell], e3: str = "", attacked: Sequence[str] = ()
) -> pd.DataFrame:
    """A row for each entrant, dataset and seed. entrants: by name, the `method`, `way` and `changes` of a contest.

    Detection and false positives are the exported detector's. It is an error if the emulator's differ from them.
    attacked: the entrants that the `reshape` attacker also judges.
    """

    def compute() -> pd.DataFrame:
        pairs = [(block, entrant) for block in blocks for entrant in entrants]
        cells = [block | entrants[entrant] | {"evaluations": game_budget(run)} for block, entrant in pairs]
        tables = [
            table.assign(data=cell["data"], entrant=entrant, method=cell["method"], way=cell["way"])
            for (_, entrant), cell, table in zip(pairs, cells, run.cells(contest, cells), strict=True)
        ]
        table, cells, places = pd.concat(tables, ignore_index=True), [], []
        for block in blocks:
            dataset = str(Path(e3).resolve()) if block["data"] == E3 else block["data"]
            for own, seed in zip(block["arenas"], block["block"], strict=True):
                rows = table[(table["data"] == block["data"]) & (table["seed"] == seed)]
                blues = torch.tensor(rows.filter(regex=r"^blue \d").dropna(axis=1).to_numpy(np.float32))
                chosen = rows["entrant"].isin(attacked).tolist()
                cells.append({"arena": own, "dataset": dataset, "seed": seed, "blues": blues, "attacked": chosen})
                places += list(rows.index)
        real = pd.concat(run.cells(exported, cells)).set_axis(places).sort_index()
        np.testing.assert_allclose(
            table[real.columns[:2]], real.iloc[:, :2], atol=1e-4, err_msg="the emulator is wrong"
        )
        table = table.assign(**real)
        first = ["data", "entrant", "method", "way", "seed", *real]
        return table[first + [column for column in table if column not in first]]

    if not run.computing:
        run.cells(contest, [])  # only to warn if the results are stale
    return run.table(name, compute)
