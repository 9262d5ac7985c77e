"""Training a digit network: standard, Madry's adversarial training, Gaussian noise, or interval bounds."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from aegislib.errors import InputError
from aegislib.images.ball import Ball
from aegislib.images.bounds import margin_bounds
from aegislib.images.classifier import digit_network
from aegislib.images.mnist import Images
from aegislib.images.pgd import ascend, random_start

REGIMES = ("standard", "madry", "noise", "certified")
RAMP = 0.35  # share of training over which the radius grows from zero


def descend(
    network: nn.Module,
    loss_of: Callable[[Tensor, float], Tensor],
    rows: int,
    *,
    epochs: int,
    batch: int,
    rate: float,
    generator: torch.Generator,
) -> None:
    """Adam on a one-cycle schedule. loss_of: (row indices, share of training done) -> loss."""
    total = epochs * math.ceil(rows / batch)
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)
    done = 0
    with torch.enable_grad():
        for _ in range(epochs):
            for chosen in torch.randperm(rows, generator=generator, device=generator.device).split(batch):
                done += 1
                warm_up, cool_down = min(1, 20 * done / total), (1 + math.cos(math.pi * (done - 1) / total)) / 2
                optimizer.param_groups[0]["lr"] = rate * warm_up * cool_down
                optimizer.zero_grad()
                loss_of(chosen, done / total).backward()
                optimizer.step()


def train_digits(
    images: Images,
    regime: str = "standard",
    *,
    epochs: int = 3,
    eps: float = 0.1,
    widths: Sequence[int] = (16, 32, 100),
    seed: int = 0,
) -> nn.Sequential:
    """A trained `digit_network`, on the images' device.

    eps: the L∞ radius trained for ("madry", with 7 steps, and "certified"), or the noise's deviation ("noise").
    """
    if regime not in REGIMES:
        raise InputError(f"unknown training regime {regime!r}: choose from {', '.join(REGIMES)}")
    network = digit_network(widths, seed).to(images.x.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    generator = torch.Generator(images.x.device).manual_seed(seed)

    def loss_of(rows: Tensor, progress: float) -> Tensor:
        x, y, ramp = images.x[rows], images.y[rows], min(1, progress / RAMP)
        if regime == "certified":
            bounds = margin_bounds(network, *Ball(eps * ramp).around(x), y).scatter(1, y[:, None], 0)
            return torch.lerp(cross_entropy(network(x), y), cross_entropy(bounds, y), ramp / 2)
        if regime == "noise":
            x = x + eps * torch.randn(x.shape, generator=generator, device=x.device)
        elif regime == "madry":
            start = random_start(x, generator)
            x = ascend(network, x, y, x.new_zeros(len(y), 10), Ball(eps * ramp), steps=7, start=start)[0]
        return cross_entropy(network(x), y)

    descend(network, loss_of, len(images.y), epochs=epochs, batch=128, rate=3e-3, generator=generator)
    return network.eval()
