"""Tighter proofs, one image at a time: each ReLU is held between two lines, and a margin is followed back through them
to the pixels (CROWN, Zhang et al. 2018). The lower lines' slopes are then optimised (Xu et al. 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from aegislib.images.bounds import propagate
from aegislib.images.classifier import Contrast

STEPS = 30
Box = tuple[Tensor, Tensor]  # a centre and a radius, with one row


def _highest(layers: Sequence[nn.Module], boxes: Sequence[Box], weights: Tensor, slopes: dict[int, Tensor]) -> Tensor:
    """An upper bound on each of k weighted sums of the layers' output, (k,).

    boxes: of each layer's input. weights: (k, *output). slopes: from 0 to 1, by the place of a ReLU that has its own.
    """
    total = weights.new_zeros(len(weights))
    for place in reversed(range(len(layers))):
        layer, (centre, radius) = layers[place], boxes[place]
        low, high = centre - radius, centre + radius
        if isinstance(layer, nn.ReLU):
            crosses, on = (low < 0) & (high > 0), (centre > 0).to(centre)
            upper = torch.where(crosses, high / (high - low).clamp_min(1e-300), on)
            lower = torch.where(crosses, slopes.get(place, on), on)
            total = total - (weights.relu() * upper * low * crosses).flatten(1).sum(1)
            weights = weights * torch.where(weights > 0, upper, lower)
        else:
            total = total + (weights * layer(torch.zeros_like(centre))).flatten(1).sum(1)
            (weights,) = torch.func.vjp(layer, centre.expand(len(weights), *centre.shape[1:]))[1](weights)
    return total + (weights * boxes[0][0] + weights.abs() * boxes[0][1]).flatten(1).sum(1)


def _boxes(layers: Sequence[nn.Module], box: Box) -> list[Box]:
    """Each layer's input. Where intervals leave a ReLU's sign open, the lines narrow its range."""
    boxes: list[Box] = []
    for layer in layers:
        low, high = box[0] - box[1], box[0] + box[1]
        if isinstance(layer, nn.ReLU) and (crosses := (low < 0) & (high > 0)).any():
            each = (
                nn.functional.one_hot(crosses.flatten().nonzero()[:, 0], low.numel()).view(-1, *low.shape[1:]).to(low)
            )
            high[crosses] = high[crosses].minimum(_highest(layers[: len(boxes)], boxes, each, {}))
            low[crosses] = low[crosses].maximum(-_highest(layers[: len(boxes)], boxes, -each, {}))
            box = (low + high) / 2, (high - low) / 2
        boxes.append(box)
        box = propagate([layer], *box)
    return boxes


def linear_margin_bounds(network: nn.Sequential, low: Tensor, high: Tensor, y: int, rivals: Tensor) -> Tensor:
    """Upper bounds on z_rival - z_y, (rivals,). network: frozen, in float64. low, high: (1, ...), one image."""
    layers, box = list(network), ((low + high) / 2, (high - low) / 2)
    if isinstance(layers[0], Contrast):  # it takes a box to a box exactly
        box = propagate([layers.pop(0)], *box)
    boxes, classes = _boxes(layers, box), torch.eye(network(low).shape[1]).to(low)
    slopes = {
        place: (centre > 0).to(low).repeat_interleave(len(rivals), 0).requires_grad_()
        for place, (centre, _) in enumerate(boxes)
        if isinstance(layers[place], nn.ReLU)
    }
    optimizer, best = torch.optim.Adam(slopes.values(), 0.2), low.new_full(rivals.shape, torch.inf)
    with torch.enable_grad():
        for _ in range(STEPS):
            bounds = _highest(layers, boxes, classes[rivals] - classes[y], slopes)
            best = best.minimum(bounds.detach())
            if (best < 0).all():
                break
            optimizer.zero_grad()
            bounds.sum().backward()
            optimizer.step()
            for each in slopes.values():
                each.data.clamp_(0, 1)
    return best
