"""Small digit classifiers of five common kinds, on which attacks are timed beside our own network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from aegislib.images.mnist import Images
from aegislib.images.training import descend


def _normed(before: int, after: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(after)]


def _pooled_head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)]


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed(before, after, 3, stride), nn.ReLU(inplace=True), *_normed(after, after, 3))
        self.skip = nn.Sequential(*_normed(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


class _Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 4, 4), nn.Parameter(torch.randn(49, width) / 2)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.places).mean(1))


def dense() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )


def max_pooled() -> nn.Module:
    layers = [nn.Conv2d(1, 12, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(12, 24, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(600, 10))


def resnet() -> nn.Module:
    blocks = [_Residual(16, 16, 1), _Residual(16, 32, 2), _Residual(32, 64, 2)]
    return nn.Sequential(*_normed(1, 16, 3), nn.ReLU(inplace=True), *blocks, *_pooled_head(64))


def depthwise() -> nn.Module:
    layers = [*_normed(1, 32, 3, 2), nn.ReLU6()]
    for before, after, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1)):
        layers += [*_normed(before, before, 3, stride, before), nn.ReLU6(), *_normed(before, after, 1), nn.ReLU6()]
    return nn.Sequential(*layers, *_pooled_head(128))


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "dense": dense,
    "max-pooled": max_pooled,
    "ResNet": resnet,
    "depthwise": depthwise,
    "transformer": _Transformer,
}


def briefly_trained(name: str, images: Images) -> nn.Module:
    """After one pass over `images`, on their device, frozen and in evaluation mode."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = ARCHITECTURES[name]().to(images.x.device)

    def loss_of(rows: Tensor, _: float) -> Tensor:
        return nn.functional.cross_entropy(model(images.x[rows]), images.y[rows])

    draws = torch.Generator(images.x.device).manual_seed(0)
    descend(model, loss_of, len(images.y), epochs=1, batch=64, rate=5e-3, generator=draws)
    return model.eval().requires_grad_(False)
