"""From a table of flows to the tensors that detectors train on: repaired, without duplicates, and split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.attacks.features import NO_PROTOCOL
from aegislib.attacks.threats import Schema
from aegislib.data.flows import Flows, matching_batches, meter_of
from aegislib.data.formats import COUNTS, IDENTIFIERS, TOTALS, Dialect, Meter, columns_of, measured, spelling
from aegislib.data.labels import BENIGN
from aegislib.data.splits import TEST, TRAIN, VALIDATION, distinct_in_order, split
from aegislib.errors import InputError

LARGEST = 1e15  # stands in for infinity; whole numbers up to it are exact in float64
ROWS_AT_ONCE = 16_384


def require(meter: Meter, needed: Iterable[str], present: Iterable[str], source: str = "the input") -> None:
    if missing := [spelling(meter, name) for name in needed if name not in present]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise InputError(f"{source} lacks a column that the detector needs: {', '.join(missing[:3])}{more}")


def schema_of(flows: pd.DataFrame) -> Schema:
    """The measured columns of `flows`. Those that edits are worked out from must all be there."""
    meter = meter_of(flows)
    columns = measured(meter, flows.columns)
    if meter.format == "mapped":
        require(meter, TOTALS if {"packets", "bytes"} & set(columns) else COUNTS, columns)
    elif meter.format != "table":
        needed = (c.name for c in columns_of(meter) if c.role == "edited" or c.name in ("bwd_bytes", "bwd_length_max"))
        require(meter, needed, columns)
    elif not columns:
        raise InputError("the table has no column of numbers")
    return Schema(meter, tuple(columns))


def repaired_rows(flows: pd.DataFrame, schema: Schema) -> tuple[Tensor, np.ndarray]:
    """The measured columns as a tensor (n, columns), and which rows had to be repaired.

    A missing value becomes 0 and an infinite one 1e15. In flows a negative one becomes 0 too, and a missing
    protocol means "may be TCP".
    """
    raw = np.stack([flows[name].to_numpy(float) for name in schema.columns])
    is_table = schema.meter.format == "table"
    rows = np.where(np.isnan(raw), 0, raw).clip(-LARGEST if is_table else 0, LARGEST) + 0.0  # no negative zero
    changed = rows != raw
    if "protocol" in schema.columns and not is_table:
        at = schema.columns.index("protocol")
        rows[at], changed[at] = np.where(changed[at], NO_PROTOCOL, rows[at]), False
    return torch.from_numpy(rows.T), changed.any(0)


def scored(score: Callable[[Tensor], Tensor], schema: Schema, rows: Tensor) -> Tensor:
    """`score` of each row's features, which are never all held at once."""
    return torch.cat([score(schema.features(part)) for part in rows.split(ROWS_AT_ONCE)])


def flow_features(flows: Flows) -> pd.DataFrame:
    """The features that detectors see, a row per flow. Fit your own models on these to pass them to `tune`."""
    batches = matching_batches(flows, Dialect(), keep=())
    schema, sizes = schema_of(batches[0]), [len(batch) for batch in batches]
    features = torch.empty(len(schema.feature_names), sum(sizes), dtype=torch.float32).T
    for part, batch in zip(features.split(sizes), batches, strict=True):
        part.copy_(schema.features(repaired_rows(batch, schema)[0]))
    index = flows.index if isinstance(flows, pd.DataFrame) else None
    return pd.DataFrame(features.numpy(), index, schema.feature_names, copy=False)


@dataclass(frozen=True)
class Labelled:
    """rows: (n, columns). about: each row's `family`, `source`, `row` number, identifiers and `weight`."""

    rows: Tensor
    about: pd.DataFrame

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Labelled":
        return Labelled(self.rows[torch.tensor(chosen)], self.about.iloc[chosen].reset_index(drop=True))

    @property
    def is_attack(self) -> np.ndarray:
        return (self.about["family"] != BENIGN).to_numpy()

    @property
    def attacks(self) -> "Labelled":
        return self[self.is_attack]

    @property
    def benign(self) -> "Labelled":
        return self[~self.is_attack]

    def spare_benign(self, one_in: int) -> np.ndarray:
        """(n,), True on benign rows spread evenly through time, to keep back from training."""
        return ~self.is_attack & ((~self.is_attack).cumsum() % one_in == 1)

    def at_most(self, per_family: int, benign: int, seed: int) -> "Labelled":
        """A random sample within each family, still in time order. `weight` says how many rows each stands for."""
        draws = pd.Series(np.random.default_rng(seed).random(len(self))).groupby(self.about["family"])
        cap = np.where(self.is_attack, per_family, benign)
        weight = self.about["weight"] * np.maximum(1, draws.transform("size") / cap.clip(1))
        return Labelled(self.rows, self.about.assign(weight=weight))[draws.rank().to_numpy() <= cap]

    def thinned(self, attacks: int, benign: int, seed: int) -> "Labelled":
        """At most about `attacks` attack rows. The largest families give way, and small ones stay whole."""
        sizes = np.sort(self.about["family"][self.is_attack].value_counts().to_numpy())
        caps = (attacks - (sizes.cumsum() - sizes)) // np.arange(len(sizes), 0, -1)
        return self.at_most(int(caps.max(initial=1)), benign, seed)


def joined(*parts: Labelled) -> Labelled:
    return Labelled(torch.cat([p.rows for p in parts]), pd.concat([p.about for p in parts], ignore_index=True))


def distinct_rows(flows: pd.DataFrame, family: pd.Series, schema: Schema) -> tuple[Labelled, dict[str, int]]:
    """The labelled rows, each once and in time order, and an account of all the input's rows."""
    rows, repaired = repaired_rows(flows, schema)
    about = flows[[name for name in ("source", *IDENTIFIERS) if name in flows]].assign(family=family.array, weight=1.0)
    labelled = Labelled(rows, about.rename_axis("row").reset_index())[family.notna().to_numpy()]
    times = labelled.about["timestamp"] if has_times(labelled) else None
    distinct = labelled[distinct_in_order(labelled.rows.numpy(), labelled.about["family"], times)]
    account = {
        "read": len(flows),
        "unlabelled_or_ignored": len(flows) - len(labelled),
        "duplicates": len(labelled) - len(distinct),
        "distinct": len(distinct),
        "repaired": int(repaired.sum()),
    }
    return distinct, account


def has_times(data: Labelled) -> bool:
    times = data.about.get("timestamp")
    return times is not None and times.dtype.kind == "M" and bool(times.notna().any())


def split_rows(
    data: Labelled, meter: Meter, seed: int, shares: tuple[float, float] = (0.7, 0.15)
) -> tuple[Labelled, Labelled, Labelled]:
    """Training, validation and test rows, cut within each family and, for Argus, within each capture."""
    groups = data.about.groupby(["family", "source"] if meter.format == "argus" else ["family"]).ngroup()
    parts = split(groups.to_numpy(), chronological=has_times(data), seed=seed, shares=shares)
    return data[parts == TRAIN], data[parts == VALIDATION], data[parts == TEST]
