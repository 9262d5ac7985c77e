"""Proofs that no move within the threat model takes a row's score down to the threshold."""

import torch
from torch import Tensor

from aegislib.attacks.threats import Edits, Threat
from aegislib.models.ensemble import Detector

CELLS_AT_ONCE = 16_384


def _lowest(detector: Detector, threat: Threat, rows: Tensor, low: Tensor, high: Tensor) -> Tensor:
    parts = zip(*(tensor.split(CELLS_AT_ONCE) for tensor in (rows, low, high)), strict=True)
    return torch.cat([detector.lowest(*threat.bound(*part)) for part in parts])


def certified(detector: Detector, threat: Threat, rows: Tensor, *, splits: int = 0) -> Tensor:
    """Whether each row provably alerts after every move, (n,). False means "not proved", not "evaded".

    Interval bounds run through the edit, the features and the members. They are exact for monotone members.
    Where they fall short, a row's edit budget is halved up to `splits` times, each time along the part of the
    edit that helps most, and every piece must pass.
    """
    high = threat.limits(rows)
    low, owner = torch.zeros_like(high), torch.arange(len(rows), device=rows.device)
    proved, used = torch.ones_like(owner, dtype=torch.bool), torch.zeros_like(owner)
    bound = _lowest(detector, threat, rows, low, high)
    while True:
        owner, low, high = (tensor[~(bound > detector.threshold)] for tensor in (owner, low, high))
        used += owner.bincount(minlength=len(rows))
        proved &= used <= (splits if isinstance(threat, Edits) else 0)
        proved[owner[(low == high).all(1)]] = False
        owner, low, high = (tensor[proved[owner]] for tensor in (owner, low, high))
        if not len(owner):
            return proved

        cell, part = (low < high).nonzero().unbind(1)
        lows, highs = low[cell].repeat(2, 1, 1), high[cell].repeat(2, 1, 1)
        tried = torch.arange(len(cell), device=rows.device)
        middle = _middle(low[cell, part], high[cell, part])
        highs[0, tried, part], lows[1, tried, part] = middle, middle + 1
        halves = _lowest(detector, threat, rows[owner[cell]].repeat(2, 1), lows.flatten(0, 1), highs.flatten(0, 1))
        halves = halves.view(2, -1)
        # Judge a cut by its halves' shortfall; where none helps, cut the part that has been cut least.
        width = (high - low)[cell, part] / threat.limits(rows[owner])[cell, part]
        merit = low.new_full(low.shape, -torch.inf)
        merit[cell, part] = (halves - detector.threshold).clamp(max=0).sum(0) + 1e-6 * width
        chosen = merit.argmax(1)[cell] == part
        owner, bound = owner.repeat(2), halves[:, chosen].flatten()
        low, high = lows[:, chosen].flatten(0, 1), highs[:, chosen].flatten(0, 1)


def _middle(low: Tensor, high: Tensor) -> Tensor:
    """Halfway, or halfway in ratio across the wide ranges that delays span."""
    return torch.where(high > 1_000 * (low + 1), ((low + 1) * high).sqrt(), (low + high) / 2).floor()
