"""Flow files and DataFrames of any known format, as one table with canonical column names."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows import parsing
from aegislib.flows.batch import Batch
from aegislib.flows.containers import errors_named
from aegislib.flows.formats import ENDS, IDENTIFIERS, LABELS, Dialect, Layout, columns_of, measured, spelling
from aegislib.flows.meters import METERS, Meter
from aegislib.flows.sources import Flows, opened
from aegislib.flows.table import Raw, Skipped, Table, Wanted
from aegislib.memory import free_memory

MAX_ROWS = 50_000_000
WRITTEN = "\0"  # among the columns to keep, it adds them all as they were written, with this before their names
FEWEST_MIRRORED = 4  # rows that are each other's other direction, which show records to be one-way
# The two files of the CTU-13 sample number their protocols alphabetically (docs/datasets.md gives the evidence).
# Each is known by the SHA-256 of its first row.
PROTOCOL_CODES = {
    "4ce3100d6ecc2f4745ec5bdd3ec75f4c930379cb040f899271eaebc532228861": {0: 1, 1: 6, 2: 17},
    "06b754e5c38fdb4f1c2c7f8d0b6bbd8395d015eafffc9bb3be94afdf9eaa5f5a": {1: 1, 3: 6, 4: 17},
}


type Names = tuple[str, ...] | None


class Plan(NamedTuple):
    """What to read of a table: the canonical `names`, of which some are `measures`."""

    names: list[str]
    measures: list[str]
    wanted: Wanted
    written: bool


def read_measurement(column: pd.Series, name: str, meter: Meter, scale: float, whole_duration: bool) -> np.ndarray:
    """One column that a detector reads, as float64 in our units."""
    if not meter.of_flows:
        return parsing.numbers(column, name)
    if name == "protocol":
        return parsing.protocols(column)
    is_count = name.endswith(("packets", "bytes", "_flags", "length_max", "length_min"))
    numbers = parsing.numbers(column, name, whole=is_count or (name == "duration" and whole_duration))
    return numbers if scale == 1 else np.rint(numbers * scale)


def hides_protocols(meter: Meter, states: pd.Series | None) -> bool:
    """Argus never writes a state as a number. A file that does was label-encoded, its protocols included."""
    if not meter.states_in_words or states is None:
        return False
    written = {state.lower() for state in parsing.labels(states).unique()} - set(parsing.MISSING)
    return bool(written) and all(state.lstrip("-").isdigit() for state in written)


def _decoded(codes: np.ndarray, table: Table) -> np.ndarray:
    """Label-encoded protocols, which are unknown unless we hold the file's codebook."""
    if codebook := PROTOCOL_CODES.get(hashlib.sha256(",".join(table.first_row).encode()).hexdigest()):
        return pd.Series(codes).map(codebook).fillna(parsing.OTHER_PROTOCOL).to_numpy(float)
    return np.full(len(codes), np.nan)


def _canonical(raw: Raw, layout: Layout, table: Table, plan: Plan) -> Batch:
    """Name and convert the columns of `raw`."""
    meter, as_written = layout.meter, not layout.canonical
    columns = {name: raw.columns[layout.fields[name][0]] for name in plan.names}
    if plan.written:
        columns |= {WRITTEN + name: column for name, column in columns.items()}
    if as_written and meter.gives_end and "duration" in columns:
        started, ended = (parsing.times(columns[name]) for name in ("timestamp", "duration"))
        columns["duration"] = (ended - started) / pd.Timedelta("1us")
    for name in plan.measures:
        scale = layout.fields[name][1]
        columns[name] = read_measurement(columns[name], name, meter, scale, as_written and meter.whole_duration)
    columns |= {name: parsing.labels(columns[name]) for name in LABELS if name in columns}
    if as_written and meter.first_twice and "fwd_packets" in columns:
        columns["fwd_packets"] = columns["fwd_packets"] - (columns["fwd_packets"] > 1)
    if as_written and "protocol" in columns and hides_protocols(meter, columns.get("state")):
        columns["protocol"] = _decoded(columns["protocol"], table)
    return Batch(columns, raw.index, table.name, meter, table.live)


def _flow_records(raw: Raw, layout: Layout, skipped: Skipped) -> Raw:
    """Without the meter's other records, such as Suricata's alerts."""
    if layout.canonical or not layout.meter.flow_records or layout.meter.flow_records[0] not in layout.fields:
        return raw
    name, pattern = layout.meter.flow_records
    kinds = raw.columns[layout.fields[name][0]]
    if others := [
        kind for kind in kinds.dropna().unique() if not re.fullmatch(pattern, parsing.tidy(str(kind)).lower())
    ]:
        raw = raw[~kinds.isin(others).to_numpy()]
        skipped.add(len(kinds) - len(raw.index), f"{name} {others[0]}")
    return raw


def _require_two_way(flows: pd.DataFrame, meter: Meter) -> None:
    """With a record for each direction, no row has a reply, and the replies are rows of their own."""
    if {*ENDS, "bwd_packets"} <= set(flows) and not (flows["bwd_packets"] > 0).any():
        forth, back = (pd.MultiIndex.from_frame(flows[list(ends)]) for ends in (ENDS, ENDS[2:] + ENDS[:2]))
        if (forth.isin(back) & (forth != back)).sum() >= FEWEST_MIRRORED:
            raise InputError(f"the records are one-way, with each reply in a row of its own: {meter.one_way}")


