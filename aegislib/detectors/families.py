"""The detector in the blue policies of format 1: a network over benign and the attack families, with thresholds."""

import torch
from torch import Tensor, nn

from aegislib.detectors.perceptron import WIDTH, Perceptron


class FamilyNetwork(Perceptron):
    """Class 0 is benign. A record alerts when its attack log-odds pass the threshold of its likeliest family."""

    thresholds: Tensor

    def __init__(self, features: int, families: int) -> None:
        super().__init__(features)
        self.layers[-1] = nn.utils.skip_init(nn.Linear, WIDTH, 1 + families, dtype=torch.float64).requires_grad_(False)
        self.register_buffer("thresholds", torch.zeros(families, dtype=torch.float64))

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> FamilyNetwork:
        network = cls(len(tensors["centre"]), len(tensors["thresholds"]))
        network.load_state_dict({name: tensors[name] for name in network.state_dict()})
        return network

    def stored(self) -> tuple[str, dict[str, Tensor]]:
        return "family network", self.state_dict()

    def forward(self, x: Tensor) -> Tensor:
        """Positive where it alerts. Scaled down, so that a float32 probability can still rank confident scores."""
        logits = self.layers(self.scaled(x))
        log_odds, family = logits[..., 1:].logsumexp(-1) - logits[..., 0], logits[..., 1:].argmax(-1)
        return (log_odds - self.thresholds[family]) / 8

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        """Nothing is proved for this detector."""
        return low.new_zeros(len(low))
