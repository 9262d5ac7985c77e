"""Counts of flow starts around each flow, from the lines that the log has held so far (docs/context.md).

Time is cut into windows, several times over with staggered edges. A flow's count is the largest over the windows that
hold its start, of the flows up to its own line that started in that window too. So a line that is logged late still
counts where it began, no count depends on a later line, and more flows can only raise one.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from aegislib.errors import InputError
from aegislib.flows import parsing
from aegislib.flows.context import Follower
from aegislib.flows.features import Columns, derived_features
from aegislib.flows.meters import Meter
from aegislib.flows.tally import Tally

NEEDED = {"timestamp": "a start time", "src_ip": "a source address", "dst_ip": "a destination address"}
READS = (*NEEDED, "dst_port")
# Each count: the columns that its flows share, the one whose distinct values it counts if any, and how to say it.
KINDS = {
    "service_flows": (("src_ip", "dst_ip", "dst_port", "protocol"), None, "flows from this source to this service"),
    "source_flows": (("src_ip",), None, "flows from this source"),
    "hosts_tried": (("src_ip",), "dst_ip", "hosts tried by this source"),
    "hosts_on_port": (("src_ip", "dst_port", "protocol"), "dst_ip", "hosts tried on this port by this source"),
    "ports_tried": (("src_ip",), "dst_port", "ports tried by this source"),
    "sources_here": (("dst_ip",), "src_ip", "sources at this destination"),
}
WINDOWS = (300, 60, 10)  # seconds
FEWEST_WINDOWS = 15  # that the flows must fill: with fewer, counts would mostly tell how far a capture has run
STAGGERS = 2
REMEMBERED = 250_000  # a count is kept until at least this many flows have come without it


@dataclass(frozen=True)
class Counts:
    """seconds: the length of a window. With 0, each flow is seen alone."""

    seconds: int = 0
    kind: ClassVar[str] = "counts"
    streams: ClassVar[bool] = True

    @property
    def reads(self) -> tuple[str, ...]:
        return READS if self.seconds else ()

    @property
    def counts(self) -> tuple[str, ...]:
        return tuple(KINDS) if self.seconds else ()

    def names(self, measured: tuple[str, ...]) -> tuple[str, ...]:
        return (*measured, *self.counts)

    def features(self, flow: Columns, meter: Meter) -> Columns:
        return derived_features(flow, meter) if meter.of_flows else flow

    def follower(self, dates: str | None) -> Follower:
        return _Counter(self.seconds, dates)

    def stored(self) -> dict[str, Any]:
        return {"seconds": self.seconds}


def _require_columns(flows: pd.DataFrame) -> None:
    if absent := [name for name in READS if name not in flows]:
        raise InputError(
            f"the input has no {absent[0]} column, and counting flows needs each "
            "one's start time, both addresses and destination port"
        )


def share_out_of_order(flows: pd.DataFrame, seconds: int) -> float:
    """Of the lines, those that are over two windows behind an earlier one of their file, by start and by end alike."""
    started = (flows["timestamp"] - flows["timestamp"].min()).dt.total_seconds()
    times = (started, started + flows["duration"].clip(0, 1e12).fillna(0) / 1e6)
    behind = [each.groupby(flows["source"].array).cummax().to_numpy() - each.to_numpy() > 2 * seconds for each in times]
    return float(np.mean(behind[0] & behind[1]))


def counts_for(flows: pd.DataFrame) -> Counts:
    """Over the longest of WINDOWS that is far shorter than the log. Times must be parsed."""
    _require_columns(flows)
    with parsing.rows_numbered(flows.index):
        _refuse_blanks(flows["timestamp"].isna().to_numpy(), "timestamp")
    seconds = pd.unique(flows["timestamp"].to_numpy("M8[s]").view(np.int64))
    for window in WINDOWS:
        if len(pd.unique(seconds // window)) >= FEWEST_WINDOWS:
            return Counts(window)
    raise InputError(
        f"counting flows needs a log of at least {FEWEST_WINDOWS * WINDOWS[-1]} seconds, and this is shorter"
    )


def _mixed(values: np.ndarray) -> np.ndarray:
    """Multiplying by an odd number carries low bits up, and the shifts carry high bits down. No two values meet."""
    values = (values ^ (values >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ (values >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def _hashes(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each value, and which are blank. A number has the same one as text, as an integer and as a float."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    if distinct.dtype.kind in "iuf":
        numbers = distinct.to_numpy(float, na_value=np.nan)
        return _mixed(np.nan_to_num(numbers, nan=-1).view(np.uint64))[codes], np.isnan(numbers)[codes]
    text = distinct.astype("str").fillna("").str.strip().str.lower()
    blank, is_number = text.isin(parsing.MISSING), text.str.fullmatch(r"[0-9]+(\.0*)?")
    hashes = np.full(len(text), -1.0).view(np.uint64)
    hashes[is_number] = parsing.numbers(pd.Series(text[is_number]), "").view(np.uint64)
    hashes[~is_number & ~blank] = pd.util.hash_array(text[~is_number & ~blank].to_numpy(object), categorize=False)
    return _mixed(hashes)[codes], blank[codes]


def _refuse_blanks(blank: np.ndarray, name: str) -> None:
    if blank.any():
        raise parsing.BadValue(
            int(blank.argmax()), f"which lacks {NEEDED[name]}: counting flows needs one on every row"
        )


class _Counter:
    def __init__(self, seconds: int, dates: str | None) -> None:
        self._seconds, self._dates, self._seen, self._latest = seconds, dates, 0, 0
        self._tallies: dict[tuple[Any, ...], Tally] = defaultdict(Tally)

    def __call__(self, flows: pd.DataFrame, measured: Columns) -> Columns:
        _require_columns(flows)
        started = parsing.start_times(flows["timestamp"], self._dates)
        _refuse_blanks(np.isnat(started), "timestamp")
        columns = {"second": self._dated(started.astype("M8[s]").view(np.int64), str(flows["timestamp"].iat[0]))}
        for name in ("src_ip", "dst_ip", "dst_port"):
            columns[name], blank = _hashes(flows[name])
            _refuse_blanks(blank & (name in NEEDED), name)
        columns["protocol"] = measured.get("protocol", torch.zeros(len(flows))).long().numpy().view(np.uint64)

        # The tallies age at fixed lines of the log, so that it does not matter where its batches end.
        cuts = [0, *range(REMEMBERED - self._seen % REMEMBERED, len(flows), REMEMBERED), len(flows)]
        parts = [self._add({name: each[a:b] for name, each in columns.items()}) for a, b in pairwise(cuts)]
        return dict(zip(KINDS, torch.from_numpy(np.concatenate(parts, 1)), strict=True))

    def _dated(self, seconds: np.ndarray, first: str) -> np.ndarray:
        """Times of day that have no date go on from the last batch's."""
        if self._seen and re.fullmatch(parsing.TIME_OF_DAY, first.strip()):
            seconds = seconds + round((self._latest - seconds[0]) / parsing.DAY) * parsing.DAY
        self._latest = seconds[-1]
        return seconds

    def _add(self, columns: dict[str, np.ndarray]) -> np.ndarray:
        """(counts, n)."""
        counts = np.zeros((len(KINDS), len(columns["second"])))
        shifts = (self._seconds * stagger // STAGGERS for stagger in range(STAGGERS))
        windows = [((columns["second"] + shift) // self._seconds).view(np.uint64) for shift in shifts]
        for row, (kind, (shared, varied, _)) in zip(counts, KINDS.items(), strict=True):
            group = reduce(lambda key, name: _mixed(key ^ columns[name]), shared, np.ones(1, np.uint64))
            for stagger, window in enumerate(windows):
                keys = _mixed(group ^ window)
                is_new = (
                    self._tallies[kind, stagger, varied].add(_mixed(keys ^ columns[varied])) == 1 if varied else None
                )
                np.maximum(row, self._tallies[kind, stagger].add(keys, is_new), out=row)
        self._seen += counts.shape[-1]
        if self._seen % REMEMBERED == 0:
            for tally in self._tallies.values():
                tally.age()
        return counts
