"""Labelled flows in time order, repeats included: the one dataset that tuning, evaluation and the game share."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.flows.labels import BENIGN
from aegislib.flows.parsing import rows_numbered
from aegislib.flows.schema import Schema, rows_in_context
from aegislib.flows.splits import SHARES, TEST, TRAIN, VALIDATION, interleaved_folds, split, time_blocks

ABOUT = ("timestamp", "src_ip")  # the identifiers that a dataset keeps
SMALLEST_GROUP = 20


@dataclass(frozen=True)
class Dataset:
    """rows: (n, columns). about: a line for each row, with these columns.

    family: "benign" or an attack family. source, row: where it was read. timestamp, src_ip: if the input has them.
    pattern: a number that rows share if they agree in family and in every measured column.
    weight: how many flows it stands for. damaged: a measurement is unknown, so it alerts whatever its score.
    """

    schema: Schema
    rows: Tensor
    about: pd.DataFrame

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> Dataset:
        """chosen: row numbers, or a boolean for each row."""
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        rows = self.rows.index_select(0, torch.tensor(chosen))
        return Dataset(self.schema, rows, self.about.take(chosen).reset_index(drop=True))

    @cached_property
    def is_attack(self) -> np.ndarray:
        return (self.about["family"] != BENIGN).to_numpy()

    @property
    def attacks(self) -> Dataset:
        return self[self.is_attack]

    @property
    def benign(self) -> Dataset:
        return self[~self.is_attack]

    @property
    def has_times(self) -> bool:
        return "timestamp" in self.about and bool(self.about["timestamp"].notna().any())

    def seconds_covered(self) -> float:
        """The time from each file's first flow to its last, or 0 without times. Where files overlap, it counts once."""
        if not self.has_times:
            return 0.0
        spans = self.about.groupby("source")["timestamp"].agg(["min", "max"]).dropna().sort_values("min")
        reached = spans["max"].cummax()
        overlap = (reached.shift() - spans["min"]).dt.total_seconds().clip(lower=0).sum()
        return float((reached - spans["min"]).dt.total_seconds().sum() - overlap)

    def features(self) -> Tensor:
        return self.schema.features(self.rows)

    def alone(self) -> Dataset:
        """Without its counts, so that more rows are alike."""
        rows = self.rows[:, : len(self.schema.columns)].contiguous()
        return Dataset(
            self.schema.alone, rows, self.about.assign(pattern=pd.factorize(_fingerprints(rows, self.about))[0])
        )

    def groups(self) -> np.ndarray:
        """A number for each family in each file. Where a file has too few of a family to cut, they join others'."""
        family, own = self.about["family"].cat.codes.to_numpy(int), self.about.groupby(["family", "source"]).ngroup()
        return np.where(np.bincount(own)[own] < SMALLEST_GROUP, -1 - family, own)

    def blocks(self) -> np.ndarray:
        """A number for each set of flows that cannot be taken as independent draws.

        They are the flows of one family and file in a stretch of time or, where the times say nothing, identical rows.
        """
        pattern = self.about["pattern"].to_numpy()
        if not self.has_times:
            return pd.factorize(pattern)[0]
        stretch = time_blocks(self.about["timestamp"], self.groups())
        return pd.factorize(np.where(stretch < 0, -1 - pattern, stretch))[0]

    def distinct(self) -> tuple[Dataset, np.ndarray]:
        """The first of each pattern, weighted by its repeats, and the place among those of each of our rows."""
        place = pd.factorize(self.about["pattern"])[0]
        first = self[~self.about["pattern"].duplicated().to_numpy()]
        return replace(first, about=first.about.assign(weight=np.bincount(place, self.about["weight"]))), place

    def sample(self, attacks: int, benign: int, seed: int) -> np.ndarray:
        """Draw at most `benign` benign rows and about `attacks` others. Returns a factor on each row's weight, (n,).

        It is 0 on the rows left out, and keeps each family's total. The largest families give way, and small ones
        stay whole. Within a family heavy rows come first (priority sampling: Duffield, Lund and Thorup 2007).
        """
        weight, family = self.about["weight"], self.about["family"]
        sizes = np.sort(family[self.is_attack].value_counts().to_numpy())
        each = ((attacks - (sizes.cumsum() - sizes)) // np.arange(len(sizes), 0, -1)).max(initial=1)
        priority = weight / (1 - np.random.default_rng(seed).random(len(self)))
        kept = priority.groupby(family).rank(ascending=False) <= np.where(self.is_attack, each, benign)
        estimate = kept * np.maximum(weight, (priority * ~kept).groupby(family).transform("max"))
        scale = weight.groupby(family).transform("sum") / estimate.groupby(family).transform("sum")
        return (estimate * scale / weight).fillna(0).to_numpy()

    def reweighted(self, factor: np.ndarray) -> Dataset:
        """The rows of a `sample`."""
        kept = self[factor > 0]
        return replace(kept, about=kept.about.assign(weight=kept.about["weight"] * factor[factor > 0]))

    def thinned(self, attacks: int, benign: int, seed: int) -> Dataset:
        """A sample of the distinct rows."""
        rows = self.distinct()[0]
        return rows.reweighted(rows.sample(attacks, benign, seed))

    def parts(self, seed: int, shares: tuple[float, float] = SHARES) -> np.ndarray:
        """TRAIN, VALIDATION or TEST for each row. Each family is cut in time within each file, or else at random."""
        return split(self.groups(), chronological=self.has_times, seed=seed, shares=shares)

    def split(self, seed: int) -> tuple[Dataset, ...]:
        parts = self.parts(seed)
        return tuple(self[parts == part] for part in (TRAIN, VALIDATION, TEST))

    def folds(self, count: int, seed: int) -> np.ndarray:
        """A fold for each row. Each family is dealt out in short runs of time within each file, or else at random."""
        return interleaved_folds(self.groups(), count, chronological=self.has_times, seed=seed)


def _fingerprints(rows: Tensor, about: pd.DataFrame) -> np.ndarray:
    hashed = pd.DataFrame(rows.numpy(), copy=False).assign(family=about["family"].array)
    return pd.util.hash_pandas_object(hashed, index=False).to_numpy() ^ about["damaged"].to_numpy()


def joined(*parts: Dataset) -> Dataset:
    """Parts of one dataset, one after another."""
    about = pd.concat([part.about for part in parts], ignore_index=True)
    return Dataset(parts[0].schema, torch.cat([part.rows for part in parts]), about)


def dataset_of(
    flows: pd.DataFrame, family: pd.Series, schema: Schema, **more: np.ndarray
) -> tuple[Dataset, dict[str, int]]:
    """The rows of `flows` that have a family, and an account of all its rows. Times must be parsed, and the
    rows in the order of the log.

    more: other columns for `about`, with a value for each row of `flows`.
    Ties in time go by a hash of the measurements, so without context the order of the input does not matter.
    Rows with no time come first.
    """
    with rows_numbered(flows.index):
        rows, repaired = rows_in_context(flows, schema, schema.context.follower(None))
    about = flows[[name for name in ABOUT if name in flows]].assign(
        family=pd.Categorical(family),
        source=pd.Categorical(flows["source"]),
        row=flows.index,
        weight=1.0,
        damaged=repaired,
        **more,
    )
    fingerprint = _fingerprints(rows, about)
    labelled = np.flatnonzero(family.notna())
    times = [about["timestamp"].to_numpy().view(np.int64)[labelled]] if "timestamp" in about else []
    ties = _fingerprints(rows[:, : len(schema.columns)], about) if schema.counts else fingerprint
    order = labelled[np.lexsort([ties[labelled], *times])]
    pattern, distinct = pd.factorize(fingerprint[order])
    data = Dataset(schema, rows, about)[order]
    account = {
        "read": len(flows),
        "unlabelled_or_ignored": len(flows) - len(pattern),
        "duplicates": len(pattern) - len(distinct),
        "distinct": len(distinct),
        "repaired": int(repaired.sum()),
    }
    return replace(data, about=data.about.assign(pattern=pattern)), account
