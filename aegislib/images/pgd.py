"""Projected gradient descent in an L∞ ball, on any differentiable classifier and on the inputs' device."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from aegislib.errors import InputError, number_between, whole_number
from aegislib.heap import reuse_freed_blocks
from aegislib.images.ball import Ball
from aegislib.images.batching import batches
from aegislib.images.fast_layers import FastInputGradients
from aegislib.images.models import Model, evaluating, logits_in
from aegislib.images.shortcuts import Shortcuts, checked_shortcuts, likely_shortcuts, running
from aegislib.images.target import Target, checked_inputs

CHECKED_ROWS = 4
ROUGH_SHARE = 0.95  # of the steps, which may take their direction from half precision


class MaskedGradientError(InputError):
    """The model gave no usable gradient, so surviving the attack would say nothing about it."""


def logits_of(model: Model, x: Tensor) -> Tensor:
    with evaluating(model), torch.no_grad():
        return torch.cat([logits_in(model(x[batch])) for batch in batches(x)])


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best wrong logit less the true one, (n,). Negative is safe; a NaN logit is +inf."""
    wrong = logits.scatter(-1, y[..., None], -math.inf).amax(-1)
    gap = wrong - logits.gather(-1, y[..., None])[..., 0]
    return gap.masked_fill(gap.isnan(), math.inf)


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
    shortcuts: Shortcuts | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One batch of one restart: raise logsumexp(wrong logits + offsets) - (true logit + its offset).

    Cross-entropy is the softplus of that, so it has the same signed gradient, except that this one never
    underflows. An offset of -inf takes a class out, which makes the attack targeted.

    offsets: (n, classes). start: like x, in [0, 1], the starting place within the ball.
    step_size: None starts at half the radius or more and anneals.
    shortcuts: None takes the likely ones unchecked, which is for our own networks.
    Returns the best input, its logits in full precision, and whether each row ever had a usable gradient.
    """
    reuse_freed_blocks()
    low, high = ball.around(x)
    point = torch.lerp(low, high, start).clamp_(low, high)
    rivals = offsets.to(x.device, torch.promote_types(x.dtype, torch.float32)).scatter(1, y[:, None], -math.inf)
    truth = nn.functional.one_hot(y, offsets.shape[1]).to(rivals)
    best, best_loss = point.clone(), rivals.new_full(y.shape, -math.inf)
    best_logits, has_gradient = torch.zeros_like(rivals), torch.zeros_like(y, dtype=torch.bool)
    shortcuts = likely_shortcuts(model, x, ball.eps) if shortcuts is None else shortcuts
    rough, per_row = int(ROUGH_SHARE * steps) * shortcuts.half, (-1, *[1] * (x.ndim - 1))

    # After the last step comes a jump to the corner that the gradient points at, which is exact on a linear model.
    first = ball.eps * max(0.5, min(2.0, 6 / max(steps, 1)))
    annealed = [first * (1 + math.cos(math.pi * k / steps)) / 2 for k in range(steps)]
    sizes = [*annealed[:-1], 2 * ball.eps][:steps] if step_size is None else [step_size] * steps
    faster = FastInputGradients() if shortcuts.layout else None
    with torch.autocast(x.device.type, enabled=False):  # an outer scope keeps the half-precision weights cached
        for k, size in enumerate([*sizes, None]):
            with torch.set_grad_enabled(size is not None), running(x.device, faster, k < rough):
                probe = point.detach().requires_grad_()
                output = model(probe)
            logits = output.detach().to(rivals)
            if k >= rough:
                loss = (logits + rivals).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]
                better = (~(loss <= best_loss) & ~best_loss.isnan()) | (k == rough)  # NaN logits are the worst outcome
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


class Attacker:
    """`ascend` on a caller's model, with only the shortcuts that leave it the same. Use it while `evaluating`."""

    def __init__(self, model: Any, x: Tensor, y: Tensor, ball: Ball) -> None:
        self.target, self.ball = Target(model, x, y), ball
        low, high = ball.around(x[:CHECKED_ROWS])
        inside = torch.lerp(low, high, random_start(low, torch.Generator(x.device).manual_seed(0)))
        self.shortcuts = checked_shortcuts(self.target, inside, y[:CHECKED_ROWS], likely_shortcuts(model, x, ball.eps))

    def ascend(self, x: Tensor, y: Tensor, offsets: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        try:
            return ascend(self.target, x, y, offsets, self.ball, shortcuts=self.shortcuts, **options)
        except Exception:  # on a path through the model that the checked rows did not take
            if not any(self.shortcuts):
                raise
            self.shortcuts = Shortcuts(False, False)
            return self.ascend(x, y, offsets, **options)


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
    model: Any,
    x: Any,
    y: Any,
    *,
    eps: float,
    steps: int = 40,
    restarts: int = 1,
    seed: int = 0,
    step_size: float | None = None,
    bounds: Any = (0.0, 1.0),
    frozen: Any = None,
    stop_when_fooled: bool = False,
) -> Any:
    """For each row, the input within `eps` with the worst margin found, the clean input included.

    model: (n, ...) -> logits (n, classes), bare, in a tuple or by name.
        It runs in evaluation mode, and is left as it was.
    restarts: the first raises the cross-entropy. The next aim at each wrong class in turn, likeliest first.
    x, y: tensors or arrays. The result is of the same kind as `x`.
    bounds: (low, high), each a number, a value for each channel or shaped like one row; or None.
    frozen: the inputs that may not move, as a boolean mask shaped like one row or as a table's column numbers.
    stop_when_fooled: spend no more restarts on a row that is misclassified.

    Raises MaskedGradientError if a row survives without ever having a usable gradient. A random model is refused.
    """
    is_tensor, (x, y) = isinstance(x, Tensor), checked_inputs(x, y)
    ball = Ball.checked(x, eps, bounds, frozen)
    steps, restarts = whole_number("steps", steps, 1), whole_number("restarts", restarts, 1)
    if step_size is not None and not number_between("step_size", step_size, 0):
        raise InputError("step_size must be above 0")
    generator = torch.Generator(x.device).manual_seed(whole_number("seed", seed))

    with evaluating(model):
        attacker = Attacker(model, x, y, ball)
        clean, classes = attacker.target.clean, attacker.target.clean.shape[1]
        likeliest = clean.scatter(1, y[:, None], -math.inf).argsort(1, descending=True)
        worst, worst_margin, has_gradient = x.clone(), margin(clean, y), torch.zeros_like(y, dtype=torch.bool)
        for restart in range(restarts if ball.eps else 0):
            turn = restart % classes
            offsets = aimed_at(likeliest[:, turn - 1], y, classes) if turn else torch.zeros_like(clean)
            live = ((worst_margin < 0) | (not stop_when_fooled)).nonzero()[:, 0]
            for rows in (live[batch] for batch in batches(x, len(live), attacker.target)):
                start = random_start(x[rows], generator)
                found, logits, moved = attacker.ascend(
                    x[rows], y[rows], offsets[rows], steps=steps, start=start, step_size=step_size
                )
                margins = margin(logits, y[rows]).to(worst_margin)
                worse = margins > worst_margin[rows]
                worst[rows[worse]], worst_margin[rows[worse]] = found[worse], margins[worse]
                has_gradient[rows] |= moved
    refuse_masked(~has_gradient & (worst_margin < 0) & (ball.eps > 0))
    return worst if is_tensor else worst.numpy()


def accuracy(model: Model, x: Tensor, y: Tensor) -> float:
    return float((margin(logits_of(model, x), y) < 0).double().mean())


def robust_accuracy(
    model: Model, x: Tensor, y: Tensor, *, eps: float, steps: int = 100, restarts: int = 3, seed: int = 0
) -> float:
    """The share of rows that a fresh attack fails on in every restart."""
    found = pgd(model, x, y, eps=eps, steps=steps, restarts=restarts, seed=seed, stop_when_fooled=True)
    return accuracy(model, found, y)
