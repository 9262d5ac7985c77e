"""What the BRC notebooks share: each seed's arena, and one contest on a block of them."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.devices import best_device
from aegislib.flows.darpa import read_e3
from aegislib.game.arena import Arena, build_arena, playing_families
from aegislib.game.coevolution import Coevolved, Settings, brc_ashade_rf
from aegislib.game.emulator import Emulator
from aegislib.game.opponents import Mixture, Played, play
from aegislib.game.records import Replay
from aegislib.study.judging import judge, judge_exported
from aegislib.study.profiles import load_flows

BASELINES = ["pso", "gwo", "hho", "ga", "nsga2", "de", "jade", "shade", "lshade", "cmaes"]
BATCHED = [name for name in BASELINES if name not in ("nsga2", "cmaes")]  # those two solve one run at a time
# Elsewhere window counts would be artefacts.
COMPLETE_CAPTURES = ("simulated", "ctu13-sample", "ctu13", "cicids2017", "iot23-sample")
# These default to 100 candidates or more. They get the paper's 50, and so its 500 generations.
LARGE_POPULATIONS = ("ga", "nsga2", "de", "jade", "shade", "lshade")
MARKS = 10  # points on a convergence curve
GENERATIONS = (1, 5, 10, 20, 50, 100, 150, 250, 350, 500)  # at which a BRC run's state is kept


@lru_cache(maxsize=3)
def replay(dataset: str) -> Replay:
    """A dataset by name, or a folder of DARPA E3 files with their `labels/`."""
    if Path(dataset).is_absolute():
        return Replay.of(read_e3(sorted(Path(dataset).glob("*.json*")), Path(dataset) / "labels"), windows=True)
    flows = load_flows(dataset)
    # A scenario of CTU-13 spans several stages, so its families are what the labels say that the bot did.
    names = flows["label"].str.replace(r".*Botnet-V\d+(-\d+)?-", "", regex=True) if dataset == "ctu13" else None
    return Replay.of(flows, windows=dataset in COMPLETE_CAPTURES, attack_names=names)


def family_names(dataset: str) -> list[str]:
    return playing_families(replay(dataset).records)


def arena(dataset: str, seed: int, stamp: Any = None) -> Arena:
    """stamp: anything that changes with the data, where it has no checksum of ours."""
    train, validation, test = replay(dataset).split(seed)
    return build_arena(train, validation, test, seed)


def curve_marks(evaluations: int) -> np.ndarray:
    """The evaluations at which a convergence curve is read: from one population to the budget, on a log scale."""
    return np.geomspace(Settings.population, evaluations, MARKS).round().astype(int)


def _curve(game: Emulator, played: Played, evaluations: int) -> Tensor:
    """The champion's payoff against the attacks as captured, (runs, MARKS)."""
    marks = torch.tensor(curve_marks(evaluations)).repeat(game.runs, 1)
    step = (torch.searchsorted(played.spent.cpu().contiguous(), marks, right=True) - 1).clamp_min(0)
    champions = played.path.take_along_dim(step[..., None].to(played.path.device), 1)
    return 100 * game(game.passive_red(), champions).blue


def _as_played(result: Coevolved) -> Played:
    spent = result.history.pivot(index="run", columns="generation", values="blue_spent").ffill(axis=1).to_numpy(int)
    return Played(result.path, torch.tensor(np.pad(spent, ((0, 0), (1, 0)))))


def _course(history: pd.DataFrame) -> pd.DataFrame:
    """A row a BRC run: how it ended, and its state at GENERATIONS. A run that has stopped keeps its last payoffs."""
    history = history.assign(stored=100 * history["blue_stored"], true=100 * history["blue_payoff"])
    history = history.rename(columns={f"blue_{name}": name for name in ("passed", "rmse", "pearson")})
    by_run = history.groupby("run")
    ends = by_run.agg(generations=("generation", "last"), stagnated=("stagnated", "sum"))
    parts = [ends, by_run[["red_changed", "blue_changed"]].sum(), by_run[["red_spent", "blue_spent"]].last()]
    parts.append(by_run[[name for name in ("passed", "rmse", "pearson") if name in history]].mean())
    for name in ("stored", "true"):
        payoffs = history.pivot(index="run", columns="generation", values=name).ffill(axis=1)
        parts.append(payoffs.reindex(columns=GENERATIONS, method="ffill").add_prefix(f"{name} "))
    if "rmse" in history:  # the mean since the last mark
        marks = np.take(GENERATIONS, np.searchsorted(GENERATIONS, history["generation"]))
        parts.append(history.groupby(["run", marks])["rmse"].mean().unstack().add_prefix("rmse "))
    return pd.concat(parts, axis=1)


def contest(
    arenas: list[Arena], data: str, method: str, way: str, evaluations: int, block: range, changes: Any = None
) -> pd.DataFrame:
    """Tune blue, and judge it in the game. A row a seed, with its convergence curve and the blue champion.

    method: "brc", with `changes` to its settings, "none", or a baseline, whose `way` is "fixed" or "coevolving".
    data: the dataset's name, for the table.
    """
    game, parts = Emulator(arenas, device=best_device()), []
    if method == "brc":
        result = brc_ashade_rf(game, Settings(evaluations=evaluations, **changes or {}), block[0])
        played, parts = _as_played(result), [_course(result.history)]
    elif method == "none":
        played = Played(game.untuned_blue(), torch.zeros(game.runs, 1, dtype=torch.long))
    else:
        options = ({"population": Settings.population} if method in LARGE_POPULATIONS else {}) | (changes or {})
        played = play(game, method, evaluations=evaluations, coevolve=way == "coevolving", seed=block[0], **options)
    table = judge(arenas, Mixture.evenly(played.path[:, -1:]), block[0]).assign(seed=block)
    curve, blue = (pd.DataFrame(t.cpu().numpy()) for t in (_curve(game, played, evaluations), played.path[:, -1]))
    return pd.concat([table, *parts, curve.add_prefix("curve "), blue.add_prefix("blue ")], axis=1)


def exported(arena: Arena, dataset: str, seed: int, blues: Tensor, attacked: list[bool]) -> pd.DataFrame:
    """`judge_exported` on this seed's test records."""
    return judge_exported(arena, replay(dataset).split(seed)[2], blues, attacked, seed)
