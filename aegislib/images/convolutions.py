"""Faster input gradients through convolutions.

Kernels work on 16 channels at a time, so the gradient into an image of one or three channels wastes most of its
arithmetic, and so does the gradient through a stride. Here either is an ordinary convolution whose channels are the
pixels of a small block.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

THIN, THIN_BLOCK = 4, 4  # input channels at most, and the pixels a side of their blocks
Layer = Callable[[Tensor], Tensor]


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


def _by_blocks(back: _Transposed, size: int, gradient: Tensor) -> Tensor:
    blocks = functional.conv2d(gradient, back.weight, None, back.stride, back.padding)
    image = slice(back.skipped, back.skipped + size)
    return _unblocked(blocks, back.block)[..., image, image]


def _by_spreading(flipped: Tensor, stride: Any, padding: Any, groups: int, size: Any, gradient: Tensor) -> Tensor:
    """Zeros fill what the stride stepped over. For groups, this is tens of times as fast as torch's way in bfloat16."""
    margins = [kernel - 1 - pad for kernel, pad in zip(flipped.shape[2:], padding, strict=True)]
    sides = [side + pad - margin for side, pad, margin in zip(size, padding, margins, strict=True)]
    spread = gradient.new_zeros(len(gradient), *sides, gradient.shape[1]).permute(0, 3, 1, 2)
    spread[..., :: stride[0], :: stride[1]] = gradient
    return functional.conv2d(spread, flipped, None, 1, margins, 1, groups)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, convolve: Layer, back: Layer) -> Tensor:
        ctx.back = back
        return convolve(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def convolution(
    shape: tuple[int, ...], weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Layer:
    """`torch.conv1d` or `conv2d` with fixed weights, channels-last, for inputs of this shape and any number of rows."""
    if weight.ndim == 3:  # a sequence is an image of one row
        one_row = (1, *stride), padding if isinstance(padding, str) else (0, *padding), (1, *dilation)
        layer = convolution((*shape[:-1], 1, shape[-1]), weight.unsqueeze(2), bias, *one_row, groups)
        return lambda x: layer(x.unsqueeze(-2)).squeeze(-2)
    arranged = weight.to(memory_format=torch.channels_last, copy=True)

    def convolve(x: Tensor) -> Tensor:
        return torch.conv2d(x, arranged, bias, stride, padding, dilation, groups)

    pairs = len(shape) == 4 and all(isinstance(each, tuple) and len(each) == 2 for each in (stride, padding, dilation))
    if not pairs or max(dilation) > 1 or any(map(operator.ge, padding, weight.shape[2:], strict=False)):
        return convolve
    square = all(first == second for first, second in (stride, padding, weight.shape[2:], shape[2:]))
    thin = shape[1] <= THIN and THIN_BLOCK % stride[0] == 0
    if groups > 1 and max(stride) > 1:
        flipped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        back = partial(_by_spreading, flipped, stride, padding, groups, shape[2:])
    elif groups == 1 and square and (thin or stride[0] > 1):
        blocked = _transposed(weight, stride[0], padding[0], shape[-1], THIN_BLOCK if thin else stride[0])
        back = partial(_by_blocks, blocked, shape[-1])
    else:
        return convolve
    return lambda x: _WithGradient.apply(x, convolve, back)
