"""Projected gradient descent in an L∞ ball, on any differentiable classifier and on the inputs' device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from aegislib.errors import InputError, number_between, whole_number
from aegislib.heap import reuse_freed_blocks
from aegislib.images.batching import batches
from aegislib.images.convolutions import FastInputGradients

Model = Callable[[Tensor], Tensor]

ROUGH_SHARE = 0.95  # of the steps, which may take their direction from half precision


class MaskedGradientError(InputError):
    """The model gave no usable gradient, so surviving the attack would say nothing about it."""


@dataclass(frozen=True)
class Ball:
    """eps: the radius. bounds: the range of valid inputs, or None. frozen: True where an input may not move."""

    eps: float
    bounds: tuple[float, float] | None = (0.0, 1.0)
    frozen: Tensor | None = None

    def around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        radius = self.eps if self.frozen is None else self.eps * (~self.frozen).to(x)
        low, high = x - radius, x + radius
        return (low, high) if self.bounds is None else (low.clamp(*self.bounds), high.clamp(*self.bounds))


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Switch dropout and batch statistics off, and leave every submodule as it was found."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        for module, _ in modes:
            module.training = False
        with torch.inference_mode(False):
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def logits_of(model: Model, x: Tensor) -> Tensor:
    with evaluating(model), torch.no_grad():
        return torch.cat([model(x[batch]) for batch in batches(x)])


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best wrong logit less the true one, (n,). Negative is safe; a NaN logit is +inf."""
    wrong = logits.scatter(-1, y[..., None], -math.inf).amax(-1)
    gap = wrong - logits.gather(-1, y[..., None])[..., 0]
    return gap.masked_fill(gap.isnan(), math.inf)


def checked_logits(model: Model, x: Any, y: Any, ball: Ball) -> Tensor:
    """The clean logits, once the arguments of an attack have been checked."""
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.ndim >= 2 and len(x)):
        raise InputError("x must be a floating-point tensor of shape (rows, ...), with at least one row")
    if not (isinstance(y, Tensor) and y.shape == x.shape[:1] and not y.is_floating_point()):
        raise InputError(f"y must be an integer tensor of shape ({len(x)},)")
    if not x.isfinite().all():
        raise InputError("x holds NaN or infinite values")
    if ball.bounds is not None and (x.min() < ball.bounds[0] or x.max() > ball.bounds[1]):
        raise InputError(f"x lies outside {ball.bounds}: give its range as bounds=(low, high), or bounds=None")
    logits = logits_of(model, x)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(f"the model must return logits of shape (rows, classes), not {tuple(logits.shape)}")
    if y.min() < 0 or y.max() >= logits.shape[1]:
        raise InputError(f"y must hold classes from 0 to {logits.shape[1] - 1}")
    return logits


def _rough_steps(model: Model, x: Tensor, eps: float, steps: int) -> int:
    """Half precision pays off for a sizeable network on hardware that has it, if it can resolve the ball."""
    sizeable = isinstance(model, nn.Module) and sum(weight.numel() for weight in model.parameters()) > 20_000
    if not sizeable or x.dtype != torch.float32 or 32 * eps < x.abs().max():
        return 0
    native = torch.cpu._is_avx512_bf16_supported() if x.is_cpu else x.is_cuda and torch.cuda.is_bf16_supported(False)
    return int(ROUGH_SHARE * steps) if native else 0


