"""A stand-in for a CUDA device, for machines without one.

Everything is computed on the CPU, but storage is marked as being on the card, and CUDA's rules are enforced: no
mixing of devices or generators, and no numpy view of the card's memory. It also counts the calls that would make the
host wait for the card. It says nothing of speed, or of the real kernels.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda", 0)
PLACE = {"device": CUDA, "is_cuda": True, "is_cpu": False}
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "bincount", "equal"}
INDEXING = {"__getitem__", "__setitem__"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor"}


def on_card(value):
    if isinstance(value, Tensor):
        return hasattr(value.untyped_storage(), "on_card")
    return isinstance(value, torch.device | str) and str(value) in ("cuda", "cuda:0")


def put_on_card(tensor):
    tensor.untyped_storage().on_card = True
    return tensor


class Generator(torch.Generator):
    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = CUDA if on_card(device) else torch.device("cpu")


class Card(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__" and (asked := getattr(function.__self__, "__name__", "")) in PLACE and on_card(args[0]):
            return PLACE[asked]
        if name in ("to", "cuda", "cpu"):
            return self._move(name, *args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        named = kwargs.get("device")
        there = any(map(on_card, tensors)) if named is None else on_card(named)
        if any(isinstance(leaf, Generator) and on_card(leaf.device) != there for leaf in leaves):
            raise RuntimeError(f"{name}: the generator is on another device")
        if not there and not any(map(on_card, tensors)):
            return function(*args, **kwargs)
        self._enforce(name, args, tensors)
        result = function(*args, **kwargs | ({} if named is None else {"device": "cpu"}))
        if name == "as_tensor" and not (on_card(args[0]) and there):
            result = result.clone()
        return tree_map(lambda leaf: put_on_card(leaf) if there and isinstance(leaf, Tensor) else leaf, result)

    def _enforce(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("a CUDA tensor cannot be read as numpy")
        left_behind = [tensor for tensor in tensors if tensor.ndim and not on_card(tensor)]
        indices = [leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor)] if name in INDEXING else []
        allowed = indices if name in INDEXING and on_card(args[0]) else []
        copies = name in ("copy_", "__set__", "_has_compatible_shallow_copy_type", *FROM_HOST)
        if not copies and any(all(tensor is not index for index in allowed) for tensor in left_behind):
            raise RuntimeError(f"{name}: tensors are on different devices")
        uploads = bool(left_behind) or (name in FROM_HOST and not on_card(args[-1]))
        self.waits += name in READS or uploads or any(index.dtype == torch.bool for index in indices)

    def _move(self, name, tensor, *args, **kwargs):
        places = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor | torch.device | str)]
        there = on_card(places[0]) if places else {"cuda": True, "cpu": False, "to": on_card(tensor)}[name]
        args, kwargs = tree_map(lambda a: "cpu" if on_card(a) and not isinstance(a, Tensor) else a, (args, kwargs))
        moved = tensor.to(*args, **kwargs) if name == "to" else tensor
        if there != on_card(tensor):
            moved = moved.clone()
            self.waits += not (there and kwargs.get("non_blocking"))
        return put_on_card(moved) if there else moved


@contextmanager
def mock_gpu():
    """Within it, aegislib finds a GPU. Yields the `Card`, whose `waits` counts synchronisations."""
    autocast, adam = torch.autocast, torch.optim.Adam.step

    def step(optimizer):  # torch's own optimizers check for real kernels
        with torch._C.DisableTorchFunction():
            return adam(optimizer)

    with (
        mock.patch("torch.Generator", Generator),
        mock.patch("torch.autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        mock.patch("torch.optim.Adam.step", step),
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, current_device=lambda: 0, is_bf16_supported=lambda _: False
        ),
        Card() as card,
    ):
        yield card
