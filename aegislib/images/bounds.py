"""Interval bound propagation through a stack of convolutions, dense layers and ReLUs (Gowal et al. 2018)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from aegislib.errors import InputError


def propagate(layers: Iterable[nn.Module], low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Bounds on the output for every input between `low` and `high`."""
    for layer in layers:
        if isinstance(layer, nn.ReLU | nn.Flatten):
            low, high = layer(low), layer(high)
            continue
        if isinstance(layer, nn.Linear):
            radius = nn.functional.linear(high - low, layer.weight.abs() / 2)
        elif isinstance(layer, nn.Conv2d):
            radius = layer._conv_forward(high - low, layer.weight.abs() / 2, None)
        else:
            raise InputError(f"interval bounds do not cover {type(layer).__name__} layers")
        centre = layer((low + high) / 2)
        low, high = centre - radius, centre + radius
    return low, high


def margin_bounds(network: nn.Sequential, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
    """Upper bounds on z_c - z_y, (n, classes), with -inf for the true class.

    The subtraction is folded into the last layer, which is tighter than bounding each logit alone.
    """
    *body, last = network
    assert isinstance(last, nn.Linear)
    low, high = propagate(body, low, high)
    centre = last((low + high) / 2)
    reach = (last.weight[None] - last.weight[:, None]).abs()  # (true, rival, hidden)
    radius = torch.einsum("nh,trh->ntr", (high - low) / 2, reach)[torch.arange(len(y), device=y.device), y]
    return (centre - centre.gather(1, y[:, None]) + radius).scatter(1, y[:, None], -math.inf)
