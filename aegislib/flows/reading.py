"""Flow files and DataFrames of any known format, as one table with canonical column names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows import parsing
from aegislib.flows.formats import (
    IDENTIFIERS,
    LABELS,
    Dialect,
    Layout,
    columns_of,
    layout_of,
    measured,
    spelling,
)
from aegislib.flows.meters import METERS, Meter
from aegislib.flows.tables import BATCH_ROWS, Table, errors_named, open_tables

MAX_ROWS = 50_000_000
# The two files of the CTU-13 sample number their protocols alphabetically (docs/datasets.md gives the evidence).
# Any other code is an unknown protocol, which the attacker may treat as TCP.
PROTOCOL_CODES = {"discretized_scenario_11": {0: 1, 1: 6, 2: 17}, "discretized_scenario_12": {1: 1, 3: 6, 4: 17}}

Flows: TypeAlias = pd.DataFrame | PathLike | Iterable[PathLike]


def frame_layout(frame: pd.DataFrame, dialect: Dialect) -> Layout:
    """The layout of a DataFrame, whether it came from `read_flows` or straight from a meter's file."""
    header = tuple(map(str, frame.columns.tolist()))
    written_by = list(frame["meter"].unique()) if "meter" in header else []
    if len(written_by) > 1:
        raise InputError(f"the rows come from different meters: {' and '.join(map(str, written_by))}")
    return layout_of(header, dialect, written_by[0] if written_by and written_by[0] in METERS else None)


def _table_layout(table: Table, dialect: Dialect) -> Layout:
    if "meter" in table.header:  # saved from `read_flows`
        place = [table.header.index("meter")]
        for first in table.batches(place, place):
            if len(first) and first.iat[0, 0] in METERS:
                return layout_of(table.header, dialect, first.iat[0, 0])
    return layout_of(table.header, dialect)


def read_measurement(column: pd.Series, name: str, meter: Meter, scale: float, whole_duration: bool) -> np.ndarray:
    """One column that a detector reads, as float64 in our units."""
    if not meter.of_flows:
        return parsing.numbers(column, name)
    if name == "protocol":
        return parsing.protocols(column)
    is_count = name.endswith(("packets", "bytes", "_flags", "length_max", "length_min"))
    numbers = parsing.numbers(column, name, whole=is_count or (name == "duration" and whole_duration))
    return numbers if scale == 1 else np.rint(numbers * scale)


def _canonical(raw: pd.DataFrame, layout: Layout, source: str) -> pd.DataFrame:
    """Name and convert the columns of `raw`, which are labelled by their position in the header."""
    meter = layout.meter
    found = {name: (raw[place], scale) for name, (place, scale) in layout.fields.items() if place in raw}
    read = measured(meter, found)
    frame = {name: column for name, (column, _) in found.items()}
    whole = meter.whole_duration and not layout.canonical
    frame |= {name: read_measurement(found[name][0], name, meter, found[name][1], whole) for name in read}
    frame |= {name: parsing.labels(found[name][0]) for name in LABELS if name in found}
    if not layout.canonical and "protocol" in frame and hides_protocols(meter, frame.get("state")):
        codebook = PROTOCOL_CODES.get(source.rpartition("/")[2].partition(".")[0], {})
        frame["protocol"] = pd.Series(frame["protocol"]).map(codebook).to_numpy(float)
    frame.setdefault("source", source)
    return pd.DataFrame(frame | {"meter": meter.name}, raw.index)


def hides_protocols(meter: Meter, states: pd.Series | None) -> bool:
    """Argus never writes a state as a number. A file that does was label-encoded, its protocols included."""
    if not meter.states_in_words or states is None:
        return False
    written = {state.lower() for state in parsing.labels(states).unique()} - set(parsing.MISSING)
    return bool(written) and all(state.lstrip("-").isdigit() for state in written)


