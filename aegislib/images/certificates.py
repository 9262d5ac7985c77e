"""Proofs for image classifiers: interval bounds in L∞, and randomized smoothing in L2 (Cohen et al. 2019)."""

import copy

import numpy as np
import torch
from scipy import stats
from torch import Tensor, nn

from aegislib.images.ball import Ball
from aegislib.images.batching import batches
from aegislib.images.bounds import margin_bounds
from aegislib.images.linear_bounds import linear_margin_bounds
from aegislib.images.models import Model
from aegislib.images.pgd import logits_of


def proved_margins(network: nn.Sequential, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Upper bounds on z_c - z_y over the ball, (n, classes), in float64. `shortfall` turns them into verdicts."""
    exact = copy.deepcopy(network).double()
    with torch.no_grad():
        return torch.cat([margin_bounds(exact, *Ball(eps).around(x[rows].double()), y[rows]) for rows in batches(x)])


def tightened_margins(network: nn.Sequential, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """`proved_margins`, with linear bounds tried on each image that is right but that intervals do not prove."""
    exact, margins = copy.deepcopy(network).double().requires_grad_(False), proved_margins(network, x, y, eps)
    for row in ((margins.amax(1) >= 0) & (logits_of(network, x).argmax(1) == y)).nonzero()[:, 0]:
        rivals, box = (margins[row] >= 0).nonzero()[:, 0], Ball(eps).around(x[row, None].double())
        margins[row, rivals] = margins[row, rivals].minimum(linear_margin_bounds(exact, *box, int(y[row]), rivals))
    return margins


def smoothed_radius(
    model: Model, x: Tensor, y: Tensor, *, sigma: float, draws: int, alpha: float = 0.001, seed: int = 0
) -> np.ndarray:
    """For each row, the L2 radius within which the smoothed classifier is right; 0 if it is wrong or abstains.

    100 noisy copies choose a class, and `draws` fresh ones give a one-sided Clopper-Pearson bound on its
    probability. Each radius is wrong with probability at most `alpha`. It is about the majority vote under
    noise, and says nothing about `model` itself.
    """
    generator = torch.Generator(x.device).manual_seed(seed)

    def votes(image: Tensor, count: int) -> Tensor:
        sizes = [len(range(count)[part]) for part in batches(x, count)]
        noise = (torch.randn(size, *image.shape, generator=generator, device=x.device) for size in sizes)
        return torch.cat([logits_of(model, image + sigma * each).argmax(1) for each in noise])

    chosen = [votes(image, 100).mode().values for image in x]
    hits = np.array(
        [int((votes(i, draws) == c).sum()) if c == truth else 0 for i, c, truth in zip(x, chosen, y, strict=True)]
    )
    least = np.nan_to_num(stats.beta.ppf(alpha, hits, draws - hits + 1))
    return sigma * stats.norm.ppf(least.clip(0.5))
