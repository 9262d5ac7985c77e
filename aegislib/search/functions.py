"""Test functions with a known minimum of 0, for checking optimizers. Each maps (..., dim) to (...)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def sphere(x: Tensor) -> Tensor:
    return x.square().sum(-1)


def step(x: Tensor) -> Tensor:
    return sphere((x + 0.5).floor())


def rastrigin(x: Tensor) -> Tensor:
    return (x.square() - 10 * (2 * math.pi * x).cos() + 10).sum(-1)


def ackley(x: Tensor) -> Tensor:
    radius = torch.linalg.vector_norm(x, dim=-1) / math.sqrt(x.shape[-1])
    return 20 + math.e - 20 * (-0.2 * radius).exp() - (2 * math.pi * x).cos_().mean(-1).exp()


def rosenbrock(x: Tensor) -> Tensor:
    """Moved so that, like the others, its minimum is at the origin."""
    y = x + 1
    return (100 * (y[..., 1:] - y[..., :-1].square()).square() + x[..., :-1].square()).sum(-1)


def ellipsoid(x: Tensor) -> Tensor:
    return (torch.logspace(0, 6, x.shape[-1], dtype=x.dtype, device=x.device) * x.square()).sum(-1)


# Each function, and the half-width of its customary box.
FUNCTIONS: dict[str, tuple[Function, float]] = {
    "sphere": (sphere, 100.0),
    "step": (step, 100.0),
    "rastrigin": (rastrigin, 5.12),
    "ackley": (ackley, 32.0),
    "rosenbrock": (rosenbrock, 30.0),
    "ellipsoid": (ellipsoid, 100.0),
}


def shifted_and_rotated(name: str, dim: int, seed: int = 0) -> Function:
    """A function in random axes, with its minimum somewhere in the middle 80% of its box."""
    function, half_width = FUNCTIONS[name]
    generator = torch.Generator().manual_seed(seed)
    shift = 0.8 * half_width * (2 * torch.rand(dim, generator=generator, dtype=torch.float64) - 1)
    rotation = torch.linalg.qr(torch.randn(dim, dim, generator=generator, dtype=torch.float64)).Q
    return lambda x: function((x - shift.to(x)) @ rotation.to(x))
