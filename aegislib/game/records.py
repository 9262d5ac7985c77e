"""What the emulator replays: labelled records, which are single flows or one-second windows of them."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.flows.dataset import Dataset, dataset_of
from aegislib.flows.labels import BENIGN, families, require_ignored
from aegislib.flows.schema import Schema, schema_of
from aegislib.flows.splits import TEST, TRAIN, VALIDATION
from aegislib.flows.windows import HostSeconds, Windows, group_windows, window_features
from aegislib.threats.budget import Budget
from aegislib.threats.edits import Edits
from aegislib.threats.window_edits import WindowEdits

SHARES = (0.6, 0.2)  # the paper's split
RED_BUDGET = Budget(reshape=1)  # red's controls only add to a flow


@dataclass(frozen=True)
class Records:
    """windows: how the flows make up records, or None if each flow is one.

    patterns: the `benign` and `ignore` that their labels were read with.
    """

    threat: Edits
    flows: Dataset
    windows: Windows | None = None
    patterns: tuple[str | None, str | None] = (None, None)

    @classmethod
    def of(cls, flows: Dataset, windows: Windows | None = None) -> Records:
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

    @property
    def positions(self) -> np.ndarray:
        """Where their flows are in the DataFrame that was replayed, for its `iloc`."""
        return np.sort(self.flows.about["row"])

    @cached_property
    def always_alerts(self) -> np.ndarray:
        """A flow that lacks a measurement alerts whatever its score. Its window does not."""
        return self.leaders().about["damaged"].to_numpy() & (self.windows is None)

    @property
    def schema(self) -> Schema:
        """That of a policy on such records."""
        return self.threat.schema if self.windows is None else replace(self.threat.schema, context=HostSeconds())

    @property
    def layout(self) -> int:
        """A checksum of their meter and features. A detector reads only records of the layout that it learnt from."""
        schema = self.schema
        return zlib.crc32(",".join([schema.meter.name, *schema.feature_names]).encode())

    @property
    def attacks(self) -> Records:
        return self[np.flatnonzero(self.family != BENIGN)]

    @property
    def benign(self) -> Records:
        return self[np.flatnonzero(self.family == BENIGN)]

    def distinct(self) -> tuple[Records, np.ndarray]:
        """As `Dataset.distinct`. Windows are all taken to differ."""
        if self.windows is not None:
            return self, np.arange(len(self.family))
        flows, place = self.flows.distinct()
        return replace(self, flows=flows), place

    def under(self, budget: Budget) -> tuple[Edits, Tensor]:
        """The threat model of a policy on such records, and these records as its rows."""
        schema, clock = self.schema, self.threat.clock
        if self.windows is None:
            return Edits(schema, budget, clock), self.flows.rows
        features, threat = self.features().double(), WindowEdits(schema, budget, clock)
        rows = torch.cat([torch.arange(len(features))[:, None], features], 1)
        return threat.among(self.flows.rows, rows[self.windows.owner], torch.tensor(self.flows.is_attack)), rows

    def __getitem__(self, chosen: np.ndarray) -> Records:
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


def layout_of(*parts: Records) -> int:
    """The layout that they share."""
    if not all(isinstance(part, Records) for part in parts):
        raise InputError("records must be parts of a replay, as `Replay.of(...).split(seed)` returns")
    if len(layouts := {part.layout for part in parts}) > 1:
        raise InputError("the records have different meters or features: take them all from one replay")
    return layouts.pop()


@dataclass(frozen=True)
class Replay:
    """A dataset's records as they arrive, repeats included, ready to be split for any seed."""

    records: Records

    @classmethod
    def of(
        cls,
        flows: pd.DataFrame,
        *,
        windows: bool,
        benign: str | None = None,
        ignore: str | None = None,
        attack_names: pd.Series | None = None,
    ) -> Replay:
        """Windows need a complete capture.

        benign, ignore: patterns of labels, as in `tune`.
        attack_names: for each flow, the family to give it if it is an attack.
        """
        if not isinstance(flows, pd.DataFrame) or flows.empty:
            raise InputError("flows must be a DataFrame of labelled flows, as `read_flows` returns")
        family = families(flows, benign, ignore)
        if ignore:
            require_ignored(flows, ignore)
        if attack_names is not None:
            family = family.mask(family.notna() & (family != BENIGN), attack_names)
        data, _ = dataset_of(flows.reset_index(drop=True), family, schema_of(flows))
        records = Records.of(data, group_windows(flows.iloc[data.about["row"]]) if windows else None)
        return cls(replace(records, patterns=(benign, ignore)))

    def split(self, seed: int) -> tuple[Records, ...]:
        parts = self.records.leaders().parts(seed, SHARES)
        return tuple(self.records[np.flatnonzero(parts == part)] for part in (TRAIN, VALIDATION, TEST))
