"""For each attack family, the smallest edit of each kind that gets most of its caught flows past the model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aegislib.auditing.deployed import Deployed
from aegislib.flows.dataset import Dataset
from aegislib.threats.attack import scores_of
from aegislib.threats.edits import Edits
from aegislib.threats.moves import Edit

MOST_STEPS = 256  # of a whole-numbered edit that are tried one by one
REFINEMENTS, FINER = 3, 12  # times that the last step of any other is cut, and into how many


class Kind(NamedTuple):
    """coordinate: of a move, which is tried at `steps`, with each of the `variants` of the others.

    size: of the edit that results. budget: the most that its size can be. exact: the steps are all that there are.
    """

    coordinate: str
    steps: np.ndarray
    size: Callable[[Edit], Tensor]
    budget: float
    words: Callable[[float], str]
    exact: bool = False
    variants: tuple[dict[str, float], ...] = ({},)


def _counted(noun: str) -> Callable[[float], str]:
    return lambda size: f"{size:,.0f} {noun.replace('(s)', '' if size == 1 else 's')}"


def _seconds(size: float) -> str:
    return f"{size:.3g} s of delay" if size >= 0.1 else f"{1e3 * size:.3g} ms of delay"


def kinds_of(threat: Edits) -> dict[str, Kind]:
    """Those that the budget allows."""
    budget, copies = threat.budget, threat.schema.meter.copies

    def each(most: int) -> np.ndarray:
        """The coordinate for each whole number up to `most`."""
        steps = min(max(most, 1), MOST_STEPS)
        return np.minimum(1, np.arange(1, steps + 1) / steps + 1e-12)

    def share(words: str) -> Callable[[float], str]:
        return lambda size: words.format(f"{100 * size:.2g}%" if size < 0.995 else f"{size:,.0%}")

    even, less = each(16), 1 - 1 / budget.reshape
    reactions: tuple[dict[str, float], ...] = ({}, {"answers": 1.0}, {"answers": 1.0, "resets": 1.0})
    kinds = {
        "padding": Kind(
            "pad",
            each(budget.pad),
            lambda e: (e.pad_largest - 1e-6).ceil(),
            budget.pad,
            _counted("byte(s) of padding"),
            budget.pad <= MOST_STEPS,
        ),
        "packets": Kind(
            "packets",
            each(budget.packets),
            lambda e: e.packets / copies,
            budget.packets,
            _counted("empty packet(s) appended"),
            True,
            reactions,
        ),
        "delay": Kind("delay", each(128), lambda e: e.delay / 1e6, budget.delay, _seconds),
        "a larger reply": Kind(
            "larger_reply", even, lambda e: e.reply - 1, budget.reshape - 1, share("a reply {} larger")
        ),
        "a smaller reply": Kind("smaller_reply", even, lambda e: 1 - e.reply, less, share("a reply {} smaller")),
        "sending less": Kind("send_less", even, lambda e: 1 - e.send, less, share("sending {} less")),
        "running faster": Kind(
            "speed", even, lambda e: 1 - e.speed, 1 - 1 / budget.speed_up, share("taking {} less time")
        ),
    }
    return {name: kind for name, kind in kinds.items() if kind.budget > 0}


def least_sizes(detector: Deployed, threat: Edits, rows: Tensor, kind: Kind) -> np.ndarray:
    """For each row, the least size of this kind of edit alone at which it passes, or infinity."""
    place, least = threat.coordinates.index(kind.coordinate), rows.new_full((len(rows),), math.inf)
    for variant in kind.variants:
        live, steps = torch.arange(len(rows)), torch.from_numpy(kind.steps).expand(len(rows), -1)
        start = rows.new_zeros(len(rows), 1)
        for _ in range(1 if kind.exact else 1 + REFINEMENTS):
            moves = rows.new_tensor(threat.move(**variant)).repeat(*steps.shape, 1)
            moves[..., place] = steps
            passes = scores_of(detector.score, threat, rows[live], moves) <= detector.threshold
            sizes = kind.size(threat.edit(rows[live], moves)).expand_as(passes).where(passes, math.inf)
            least[live] = least[live].minimum(sizes.amin(1))
            first, fell = passes.int().argmax(1, keepdim=True), passes.any(1)
            if not fell.any():
                break
            start, end = torch.cat([start, steps], 1).gather(1, first)[fell], steps.gather(1, first)[fell]
            live, steps = live[fell], torch.lerp(start, end, torch.arange(1, FINER + 1).double() / FINER)
    return least.numpy()


def cheapest_edits(detector: Deployed, threat: Edits, caught: Dataset) -> list[dict[str, Any]]:
    """caught: distinct attack rows that alert. A size wins if half of a family's flows pass at it or below."""
    if not len(caught):
        return []
    kinds, weight = kinds_of(threat), caught.about["weight"].to_numpy()
    sizes, found = {name: least_sizes(detector, threat, caught.rows, kind) for name, kind in kinds.items()}, []
    for family, rows in caught.about.groupby(caught.about["family"].astype("str")).indices.items():
        edits = []
        for name, kind in kinds.items():
            size = float(np.quantile(sizes[name][rows], 0.5, weights=weight[rows], method="inverted_cdf"))
            passing = float(np.average(np.isfinite(sizes[name][rows]), weights=weight[rows]))
            wins = math.isfinite(size)
            edits.append(
                {
                    "kind": name,
                    "size": size if wins else None,
                    "words": kind.words(size) if wins else None,
                    "passing": passing,
                }
            )
        winning = [edit for edit in edits if edit["size"] is not None]
        best: Any = min(winning, key=lambda edit: edit["size"] / kinds[edit["kind"]].budget, default={})  # type: ignore[operator,index]
        no_effect = [edit["kind"] for edit in edits if not edit["passing"]]
        found.append({"family": family, "cheapest": best.get("words"), "no_effect": no_effect, "edits": edits})
    return found
