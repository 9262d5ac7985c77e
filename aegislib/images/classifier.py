"""Image classifiers with their decision layer, a threshold for each class, and their files."""

import json
from collections.abc import Sequence
from itertools import pairwise

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from aegislib.errors import InputError
from aegislib.files import PathLike

FORMAT_VERSION = 2  # which added `contrast_network`


class Thresholded(nn.Module):
    """Returns logits less thresholds, so that its argmax is the tuned prediction and any attack sees the whole."""

    thresholds: Tensor

    def __init__(self, network: nn.Module, thresholds: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("thresholds", thresholds.detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x) - self.thresholds


class Contrast(nn.Module):
    """Stretches the greys between `ends` to the whole range. A pixel well outside them cannot be moved at all."""

    ends: Tensor

    def __init__(self, low: float = 0.3, high: float = 0.6) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([low, high]))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.ends[0]) / (self.ends[1] - self.ends[0])).clamp(0, 1)


def initialised(network: nn.Sequential, seed: int) -> nn.Sequential:
    """Torch's usual starting weights, drawn from `seed` and not from the global generator."""
    generator = torch.Generator().manual_seed(seed)
    for layer in network:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            reach = layer.weight.shape[1:].numel() ** -0.5
            for name, parameter in list(layer.named_parameters()):
                drawn = torch.empty(parameter.shape).uniform_(-reach, reach, generator=generator)
                setattr(layer, name, nn.Parameter(drawn))
    return network


def digit_network(widths: Sequence[int] = (16, 32, 100), seed: int = 0) -> nn.Sequential:
    """Two 4 × 4 convolutions of stride 2, then dense layers: (n, 1, 28, 28) -> (n, 10)."""
    first, second, *dense = widths
    with torch.device("meta"):
        layers = [nn.Conv2d(1, first, 4, 2), nn.ReLU(), nn.Conv2d(first, second, 4, 2), nn.ReLU(), nn.Flatten()]
        for inputs, outputs in pairwise([second * 25, *dense, 10]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return initialised(nn.Sequential(*layers[:-1]), seed)


def contrast_network(widths: Sequence[int], seed: int = 0) -> nn.Sequential:
    """`Contrast`, padded convolutions, and one hidden dense layer, which has the last of `widths`.

    The first and the last convolution are 4 × 4 and halve the image. Any between them are 3 × 3.
    """
    *channels, hidden = widths
    with torch.device("meta"):
        layers: list[nn.Module] = []
        for k, pair in enumerate(pairwise([1, *channels])):
            layers += [
                nn.Conv2d(*pair, 4, 2, 1) if k in (0, len(channels) - 1) else nn.Conv2d(*pair, 3, 1, 1),
                nn.ReLU(),
            ]
        layers += [nn.Flatten(), nn.Linear(channels[-1] * 49, hidden), nn.ReLU(), nn.Linear(hidden, 10)]
    return initialised(nn.Sequential(Contrast(), *layers), seed)


def classifier_tensors(network: nn.Module, thresholds: Tensor | None = None) -> dict[str, Tensor]:
    model = Thresholded(network, torch.zeros(10) if thresholds is None else thresholds.float())
    return {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}


def classifier_from(tensors: dict[str, Tensor]) -> Thresholded:
    """The inverse of `classifier_tensors`. The layers' widths are read off their biases."""
    layers = sorted(int(name.split(".")[1]) for name in tensors if name.endswith(".bias"))
    build = contrast_network if "network.0.ends" in tensors else digit_network
    model = Thresholded(build([len(tensors[f"network.{k}.bias"]) for k in layers[:-1]]), torch.zeros(10))
    model.load_state_dict(tensors)
    return model.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def classifier_bytes(tensors: dict[str, Tensor]) -> bytes:
    """The file that `load_classifier` opens, from `classifier_tensors`."""
    return safetensors.torch.save(tensors, {"aegislib": json.dumps({"kind": "classifier", "version": FORMAT_VERSION})})


def load_classifier(path: PathLike) -> Thresholded:
    """A saved digit classifier, thresholds included, in evaluation mode: (n, 1, 28, 28) in [0, 1] -> (n, 10)."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            described = json.loads((file.metadata() or {})["aegislib"])
            if described in [{"kind": "classifier", "version": version} for version in range(1, FORMAT_VERSION + 1)]:
                return classifier_from({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (OSError, KeyError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a classifier: {str(error).splitlines()[0]}") from None
    raise InputError(f"{path} is not a classifier of format version {FORMAT_VERSION} or earlier")
