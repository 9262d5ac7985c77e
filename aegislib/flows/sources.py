"""Inputs opened once: each table with the meter that wrote it. What is not flows is named and passed over."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pandas as pd

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.containers import Entry, entries, errors_named, pipe_entry
from aegislib.flows.formats import Dialect, Layout, layout_of
from aegislib.flows.lines import Pipe
from aegislib.flows.meters import METERS
from aegislib.flows.table import BATCH_ROWS, NotFlows, Raw, Skipped, Table, Wanted, log


@dataclass(frozen=True)
class Sources:
    """Unless one is a pipe, they can be read any number of times."""

    tables: list[tuple[Table, Layout]]

    @property
    def columns(self) -> list[str]:
        """The canonical name of every column in any of them."""
        return list(dict.fromkeys(name for _, layout in self.tables for name in layout.fields))


type Flows = pd.DataFrame | PathLike | Iterable[PathLike] | Pipe | Sources


def _frame_layout(frame: pd.DataFrame, header: tuple[str, ...], dialect: Dialect) -> Layout:
    """The layout of a DataFrame, whether it came from `read_flows` or straight from a meter's file."""
    written_by = [] if "meter" not in header else frame["meter"].values
    written_by = list(written_by if len(written_by) < 2 else pd.unique(written_by))
    if len(written_by) > 1:
        raise InputError(f"the rows come from different meters: {' and '.join(map(str, written_by))}")
    return layout_of(header, dialect, written_by[0] if written_by and written_by[0] in METERS else None)


def _table_layout(table: Table, dialect: Dialect) -> Layout:
    if "meter" in table.header:  # saved from `read_flows`
        written = table.first_row[table.header.index("meter") :][:1]
        if written and written[0] in METERS:
            return layout_of(table.header, dialect, written[0])
    return layout_of(table.header, dialect)


def _frame_table(frame: pd.DataFrame, header: tuple[str, ...]) -> Table:
    def slices(wanted: Wanted, skipped: Skipped) -> Iterator[Raw]:
        names = frame.columns.tolist()
        for start in range(0, len(frame), BATCH_ROWS):
            part = frame.iloc[start : start + BATCH_ROWS] if len(frame) > BATCH_ROWS else frame
            unique = part.columns.is_unique  # looking a column up by its name is the quicker way
            columns = {place: part[names[place]] if unique else part.iloc[:, place] for place in wanted.positions}
            yield Raw(columns, pd.RangeIndex(start + 1, start + 1 + len(part)))

    return Table("", header, slices, ())


def _of_flows(found: Iterable[Entry], dialect: Dialect) -> list[tuple[Table, Layout]]:
    tables, passed_over, read = [], dict[str, list[tuple[str, NotFlows]]](), set()
    for entry in found:
        try:
            with errors_named(entry.name):
                table = entry.open()
                tables.append((table, _table_layout(table, dialect)))
            read.add(entry.among)
        except NotFlows as error:
            passed_over.setdefault(entry.among, []).append((entry.name, error))
    for holder, files in passed_over.items():
        if not holder or holder not in read:
            raise files[0][1]
    for holder, files in passed_over.items():
        log.warning(f"{holder}: skipped {', '.join(name for name, _ in files)}, where no known flow format was found")
    return tables


def opened(flows: Flows, dialect: Dialect) -> Sources:
    if isinstance(flows, Sources):
        return flows
    if isinstance(flows, pd.DataFrame):
        header = tuple(map(str, flows.columns.tolist()))
        return Sources([(_frame_table(flows, header), _frame_layout(flows, header, dialect))] if len(flows) else [])
    if isinstance(flows, Pipe):
        return Sources(_of_flows([pipe_entry(flows, dialect.known_keys())], dialect))
    paths = [flows] if isinstance(flows, str) or not isinstance(flows, Iterable) else flows
    return Sources(_of_flows(entries(paths, dialect.known_keys()), dialect))
