"""Faster input gradients through convolutions, for any model and without changing it.

Kernels work on 16 channels at a time, so the gradient into an image of one or three channels wastes most of its
arithmetic, and so does the gradient through a stride. Here either is an ordinary convolution whose channels are the
pixels of a small block.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

THIN, THIN_BLOCK = 4, 4  # input channels at most, and the pixels a side of their blocks
RESHAPES = (Tensor.flatten, torch.flatten, Tensor.reshape, torch.reshape)


class _Transposed(NamedTuple):
    weight: Tensor
    block: int
    stride: int
    padding: int
    skipped: int  # output pixels that the padding adds before the image


def _transposed(weight: Tensor, stride: int, padding: int, size: int, block: int) -> _Transposed:
    """The convolution from an output gradient to the blocks of the input gradient, for square kernels and images.

    Its channels run over a block's rows, then its columns, then the input's channels.
    """
    kernel, step = weight.shape[-1], block // stride
    before, after = (kernel - 1 - padding) // stride, (block - 1 + padding) // stride
    pixel, offset = torch.arange(block, device=weight.device), torch.arange(-before, after + 1, device=weight.device)
    tap = pixel[:, None] + padding - stride * offset
    tap = torch.where((tap >= 0) & (tap < kernel), tap, kernel)  # which points at a zero
    blocks = functional.pad(weight, (0, 1, 0, 1))[:, :, tap[:, None, :, None], tap[None, :, None, :]]
    overhang = step * (math.ceil(size / block) - 1) + after - (size + 2 * padding - kernel) // stride
    extra = math.ceil(max(0, overhang - before) / step)
    blocks = blocks.permute(2, 3, 1, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)
    return _Transposed(blocks, block, step, before + step * extra, block * extra)


def _unblocked(blocks: Tensor, block: int) -> Tensor:
    """(n, block * block * channels, h, w) -> (n, channels, block * h, block * w), channels-last."""
    n, _, height, width = blocks.shape
    rows = blocks.permute(0, 2, 3, 1).flatten().view(n, height, width, block, -1)
    if rows.shape[-1] * rows.itemsize % 8 == 0:  # copying costs by the element, so move whole words
        rows = rows.view(torch.int64)
    pixels = rows.transpose(2, 3).flatten().view(blocks.dtype)
    return pixels.view(n, block * height, block * width, -1).permute(0, 3, 1, 2)


class _BlockedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolve: Callable[[Tensor], Tensor], back: _Transposed) -> Tensor:
        ctx.back, ctx.size, ctx.dtype = back, x.shape[-1], x.dtype
        return convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, block, stride, padding, skipped = ctx.back
        blocks = functional.conv2d(gradient, weight.to(gradient.dtype), None, stride, padding)
        image = slice(skipped, skipped + ctx.size)
        return _unblocked(blocks, block)[..., image, image].to(ctx.dtype), None, None


def _keep_gradient_channels_last(x: Tensor) -> None:
    """Flattening hands its gradient back channels-first, and an activation is six times slower on mixed layouts."""
    if x.ndim == 4 and x.grad_fn is not None and not x.is_contiguous():
        x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))


class FastInputGradients(TorchFunctionMode):
    """While active, convolutions run channels-last, and thin or strided ones get the faster gradient.

    It keeps rearranged weights, so use one instance only while the weights stay the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self._prepared: dict[tuple[int, ...], tuple[Tensor, Tensor, _Transposed | None]] = {}
        self._copied: list[tuple[Tensor, int]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and len(args) == 7 and isinstance(args[1], torch.nn.Parameter):
            return self._convolve(*args)
        if function is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            function = Tensor.reshape  # a view of a channels-last tensor may need a copy
        if function in RESHAPES and args:
            _keep_gradient_channels_last(args[0])
            result = function(*args, **kwargs or {})
            if args[0].ndim == 4 and not result._is_view() and result is not args[0]:
                self._copied += [(each, each._version) for each in (args[0], result)]
            return result
        return function(*args, **kwargs or {})

    def require_no_lost_writes(self) -> None:
        """Call it after each pass. A copy stands for a view only if the model then wrote to neither side of it."""
        copied, self._copied = self._copied, []
        if any(tensor._version != version for tensor, version in copied):
            raise RuntimeError("the model writes through a view that channels-last turns into a copy")

    def _convolve(
        self, x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> Tensor:
        key = (id(weight), *x.shape[1:], hash(repr((stride, padding, dilation))))
        if key not in self._prepared:
            geometry, back = (stride, padding, dilation, weight.shape[2:], x.shape[-2:]), None
            square = x.ndim == 4 and all(isinstance(pair, tuple) and len(set(pair)) == 1 for pair in geometry)
            if square and groups == dilation[0] == 1 and padding[0] < weight.shape[-1]:
                thin = x.shape[1] <= THIN and THIN_BLOCK % stride[0] == 0
                block = THIN_BLOCK if thin else stride[0]
                if thin or (block > 1 and weight.shape[-1] % block == 0):  # any other would be padded with zeros
                    back = _transposed(weight.detach(), stride[0], padding[0], x.shape[-1], block)
            self._prepared[key] = (weight, weight.detach().to(memory_format=torch.channels_last, copy=True), back)
        _, arranged, back = self._prepared[key]

        def convolve(x: Tensor) -> Tensor:
            return torch.conv2d(x, arranged, bias, stride, padding, dilation, groups)

        return convolve(x) if back is None else _BlockedConvolution.apply(x, convolve, back)
