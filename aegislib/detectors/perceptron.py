"""The flow ensemble's neural member, a small perceptron on compressed and standardised features."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from aegislib.images.bounds import propagate
from aegislib.images.classifier import initialised
from aegislib.images.training import descend

WIDTH = 64
ROUNDING_SLACK = 1e-9  # far above float64's error in three small layers


class Perceptron(nn.Module):
    """Scores in float64 and rounds to float32, so that a row's score does not depend on its batch."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, seed: int = 0) -> None:
        super().__init__()
        with torch.device("meta"):
            layers = [nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)]
        self.layers = initialised(nn.Sequential(*layers), seed).double().requires_grad_(False)
        self.register_buffer("centre", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(features, dtype=torch.float64))

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> Perceptron:
        network = cls(len(tensors["centre"]))
        network.load_state_dict(tensors)
        return network

    def stored(self) -> tuple[str, dict[str, Tensor]]:
        return "perceptron", self.state_dict()

    def on(self, device: torch.device) -> Self:
        return self if device == self.centre.device else copy.deepcopy(self).to(device)

    def scaled(self, x: Tensor) -> Tensor:
        x = x.double()
        return (x.abs().log1p().copysign(x) - self.centre) / self.spread

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.scaled(x))[:, 0]

    def probability(self, x: Tensor) -> Tensor:
        return self(x).sigmoid().float()

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        low, high = self.scaled(low), self.scaled(high)
        centre, radius = propagate(self.layers, (low + high) / 2, (high - low) / 2)
        return (centre[:, 0] - radius[:, 0] - ROUNDING_SLACK).sigmoid().float()

    def fit(self, x: Tensor, loss: Callable[[Tensor, Tensor], Tensor], *, epochs: int, seed: int) -> Self:
        """Standardise on `x`, train in float32, and freeze. loss: (the layers' outputs, their rows of x) -> loss."""
        spread, self.centre = torch.std_mean(self.to(x.device).scaled(x), 0, correction=0)
        self.spread = spread.clamp_min(1e-3)
        inputs, layers = self.scaled(x).float().contiguous(), self.layers.float().requires_grad_()
        schedule: dict[str, Any] = {"epochs": epochs, "batch": 256, "rate": 1e-2}
        generator = torch.Generator(x.device).manual_seed(seed)
        descend(layers, lambda rows, _: loss(layers(inputs[rows]), rows), len(x), generator=generator, **schedule)
        layers.zero_grad()
        return self.double().requires_grad_(False)


def train_perceptron(x: Tensor, target: Tensor, seed: int) -> Perceptron:
    """target: (n,), labels or probabilities. Training takes about 1,000 steps whatever n is."""

    def loss(logits: Tensor, rows: Tensor) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(logits[:, 0], target[rows].float())

    return Perceptron(x.shape[1], seed).fit(x, loss, epochs=min(200, max(2, 256_000 // len(x))), seed=seed)
