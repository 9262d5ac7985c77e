"""Adversarial-Aware Population Optimization: the paper's Algorithm 1 and sections 4.2 and 4.3."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.search import operators as op
from aegislib.search.problem import Ask, Optimizer, Problem

OPERATORS = ("de", "pso", "levy")
ENTROPY_BINS = 10
COLLAPSED = 0.05  # share of the first generation's diversity
COLD, HOT = 0.25, 1.0  # softmax temperature at full diversity and at none


def diversity(problem: Problem, x: Tensor) -> Tensor:
    """Mean ten-bin marginal entropy and mean pairwise distance, in box units, (runs, 2)."""
    n = x.shape[1]
    unit = (x - problem.lower) / (problem.upper - problem.lower).clamp_min(1e-30)
    bins = (unit * ENTROPY_BINS).long().clamp(0, ENTROPY_BINS - 1)
    shares = problem.empty(ENTROPY_BINS, problem.dim).zero_().scatter_add_(1, bins, torch.ones_like(unit)) / n
    distance = torch.cdist(unit, unit, compute_mode="donot_use_mm_for_euclid_dist").sum((1, 2)) / (n * (n - 1))
    return torch.stack([torch.special.entr(shares).sum(1).mean(1), distance], 1)


def operator_chances(credit: Tensor, diversity_left: Tensor) -> Tensor:
    """Softmax over credit (runs, operators), hotter as `diversity_left` (runs, 2) falls from 1 to 0."""
    temperature = HOT - (HOT - COLD) * diversity_left.mean(1, keepdim=True).clamp(0, 1)
    return (credit / temperature).softmax(1)


def updated_credit(credit: Tensor, used: Tensor, gain: Tensor, recency: float) -> Tensor:
    """Blend in each operator's share of this generation's improvement per use.

    used: (runs, n, operators), one-hot. gain: (runs, n). Shares make the credit free of the loss's scale.
    """
    reward = (used * gain[..., None]).sum(1) / used.sum(1).clamp_min(1)
    total = reward.sum(1, keepdim=True)
    return recency * credit + (1 - recency) * torch.where(total > 0, reward / total, 0)


def aapo(
    problem: Problem,
    population: int = 30,
    *,
    noisy: bool = False,
    recency: float = 0.7,
    levy_scale: float = 0.05,
    patience: int | None = 25,
    operators: Sequence[str] = OPERATORS,
    migrate_every: int | None = None,
) -> Optimizer:
    """Each candidate tries one operator a generation, drawn by credit, and keeps the trial if it is better.

    noisy: the objective redraws its batch and random starts on every call. Incumbents are then asked
        again with their trials, so that both meet the same draws; those evaluations count.
    patience: a run stops after this many generations with both diversities collapsed. None never stops.
    migrate_every: make the runs islands in a ring. This often, each one's best replaces the next one's worst.
    """
    if not operators or not set(operators) <= set(OPERATORS):
        raise InputError(f"operators must be some of {', '.join(OPERATORS)}, not {operators!r}")
    n = population
    x = problem.sample(n)
    fitness = yield Ask(x)
    particle, velocity = x, torch.zeros_like(x)
    credit = problem.empty(len(operators)).fill_(1 / len(operators))
    first_diversity = diversity(problem, x)
    collapsed_for = torch.zeros_like(problem.spent)
    running = torch.ones_like(problem.spent, dtype=torch.bool)
    swarm = operators.index("pso") if "pso" in operators else -1
    next_look = 1  # no sooner than this could every run have stopped, so the device is not asked before

    for generation in itertools.count(1):
        if migrate_every and generation % migrate_every == 0:
            migrant, its_fitness = (each.roll(1, 0) for each in op.best_of(x, fitness))
            worst = torch.nn.functional.one_hot(fitness.argmax(1), n).bool()
            x, fitness = op.replace_where(worst, migrant, its_fitness, x, fitness)
        # A measure that starts at zero has nothing to lose, and counts as collapsed.
        diversity_left = torch.where(first_diversity > 0, diversity(problem, x) / first_diversity, 0)
        collapsed_for = (collapsed_for + 1) * (diversity_left < COLLAPSED).all(1)
        if patience is not None:
            running = running & (collapsed_for <= patience)
            if generation == next_look:
                wait = int(((patience + 1 - collapsed_for) * running).max())
                if not wait:
                    return
                next_look += wait
        # A noisy generation cut short would compare trials with values from other draws.
        if noisy and n + 2 * n * generation > problem.evaluations:
            return

        chances = operator_chances(credit, diversity_left)
        choice = torch.multinomial(chances, n, replacement=True, generator=problem.generator)
        flown, velocity = op.fly(problem, particle, velocity, x, op.best_of(x, fitness)[0])
        proposals = {
            "de": op.binomial_crossover(problem, x, op.rand_1(problem, x, 0.5), 0.9),
            "pso": flown,
            "levy": x + levy_scale * (problem.upper - problem.lower) * op.levy_steps(problem, n),
        }
        stacked = torch.stack([proposals[name] for name in operators], 2)
        trial = problem.onto_simplex(problem.clamp(stacked.take_along_dim(choice[..., None, None], 2)[:, :, 0]))

        asked = torch.cat([x, trial], 1) if noisy else trial
        notes = {"chances": chances, "diversity": diversity_left, "credit": credit}
        values = yield Ask(asked, running=running, fresh=noisy, notes=notes)
        if noisy:
            fitness, values = values.split(n, 1)

        used = torch.nn.functional.one_hot(choice, len(operators))
        credit = updated_credit(credit, used, op.improvement(fitness, values), recency)
        x, fitness = op.replace_where(values < fitness, trial, values, x, fitness)
        # A particle flies on only while its candidate keeps choosing the swarm; otherwise it rests there.
        flying = (choice == swarm)[..., None]
        particle, velocity = torch.where(flying, trial, x), velocity * flying
