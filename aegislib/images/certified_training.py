"""Training a `contrast_network` on its interval bounds alone, for the highest certified accuracy."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from aegislib.images.ball import Ball
from aegislib.images.bounds import CentreNorm, margin_bounds
from aegislib.images.classifier import contrast_network
from aegislib.images.mnist import Images
from aegislib.images.training import descend

RAMP = 0.15  # share of training over which the radius grows from zero
# The most that `warped` adds to each entry of the identity map, whose last column is in half-widths of the image.
WARP = ((0.08, 0.104, 0.056), (0.104, 0.08, 0.056))


def warped(x: Tensor, generator: torch.Generator) -> Tensor:
    """Each image stretched, sheared and shifted a little. Pixels are moved and never blended, so edges stay sharp."""
    change = x.new_empty(len(x), 2, 3).uniform_(-1, 1, generator=generator) * x.new_tensor(WARP)
    grid = functional.affine_grid(torch.eye(2, 3).to(x) + change, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, mode="nearest", align_corners=False)


def with_norms(network: nn.Sequential, seed: int) -> nn.Sequential:
    """The same layers, with a `CentreNorm` after each hidden one. Their weights start so small that a box keeps its
    width from layer to layer (Shi et al. 2021)."""
    generator, layers = torch.Generator().manual_seed(seed), []
    for layer in list(network)[:-1]:
        layers.append(layer)
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel(), generator=generator)
            layer.bias = None
            layers.append(CentreNorm(len(layer.weight)))
    return nn.Sequential(*layers, network[-1])


@torch.no_grad()
def fold_norms(normed: nn.Sequential) -> None:
    """Write each `CentreNorm`, at its running statistics, into the layer before it."""
    for layer, norm in pairwise(normed):
        if isinstance(layer, nn.Conv2d | nn.Linear) and isinstance(norm, CentreNorm):
            slope, intercept = norm.line(norm.mean, norm.variance)
            layer.weight *= slope.view(-1, *[1] * (layer.weight.ndim - 1))
            layer.bias = nn.Parameter(intercept)


def train_certified(images: Images, *, eps: float, widths: Sequence[int], epochs: int, seed: int = 0) -> nn.Sequential:
    """A trained `contrast_network`, on the images' device. eps: the L∞ radius trained for."""
    network, generator = contrast_network(widths, seed), torch.Generator(images.x.device).manual_seed(seed)
    normed = with_norms(network, seed).to(images.x.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss_of(rows: Tensor, progress: float) -> Tensor:
        box, y = Ball(eps * min(1, progress / RAMP)).around(warped(images.x[rows], generator)), images.y[rows]
        return functional.cross_entropy(margin_bounds(normed, *box, y).scatter(1, y[:, None], 0), y)

    descend(normed, loss_of, len(images.y), epochs=epochs, batch=128, rate=1e-2, generator=generator)
    fold_norms(normed)
    return network.eval()
