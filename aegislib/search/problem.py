"""What an optimizer is given, and what it hands back.

An optimizer is a generator: it yields an `Ask` and is sent that batch's values, to be minimised.
Every tensor leads with `runs`, so independent runs advance together.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aegislib.errors import InputError, whole_number


@dataclass(frozen=True)
class Ask:
    """Candidates to evaluate.

    x: (runs, n, dim).
    active: (runs, n), False where a candidate sits this step out. It is not counted and scores +inf.
        The batch is cut to the widest run, which costs a read from the device.
    running: (runs,), False for a run that has stopped for good. At least one must be True.
    fresh: the objective has been redrawn, so earlier values no longer compete for champion.
    notes: the optimizer's state, for diagnostics.
    """

    x: Tensor
    active: Tensor | None = None
    running: Tensor | None = None
    fresh: bool = False
    notes: dict[str, Tensor] = field(default_factory=dict)


Optimizer = Generator[Ask, Tensor]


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
        """Drawn in float32, which is four times faster."""
        return self.empty(*shape).float().normal_(generator=self.generator).to(self.lower)

    def _bits(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Signed integers of any value. Drawing is the slowest step of a generation, so 64-bit words are cut up."""
        size = torch.Size((self.runs, *shape))
        words = self.spent.new_empty(-(-size.numel() * dtype.itemsize // 8))
        return words.random_(-(2**63), None, generator=self.generator).view(dtype)[: size.numel()].view(size)

    def integers(self, high: int | Tensor, *shape: int) -> Tensor:
        """Uniform on 0 .. high - 1, (runs, *shape). A tensor `high` broadcasts."""
        return self._bits(torch.int32, *shape).bitwise_and_(2**31 - 1).long().mul_(high).bitwise_right_shift_(31)

    def coin(self, chance: Tensor | float, n: int, flips: int) -> Tensor:
        """(runs, n, flips): 1 with probability `chance`, which may be (runs, n, 1), and otherwise 0.

        A flip spends seven bits. Each row's chance is rounded to those at random, so that it is right on average.
        """
        highest = (self._bits(torch.int16, n, 1) / 65536).add_(chance * 128 - 0.5).floor_().clamp_max_(127)
        return self._bits(torch.int8, n, flips).bitwise_and_(127).le_(highest.to(torch.int8))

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


def _bounds(lower: Any, upper: Any) -> tuple[Tensor, Tensor]:
    given = [bound for bound in (lower, upper) if isinstance(bound, Tensor)]
    dtype = next((bound.dtype for bound in given if bound.is_floating_point()), torch.float64)
    device = given[0].device if given else None
    try:
        low, high = torch.broadcast_tensors(*(torch.as_tensor(b, dtype=dtype, device=device) for b in (lower, upper)))
    except TypeError, ValueError, RuntimeError:
        raise InputError("the bounds lower and upper must be sequences of numbers of one length") from None
    if low.ndim != 1 or not len(low):
        raise InputError(f"the bounds must have shape (dim,), not {tuple(low.shape)}")
    if not (high - low).isfinite().all():
        raise InputError("the bounds must be finite")
    if (low > high).any():
        raise InputError(f"the lower bound is above the upper bound in coordinate {int((low > high).nonzero()[0])}")
    return low.detach().contiguous(), high.detach().contiguous()


def checked_problem(
    lower: Any, upper: Any, *, evaluations: int, runs: int = 1, seed: int = 0, simplex: int = 0, start: Any = None
) -> Problem:
    """From the arguments of `minimize`."""
    low, high = _bounds(lower, upper)
    runs, simplex = whole_number("runs", runs, 1), whole_number("simplex", simplex)
    if simplex > len(low) or (low[:simplex] != 0).any() or (high[:simplex] != 1).any():
        raise InputError(f"simplex={simplex} needs bounds of 0 and 1 on the first {simplex} coordinates")
    if start is not None:
        start = torch.atleast_2d(torch.as_tensor(start, dtype=low.dtype, device=low.device))
        if start.shape[-1] != len(low) or not ((low <= start) & (start <= high)).all():
            raise InputError(f"start must hold points of {len(low)} coordinates within the bounds")
    generator = torch.Generator(low.device).manual_seed(whole_number("seed", seed))
    spent = torch.zeros(runs, dtype=torch.long, device=low.device)
    return Problem(low, high, runs, whole_number("evaluations", evaluations, 1), generator, spent, simplex, start)
