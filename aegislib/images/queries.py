"""Attackers who can only query a classifier: they see its scores, or just its label, and every query is counted.

Both search the corners of the L∞ ball by changing square patches, after Andriushchenko et al. (2020).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from aegislib.images.ball import Ball
from aegislib.images.models import Model
from aegislib.images.pgd import logits_of, margin

STRETCH = 16  # queries between looks at which rows are left, since each look makes a GPU wait


class Queried(NamedTuple):
    """x: an input within the ball for each row. fooled_after: the queries that it took, or inf if it holds."""

    x: Tensor
    fooled_after: Tensor


def _patched(signs: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Give one random square of each image, of about `share` of its area, one random sign a channel."""
    n, channels, height, width = signs.shape
    side = max(1, min(round(math.sqrt(share * height * width)), height, width))

    def band(size: int) -> Tensor:
        offset = torch.arange(size, device=signs.device) - torch.randint(
            size - side + 1, (n, 1), generator=generator, device=signs.device
        )
        return (offset >= 0) & (offset < side)

    sign = 2.0 * torch.randint(2, (n, channels, 1, 1), generator=generator, device=signs.device) - 1
    return torch.where(band(height)[:, None, :, None] & band(width)[:, None, None], sign, signs)


def _update(state: Tensor, rows: Tensor, chosen: Tensor, new: Tensor | int) -> None:
    state[rows] = torch.where(chosen.view(-1, *[1] * (state.ndim - 1)), new, state[rows])


def query_attack(
    model: Model, x: Tensor, y: Tensor, *, eps: float, queries: int, labels_only: bool, seed: int = 0
) -> Queried:
    """x: images (n, channels, height, width) in [0, 1]. The first query is the clean image.

    With scores, a patch is kept if it raises the margin. With labels only, the search starts far outside the
    ball, where errors are easy, and keeps a patch if the image is still misclassified a little closer in.
    """
    generator = torch.Generator(x.device).manual_seed(seed)
    low, high = Ball(eps).around(x)
    best = margin(logits_of(model, x), y)
    found, fooled_after = x.clone(), torch.where(best >= 0, 1.0, math.inf)
    signs = (2.0 * torch.randint(2, x[:, :, :1].shape, generator=generator, device=x.device) - 1).expand_as(x).clone()
    radius = torch.full_like(best, 1.0 if labels_only else eps)
    started = torch.zeros_like(y, dtype=torch.bool)
    for first in range(2, queries + 1, STRETCH):
        live = fooled_after.isinf().nonzero()[:, 0]
        if not len(live):
            break
        for query in range(first, min(first + STRETCH, queries + 1)):
            trial = _patched(signs[live], (0.1 if labels_only else 0.5) / (1 + 200 * query / queries), generator)
            reach = (radius[live] * torch.where(started[live], 0.985, 1)).clamp(min=eps)
            point = (x[live] + reach.view(-1, 1, 1, 1) * trial).clamp(0, 1)
            within = reach <= eps
            point = torch.where(within.view(-1, 1, 1, 1), point.clamp(low[live], high[live]), point)
            margins = margin(logits_of(model, point), y[live])
            wrong = margins >= 0
            keep = wrong | ~started[live] if labels_only else margins > best[live]
            fooled = wrong & within & fooled_after[live].isinf()
            for state, new in ((signs, trial), (best, margins), (radius, reach)):
                _update(state, live, keep, new)
            started[live] |= wrong
            _update(found, live, fooled, point)
            _update(fooled_after, live, fooled, query)
    return Queried(found, fooled_after)
