"""What every reader of a file gives: a header, and batches of the columns that are asked for."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from aegislib.errors import InputError

BATCH_ROWS = 65_536
log = logging.getLogger("aegislib")


class NotFlows(InputError):
    """A file is no table of flows. In a folder or an archive, it is named and passed over."""


@dataclass
class Skipped:
    """The lines of one table that are not flows: how many, and the first of them."""

    source: str = ""
    count: int = 0
    first: str = ""

    def add(self, count: int, first: str) -> None:
        self.count, self.first = self.count + count, self.first if self.count else first

    def broken(self, problem: str) -> None:
        """A line that may have been a flow is named at once."""
        log.warning(f"{self.source}: skipped {problem}")

    def report(self) -> None:
        if self.count:
            lines = f"{self.count:,} lines that are not flows" if self.count > 1 else "1 line that is not a flow"
            log.warning(f"{self.source or 'the input'}: skipped {lines}, starting with {self.first[:60]!r}")


@dataclass(frozen=True)
class Wanted:
    """Columns, by their positions in the header.

    numbers: those of them that should hold numbers. telling: a line with nothing in any of these is not a flow.
    footer: a regular expression for the lines that the meter writes below its rows.
    """

    positions: list[int]
    numbers: list[int]
    telling: list[int]
    footer: str


@dataclass(frozen=True)
class Raw:
    """Some rows as written. columns: by position. index: their data rows, from 1."""

    columns: dict[int, pd.Series]
    index: pd.Index

    def __getitem__(self, kept: np.ndarray) -> Raw:
        return Raw({place: column[kept] for place, column in self.columns.items()}, self.index[kept])


@dataclass(frozen=True)
class Table:
    """`batches(wanted, skipped)` yields those columns.

    first_row: its first values, as far as they are known. live: it is a pipe.
    """

    name: str
    header: tuple[str, ...]
    batches: Callable[[Wanted, Skipped], Iterator[Raw]]
    first_row: tuple[str, ...]
    live: bool = False


def numbered(batches: Iterable[pa.Table | pa.RecordBatch], positions: list[int]) -> Iterator[Raw]:
    seen = 0
    for batch in batches:
        frame = batch.replace_schema_metadata(None).to_pandas(split_blocks=True, use_threads=False)
        columns = {place: column for place, (_, column) in zip(positions, frame.items(), strict=True)}
        yield Raw(columns, pd.RangeIndex(seen + 1, seen + 1 + len(frame)))
        seen += len(frame)
