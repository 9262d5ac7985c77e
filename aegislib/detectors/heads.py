"""The default detector: boosted heads, of which any one can raise an alert."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.detector import numbered, part_of
from aegislib.detectors.trees import Trees


class Head(NamedTuple):
    """share: its part of the false-positive cap. offset: the log-odds at which it would spend just that."""

    trees: Trees
    share: float
    offset: float


@dataclass(frozen=True)
class Heads:
    """The score is the most by which any head's log-odds pass its offset.

    It is never squashed into a probability, so flows keep their order however far they are from the threshold.
    """

    heads: dict[str, Head]
    threshold: float
    kind: ClassVar[str] = "heads"

    @property
    def parts(self) -> dict[str, float]:
        return {name: head.share for name, head in self.heads.items()}

    def score(self, x: Tensor) -> Tensor:
        return self._margins(x).amax(0)

    def _margins(self, x: Tensor) -> Tensor:
        return torch.stack([head.trees.total(x) - head.offset for head in self.heads.values()])

    def explained(self, x: Tensor, usual: Tensor) -> tuple[Tensor, Tensor]:
        """Each alert is explained by the head that gave its score."""
        scores, best = self._margins(x).max(0)
        above = np.flatnonzero(scores.numpy() > self.threshold)
        winner, rows = best.numpy()[above], x.numpy()[above]
        credit = np.empty_like(rows)
        for k, head in enumerate(self.heads.values()):
            if (own := winner == k).any():
                credit[own] = head.trees.credit(torch.from_numpy(rows[own])).numpy()
        return scores, torch.from_numpy(credit)

    def knowing(self, benign: Tensor) -> Self:
        """With a note of where these benign rows go in its trees, which `explained` needs."""
        return replace(self, heads={name: h._replace(trees=h.trees.knowing(benign)) for name, h in self.heads.items()})

    def proves(self, low: Tensor, high: Tensor) -> Tensor:
        """One head's proof is enough, so each takes only what the later, stronger ones left."""
        left = torch.arange(len(low), device=low.device)
        for head in reversed(self.heads.values()):
            left = left[head.trees.least_total(low[left], high[left]) - head.offset <= self.threshold]
        return torch.ones_like(low[:, 0], dtype=torch.bool).index_fill(0, left, False)

    def on(self, device: torch.device) -> Self:
        return replace(self, heads={name: h._replace(trees=h.trees.on(device)) for name, h in self.heads.items()})

    def at(self, threshold: float) -> Self:
        return replace(self, threshold=threshold)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        heads = [{"name": name, "share": head.share, "offset": head.offset} for name, head in self.heads.items()]
        return {"heads": heads, "threshold": self.threshold}, numbered([h.trees.nodes for h in self.heads.values()])

    @classmethod
    def restored(cls, settings: dict[str, Any], tensors: dict[str, Tensor], supplied: dict[str, Any]) -> Self:
        heads = {
            each["name"]: Head(Trees(part_of(tensors, k), logistic=True), each["share"], each["offset"])
            for k, each in enumerate(settings["heads"])
        }
        return cls(heads, settings["threshold"])
