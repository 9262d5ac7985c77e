"""What the emulator replays: labelled records, which are single flows or one-second windows of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.attacks.edits import Edit, edited
from aegislib.attacks.threats import Edits
from aegislib.data.flows import meter_of
from aegislib.data.labels import BENIGN, families
from aegislib.data.splits import TEST, TRAIN, VALIDATION, distinct_in_order, split
from aegislib.data.windows import Windows, group_windows, window_features
from aegislib.defence.rows import Labelled, distinct_rows, repaired_rows, schema_of

SHARES = (0.6, 0.2)  # the paper's split


@dataclass(frozen=True)
class Records:
    """rows: the flows. family: for each record. windows: how flows make up records, or None if each is one.

    hostile: (flows,), those that an attacker may edit.
    """

    threat: Edits
    rows: Tensor
    family: np.ndarray
    hostile: Tensor
    windows: Windows | None = None

    @classmethod
    def of_flows(cls, data: Labelled, threat: Edits) -> "Records":
        return cls(threat, data.rows, data.about["family"].to_numpy(), torch.tensor(data.is_attack))

    def __getitem__(self, chosen: np.ndarray) -> "Records":
        """chosen: distinct record numbers."""
        index = torch.tensor(chosen)
        if self.windows is None:
            return Records(self.threat, self.rows[index], self.family[chosen], self.hostile[index])
        owner = torch.full((len(self.family),), -1).index_copy(0, index, torch.arange(len(index)))[self.windows.owner]
        windows = Windows(owner[owner >= 0], self.windows.fixed[index])
        return Records(self.threat, self.rows[owner >= 0], self.family[chosen], self.hostile[owner >= 0], windows)

    def features(self, unit: Tensor | None = None) -> Tensor:
        """(records, features) unedited, or (records, edits, features) after the edits `unit` (edits, 8)."""
        schema = self.threat.schema
        if unit is None:
            return (
                schema.features(self.rows)
                if self.windows is None
                else window_features(schema.named(self.rows), self.windows)
            )
        moves = self.threat.decode(self.rows, unit[None]) * self.hostile[:, None, None]
        if self.windows is None:
            return self.threat.apply(self.rows, moves)
        flow = edited(schema.named(self.rows[:, None]), Edit(*moves.unbind(-1)), schema.meter)
        return window_features(flow, self.windows)


@dataclass(frozen=True)
class Replay:
    """A dataset's distinct records, ready to be split for any seed."""

    records: Records
    groups: np.ndarray
    chronological: bool

    @classmethod
    def of(cls, flows: pd.DataFrame, *, windows: bool) -> "Replay":
        """Windows need a complete capture. They are built first, and then counted once each."""
        schema, family = schema_of(flows), families(flows)
        if not windows:
            data, _ = distinct_rows(flows, family, schema)
            records, sources = Records.of_flows(data, Edits(schema)), data.about["source"].to_numpy()
        else:
            flows, family = flows[family.notna().to_numpy()], family.dropna()
            grouped, hostile = group_windows(flows), (family != BENIGN).to_numpy()
            # A window takes the family of its first hostile flow, if it has one.
            by_flow = pd.DataFrame({"family": family.array, "source": flows["source"].array}, grouped.owner.numpy())
            about = by_flow.iloc[(~hostile).argsort(kind="stable")].groupby(level=0).first()
            records = Records(
                Edits(schema),
                repaired_rows(flows, schema)[0],
                about["family"].to_numpy(),
                torch.tensor(hostile),
                grouped,
            )
            times = pd.Series(about.index.to_numpy().astype("datetime64[s]"))
            distinct = distinct_in_order(records.features().numpy(), about["family"], times)
            records, sources = records[distinct], about["source"].to_numpy()[distinct]
        by = {"family": records.family, "source": sources if meter_of(flows).format == "argus" else ""}
        return cls(records, pd.DataFrame(by).groupby(list(by)).ngroup().to_numpy(), "timestamp" in flows)

    def split(self, seed: int) -> tuple[Records, ...]:
        parts = split(self.groups, chronological=self.chronological, seed=seed, shares=SHARES)
        return tuple(self.records[np.flatnonzero(parts == part)] for part in (TRAIN, VALIDATION, TEST))
