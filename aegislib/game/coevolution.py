"""BRC-ASHADE-RF, the paper's Algorithm 1, batched over runs.

Of the strategies, only blue champions are returned. The surrogates that come with them have seen red vectors, so they
are for inspection in memory and must not be stored.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.errors import whole_number
from aegislib.game.emulator import BLUE, RED, Emulator
from aegislib.game.opponents import in_order
from aegislib.game.surrogate import Surrogate, worth_evaluating
from aegislib.search import operators as op
from aegislib.search.ashade import CreditArchive, guided_trials
from aegislib.search.problem import checked_problem


@dataclass(frozen=True)
class Settings:
    """The paper's Table 2, then its ablations, then what we add.

    evaluations: true evaluations a side, or None for no limit but `generations`.
    rescore: when the opposing champion changes, score the parents again (and count it). Algorithm 1 does not,
        so it compares a trial against today's champion with a parent that was scored against an older one.
    """

    population: int = 50
    generations: int = 500
    stagnation: int | None = 50
    eta: float = 0.95
    refit_every: int = 10
    kappa: float = 0.5
    tau: float = 0.7
    sigma_max: float = 0.15
    surrogate: bool = True
    archive: bool = True
    coevolve: bool = True
    adapt: bool = True
    rescore: bool = False
    evaluations: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("population", 4), ("generations", 1), ("refit_every", 1)):
            vars(self)[name] = whole_number(name, getattr(self, name), least)


class Coevolved(NamedTuple):
    """blue: (runs, 1, dim). history: a row for each run and generation that it took part in.

    path: (runs, generations + 1, dim), the blue champion after each generation.
    """

    blue: Tensor
    path: Tensor
    history: pd.DataFrame
    surrogates: list[Surrogate]


@dataclass
class _Side:
    x: Tensor
    loss: Tensor  # the negated payoff
    against: Tensor  # the opponent that `loss` was last refreshed against
    spent: Tensor
    scale: Tensor
    rate: Tensor

    @property
    def champion(self) -> Tensor:
        return op.best_of(self.x, self.loss)[0]


class _Contest:
    def __init__(self, game: Emulator, settings: Settings, seed: int) -> None:
        self.game, self.settings, n = game, settings, settings.population
        self.problems = [
            checked_problem(*box, evaluations=1, runs=game.runs, seed=2 * seed + side)
            for side, box in enumerate(game.boxes)
        ]
        # Red's vectors are the longer. Blue's are repeated to that length in the archive, and red's cut for blue.
        self.archive = CreditArchive.empty(self.problems[RED], n)
        self.repeated = [torch.arange(self.problems[RED].dim).to(p.spent) % p.dim for p in self.problems]
        self.surrogates = [Surrogate(each) for each in self.problems[RED].seeds()] if settings.surrogate else []
        self.fixed = (game.passive_red(), game.untuned_blue())
        self.sides = self._opening()

    def _opening(self) -> list[_Side]:
        """Line 2, which names no opponent. A score against a defender who never plays could never be matched later, so
        a first round only picks the red for blue to meet. Red is then scored against blue's champion."""
        n, coevolve = self.settings.population, self.settings.coevolve
        reds, blues = (problem.sample(n) for problem in self.problems)
        every, half = torch.ones_like(reds[..., 0], dtype=torch.bool), self.problems[RED].empty(1).fill_(0.5)

        def scored(side: int, x: Tensor, opponent: Tensor, rounds: int = 1) -> _Side:
            loss = self._evaluate(side, x, opponent, every)
            return _Side(x, loss, opponent, self.problems[side].spent + rounds * n, half, half)

        if not coevolve:
            return [scored(RED, reds, self.fixed[BLUE]), scored(BLUE, blues, self.fixed[RED])]
        blue = scored(BLUE, blues, scored(RED, reds, blues[:, :1]).champion)
        return [scored(RED, reds, blue.champion, rounds=2), blue]

    def _pairs(self, side: int, x: Tensor, opponent: Tensor) -> Tensor:
        """The surrogate's inputs: red, then blue."""
        return torch.cat(in_order(side, x, opponent.expand(-1, x.shape[1], -1)), -1)

    def _evaluate(self, side: int, x: Tensor, opponent: Tensor, counted: Tensor) -> Tensor:
        """The whole batch is emulated, to keep it rectangular. Only `counted` rows may inform the search."""
        payoffs = torch.stack(self.game(*in_order(side, x, opponent))[:2], -1)
        if self.surrogates:
            seen = torch.cat([self._pairs(side, x, opponent), payoffs], -1).cpu().numpy()
            for surrogate, rows, kept in zip(self.surrogates, seen, counted.cpu().numpy(), strict=True):
                surrogate.add(rows[kept])
        return -payoffs[..., side]

    def phase(self, side: int, running: Tensor) -> dict[str, Tensor]:
        """Lines 5 to 15, for one side."""
        us, settings, problem, n = self.sides[side], self.settings, self.problems[side], self.settings.population
        opponent = self.sides[1 - side].champion if settings.coevolve else self.fixed[1 - side]
        limit = settings.evaluations or math.inf
        if settings.rescore:
            stale = running & (opponent != us.against).flatten(1).any(1) & (us.spent + n <= limit)
            fresh = self._evaluate(side, us.x, opponent, stale[:, None].expand(-1, n))
            us.loss, us.spent, us.against = torch.where(stale[:, None], fresh, us.loss), us.spent + n * stale, opponent

        scale, rate = op.draw_scale_and_rate(problem, us.scale, us.rate, n)
        archive = replace(self.archive, x=self.archive.x[..., : problem.dim])
        trial, guide = guided_trials(problem, us.x, archive, scale, rate)
        passed, mean = running[:, None].expand(-1, n), None
        if self.surrogates:
            pairs = self._pairs(side, trial, opponent).cpu().numpy()
            guesses = np.zeros((2, *passed.shape), np.float32)
            for run in running.nonzero()[:, 0].tolist():
                guesses[:, run] = self.surrogates[run].predict(pairs[run], side)
            mean, spread = torch.tensor(guesses).to(trial)
            passed = passed & worth_evaluating(
                mean, spread, kappa=settings.kappa, tau=settings.tau, sigma_max=settings.sigma_max
            )
        notes = {"passed": passed.float().mean(1)}
        passed = passed & (us.spent[:, None] + passed.cumsum(1) <= limit)
        truth = self._evaluate(side, trial, opponent, passed)
        if mean is not None:  # fidelity is judged on every trial, rejected ones too
            notes["rmse"] = (mean + truth).square().mean(1).sqrt()
            notes["pearson"] = torch.cosine_similarity(mean - mean.mean(1, True), truth.mean(1, True) - truth, 1)

        values = truth.masked_fill(~passed, math.inf)
        gain = op.improvement(us.loss, values)
        if settings.adapt:
            us.scale, us.rate = op.weighted_mean(scale, gain * scale, us.scale), op.weighted_mean(rate, gain, us.rate)
        if settings.archive:
            self.archive.absorb(trial[..., self.repeated[side]], gain, guide)
        champion = us.champion
        us.x, us.loss = op.replace_where(values <= us.loss, trial, values, us.x, us.loss)
        us.spent, notes["changed"] = us.spent + passed.sum(1), (us.champion != champion).flatten(1).any(1)
        return notes | {"spent": us.spent, "stored": -us.loss.amin(1), "scale": us.scale[:, 0], "rate": us.rate[:, 0]}


