"""The BRC paper's detector: a network over benign and the attack families, with a threshold for each family."""

import copy

import torch
from torch import Tensor, nn

from aegislib.detectors.perceptron import WIDTH, Perceptron
from aegislib.images.classifier import initialised


class FamilyNetwork(Perceptron):
    """Class 0 is benign. A record alerts when its attack log-odds pass the threshold of its likeliest family."""

    thresholds: Tensor

    def __init__(self, features: int, families: int, seed: int = 0) -> None:
        super().__init__(features, seed)
        head = initialised(nn.Sequential(nn.Linear(WIDTH, 1 + families, device="meta")), seed + 1)[0]
        self.layers[-1] = head.double().requires_grad_(False)
        self.register_buffer("thresholds", torch.zeros(families, dtype=torch.float64))

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> "FamilyNetwork":
        network = cls(len(tensors["centre"]), len(tensors["thresholds"]))
        network.load_state_dict({name: tensors[name] for name in network.state_dict()})
        return network

    def stored(self) -> tuple[str, dict[str, Tensor]]:
        return "family network", self.state_dict()

    def with_thresholds(self, thresholds: Tensor) -> "FamilyNetwork":
        network = copy.deepcopy(self)
        network.thresholds.copy_(thresholds)
        return network

    def suspicion(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(..., features) -> the attack log-odds and the likeliest family, each (...)."""
        logits = self.layers(self.scaled(x))
        return logits[..., 1:].logsumexp(-1) - logits[..., 0], logits[..., 1:].argmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        """Positive where it alerts. Scaled down, so that a float32 probability can still rank confident scores."""
        log_odds, family = self.suspicion(x)
        return (log_odds - self.thresholds[family]) / 8

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        """Nothing is proved for this detector."""
        return low.new_zeros(len(low))


def train_families(x: Tensor, family: Tensor, families: int, seed: int) -> FamilyNetwork:
    """family: (n,), 0 for benign. Classes are weighted by the inverse square root of their size."""
    weight = family.bincount(minlength=1 + families).clamp_min(1).rsqrt()

    def loss(logits: Tensor, rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits, family[rows], weight)

    epochs = min(100, max(2, 160_000 // len(x)))
    return FamilyNetwork(x.shape[1], families, seed).fit(x, loss, epochs=epochs, seed=seed)
