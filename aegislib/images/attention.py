"""Attention with a quicker gradient than torch's own routes have."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SHORT = 256  # tokens, up to which attention is quicker written out


def _any_given(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) or each for each in arguments)


def attention_in_half(
    query: Tensor, key: Tensor, value: Tensor, *others: Any, scale: Any = None, **options: Any
) -> Tensor:
    """For bfloat16 on a CPU, where the gradient of torch's own kernel is seven times as slow as in float32."""
    if key.shape[-2] <= SHORT and not _any_given([*others, *options.values()]):
        return (query * (scale or 1 / math.sqrt(query.shape[-1])) @ key.mT).softmax(-1) @ value

    def single(each: Any) -> Any:
        return each.float() if isinstance(each, Tensor) and each.is_floating_point() else each

    with torch.autocast("cpu", enabled=False):
        named = {name: single(each) for name, each in options.items()} | {"scale": scale}
        return functional.scaled_dot_product_attention(*map(single, (query, key, value, *others)), **named)


def is_plain_self_attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> bool:
    """Of the arguments of `multi_head_attention_forward`: nothing is masked, added, dropped or asked for."""
    extras = [*others[4:7], *(each for name, each in options.items() if name != "average_attn_weights")]
    return query is key is value and query.ndim == 3 and not _any_given(extras)


def self_attention(tokens: Tensor, heads: int, into: Sequence[Any], out: Sequence[Any]) -> Tensor:
    """With two copies, where torch's makes six. tokens: (length, rows, width). into, out: a weight and a bias."""
    projected = functional.linear(tokens.transpose(0, 1), *into).unflatten(2, (3, heads, -1))
    mixed = functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).contiguous().unbind())
    return functional.linear(mixed.transpose(1, 2).flatten(2), *out).transpose(0, 1)