def _sure_to_last(settings: Settings, running: Tensor, idle: Tensor, spent: Tensor) -> int:
    """The generations that some run will still take part in, however the game goes."""
    wait = (settings.stagnation or settings.generations + 1) - idle
    if settings.evaluations:
        most_a_generation = settings.population * (1 + settings.rescore)
        wait = wait.minimum(-((spent - settings.evaluations) // most_a_generation))
    return int((wait * running).max())


def brc_ashade_rf(
    game: Emulator, settings: Settings = Settings(), seed: int = 0, *, later: Sequence[Emulator] = ()
) -> Coevolved:
    """Red and blue take turns against each other's champion, until the budget ends or both stagnate.

    later: for traffic that drifts, the games that follow. Each game gets an equal share of the generations.
    """
    contest = _Contest(game, settings, seed)
    red, blue = contest.sides
    running, idle = torch.ones_like(red.spent, dtype=torch.bool), torch.zeros_like(red.spent)
    path, history = [blue.champion], []
    next_look = 0  # no sooner than this could every run have stopped, so the device is not asked before
    for generation in range(settings.generations):
        contest.game = [game, *later][generation * (1 + len(later)) // settings.generations]
        for run, surrogate in enumerate(contest.surrogates):
            if generation % settings.refit_every == 0 and running[run]:
                surrogate.fit()
        before = torch.stack([side.loss.amin(1) for side in contest.sides])
        notes = {
            f"{name}_{key}": value
            for side, name in enumerate(("red", "blue"))
            for key, value in contest.phase(side, running).items()
        }
        contest.archive.decay(settings.eta)

        moved = (torch.stack([side.loss.amin(1) for side in contest.sides]) - before).abs().amax(0) > 1e-6
        idle = (idle + 1) * ~moved
        stagnated = idle >= (settings.stagnation or math.inf)
        met = contest.game(red.champion, blue.champion)
        notes |= {
            "blue_payoff": met.blue[:, 0],
            "detection": met.detection[:, 0],
            "credit": contest.archive.credit.sum(1),
        }
        history.append(
            notes
            | {
                "stagnated": stagnated,
                "running": running,
                "run": torch.arange(game.runs),
                "generation": torch.full((game.runs,), generation + 1),
            }
        )
        path.append(blue.champion)
        running = running & ~stagnated & (blue.spent < (settings.evaluations or math.inf))
        if generation == next_look:
            if not (wait := _sure_to_last(settings, running, idle, blue.spent)):
                break
            next_look += wait
    table = pd.DataFrame({name: torch.cat([notes[name] for notes in history]).cpu().numpy() for name in history[0]})
    return Coevolved(blue.champion, torch.stack(path, 1)[:, :, 0], table[table.pop("running")], contest.surrogates)
