"""What an optimizer is given, and what it hands back.

An optimizer is a generator: it yields an `Ask` and is sent that batch's values, to be minimised.
Every tensor leads with `runs`, so independent runs advance together.
"""

from collections.abc import Generator
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ask:
    """Candidates to evaluate.

    x: (runs, n, dim).
    active: (runs, n), False where a candidate sits this step out. It is not counted and scores +inf.
    fresh: the objective has been redrawn, so earlier values no longer compete for champion.
    notes: the optimizer's state, for diagnostics.
    """

    x: Tensor
    active: Tensor | None = None
    fresh: bool = False
    notes: dict[str, Tensor] = field(default_factory=dict)


Optimizer = Generator[Ask, Tensor, None]


@dataclass
class Problem:
    """The box, the budget and the only source of randomness.

    lower, upper: (dim,); they set the dtype and device of every candidate.
    spent: (runs,), evaluations used so far out of `evaluations` a run.
    simplex: this many leading coordinates are weights that sum to one.
    start: (k, dim) or (runs, k, dim), points to place in the first population.
    """

    lower: Tensor
    upper: Tensor
    runs: int
    evaluations: int
    generator: torch.Generator
    spent: Tensor
    simplex: int = 0
    start: Tensor | None = None

    @property
    def dim(self) -> int:
        return len(self.lower)

    @property
    def progress(self) -> Tensor:
        """Share of the budget used, (runs, 1, 1)."""
        return (self.spent / self.evaluations).to(self.lower).view(-1, 1, 1)

    def empty(self, *shape: int) -> Tensor:
        return self.lower.new_empty(self.runs, *shape)

    def uniform(self, *shape: int) -> Tensor:
        return self.empty(*shape).uniform_(generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return self.empty(*shape).normal_(generator=self.generator)

    def integers(self, high: int | Tensor, *shape: int) -> Tensor:
        """Uniform on 0 .. high - 1, (runs, *shape). A tensor `high` broadcasts."""
        draws = torch.randint(2**31, (self.runs, *shape), generator=self.generator, device=self.lower.device)
        return (draws * high) >> 31

    def coin(self, chance: Tensor, *shape: int) -> Tensor:
        """True with probability `chance` (to 1 part in 32,768), (runs, *shape).

        Drawing is the slowest step of a generation, so each 64-bit draw is cut into four.
        """
        size = torch.Size((self.runs, *shape))
        words = torch.empty(-(-size.numel() // 4), dtype=torch.int64, device=self.lower.device)
        draws = words.random_(generator=self.generator).view(torch.int16)[: size.numel()].view(size)
        return draws.bitwise_and_(0x7FFF) <= (chance * 32768 - 1).round().to(torch.int16)

    def seeds(self) -> list[int]:
        """One seed a run, for optimizers that bring their own generator."""
        return self.integers(2**31).tolist()

    def sample(self, n: int) -> Tensor:
        """A first population, (runs, n, dim): the start points, then uniform draws."""
        x = self.lower + self.uniform(n, self.dim) * (self.upper - self.lower)
        if self.simplex:
            weights = -torch.log1p(-self.uniform(n, self.simplex))
            x[..., : self.simplex] = weights / weights.sum(-1, keepdim=True)
        if self.start is not None:
            start = self.start[..., :n, :]
            x[:, : start.shape[-2]] = start
        return x

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)

    def onto_simplex(self, x: Tensor) -> Tensor:
        if not self.simplex:
            return x
        return torch.cat([project_simplex(x[..., : self.simplex]), x[..., self.simplex :]], -1)


def project_simplex(x: Tensor) -> Tensor:
    """The nearest point, in Euclidean distance, whose last axis is non-negative and sums to one."""
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    shift = ((x.sort(-1, descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    return (x - shift).clamp_min(0)
