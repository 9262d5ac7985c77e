"""Sharing the false-positive cap among the heads. The shares are the decision vector that AAPO tunes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.cap import capped_threshold
from aegislib.detectors.heads import Head, Heads
from aegislib.detectors.trees import Trees
from aegislib.flows.dataset import Dataset
from aegislib.search.driver import minimize
from aegislib.threats.threat import Threat

EVALUATIONS = 450
CLEAN_WORTH = 0.2  # points of proved recall that a point of clean recall is worth
PLAIN_SHARE = 0.1  # at least: that head copes best with attacks unlike those that validation rows can show


@dataclass(frozen=True)
class BenignScores:
    """scores: (heads, flows), log-odds from boosters that did not train on the flow. blocks: (flows,)."""

    scores: np.ndarray
    blocks: np.ndarray
    max_fpr: float

    @cached_property
    def _highest(self) -> np.ndarray:
        """(heads, k), in falling order: as many of each head's flows as the cap could allow, and one more."""
        return (-self.scores).argsort(1, kind="stable")[:, : int(self.max_fpr * len(self.blocks)) + 1]

    def offsets(self, shares: np.ndarray) -> np.ndarray:
        """(..., heads): the log-odds that each head's share of the cap lies above. With no share, infinity."""
        top, ranks = np.take_along_axis(self.scores, self._highest, 1), np.arange(self._highest.shape[1])
        offsets = np.stack([np.interp(shares[..., k] * ranks[-1], ranks, row) for k, row in enumerate(top)], -1)
        return np.where(shares > 0, offsets, np.inf)

    def combined(self, shares: np.ndarray, flows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The detector's score of each flow, (..., flows)."""
        return (self.scores[:, flows] - self.offsets(shares)[..., None]).max(-2)

    def threshold(self, shares: np.ndarray) -> np.ndarray:
        """(...). It keeps the cap for the heads together, so a flow that several alert on is paid for once."""
        near = np.unique(self._highest)
        return capped_threshold(self.combined(shares, near), self.blocks[near], self.max_fpr, np.bincount(self.blocks))

    def bars(self, shares: np.ndarray) -> Tensor:
        """(..., heads): the log-odds above which each head alerts."""
        return torch.from_numpy(self.offsets(shares) + self.threshold(shares)[..., None])

    def detector(self, heads: dict[str, Trees], shares: np.ndarray) -> Heads:
        """Of the heads that have a share."""
        each = zip(heads.items(), shares.tolist(), self.offsets(shares).tolist(), strict=True)
        kept = {name: Head(trees, share, offset) for (name, trees), share, offset in each if share > 0}
        return Heads(kept, float(self.threshold(shares)))


class AttackScores(NamedTuple):
    """log_odds: (1 + attackers, heads, rows), as captured and then each attacker's proved least. flows: (rows,)."""

    log_odds: Tensor
    flows: Tensor

    @classmethod
    def of(cls, heads: Sequence[Trees], threat: Threat, attacks: Dataset) -> AttackScores:
        x, boxes = attacks.features(), [attacker.bounds(attacks.rows) for attacker in threat.attackers().values()]
        log_odds = [[head.total(x) for head in heads], *([head.least_total(*box) for head in heads] for box in boxes)]
        flows = torch.tensor(attacks.about["weight"].to_numpy())
        return cls(torch.stack([torch.stack(each) for each in log_odds]), flows)

    def caught(self, bars: Tensor) -> Tensor:
        """bars (..., heads) -> the flows that alert, (..., 1 + attackers)."""
        each = (self.log_odds[:, k] > bars[..., k, None, None] for k in range(bars.shape[-1]))
        return reduce(torch.logical_or, each).double() @ self.flows


def tuned_shares(benign: BenignScores, folds: list[AttackScores], max_clean_drop: float, seed: int) -> np.ndarray:
    """The shares that prove the most, over all the attackers. The first head is the plain one.

    folds: the validation rows' last. Those count as much as the others together, and on both clean recall may be
    at most `max_clean_drop` below the plain head's with the whole cap.
    """
    corners = torch.eye(len(benign.scores), dtype=torch.float64)

    def recalls(shares: Tensor) -> Tensor:
        """(2, ..., 1 + attackers): on the training folds, and on the validation rows."""
        bars = benign.bars(shares.numpy())
        caught, flows = (
            torch.stack([fold.caught(bars) for fold in folds]),
            torch.stack([fold.flows.sum() for fold in folds]),
        )
        return torch.stack([caught[:-1].sum(0) / flows[:-1].sum(), caught[-1] / flows[-1]])

    floor = recalls(corners[0])[:, 0] - max_clean_drop

    def with_plain(point: Tensor) -> Tensor:
        return torch.lerp(point, corners[0], PLAIN_SHARE)

    def loss(points: Tensor) -> Tensor:
        found = recalls(with_plain(points))
        short = (floor[:, None, None] - found[..., 0]).amax(0)
        return torch.where(
            short > 0,
            short,
            -(found[..., 1:].mean(-1) + CLEAN_WORTH * found[..., 0]).mean(0),
        )

    search = {"evaluations": EVALUATIONS, "seed": seed, "simplex": len(corners), "start": corners}
    return with_plain(minimize(loss, 0 * corners[0], corners.sum(0), method="aapo", **search).x[0]).numpy()  # type: ignore[arg-type]
