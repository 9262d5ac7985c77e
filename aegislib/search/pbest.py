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
    def of(cls, x: Tensor, fitness: Tensor, capacity: int) -> "Pool":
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
    step = op.take(pool.members, pbest).sub_(x)
    step.add_(op.take(pool.members, plus)).sub_(op.take(pool.members, minus))
    trial = op.binomial_crossover(problem, x, torch.addcmul(x, scale, step, out=step), rate[..., None])
    return op.midpoint_repair(problem, trial, x)


def select(problem: Problem, pool: Pool, trial: Tensor, values: Tensor, won: Tensor) -> None:
    """In place: trials that `won` replace their parents, and strictly beaten parents join the archive.

    As in Tanabe's own code, a parent that finds the archive full takes the place of an entry at random.
    """
    n, capacity = pool.size, pool.members.shape[1] - pool.size
    x, archive = pool.members[:, :n], pool.members[:, n:]
    beaten, parent = values < pool.fitness, torch.arange(n, device=trial.device)
    slot = pool.archived + beaten.cumsum(1) - 1
    slot = torch.where(slot < capacity, slot, problem.integers(capacity, n)).clamp_min(0)
    source = slot.new_full((problem.runs, capacity), -1).scatter_reduce_(
        1, slot, torch.where(beaten, parent, -1), "amax"
    )
    archive.lerp_(op.take(pool.members, source.clamp_min(0)), (source >= 0)[..., None].to(trial))
    x.lerp_(trial, won[..., None].to(trial))
    pool.fitness = torch.where(won, values, pool.fitness)
    pool.archived = (pool.archived + beaten.sum(1, keepdim=True)).clamp_max(capacity)


def shrunk(problem: Problem, pool: Pool, size: int, capacity: int) -> Pool:
    """The best `size` of the population, and `capacity` archive entries at random."""
    slots = pool.members.shape[1] - pool.size
    fitness, best = pool.fitness.topk(size, largest=False)
    in_use = torch.arange(slots, device=best.device) < pool.archived
    kept = pool.size + (problem.uniform(slots) + in_use).topk(capacity).indices
    return Pool(op.take(pool.members, torch.cat([best, kept], 1)), fitness, pool.archived.clamp_max(capacity))
