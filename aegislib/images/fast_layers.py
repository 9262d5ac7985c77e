"""Faster input gradients through any model, without changing it: its calls into torch are answered differently."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from aegislib.images.attention import attention_in_half, is_plain_self_attention, self_attention
from aegislib.images.convolutions import Layer, convolution

RESHAPES = (Tensor.flatten, torch.flatten, Tensor.reshape, torch.reshape)
RANKS = (Tensor.dim, Tensor.ndim.__get__)  # type: ignore[attr-defined]


class _LargerOfPairs(torch.autograd.Function):
    """Along one axis of even length. As in max pooling, the first of two equals gets the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        first, second = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        larger = torch.maximum(first, second)
        ctx.first_won, ctx.axis, ctx.like = torch.ge(first, second, out=torch.empty_like(larger)), axis, x.detach()
        return larger

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        both = torch.empty_like(ctx.like)
        first, second = both.unflatten(ctx.axis, (-1, 2)).unbind(ctx.axis + 1)
        torch.sub(gradient, torch.mul(gradient, ctx.first_won, out=first), out=second)
        return both, None


def _halves_the_image(
    x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, **others: Any
) -> bool:
    sizes = [
        each if isinstance(each, tuple) else (each, each) for each in (kernel_size, stride or 2, padding, dilation)
    ]
    even = x.ndim == 4 and not x.shape[2] % 2 and not x.shape[3] % 2
    return x.is_cpu and even and sizes == [(2, 2), (2, 2), (0, 0), (1, 1)] and not others.get("return_indices")


def _keep_gradient_channels_last(x: Tensor) -> None:
    """Flattening hands its gradient back channels-first, and an activation is six times slower on mixed layouts."""
    if x.ndim in (3, 4) and x.stride(1) == 1 and x.grad_fn is not None and not x.is_contiguous():
        x.register_hook(lambda gradient: gradient.movedim(1, -1).contiguous().movedim(-1, 1))


def _folded(
    conv_weight: Tensor, conv_bias: Any, mean: Tensor, variance: Tensor, weight: Any, bias: Any, eps: float, **_: Any
) -> tuple[Tensor, Tensor]:
    """A convolution's weight and bias, with the batch norm after it written into them."""
    slope = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = ((0 if conv_bias is None else conv_bias) - mean) * slope + (0 if bias is None else bias)
    return conv_weight * slope.view(-1, *[1] * (conv_weight.ndim - 1)), shift


def _precision(x: Tensor) -> torch.dtype:
    casting = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if casting else x.dtype


class FastInputGradients(TorchFunctionMode):
    """While active, convolutions run channels-last with the gradients of `convolutions`, weights are cast once, and
    pooling and attention take quicker routes. Call `end_pass` after each pass through the model.

    A convolution whose output fed only a batch norm in the first pass is folded with it from then on. Its output is
    then a stand-in without values, so a pass that does anything else with it fails.

    It keeps rearranged weights, so use one instance only while the weights stay the same.
    """

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[tuple, tuple[Any, Layer]] = {}
        self._casts: dict[tuple, tuple[Tensor, Tensor]] = {}
        self._copied: list[tuple[Tensor, int]] = []
        self._outputs: dict[int, tuple[Tensor, tuple]] = {}  # by id: this pass's, with their convolutions' arguments
        self._uses: dict[int, list[bool]] | None = defaultdict(list)  # of each, in the first pass: was it a norm?
        self._folding: set[int] = set()  # the ids of weights

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_norm = function is functional.batch_norm and len(args) == 3 and not kwargs["training"]
        if is_norm and args[0].is_meta and id(args[0]) in self._outputs:
            return self._convolve(*self._outputs.pop(id(args[0]))[1], norm=(args[1:], kwargs))
        result = self._answer(function, types, args, kwargs)
        if self._uses is not None and function not in RANKS:
            for given in (*args, *kwargs.values()):
                for each in given if isinstance(given, list | tuple) else [given]:
                    if id(each) in self._outputs:
                        self._uses[id(each)].append(is_norm)
        return result

    def end_pass(self) -> None:
        """Raises if the model wrote to either side of a copy that stood for a view."""
        if self._uses is not None:
            weights = {output: id(arguments[1]) for output, (_, arguments) in self._outputs.items()}
            self._folding = {*weights.values()} - {weights[k] for k in weights if self._uses[k] != [True]}
        copied, self._copied, self._outputs, self._uses = self._copied, [], {}, None
        if any(tensor._version != version for tensor, version in copied):
            raise RuntimeError("the model writes through a view that channels-last turns into a copy")

    def _answer(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in (torch.conv1d, torch.conv2d) and len(args) == 7 and isinstance(args[1], nn.Parameter):
            return self._convolution_or_stand_in(args)
        if function is functional.linear and not kwargs and isinstance(args[1], nn.Parameter):
            return function(args[0], *(self._cast(each, _precision(args[0])) for each in args[1:]))
        if function is functional.max_pool2d and len(args) <= 5 and args and _halves_the_image(*args, **kwargs):
            return _LargerOfPairs.apply(_LargerOfPairs.apply(args[0], 2), 3)
        if function is functional.multi_head_attention_forward:
            with self:  # so that the calls within it are answered here too
                if is_plain_self_attention(*args, **kwargs):
                    return self_attention(args[0], args[4], args[5:7], args[11:13]), None
                return redispatch_function(function, types, args, kwargs)
        attends = function is functional.scaled_dot_product_attention and len(args) >= 3
        if attends and args[0].is_cpu and _precision(args[0]) == torch.bfloat16:
            return attention_in_half(*args, **kwargs)
        if function is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            function = Tensor.reshape  # a view of a channels-last tensor may need a copy
        if function in RESHAPES and args:
            _keep_gradient_channels_last(args[0])
            result = function(*args, **kwargs)
            if args[0].ndim in (3, 4) and not result._is_view() and result is not args[0]:
                self._copied += [(each, each._version) for each in (args[0], result)]
            return result
        return function(*args, **kwargs)

    def _cast(self, weight: Any, precision: torch.dtype) -> Any:
        if not isinstance(weight, nn.Parameter) or weight.dtype != torch.float32:
            return weight
        if (key := (id(weight), precision)) not in self._casts:
            self._casts[key] = weight, weight.detach().to(precision)
        return self._casts[key][1]

    def _convolution_or_stand_in(self, args: tuple) -> Tensor:
        waits = id(args[1]) in self._folding
        output = torch.empty([0] * args[0].ndim, device="meta") if waits else self._convolve(*args)
        if output.is_meta or self._uses is not None:
            self._outputs[id(output)] = output, args
        return output

    def _convolve(self, x: Tensor, weight: Tensor, bias: Any, *geometry: Any, norm: Any = None) -> Tensor:
        precision = _precision(x)
        key = (id(weight), id(bias), norm and id(norm[0][0]), precision, x.shape[1:], repr(geometry))
        if key not in self._layers:
            with torch.no_grad():
                own = _folded(weight, bias, *norm[0], **norm[1]) if norm else (weight, bias)
                cast: Any = [each if each is None else each.detach().to(precision) for each in own]
            self._layers[key] = (weight, bias, norm), convolution(x.shape, *cast, *geometry)
        return self._layers[key][1](x.to(precision))