def ascend(
    model: Model,
    x: Tensor,
    y: Tensor,
    offsets: Tensor,
    ball: Ball,
    *,
    steps: int,
    start: Tensor,
    step_size: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One batch of one restart: raise logsumexp(wrong logits + offsets) - (true logit + its offset).

    Cross-entropy is the softplus of that, so it has the same signed gradient, except that this one never
    underflows. An offset of -inf takes a class out, which makes the attack targeted.

    offsets: (n, classes). start: like x, in [0, 1], the starting place within the ball.
    step_size: None starts at half the radius or more and anneals.
    Returns the best input, its logits in full precision, and whether each row ever had a usable gradient.
    """
    reuse_freed_blocks()
    low, high = ball.around(x)
    point = torch.lerp(low, high, start).clamp_(low, high)
    truth = nn.functional.one_hot(y, offsets.shape[1]).to(x)
    rivals = offsets.to(x).scatter(1, y[:, None], -math.inf)
    best, best_loss = point.clone(), x.new_full(y.shape, -math.inf)
    best_logits, has_gradient = torch.zeros_like(rivals), torch.zeros_like(y, dtype=torch.bool)
    rough, per_row = _rough_steps(model, x, ball.eps, steps), (-1, *[1] * (x.ndim - 1))

    # After the last step comes a jump to the corner that the gradient points at, which is exact on a linear model.
    first = ball.eps * max(0.5, min(2.0, 6 / max(steps, 1)))
    annealed = [first * (1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps)]
    sizes = [*annealed[:-1], 2 * ball.eps][:steps] if step_size is None else [step_size] * steps
    faster = FastInputGradients()
    with torch.autocast(x.device.type, enabled=False):  # an outer scope keeps the half-precision weights cached
        for k, size in enumerate([*sizes, None]):
            with (
                torch.set_grad_enabled(size is not None),
                torch.autocast(x.device.type, torch.bfloat16, k < rough),
                faster,
            ):
                probe = point.detach().requires_grad_()
                output = model(probe)
            logits = output.detach().to(x)
            if k >= rough:
                loss = (logits + rivals).logsumexp(1) - (logits * truth).sum(1)
                better = ~(loss <= best_loss) & ~best_loss.isnan()  # NaN logits are the worst outcome
                best, best_loss = torch.where(better.view(per_row), point, best), torch.where(better, loss, best_loss)
                best_logits = torch.where(better[:, None], logits, best_logits)
            if size is None:
                break
            if not output.requires_grad:
                raise MaskedGradientError("the model's output does not depend differentiably on its input")
            pull = ((logits + rivals).softmax(1) - truth).to(output)
            direction = torch.autograd.grad(output, probe, pull, materialize_grads=True)[0].sign_()  # NaN gives 0
            if k in (0, rough, steps - 1):
                has_gradient |= direction.flatten(1).abs().amax(1) > 0
            point = point.add_(direction, alpha=size).clamp_(low, high)
    return best, best_logits, has_gradient


def random_start(x: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(x.shape, generator=generator, dtype=x.dtype, device=x.device)


def aimed_at(target: Tensor, y: Tensor, classes: int) -> Tensor:
    """Offsets for `ascend` that leave only the true class and `target` (n,)."""
    offsets = torch.full((len(y), classes), -math.inf, device=y.device)
    return offsets.scatter_(1, torch.stack([target, y], 1), 0.0)


def refuse_masked(blind: Tensor) -> None:
    if blind.any():
        raise MaskedGradientError(
            f"the gradient was zero or NaN throughout for {int(blind.sum())} rows that withstood the attack, "
            "so their robustness is unknown: pass a model that returns differentiable logits"
        )


@torch.inference_mode(False)
def pgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    steps: int = 40,
    restarts: int = 1,
    seed: int = 0,
    step_size: float | None = None,
    bounds: tuple[float, float] | None = (0.0, 1.0),
    frozen: Any = None,
    stop_when_fooled: bool = False,
) -> Tensor:
    """For each row, the input within `eps` with the worst margin found, the clean input included.

    model: (n, ...) -> logits (n, classes). It runs in evaluation mode, and is left as it was.
    restarts: the first raises the cross-entropy. The next aim at each wrong class in turn, likeliest first.
    frozen: a boolean mask, shaped like one row, of the inputs that may not move.
    stop_when_fooled: spend no more restarts on a row that is misclassified.

    Raises MaskedGradientError if a row survives without ever having a usable gradient.
    """
    frozen = None if frozen is None else torch.as_tensor(frozen, dtype=torch.bool, device=x.device)
    ball = Ball(number_between("eps", eps, 0), bounds, frozen)
    steps, restarts = whole_number("steps", steps, 1), whole_number("restarts", restarts, 1)
    clean = checked_logits(model, x, y, ball)
    x, y, classes = x.detach(), y.long(), clean.shape[1]
    generator = torch.Generator(x.device).manual_seed(whole_number("seed", seed))
    likeliest = clean.scatter(1, y[:, None], -math.inf).argsort(1, descending=True)
    worst, worst_margin, has_gradient = x.clone(), margin(clean, y), torch.zeros_like(y, dtype=torch.bool)
    if ball.eps == 0:
        return worst

    with evaluating(model):
        for restart in range(restarts):
            turn = restart % classes
            offsets = aimed_at(likeliest[:, turn - 1], y, classes) if turn else torch.zeros_like(clean)
            live = ((worst_margin < 0) | (not stop_when_fooled)).nonzero()[:, 0]
            for rows in (live[batch] for batch in batches(x, len(live), model)):
                start = random_start(x[rows], generator)
                found, logits, moved = ascend(
                    model, x[rows], y[rows], offsets[rows], ball, steps=steps, start=start, step_size=step_size
                )
                margins = margin(logits, y[rows]).to(worst_margin)
                worse = margins > worst_margin[rows]
                worst[rows[worse]], worst_margin[rows[worse]] = found[worse], margins[worse]
                has_gradient[rows] |= moved
    refuse_masked(~has_gradient & (worst_margin < 0))
    return worst


def accuracy(model: Model, x: Tensor, y: Tensor) -> float:
    return float((margin(logits_of(model, x), y) < 0).double().mean())


def robust_accuracy(
    model: Model, x: Tensor, y: Tensor, *, eps: float, steps: int = 100, restarts: int = 3, seed: int = 0
) -> float:
    """The share of rows that a fresh attack fails on in every restart."""
    found = pgd(model, x, y, eps=eps, steps=steps, restarts=restarts, seed=seed, stop_when_fooled=True)
    return accuracy(model, found, y)