def paths_of(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    return [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)


def listed(flows: Flows | None) -> pd.DataFrame | list[PathLike] | None:
    """In a form that can be read twice."""
    return flows if flows is None or isinstance(flows, pd.DataFrame) else paths_of(flows)


def _sources(flows: Flows, dialect: Dialect) -> Iterator[tuple[Table, Layout]]:
    if isinstance(flows, pd.DataFrame):

        def slices(positions: list[int], _: list[int]) -> Iterator[pd.DataFrame]:
            for start in range(0, len(flows), BATCH_ROWS):
                raw = flows.iloc[start : start + BATCH_ROWS].take(positions, axis=1)
                raw.columns, raw.index = pd.Index(positions), pd.RangeIndex(start + 1, start + 1 + len(raw))
                yield raw

        if len(flows):
            yield Table("", (), slices), frame_layout(flows, dialect)
        return
    for table in open_tables(paths_of(flows), dialect.known_keys()):
        with errors_named(table.name):
            layout = _table_layout(table, dialect)
        yield table, layout


def column_names(flows: Flows, dialect: Dialect) -> list[str]:
    """The canonical name of every column in any of the inputs, from their headers alone."""
    return list(dict.fromkeys(name for _, layout in _sources(flows, dialect) for name in layout.fields))


def _places(layout: Layout, names: Collection[str]) -> list[int]:
    return sorted({place for name, (place, _) in layout.fields.items() if name in names})


def flow_batches(
    flows: Flows, dialect: Dialect, keep: Collection[str] | None = None, read: Collection[str] | None = None
) -> Iterator[pd.DataFrame]:
    """Canonical batches in input order, indexed by data row. Times and identifiers stay as written.

    keep: the columns wanted beside the measured ones. None keeps them all.
    read: the measured columns that are wanted. None reads them all.
    """
    for table, layout in _sources(flows, dialect):
        measures = measured(layout.meter, layout.fields) if read is None else read
        wanted = {*(layout.fields if keep is None else keep), *measures, "source"}
        wanted |= {"state"} if layout.meter.states_in_words else set()
        positions = _places(layout, wanted) or [0]
        # A line with no measurement, destination or label is a note. A row of another table may have any one value.
        measurements = _places(layout, {*measures, *wanted & {"dst_ip", "label"}}) if layout.meter.of_flows else []
        with errors_named(table.name):
            for raw in table.batches(positions, measurements or positions):
                yield _canonical(raw, layout, table.name)


def matching_batches(
    flows: Flows, dialect: Dialect, keep: Collection[str] | None = None, read: Collection[str] | None = None
) -> list[pd.DataFrame]:
    """All of `flow_batches`: at least one, none empty, from one meter and with the same measured columns."""
    batches: list[pd.DataFrame] = []
    rows = 0
    for batch in filter(len, flow_batches(flows, dialect, keep, read)):
        if batches:
            _require_same_meter(batches[0], batch)
        batches.append(batch)
        if (rows := rows + len(batch)) > MAX_ROWS:
            raise InputError(f"the input is past the limit of {MAX_ROWS:,} rows: take a sample")
    if not batches:
        raise InputError("the input has a header but no rows")
    return same_kind(batches)


def _require_same_meter(first: pd.DataFrame, other: pd.DataFrame) -> None:
    if meter_of(other) != meter_of(first):
        raise InputError(
            f"{first['source'].iat[0]} comes from the {meter_of(first).name} meter and "
            f"{other['source'].iat[0]} from {meter_of(other).name}; their values are not interchangeable"
        )


def same_kind(batches: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """The batches, if they are from one meter and have the same measured columns. Protocols that some lack go."""
    for batch in batches:
        _require_same_meter(batches[0], batch)
    # A measurement that some file lacks would read as zero there, and give that file's rows away.
    meter = meter_of(batches[0])
    for name in measured(meter, dict.fromkeys(name for batch in batches for name in batch)):
        if lacking := next((batch["source"].iat[0] or "a table" for batch in batches if name not in batch), None):
            if name != "protocol":
                raise InputError(f"{lacking} lacks the column {spelling(meter, name)}, which other files have")
            batches = [batch.drop(columns=name, errors="ignore") for batch in batches]
    return batches


def gather_flows(
    flows: Flows,
    dialect: Dialect,
    keep: Collection[str] | None = None,
    read: Collection[str] | None = None,
    *,
    parse_times: bool = True,
) -> pd.DataFrame:
    """`matching_batches` in one table."""
    table = pd.concat(matching_batches(flows, dialect, keep, read))
    return with_times(table, dialect) if parse_times else table


def with_times(flows: pd.DataFrame, dialect: Dialect) -> pd.DataFrame:
    """With its timestamps parsed, if it has any."""
    if "timestamp" not in flows:
        return flows
    numbered = flows["timestamp"].set_axis(pd.RangeIndex(1, len(flows) + 1))
    times = parsing.times(numbered, dialect.dates, office_hours=meter_of(flows).office_hours)
    return flows.assign(timestamp=times.to_numpy())


def meter_of(flows: pd.DataFrame) -> Meter:
    return METERS[flows["meter"].iat[0]]


def read_flows(
    *paths: PathLike,
    format: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    label: str | None = None,
    dates: str | None = None,
) -> pd.DataFrame:
    """Read flow files, folders or zip archives into one table: a row per flow, in input order.

    Columns get their canonical names (docs/formats.md), durations are in microseconds, and two columns are
    added: `source`, the file's name, and `meter`. Totals, repeats of the header and rows with no measurement are
    not flows. Infinite, missing and negative values are kept as they are.
    """
    flows = gather_flows(paths, Dialect.of(format, columns, label, dates)).reset_index(drop=True)
    meter = meter_of(flows)
    scales = {column.name: column.scale for column in columns_of(meter)}
    text = {*LABELS, "meter", "source", *IDENTIFIERS} - {"id", "src_port", "dst_port"}
    for name in [name for name in flows if name in scales and name not in text and flows[name].dtype == "str"]:
        with suppress(InputError):  # a column of words, which no detector reads
            flows[name] = parsing.numbers(flows[name], name)
    return flows
