"""Faster input gradients through convolutions, for any model and without changing it.

Kernels work on 16 channels at a time, so the gradient into an image of one or three channels wastes most of its
arithmetic, and takes half of a PGD step. Here it is an ordinary convolution whose channels are the pixels of a
small block.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

THIN = 4  # input channels, at most
BLOCK = 4  # pixels a side


class _Transposed(NamedTuple):
    weight: Tensor
    stride: int
    padding: int
    skipped: int  # output pixels that the padding adds before the image


def _transposed(weight: Tensor, stride: int, padding: int, size: int) -> _Transposed:
    """The convolution from an output gradient to the blocks of the input gradient, for square kernels and images."""
    kernel, step = weight.shape[-1], BLOCK // stride
    before, after = (kernel - 1 - padding) // stride, (BLOCK - 1 + padding) // stride
    pixel, offset = torch.arange(BLOCK, device=weight.device), torch.arange(-before, after + 1, device=weight.device)
    tap = pixel[:, None] + padding - stride * offset
    tap = torch.where((tap >= 0) & (tap < kernel), tap, kernel)  # which points at a zero
    blocks = functional.pad(weight, (0, 1, 0, 1))[:, :, tap[:, None, :, None], tap[None, :, None, :]]
    overhang = step * (math.ceil(size / BLOCK) - 1) + after - (size + 2 * padding - kernel) // stride
    extra = math.ceil(max(0, overhang - before) / step)
    blocks = blocks.movedim(0, 3).flatten(0, 2).contiguous(memory_format=torch.channels_last)
    return _Transposed(blocks, step, before + step * extra, BLOCK * extra)


class _ThinConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolve: Callable[[Tensor], Tensor], back: _Transposed) -> Tensor:
        ctx.back, ctx.size, ctx.dtype = back, x.shape[-1], x.dtype
        return convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, stride, padding, skipped = ctx.back
        blocks = functional.conv2d(gradient, weight.to(gradient.dtype), None, stride, padding)
        image = slice(skipped, skipped + ctx.size)
        return functional.pixel_shuffle(blocks, BLOCK)[..., image, image].to(ctx.dtype), None, None


class FastInputGradients(TorchFunctionMode):
    """While active, convolutions run channels-last, and thin ones get the faster gradient.

    It keeps rearranged weights, so use one instance only while the weights stay the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self._prepared: dict[tuple[int, ...], tuple[Tensor, Tensor, _Transposed | None]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7 and isinstance(args[1], torch.nn.Parameter):
            return self._convolve(*args)
        if function is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return Tensor.reshape(*args)  # a view of a channels-last tensor may need a copy
        return function(*args, **kwargs or {})

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> Tensor:
        key = (id(weight), *x.shape[1:], hash(repr((stride, padding, dilation))))
        if key not in self._prepared:
            geometry = (stride, padding, dilation, weight.shape[2:], x.shape[-2:])
            square = x.ndim == 4 and all(isinstance(pair, tuple) and len(set(pair)) == 1 for pair in geometry)
            thin = square and x.shape[1] <= THIN and groups == dilation[0] == 1
            thin = thin and BLOCK % stride[0] == 0 and padding[0] < weight.shape[-1]
            back = _transposed(weight.detach(), stride[0], padding[0], x.shape[-1]) if thin else None
            self._prepared[key] = (weight, weight.detach().to(memory_format=torch.channels_last, copy=True), back)
        _, arranged, back = self._prepared[key]

        def convolve(x: Tensor) -> Tensor:
            return torch.conv2d(x, arranged, bias, stride, padding, dilation, groups)

        return convolve(x) if back is None else _ThinConvolution.apply(x, convolve, back)
