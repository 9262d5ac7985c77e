"""The flow ensemble's neural member, a small perceptron on compressed and standardised features."""

import torch
from torch import Tensor, nn

from aegislib.models.bounds import propagate
from aegislib.models.classifier import initialised
from aegislib.models.training import descend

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

    def scaled(self, x: Tensor) -> Tensor:
        x = x.double()
        return (x.abs().log1p().copysign(x) - self.centre) / self.spread

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.scaled(x))[:, 0]

    def probability(self, x: Tensor) -> Tensor:
        return self(x).sigmoid().float()

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        logit, _ = propagate(self.layers, self.scaled(low), self.scaled(high))
        return (logit[:, 0] - ROUNDING_SLACK).sigmoid().float()


def train_perceptron(x: Tensor, target: Tensor, seed: int) -> Perceptron:
    """target: (n,), labels or probabilities. Training takes about 1,000 steps whatever n is."""
    model = Perceptron(x.shape[1], seed).to(x.device)
    spread, model.centre = torch.std_mean(model.scaled(x), 0, correction=0)
    model.spread = spread.clamp_min(1e-3)
    inputs, target, layers = model.scaled(x).float().contiguous(), target.float(), model.layers.float().requires_grad_()

    def loss_of(rows: Tensor, _: float) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(layers(inputs[rows])[:, 0], target[rows])

    generator, epochs = torch.Generator(x.device).manual_seed(seed), min(200, max(2, 256_000 // len(x)))
    descend(layers, loss_of, len(x), epochs=epochs, batch=256, rate=1e-2, generator=generator)
    layers.zero_grad()
    return model.double().requires_grad_(False)
