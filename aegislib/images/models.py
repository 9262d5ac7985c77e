"""Calling a user's torch model."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from aegislib.errors import InputError

Model = Callable[[Tensor], Tensor]
# cuDNN gives these a gradient only in training mode, which without dropout is the same function.
RECURRENT = (nn.RNN, nn.GRU, nn.LSTM)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Switch dropout and batch statistics off, and leave every module as it was found.

    Of a plain function, that is every module that it calls on this thread.
    """
    modes: dict[nn.Module, bool] = {}
    thread = threading.get_ident()

    def switch_off(module: nn.Module, *_: Any) -> None:
        if module not in modes and threading.get_ident() == thread:
            for each in (each for each in module.modules() if hasattr(each, "training")):  # a frozen one has none
                modes.setdefault(each, each.training)
                each.training = type(each) in RECURRENT
                if each.training:
                    stack.callback(setattr, each, "dropout", each.dropout)
                    each.dropout = 0.0  # type: ignore[assignment]

    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            switch_off(model)
        else:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(switch_off))
        try:
            with torch.inference_mode(False):
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def logits_in(output: Any) -> Tensor:
    """From a tensor, a mapping or object with `logits`, or a sequence that starts with them."""
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(output, Mapping) and len(output) == 1:
        (output,) = output.values()
    if isinstance(output, tuple | list):  # a loss may come first
        output = next((each for each in output if isinstance(each, Tensor) and each.ndim), None)
    if not isinstance(output, Tensor):
        raise InputError("the model must return a tensor of logits, a tuple that starts with one, or `logits` by name")
    return output