@lru_cache(maxsize=64)
def _plan(layout: Layout, first_row: tuple[str, ...], keep: Names, read: Names) -> Plan:
    def places(names: Collection[str]) -> list[int]:
        return sorted({place for name, (place, _) in layout.fields.items() if name in names})

    meter, written = layout.meter, WRITTEN in (keep or ())
    keep = None if written else keep
    measures = set(measured(meter, layout.fields) if read is None else read)
    names = {*(layout.fields if keep is None else keep), *measures, "source", *(meter.flow_records or ())[:1]}
    names |= {*["state"] * meter.states_in_words, *["timestamp"] * meter.gives_end, *ENDS * bool(meter.one_way)}
    positions = places(names) or [0]
    # A line with no measurement, destination or label is a note. A row of another table may have any one value.
    telling = places(measures | names & {"dst_ip", "label"}) if meter.of_flows else positions
    numbers = places(measures - {"protocol", *["duration"] * meter.gives_end})
    if keep is None:  # the meter's other columns of numbers
        others = places({column.name for column in columns_of(meter)} - {*IDENTIFIERS, *LABELS, *measures})
        numbers += [place for place in others if re.fullmatch(r"-?\d+(\.\d+)?", "".join(first_row[place:][:1]))]
    present = [name for name in layout.fields if name in names]
    return Plan(
        present, measured(meter, present), Wanted(positions, numbers, telling or positions, meter.footer), written
    )


def converted(convert: Callable[[Any], Any], rows: Raw | Batch, live: bool) -> Iterator[Any]:
    """`convert(rows)`, if there are any. A bad value is refused or, on a pipe, its row is named and left out."""
    while len(rows.index):
        try:
            result = convert(rows)
        except parsing.BadValue as error:
            if not live:
                raise InputError(error.in_rows(rows.index)) from None
            Skipped("stdin").broken(error.in_rows(rows.index))
            rows = rows[np.arange(len(rows.index)) != error.at]
        else:
            yield result
            return


def flow_batches(flows: Flows, dialect: Dialect, keep: Names = None, read: Names = None) -> Iterator[Batch]:
    """Canonical batches in input order, none empty, indexed by data row. Times and identifiers stay as written.

    keep: the columns wanted beside the measured ones. None keeps them all.
    read: the measured columns that are wanted. None reads them all.
    """
    for table, layout in opened(flows, dialect).tables:
        plan, skipped = _plan(layout, table.first_row, keep, read), Skipped(table.name)
        with errors_named(table.name):
            records = (_flow_records(raw, layout, skipped) for raw in table.batches(plan.wanted, skipped))
            convert = partial(_canonical, layout=layout, table=table, plan=plan)
            for number, batch in enumerate(found for raw in records for found in converted(convert, raw, table.live)):
                if number == 0 and layout.meter.one_way:
                    _require_two_way(batch.frame(), layout.meter)
                yield batch
        skipped.report()


def matching_batches(flows: Flows, dialect: Dialect, keep: Names = None, read: Names = None) -> list[pd.DataFrame]:
    """All of `flow_batches`: at least one, from one meter and with the same measured columns."""
    batches: list[pd.DataFrame] = []
    rows, room = 0, free_memory()
    for batch in map(Batch.frame, flow_batches(flows, dialect, keep, read)):
        if not batches:  # joining the batches takes as much again, and working on some of their columns more still
            size = batch.memory_usage().sum() / len(batch) * (2 if keep is None else 3.5)
        batches.append(batch)
        _require_same_meter(batches[0], batch)
        if (rows := rows + len(batch)) > MAX_ROWS:
            raise InputError(f"the input is past the limit of {MAX_ROWS:,} rows: take a sample")
        if rows * size > room:
            raise InputError(
                f"the {room / 1e9:.1f} GB of memory that is free holds about {room / size:,.0f} of these rows, and the "
                "input has more: take a sample"
            )
    if not batches:
        raise InputError("the input has a header but no rows of flows")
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
    keep: Names = None,
    read: Names = None,
    *,
    parse_times: bool = True,
) -> pd.DataFrame:
    """`matching_batches` in one table."""
    table = pd.concat(matching_batches(flows, dialect, keep, read))
    return with_times(table, dialect) if parse_times else table


def gather_batch(flows: Flows, dialect: Dialect, keep: Names, read: Names) -> Iterator[Batch]:
    """`flow_batches` all in one, with its times parsed."""
    table = gather_flows(flows, dialect, keep, read)
    yield Batch(dict(table.items()), table.index, table["source"].iat[0], meter_of(table))


def with_times(flows: pd.DataFrame, dialect: Dialect) -> pd.DataFrame:
    """With its timestamps parsed, if it has any."""
    if "timestamp" not in flows:
        return flows
    with parsing.rows_numbered(flows.index):
        times = parsing.times(flows["timestamp"], dialect.dates, office_hours=meter_of(flows).office_hours)
    return flows.assign(timestamp=times.array)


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
    known = {column.name for column in columns_of(meter)}
    text = {*LABELS, "meter", "source", *IDENTIFIERS} - {"id", "src_port", "dst_port"}
    for name in [name for name in flows if name in known - text and flows[name].dtype.kind == "O"]:
        with suppress(InputError):  # a column of words, which no detector reads
            parsing.numbers(flows[name].iloc[:100], name)
            flows[name] = parsing.numbers(flows[name], name)
    return flows
