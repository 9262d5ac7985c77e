"""The generation that JADE, SHADE and L-SHADE share: current-to-pbest/1/bin with an archive of beaten parents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aegislib.search import operators as op
from aegislib.search.problem import Problem


@dataclass
class Pool:
    """Population and archive in one tensor, so that a difference vector is one look-up.

    members: (runs, n + capacity, dim), the population and then the archive, filled from the front.
    fitness: (runs, n). archived: (runs, 1), the archive slots in use.
    """

    members: Tensor
    fitness: Tensor
    archived: Tensor

    @classmethod
    def of(cls, x: Tensor, fitness: Tensor, capacity: int) -> Pool:
        members = torch.nn.functional.pad(x, (0, 0, 0, capacity))
        return cls(members, fitness, torch.zeros_like(fitness[:, :1], dtype=torch.long))

    @property
    def size(self) -> int:
        return self.fitness.shape[1]

    def notes(self) -> dict[str, Tensor]:
        return {"archive": self.members[:, self.size :], "archived": self.archived}


def pbest_trials(problem: Problem, pool: Pool, scale: Tensor, rate: Tensor, elite: int | Tensor) -> Tensor:
    """v = x + F (x_pbest - x) + F (x_r1 - x_r2), where x_pbest is one of the `elite` best and r2 may be archived."""
    n = pool.size
    x, scale = pool.members[:, :n], scale[..., None]
    ranked = pool.fitness.topk(elite if isinstance(elite, int) else n, largest=False).indices
    pbest = ranked.gather(1, problem.integers(elite, n))
    plus, minus = op.partners(problem, n, [n, n + pool.archived])
    aim = op.take(pool.members, plus).sub_(op.take(pool.members, minus)).add_(op.take(pool.members, pbest))
    # Mutation and crossover in one pass: a coordinate that crosses goes the share F of the way to `aim`.
    trial = torch.lerp(x, aim, op.crossing(problem, n, rate[..., None]).mul_(scale), out=aim)
    return op.midpoint_repair(problem, trial, x)


def select(problem: Problem, pool: Pool, trial: Tensor, values: Tensor, won: Tensor) -> None:
    """In place: trials that `won`, as every better one must, replace their parents. Beaten parents join the archive.

    As in Tanabe's own code, a parent that finds the archive full takes the place of an entry at random.
    """
    n, capacity = pool.size, pool.members.shape[1] - pool.size
    x, archive = pool.members[:, :n], pool.members[:, n:]
    beaten = (values < pool.fitness).long()
    filled = beaten.cumsum(1).add_(pool.archived)
    slot = torch.where(filled <= capacity, filled - 1, problem.integers(capacity, n)).clamp_min_(0)
    # Parents count from 1 here, and 0 leaves a slot as it is.
    parent = beaten.mul_(torch.arange(1, n + 1, device=trial.device))
    source = slot.new_zeros(problem.runs, capacity).scatter_reduce_(1, slot, parent, "amax")
    archive.lerp_(op.take(pool.members, (source - 1).clamp_min_(0)), source.sign()[..., None].to(trial))
    x.lerp_(trial, won[..., None].to(trial))
    pool.fitness, pool.archived = pool.fitness.minimum(values), filled[:, -1:].clamp_max(capacity)


def shrunk(problem: Problem, pool: Pool, size: int, capacity: int) -> Pool:
    """The best `size` of the population, and `capacity` archive entries at random."""
    slots = pool.members.shape[1] - pool.size
    fitness, best = pool.fitness.topk(size, largest=False)
    in_use = torch.arange(slots, device=best.device) < pool.archived
    kept = pool.size + (problem.uniform(slots) + in_use).topk(capacity).indices
    return Pool(op.take(pool.members, torch.cat([best, kept], 1)), fitness, pool.archived.clamp_max(capacity))
