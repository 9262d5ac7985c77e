"""Interval bound propagation through a stack of convolutions, dense layers and ReLUs (Gowal et al. 2018)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from aegislib.errors import InputError
from aegislib.images.classifier import Contrast


class CentreNorm(nn.Module):
    """Batch normalisation of boxes by the statistics of their centres, for training (Shi et al. 2021)."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def line(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's slope and intercept."""
        slope = self.gain * (variance + 1e-5).rsqrt()
        return slope, self.shift - mean * slope

    def forward(self, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        others = [0, *range(2, centre.ndim)]
        mean = centre.mean(others)
        variance = (centre.square().mean(others) - mean.square()).clamp_min(0)
        self.mean.lerp_(mean.detach(), 0.05)
        self.variance.lerp_(variance.detach(), 0.05)
        slope, intercept = (each.view(-1, *[1] * (centre.ndim - 2)) for each in self.line(mean, variance))
        return torch.addcmul(intercept, centre, slope), radius * slope.abs()


def propagate(layers: Iterable[nn.Module], centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """A box, as its centre and radius, that holds the output for every input in the given one."""
    for layer in layers:
        if isinstance(layer, nn.ReLU | Contrast):  # they never fall, so the ends map to the ends
            low, high = layer(centre - radius), layer(centre + radius)
            radius = (high - low) / 2
            centre = low + radius
        elif isinstance(layer, nn.Flatten):
            centre, radius = layer(centre), layer(radius)
        elif isinstance(layer, nn.Linear):
            centre, radius = layer(centre), nn.functional.linear(radius, layer.weight.abs())
        elif isinstance(layer, nn.Conv2d):
            centre, radius = layer(centre), layer._conv_forward(radius, layer.weight.abs(), None)
        elif isinstance(layer, CentreNorm):
            centre, radius = layer(centre, radius)
        else:
            raise InputError(f"interval bounds do not cover {type(layer).__name__} layers")
    return centre, radius


def margin_bounds(network: nn.Sequential, low: Tensor, high: Tensor, y: Tensor) -> Tensor:
    """Upper bounds on z_c - z_y, (n, classes), with -inf for the true class.

    The subtraction is folded into the last layer, which is tighter than bounding each logit alone.
    """
    *body, last = network
    assert isinstance(last, nn.Linear)
    hidden, radius = propagate(body, (low + high) / 2, (high - low) / 2)
    centre = last(hidden)
    reach = (last.weight[None] - last.weight[:, None]).abs()  # (true, rival, hidden)
    radius = torch.einsum("nh,trh->ntr", radius, reach)[torch.arange(len(y), device=y.device), y]
    return (centre - centre.gather(1, y[:, None]) + radius).scatter(1, y[:, None], -math.inf)
