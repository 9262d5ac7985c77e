"""What the BRC notebooks share: each seed's arena, one contest on a block of them, and how a defender is judged."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from aegislib.devices import best_device
from aegislib.flows.darpa import read_e3
from aegislib.game.arena import Arena, build_arena, playing_families
from aegislib.game.coevolution import Settings, brc_ashade_rf
from aegislib.game.emulator import Emulator
from aegislib.game.opponents import Mixture, best_response, play
from aegislib.game.records import Replay
from aegislib.study.profiles import load_flows

BASELINES = ["pso", "gwo", "hho", "ga", "nsga2", "de", "jade", "shade", "lshade", "cmaes"]
COMPLETE_CAPTURES = ("simulated", "ctu13-sample", "ctu13", "cicids2017")  # elsewhere window counts would be artefacts
# These default to 100 candidates or more. They get the paper's 50, so that a cut budget does not cost them generations.
LARGE_POPULATIONS = ("ga", "nsga2", "de", "jade", "shade", "lshade")
MARKS = 10  # points on a convergence curve


@lru_cache(maxsize=3)
def replay(dataset: str) -> Replay:
    """A dataset by name, or a folder of DARPA E3 files with their `labels/`."""
    if Path(dataset).is_absolute():
        return Replay.of(read_e3(sorted(Path(dataset).glob("*.json*")), Path(dataset) / "labels"), windows=True)
    return Replay.of(load_flows(dataset), windows=dataset in COMPLETE_CAPTURES)


def family_names(dataset: str) -> list[str]:
    return playing_families(*replay(dataset).split(0))


def arena(dataset: str, seed: int, stamp: Any = None) -> Arena:
    """stamp: anything that changes with the data, where it has no checksum of ours."""
    train, validation, test = replay(dataset).split(seed)
    return build_arena(train, validation, test, seed)


def judge(arenas: list[Arena], blue: Mixture, evaluations: int, seed: int) -> pd.DataFrame:
    """A row a run, on test records, in percent: unedited, and against a best response with ten times the budget."""
    game = Emulator(arenas, "test", blue.strategies.device)
    quiet = best_response(game, blue, evaluations=1, seed=seed)
    attacked = best_response(game, blue, evaluations=10 * evaluations, seed=seed + 10_000)
    # The chance that a stage's first alert comes within five seconds, and the time that half the attacks take to.
    missed, pace = 1 - attacked.stage_detection[:, 0], attacked.seconds_a_record
    table = {
        "detection": 100 * quiet.detection[:, 0],
        "false positives": 100 * quiet.false_positives[:, 0],
        "attacked detection": 100 * attacked.detection[:, 0],
        "attacked payoff": 100 * attacked.blue[:, 0],
        "stages seen in 5 s": 100 * (1 - missed ** (5 / pace).floor().clamp(min=1)).mean(1),
        "seconds to detect": (pace * (-0.6931 / missed.clamp(1e-9, 0.999).log()).ceil()).median(1).values,
    }
    table |= {f"family {k}": 100 * column for k, column in enumerate(quiet.by_family[:, 0].T)}
    return pd.DataFrame({name: column.cpu().numpy() for name, column in table.items()})


def _curve(game: Emulator, path: Tensor, spent: Tensor, evaluations: int) -> Tensor:
    """The champion's payoff against the unedited attacker, at MARKS even shares of the budget, (runs, MARKS)."""
    marks = torch.linspace(evaluations / MARKS, evaluations, MARKS).long().expand(len(spent), -1).contiguous()
    step = (torch.searchsorted(spent.cpu().contiguous(), marks, right=True) - 1).clamp_min(0)
    return 100 * game(game.passive_red(), path.take_along_dim(step[..., None].to(path.device), 1)).blue


def contest(
    arenas: list[Arena], data: str, method: str, way: str, evaluations: int, block: range, changes: Any = None
) -> pd.DataFrame:
    """Tune blue, and judge it. A row a seed, with its convergence curve and the blue champion.

    method: "brc", with `changes` to its settings, "none", or a baseline, whose `way` is "fixed" or "coevolving".
    data: the dataset's name, for the table.
    """
    game, extra = Emulator(arenas, device=best_device()), {}
    if method == "brc":
        result = brc_ashade_rf(game, Settings(evaluations=evaluations, **changes or {}), block[0])
        counted = result.history.pivot(index="run", columns="generation", values="blue_spent").fillna(evaluations + 1)
        path, spent = result.path, torch.nn.functional.pad(torch.tensor(counted.to_numpy()).long(), (1, 0))
        by_run = result.history.groupby("run")
        extra = {
            name: by_run[f"blue_{name}"].mean().to_numpy()
            for name in ("passed", "rmse", "pearson")
            if f"blue_{name}" in result.history
        }
        extra |= {"generations": by_run.size().to_numpy()}
    elif method == "none":
        path, spent = game.untuned_blue(), torch.zeros(game.runs, 1, dtype=torch.long)
    else:
        options = ({"population": Settings.population} if method in LARGE_POPULATIONS else {}) | (changes or {})
        path, spent = play(
            game, method, evaluations=evaluations, coevolve=way == "coevolving", seed=block[0], **options
        )
    table = judge(arenas, Mixture.evenly(path[:, -1:]), evaluations, block[0]).assign(seed=block, **extra)
    curve, blue = (pd.DataFrame(t.cpu().numpy()) for t in (_curve(game, path, spent, evaluations), path[:, -1]))
    return pd.concat([table, curve.add_prefix("curve "), blue.add_prefix("blue ")], axis=1)
