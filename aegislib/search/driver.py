"""The one driver: it counts evaluations, keeps the champions, and shields optimizers from NaN."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aegislib.errors import InputError, whole_number
from aegislib.heap import reuse_freed_blocks
from aegislib.search.aapo import aapo
from aegislib.search.ashade import ashade
from aegislib.search.de import de
from aegislib.search.external import cmaes, nsga2
from aegislib.search.ga import ga
from aegislib.search.gwo import gwo
from aegislib.search.hho import hho
from aegislib.search.jade import jade
from aegislib.search.operators import take
from aegislib.search.pareto import Front, extended
from aegislib.search.problem import Optimizer, Problem
from aegislib.search.pso import pso
from aegislib.search.shade import lshade, shade

METHODS: dict[str, Callable[..., Optimizer]] = {
    method.__name__: method for method in (de, jade, shade, lshade, pso, ga, gwo, hho, cmaes, nsga2, aapo, ashade)
}


@dataclass(frozen=True)
class Result:
    """x: (runs, dim), each run's champion. fun: (runs,), its value (of the first objective, if several).

    history, spent: (runs, steps), the champion's value and the evaluations used after each step.
    fronts: with several objectives, each run's non-dominated points.
    """

    x: Tensor
    fun: Tensor
    history: Tensor
    spent: Tensor
    fronts: list[Front] | None = None

    @property
    def evaluations(self) -> Tensor:
        return self.spent[:, -1]

    def history_at(self, evaluations: Tensor) -> Tensor:
        """The champion's value once `evaluations` (k,) were used, (runs, k); NaN before the first step."""
        wanted = evaluations.to(self.spent).expand(len(self.spent), -1).contiguous()
        step = torch.searchsorted(self.spent, wanted, right=True) - 1
        return self.history.gather(1, step.clamp_min(0)).masked_fill(step < 0, math.nan)


class Search:
    """Drive an optimizer by hand: `while not search.done: search.tell(f(search.ask()))`.

    The arguments are those of `minimize`. After `ask`, `active` (runs, n) marks the candidates that count,
    and `notes` holds the optimizer's state. The other slots only keep the tensor rectangular.
    """

    def __init__(
        self,
        lower: Any,
        upper: Any,
        *,
        method: str,
        evaluations: int,
        runs: int = 1,
        population: int | None = None,
        seed: int = 0,
        simplex: int = 0,
        start: Any = None,
        **options: Any,
    ) -> None:
        reuse_freed_blocks()
        self.method = method
        self.problem = _problem(lower, upper, evaluations, runs, seed, simplex, start)
        self._optimizer = _optimizer(self.problem, method, population, options)
        self._x = self.problem.empty(self.problem.dim).fill_(math.nan)
        self._fun = self.problem.empty().fill_(math.inf)
        self._history: list[tuple[Tensor, Tensor]] = []
        self._fronts: list[Front] | None = None
        self.done = False
        self._asked = next(self._optimizer)
        self._prepare()

    def ask(self) -> Tensor:
        """The candidates to evaluate, (runs, n, dim). Asking twice gives the same ones."""
        if self.done:
            raise InputError("the search is over: check `done` before asking")
        return self._batch.clone()

    def tell(self, values: Any) -> None:
        """Report the values of the last batch: (runs, n), or (runs, n, objectives) for nsga2."""
        values = self._checked(values)
        active = self.active if values.ndim == 2 else self.active[..., None]
        values = values.masked_fill(values.isnan() | ~active, math.inf)
        self.problem.spent = self.problem.spent + self.active.sum(1)
        self._crown(values)
        told = values.new_full((*self._asked.x.shape[:2], *values.shape[2:]), math.inf)
        told[torch.arange(len(told), device=told.device)[:, None], self._slots] = values
        self._advance(told)
        self._prepare()

    def result(self) -> Result:
        failed = int((self._fun == math.inf).sum())
        if failed:
            raise InputError(f"f gave nothing but NaN or infinity in {failed} of {self.problem.runs} runs")
        history, spent = (torch.stack(column, 1) for column in zip(*self._history, strict=True))
        return Result(self._x, self._fun, history, spent, self._fronts)

    def _advance(self, values: Tensor) -> None:
        self.done = bool((self.problem.spent >= self.problem.evaluations).all())
        if not self.done:
            try:
                self._asked = self._optimizer.send(values)
            except StopIteration:
                self.done = True

    def _prepare(self) -> None:
        """Cut the optimizer's request to the budget, and pack the active candidates to the left."""
        while not self.done:
            x, wanted = self._asked.x, self._asked.active
            place = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
            count = x.shape[1] if wanted is None else wanted.sum(1)
            count = (self.problem.evaluations - self.problem.spent).clamp_max(count)
            width = int(count.max())
            if width:
                order = place if wanted is None else (~wanted).argsort(dim=1, stable=True)
                self._slots, self.active = order[:, :width], place[:, :width] < count[:, None]
                self._batch = self.problem.onto_simplex(x[:, :width] if wanted is None else take(x, self._slots))
                self.notes = self._asked.notes
                return
            self._advance(x.new_full(x.shape[:2], math.inf))

    def _checked(self, values: Any) -> Tensor:
        if self.done:
            raise InputError("the search is over: check `done` before telling")
        shape = tuple(self._batch.shape[:2])
        try:
            values = torch.as_tensor(values, dtype=self._batch.dtype, device=self._batch.device).detach()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"f must return a tensor of shape {shape}, not {type(values).__name__}") from None
        several = values.ndim == 3 and values.shape[2] > 1
        if values.shape[:2] != shape or not (values.ndim == 2 or (several and self.method == "nsga2")):
            hint = "; only nsga2 takes several objectives" if several else ""
            raise InputError(f"f must return shape (runs, population) = {shape}, not {tuple(values.shape)}{hint}")
        return values

    def _crown(self, values: Tensor) -> None:
        if values.ndim == 3:
            fronts = self._fronts or [Front(self._batch[0, :0], values[0, :0])] * self.problem.runs
            self._fronts = [extended(*run) for run in zip(fronts, self._batch, values, strict=True)]
            values = values[..., 0]
        best, index = values.min(1)
        better = best < (math.inf if self._asked.fresh else self._fun)
        self._x = torch.where(better[:, None], take(self._batch, index[:, None])[:, 0], self._x)
        self._fun = torch.where(better, best, self._fun)
        self._history.append((self._fun, self.problem.spent))


