"""The two ways in which an attack runs a model faster, and the check that they leave a caller's model the same."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aegislib.images.fast_layers import FastInputGradients
from aegislib.images.models import Model

SIZEABLE = 20_000  # weights, from which half precision pays off
GPU_VALUES = 1 << 21  # of input. Below it a GPU waits for Python, and the shortcuts' own calls cost more than they save
# The share of the true gradient's length, summed over inputs, that a step along the shortcut's signs must gain.
EXACT, ROUGH = 0.999, 0.9


class Shortcuts(NamedTuple):
    """layout: `FastInputGradients`. half: most steps take their direction from bfloat16."""

    layout: bool
    half: bool


def likely_shortcuts(model: Any, x: Tensor, eps: float) -> Shortcuts:
    """Half precision needs a sizeable network, hardware that has it, and a ball that it can resolve."""
    if x.is_cuda and x.numel() < GPU_VALUES:
        return Shortcuts(False, False)
    sizeable = isinstance(model, nn.Module) and sum(weight.numel() for weight in model.parameters()) > SIZEABLE
    native = torch.cpu._is_avx512_bf16_supported() if x.is_cpu else x.is_cuda and torch.cuda.is_bf16_supported(False)
    return Shortcuts(True, bool(sizeable and native and x.dtype == torch.float32 and 32 * eps >= x.abs().max()))


@contextmanager
def running(device: torch.device, faster: FastInputGradients | None, half: bool) -> Iterator[None]:
    """For one pass through a model."""
    with torch.autocast(device.type, torch.bfloat16, half), faster or nullcontext():
        yield
    if faster:
        faster.end_pass()


def _gradient(model: Model, x: Tensor, y: Tensor, shortcuts: Shortcuts) -> tuple[Tensor, Tensor]:
    probe, faster = x.detach().requires_grad_(), FastInputGradients() if shortcuts.layout else None
    with torch.enable_grad():
        for _ in range(1 + shortcuts.layout):  # its first pass only finds the batch norms that it can fold
            with running(x.device, faster, shortcuts.half):
                logits = model(probe)
        gap = logits.float().mean(1).sum() - logits.gather(1, y[:, None]).sum()
        return logits.detach().float(), torch.autograd.grad(gap, probe, materialize_grads=True)[0].float()


def checked_shortcuts(model: Model, x: Tensor, y: Tensor, likely: Shortcuts) -> Shortcuts:
    """The most of `likely` under which the model gives plain autograd's logits and gradients on these few rows."""
    plain = Shortcuts(False, False)
    if likely == plain:
        return plain
    try:
        logits, gradient = _gradient(model, x, y, plain)
    except RuntimeError:  # the attack itself says what is wrong
        return plain

    def agrees(shortcuts: Shortcuts) -> bool:
        try:
            found, direction = _gradient(model, x, y, shortcuts)
        except Exception:  # the caller's model may raise anything
            return False
        close = (found - logits).abs().max() <= (0.1 if shortcuts.half else 1e-3) * logits.abs().max()
        return bool(
            close and (direction.sign() * gradient).sum() >= (ROUGH if shortcuts.half else EXACT) * gradient.abs().sum()
        )

    layout = agrees(Shortcuts(True, False))
    return Shortcuts(layout, likely.half and agrees(Shortcuts(layout, True)))
