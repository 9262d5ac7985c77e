"""Edits of the flows that make up one of the game's windows. All of a window's attack flows are edited alike."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from aegislib.flows.windows import FIXED, Windows, window_features
from aegislib.threats.edits import Edits


@dataclass(frozen=True)
class WindowEdits(Edits):
    """A row is a window's number and its features. Nothing is proved, and splitting is not measured.

    members: (flows, 2 + columns), sorted by the first: each flow's window, 1 for an attack, and its measurements.
    """

    members: Tensor | None = None
    kind: ClassVar[str] = "window edits"

    def among(self, measured: Tensor, rows: Tensor, is_attack: Tensor) -> Self:
        members = torch.cat([rows[:, :1], is_attack[:, None], measured], 1)
        return replace(self, members=members[members[:, 0].argsort(stable=True)])

    def apply(self, rows: Tensor, moves: Tensor) -> Tensor:
        assert self.members is not None, "`among` gives it the flows"
        members, single = self.members.to(rows), Edits(self.schema.alone, self.budget, self.clock)
        numbers, wanted = members[:, 0].contiguous(), rows[:, 0].contiguous()
        first, end = (torch.searchsorted(numbers, wanted, right=right) for right in (False, True))
        owner = torch.repeat_interleave(end - first)
        flows = members[torch.arange(len(owner), device=rows.device) + (end - (end - first).cumsum(0))[owner]]
        # A window with no attack is benign, and is edited only to see whether it then alerts.
        is_edited = flows[:, 1] >= rows.new_zeros(len(rows)).scatter_reduce_(0, owner, flows[:, 1], "amax")[owner]
        points = moves.to(rows).expand(len(rows), -1, -1)[owner] * is_edited[:, None, None]
        return window_features(single.columns_after(flows[:, 2:], points), Windows(owner, rows[:, -FIXED:]))

    def bounds(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        far = torch.full_like(self.schema.features(rows), torch.inf)
        return -far, far

    def splits(self, rows: Tensor) -> dict[int, Tensor]:
        return {}