def minimize(
    f: Callable[[Tensor], Any],
    lower: Any,
    upper: Any,
    *,
    method: str,
    evaluations: int,
    runs: int = 1,
    population: int | None = None,
    seed: int = 0,
    **options: Any,
) -> Result:
    """Minimise `f` over a box, in `runs` independent runs of at most `evaluations` evaluations each.

    f: (runs, population, dim) -> (runs, population). NaN counts as worse than any number.
    lower, upper: (dim,). Floating-point tensors set the dtype and device; anything else means float64 on the CPU.
    population: None is the method's own default.
    options: `simplex` and `start` (see `Problem`), and the method's keyword arguments.

    The same arguments give the same result, and no global generator is read or advanced.
    """
    search = Search(
        lower, upper, method=method, evaluations=evaluations, runs=runs, population=population, seed=seed, **options
    )
    while not search.done:
        search.tell(f(search.ask()))
    return search.result()


def _bounds(lower: Any, upper: Any) -> tuple[Tensor, Tensor]:
    given = [bound for bound in (lower, upper) if isinstance(bound, Tensor)]
    dtype = next((bound.dtype for bound in given if bound.is_floating_point()), torch.float64)
    device = given[0].device if given else None
    try:
        low, high = torch.broadcast_tensors(*(torch.as_tensor(b, dtype=dtype, device=device) for b in (lower, upper)))
    except (TypeError, ValueError, RuntimeError):
        raise InputError("the bounds lower and upper must be sequences of numbers of one length") from None
    if low.ndim != 1 or not len(low):
        raise InputError(f"the bounds must have shape (dim,), not {tuple(low.shape)}")
    if not (high - low).isfinite().all():
        raise InputError("the bounds must be finite")
    if (low > high).any():
        raise InputError(f"the lower bound is above the upper bound in coordinate {int((low > high).nonzero()[0])}")
    return low.detach().contiguous(), high.detach().contiguous()


def _problem(lower: Any, upper: Any, evaluations: int, runs: int, seed: int, simplex: int, start: Any) -> Problem:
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


def _optimizer(problem: Problem, method: str, population: int | None, options: dict[str, Any]) -> Optimizer:
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
    known = list(inspect.signature(METHODS[method]).parameters)[2:]
    if unknown := sorted(options.keys() - set(known)):
        raise InputError(f"{method} has no option {unknown[0]!r}; its options are: {', '.join(known) or 'none'}")
    if population is not None:
        options = options | {"population": whole_number("population", population, 4)}
    return METHODS[method](problem, **options)
