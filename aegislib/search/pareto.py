"""Non-dominated sets, for searches with several objectives."""

from typing import NamedTuple

import torch
from torch import Tensor


class Front(NamedTuple):
    """x: (points, dim). fun: (points, objectives), ordered by the first objective."""

    x: Tensor
    fun: Tensor


def _no_worse(a: Tensor, b: Tensor) -> Tensor:
    """(len(a), len(b)): whether each row of a is at least as good as each row of b in every objective."""
    return (a[:, None] <= b[None]).all(2)


def extended(front: Front, x: Tensor, fun: Tensor) -> Front:
    """The front after seeing more points. Of equal points the first stays; infinite ones never enter."""
    among = _no_worse(fun, fun)
    beaten = (among & ~among.T).any(0) | among.triu(1).any(0) | _no_worse(front.fun, fun).any(0)
    enters = ~beaten & fun.isfinite().all(1)
    stays = ~_no_worse(fun[enters], front.fun).any(0)
    x, fun = torch.cat([front.x[stays], x[enters]]), torch.cat([front.fun[stays], fun[enters]])
    order = fun[:, 0].argsort(stable=True)
    return Front(x[order], fun[order])
