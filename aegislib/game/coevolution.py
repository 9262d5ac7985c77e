"""BRC-ASHADE-RF, the paper's Algorithm 1, batched over runs.

Of the strategies, only blue champions are returned. The surrogates that come with them have seen red vectors, so they
are for inspection in memory and must not be stored.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from aegislib.game.emulator import Emulator
from aegislib.game.surrogate import Surrogate, worth_evaluating
from aegislib.search import operators as op
from aegislib.search.ashade import CreditArchive, guided_trials
from aegislib.search.problem import checked_problem

RED, BLUE = 0, 1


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
        self.problem = checked_problem(*game.box, evaluations=1, runs=game.runs, seed=seed)
        self.archive = CreditArchive.empty(self.problem, n)
        self.surrogates = [Surrogate(each) for each in self.problem.seeds()] if settings.surrogate else []
        self.fixed = (game.passive_red(), game.untuned_blue())
        self.sides: list[_Side] = []
        for side in (RED, BLUE):  # red moves first, when blue has no champion yet and plays its default
            opponent = self.sides[RED].champion if side == BLUE and settings.coevolve else self.fixed[1 - side]
            x, half = self.problem.sample(n), self.problem.empty(1).fill_(0.5)
            loss = self._evaluate(side, x, opponent, torch.ones_like(x[..., 0], dtype=torch.bool))
            self.sides.append(_Side(x, loss, opponent, self.problem.spent + n, half, half))

    def _pairs(self, side: int, x: Tensor, opponent: Tensor) -> tuple[Tensor, Tensor]:
        return (x, opponent) if side == RED else (opponent, x)

    def _evaluate(self, side: int, x: Tensor, opponent: Tensor, counted: Tensor) -> Tensor:
        """The whole batch is emulated, to keep it rectangular. Only `counted` rows may inform the search."""
        red, blue = self._pairs(side, x, opponent)
        payoffs = torch.stack(self.game(red, blue)[:2], -1)
        pairs = torch.cat(torch.broadcast_tensors(red, blue), -1)
        for run, surrogate in enumerate(self.surrogates):
            surrogate.add(pairs[run][counted[run]], payoffs[run][counted[run]])
        return -payoffs[..., side]

    def phase(self, side: int, running: Tensor) -> dict[str, Tensor]:
        """Lines 5 to 15, for one side."""
        us, settings, problem, n = self.sides[side], self.settings, self.problem, self.settings.population
        opponent = self.sides[1 - side].champion if settings.coevolve else self.fixed[1 - side]
        limit = settings.evaluations or math.inf
        if settings.rescore:
            stale = running & (opponent != us.against).flatten(1).any(1) & (us.spent + n <= limit)
            fresh = self._evaluate(side, us.x, opponent, stale[:, None].expand(-1, n))
            us.loss, us.spent, us.against = torch.where(stale[:, None], fresh, us.loss), us.spent + n * stale, opponent

        scale, rate = op.draw_scale_and_rate(problem, us.scale, us.rate, n)
        trial, guide = guided_trials(problem, us.x, self.archive, scale, rate)
        passed, mean = running[:, None].expand(-1, n), None
        if self.surrogates:
            pairs = torch.cat(torch.broadcast_tensors(*self._pairs(side, trial, opponent)), -1)
            guesses = [
                s.predict(p, side) if live else (p[:, 0],) * 2
                for s, p, live in zip(self.surrogates, pairs, running, strict=True)
            ]
            mean, spread = (torch.stack(column) for column in zip(*guesses, strict=True))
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
            self.archive.absorb(trial, gain, guide)
        us.x, us.loss = op.replace_where(values <= us.loss, trial, values, us.x, us.loss)
        us.spent = us.spent + passed.sum(1)
        return notes | {"spent": us.spent, "stored": -us.loss.amin(1), "scale": us.scale[:, 0], "rate": us.rate[:, 0]}


def _sure_to_last(settings: Settings, running: Tensor, idle: Tensor, spent: Tensor) -> int:
    """The generations that some run will still take part in, however the game goes."""
    wait = (settings.stagnation or settings.generations + 1) - idle
    if settings.evaluations:
        most_a_generation = settings.population * (1 + settings.rescore)
        wait = wait.minimum(-((spent - settings.evaluations) // most_a_generation))
    return int((wait * running).max())


def brc_ashade_rf(game: Emulator, settings: Settings = Settings(), seed: int = 0) -> Coevolved:
    """Red and blue take turns against each other's champion, until the budget ends or both stagnate."""
    contest = _Contest(game, settings, seed)
    red, blue = contest.sides
    running, idle = torch.ones_like(red.spent, dtype=torch.bool), torch.zeros_like(red.spent)
    path, history = [blue.champion], []
    next_look = 0  # no sooner than this could every run have stopped, so the device is not asked before
    for generation in range(settings.generations):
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
        met = game(red.champion, blue.champion)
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
