"""The flow ensemble's neural member, a small perceptron on compressed and standardised features."""

import copy
from typing import Self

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


def train_perceptron(x: Tensor, target: Tensor, seed: int) -> Perceptron:
    """target: (n,), labels or probabilities. It trains in float32, for about 1,000 steps whatever n is."""
    network = Perceptron(x.shape[1], seed).to(x.device)
    spread, network.centre = torch.std_mean(network.scaled(x), 0, correction=0)
    network.spread = spread.clamp_min(1e-3)
    inputs, layers = network.scaled(x).float().contiguous(), network.layers.float().requires_grad_()

    def loss(rows: Tensor, _: float) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(layers(inputs[rows])[:, 0], target[rows].float())

    epochs, generator = min(200, max(2, 256_000 // len(x))), torch.Generator(x.device).manual_seed(seed)
    descend(layers, loss, len(x), epochs=epochs, batch=256, rate=1e-2, generator=generator)
    layers.zero_grad()
    return network.double().requires_grad_(False)
