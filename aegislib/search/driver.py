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
from aegislib.search.problem import Optimizer, Problem, checked_problem
from aegislib.search.pso import pso
from aegislib.search.shade import lshade, shade

HEADROOM = 1e4  # a value this near the largest float is a penalty and counts as infinite, since sums of it overflow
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
        self.problem = checked_problem(
            lower, upper, evaluations=evaluations, runs=runs, seed=seed, simplex=simplex, start=start
        )
        self._left = self.problem.evaluations  # to the run with most, counted here so that the device is not asked
        self._optimizer = _optimizer(self.problem, method, population, options)
        self._x = self.problem.empty(self.problem.dim).fill_(math.nan)
        self._fun = self.problem.empty().fill_(math.inf)
        self._steps, self._history = 0, [each.new_empty(64, len(each)) for each in (self._fun, self.problem.spent)]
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
        penalised = values > torch.finfo(values.dtype).max / HEADROOM
        values = values.nan_to_num(math.inf, math.inf, -math.inf).masked_fill_(~active | penalised, math.inf)
        self.problem.spent = self.problem.spent + self._count
        self._keep_best(values)
        if self._slots is not None:
            told = values.new_full((*self._asked.x.shape[:2], *values.shape[2:]), math.inf)
            told[torch.arange(len(told), device=told.device)[:, None], self._slots] = values
            values = told
        self._advance(values)
        self._prepare()

    def result(self) -> Result:
        failed = int((self._fun == math.inf).sum())
        if failed:
            raise InputError(f"f gave nothing but NaN or infinity in {failed} of {self.problem.runs} runs")
        history, spent = (table[: self._steps].T.contiguous() for table in self._history)
        return Result(self._x, self._fun, history, spent, self._fronts)

    def _advance(self, values: Tensor) -> None:
        self.done = not self._left
        if not self.done:
            try:
                self._asked = self._optimizer.send(values)
            except StopIteration:
                self.done = True

    def _prepare(self) -> None:
        """Cut the optimizer's request to the budget, and pack the active candidates to the left."""
        while not self.done:
            x, wanted, running = self._asked.x, self._asked.active, self._asked.running
            place, left = torch.arange(x.shape[1], device=x.device), self.problem.evaluations - self.problem.spent
            left = left if running is None else left * running
            if wanted is None:
                width = min(x.shape[1], self._left)
                self._count, self._left = left.clamp_max(width), self._left - width
                self._slots = None if width == x.shape[1] else place[:width].expand(len(x), -1)
            else:
                self._count = left.minimum(wanted.sum(1))
                width, self._left = torch.stack([self._count.max(), (left - self._count).max()]).tolist()
                self._slots = (~wanted).argsort(dim=1, stable=True)[:, :width]
            if width:
                self._batch = self.problem.onto_simplex(x if self._slots is None else take(x, self._slots))
                self.active, self.notes = place[:width] < self._count[:, None], self._asked.notes
                return
            self._advance(x.new_full(x.shape[:2], math.inf))

    def _checked(self, values: Any) -> Tensor:
        if self.done:
            raise InputError("the search is over: check `done` before measurements")
        shape = tuple(self._batch.shape[:2])
        try:
            values = torch.as_tensor(values, dtype=self._batch.dtype, device=self._batch.device).detach()
        except TypeError, ValueError, RuntimeError:
            raise InputError(f"f must return a tensor of shape {shape}, not {type(values).__name__}") from None
        several = values.ndim == 3 and values.shape[2] > 1
        if values.shape[:2] != shape or not (values.ndim == 2 or (several and self.method == "nsga2")):
            hint = "; only nsga2 takes several objectives" if several else ""
            raise InputError(f"f must return shape (runs, population) = {shape}, not {tuple(values.shape)}{hint}")
        return values

    def _keep_best(self, values: Tensor) -> None:
        if values.ndim == 3:
            fronts = self._fronts or [Front(self._batch[0, :0], values[0, :0])] * self.problem.runs
            self._fronts = [extended(*run) for run in zip(fronts, self._batch, values, strict=True)]
            values = values[..., 0]
        best, index = values.min(1)
        better = best < (math.inf if self._asked.fresh else self._fun)
        self._x = torch.where(better[:, None], take(self._batch, index[:, None])[:, 0], self._x)
        self._fun = torch.where(better, best, self._fun)
        self._record()

    def _record(self) -> None:
        """In tables that double when full. Small tensors kept from every step would fragment the heap."""
        if self._steps == len(self._history[0]):
            self._history = [table.repeat(2, 1) for table in self._history]
        for table, now in zip(self._history, (self._fun, self.problem.spent), strict=True):
            table[self._steps] = now
        self._steps += 1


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


def _optimizer(problem: Problem, method: str, population: int | None, options: dict[str, Any]) -> Optimizer:
    if method not in METHODS:
        raise InputError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")
    known = list(inspect.signature(METHODS[method]).parameters)[2:]
    if unknown := sorted(options.keys() - set(known)):
        raise InputError(f"{method} has no option {unknown[0]!r}; its options are: {', '.join(known) or 'none'}")
    if population is not None:
        options = options | {"population": whole_number("population", population, 4)}
    return METHODS[method](problem, **options)
