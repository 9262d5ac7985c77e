"""What the emulator replays: labelled records, which are single flows or one-second windows of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.flows.dataset import Dataset, dataset_of
from aegislib.flows.labels import families
from aegislib.flows.schema import schema_of
from aegislib.flows.splits import TEST, TRAIN, VALIDATION
from aegislib.flows.windows import Windows, group_windows, window_features
from aegislib.threats.budget import Budget
from aegislib.threats.edits import Edits

SHARES = (0.6, 0.2)  # the paper's split
RED_BUDGET = Budget(reshape=1)  # red's controls only add to a flow


@dataclass(frozen=True)
class Records:
    """windows: how the flows make up records, or None if each flow is one."""

    threat: Edits
    flows: Dataset
    windows: Windows | None = None

    @classmethod
    def of(cls, flows: Dataset, windows: Windows | None = None) -> "Records":
        return cls(Edits.around(flows.schema, flows.rows, RED_BUDGET), flows, windows)

    def leaders(self) -> Dataset:
        """A flow for each record, which gives it its family and time: the first attack in it, or else the first."""
        if self.windows is None:
            return self.flows
        order = np.lexsort([~self.flows.is_attack, owner := self.windows.owner.numpy()])
        return self.flows[order[np.diff(owner[order], prepend=-1) > 0]]

    @cached_property
    def family(self) -> np.ndarray:
        return self.leaders().about["family"].to_numpy()

    def __getitem__(self, chosen: np.ndarray) -> "Records":
        """chosen: distinct record numbers."""
        if self.windows is None:
            return replace(self, flows=self.flows[chosen])
        index = torch.tensor(chosen)
        owner = torch.full((len(self.family),), -1).index_copy(0, index, torch.arange(len(index)))[self.windows.owner]
        windows = Windows(owner[owner >= 0], self.windows.fixed[index])
        return replace(self, flows=self.flows[(owner >= 0).numpy()], windows=windows)

    def features(self, moves: list[dict[str, float]] | None = None) -> Tensor:
        """(records, features) unedited, or (records, moves, features) after each move of the attack flows.

        moves: each by its coordinates' names, as `Edits.move` takes them.
        """
        schema, rows = self.flows.schema, self.flows.rows
        if moves is None:
            return self.flows.features() if self.windows is None else window_features(schema.named(rows), self.windows)
        points = (
            torch.tensor([self.threat.move(**move) for move in moves])
            * torch.tensor(self.flows.is_attack)[:, None, None]
        )
        if self.windows is None:
            return self.threat.apply(rows, points)
        return window_features(self.threat.columns_after(rows, points), self.windows)


@dataclass(frozen=True)
class Replay:
    """A dataset's records as they arrive, repeats included, ready to be split for any seed."""

    records: Records

    @classmethod
    def of(cls, flows: pd.DataFrame, *, windows: bool) -> "Replay":
        """Windows need a complete capture."""
        data, _ = dataset_of(flows.reset_index(drop=True), families(flows), schema_of(flows))
        return cls(Records.of(data, group_windows(flows.iloc[data.about["row"]]) if windows else None))

    def split(self, seed: int) -> tuple[Records, ...]:
        parts = self.records.leaders().parts(seed, SHARES)
        return tuple(self.records[np.flatnonzero(parts == part)] for part in (TRAIN, VALIDATION, TEST))
