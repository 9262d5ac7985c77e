"""Flow formats: what each column means (`columns.tsv`), and which meter wrote a header."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from aegislib.errors import InputError
from aegislib.flows.meters import LAYERS, METERS, Meter
from aegislib.flows.table import NotFlows


class Column(NamedTuple):
    """role: fixed, edited, recomputed or left out. scale: from the file's unit to ours (microseconds, bytes)."""

    name: str
    role: str
    spellings: tuple[str, ...]
    scale: float
    reason: str


IDENTIFIERS = ("id", "flow_id", "timestamp", "src_ip", "src_port", "dst_ip", "dst_port", "protocol")
ENDS = ("src_ip", "src_port", "dst_ip", "dst_port")
LABELS = ("label", "family")
TIME_UNITS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A column name without its letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


@cache
def column_tables() -> dict[str, list[Column]]:
    tables: dict[str, list[Column]] = {}
    with Path(__file__).with_name("columns.tsv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            spellings = tuple(row["spellings"].split("|"))
            column = Column(row["name"], row["role"], spellings, float(row["scale"] or 1), row["reason"])
            tables.setdefault(row["format"], []).append(column)
    return tables


@cache
def columns_of(meter: Meter) -> list[Column]:
    """The meter's table. A mapped table may have any of NetFlow's columns and Argus's totals."""
    tables = column_tables()
    totals = [column for column in tables["argus"] if column.name in ("packets", "bytes")]
    table = (tables | {"mapped": [*tables["cicflowmeter"][:2], *tables["netflow"], *totals]}).get(meter.format, [])

    def as_written(column: Column) -> Column:
        if column.name in meter.unread:
            return column._replace(role="left out", reason="this meter's other columns are read in its place")
        return column._replace(scale=meter.duration_unit or column.scale) if column.name == "duration" else column

    return list(map(as_written, table))


def measured(meter: Meter, present: Iterable[str]) -> list[str]:
    """Of the canonical columns `present`, those that a detector reads. The recomputed ones follow from these."""
    present = dict.fromkeys(present)
    if not meter.of_flows:
        return [name for name in present if name not in (*IDENTIFIERS, *LABELS, "meter", "source")]
    return [c.name for c in columns_of(meter) if c.role in ("fixed", "edited") and c.name in present]


def spelling(meter: Meter, name: str) -> str:
    """A canonical column as its meter writes it, for messages."""
    known = column_tables().get(meter.format, [])
    return next((f"{c.spellings[0]!r} ({name})" for c in known if c.name == name), repr(name))


@dataclass(frozen=True, eq=False)
class Layout:
    """A header understood. fields: canonical name -> (position, scale). Unknown columns keep their own names."""

    meter: Meter
    fields: dict[str, tuple[int, float]]
    canonical: bool


@dataclass(frozen=True)
class Dialect:
    """What a user may say about their files where the header does not.

    format: a meter's name, or "table" for numbers that are not flows. None tells it from the header.
    columns: (canonical name, the file's name) pairs; a time ends in its unit, and `counts` names the layer.
    label: the label column, if it is not called Label. dates: "day-first" or "month-first".
    """

    format: str | None = None
    columns: tuple[tuple[str, str], ...] = ()
    label: str | None = None
    dates: str | None = None

    @classmethod
    def of(
        cls, format: str | None, columns: Mapping[str, str] | str | None, label: str | None, dates: str | None
    ) -> Dialect:
        if format is not None and format not in METERS:
            raise InputError(f"unknown format {format!r}: choose from {', '.join(METERS)}")
        if isinstance(columns, str):
            pairs = (pair.partition("=") for pair in columns.split(",") if pair.strip())
            columns = {name.strip(): theirs.strip() for name, _, theirs in pairs}
        return cls(format, tuple((columns or {}).items()), label, dates)

    def known_keys(self) -> set[str]:
        """The names by which a header line is told from a title."""
        own = [self.label or "label", *(theirs.partition(":")[0] for _, theirs in self.columns)]
        listed = [c for table in column_tables().values() for c in table]
        return {key(name) for name in (*own, *(name for c in listed for name in (c.name, *c.spellings)))}


def _mapped(dialect: Dialect) -> tuple[Meter, list[Column]]:
    mapping = dict(dialect.columns)
    layer = mapping.pop("counts", None)
    if layer not in LAYERS:
        raise InputError("the column mapping must say what the byte columns count: counts=payload, ip or frame")
    meter = METERS[f"mapped-{layer}"]
    known = {column.name: column for column in columns_of(meter)}
    columns = []
    for name, theirs in mapping.items():
        if name not in known:
            raise InputError(f"the column mapping names {name!r}: choose from {', '.join(known)}")
        scale = 1.0
        if name == "duration":
            theirs, _, unit = theirs.rpartition(":")
            if unit not in TIME_UNITS:
                raise InputError("the mapping must give the duration's unit, as duration=COLUMN:s (ms, us or ns)")
            scale = TIME_UNITS[unit]
        columns.append(known[name]._replace(spellings=(theirs,), scale=scale))
    return meter, columns


def _match(header: tuple[str, ...], columns: list[Column]) -> dict[str, tuple[int, float]]:
    # An exact spelling outranks a loose one: the CTU-13 sample has both `Dur` and a derived `Dur_`.
    fields = {}
    for column in columns:
        for fold in (lambda name: name.strip().casefold(), key):
            wanted = {fold(name) for name in column.spellings}
            if places := [place for place, name in enumerate(header) if fold(name) in wanted]:
                if len(places) > 1 and (column.role in ("fixed", "edited") or column.name == "label"):
                    raise InputError(f"the column {header[places[0]].strip()!r} appears twice: keep one")
                fields[column.name] = (places[0], column.scale)
                break
    return fields


def _evidence(keys: set[str], columns: list[Column]) -> int:
    """How many of these columns' measurements a header has. With fewer than two, it is another kind of file."""
    return sum(column.role == "edited" and not keys.isdisjoint(map(key, column.spellings)) for column in columns)


def _recognised(header: tuple[str, ...]) -> Meter:
    keys, tables = {key(name) for name in header}, column_tables()
    format = max(tables, key=lambda name: _evidence(keys, tables[name]))
    if _evidence(keys, tables[format]) < 2:
        shown = ", ".join(repr(name.strip()[:30]) for name in header[:4])
        if {"firstseen", "packets", "bytes"} <= keys:  # nfdump's default since version 1.7.5
            raise InputError(f"the records are one-way: {METERS['nfdump'].one_way}")
        raise NotFlows(
            f"the header ({shown}, ...) is of no known flow format: keep the meter's own header (on a pipe, use "
            "`tail -n +1`), or tune with --columns to map the columns, or with --format table if they are not flows"
        )

    # Of meters that share their column names, the first whose own marks are there, and the columns that it needs.
    def fit(meter: Meter) -> tuple[bool, bool]:
        marked = any(keys.issuperset(map(key, names)) for names in meter.marks)
        complete = _match(header, columns_of(meter)).keys() >= set(meter.needs[0])
        return marked, complete or meter.marks != ((),)

    return max((meter for meter in METERS.values() if meter.format == format), key=fit)


def lacking(meter: Meter, names: list[str]) -> str:
    """What to say of a file that lacks these canonical columns."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    listed = ", ".join(spelling(meter, name) for name in names[:3])
    return f"lacks a column that the detector needs: {listed}{more}{meter.all_columns and ': '}{meter.all_columns}"


@lru_cache(maxsize=64)
def layout_of(header: tuple[str, ...], dialect: Dialect, written_by: str | None = None) -> Layout:
    """Match a header to its meter's table. `written_by` names the meter of a table that is already canonical."""
    if written_by is not None:
        meter = METERS[written_by]
        columns = [column._replace(spellings=(column.name,), scale=1.0) for column in columns_of(meter)]
    elif dialect.columns:
        meter, columns = _mapped(dialect)
    else:
        meter = METERS[dialect.format] if dialect.format else _recognised(header)
        columns = columns_of(meter)
    if dialect.label or all(column.name != "label" for column in columns):
        label = Column("label", "left out", (dialect.label or "label",), 1.0, "the label")
        columns = [label, *(column for column in columns if column.name != "label")]
    if not meter.of_flows:
        columns += [Column(name, "left out", (name,), 1.0, "") for name in IDENTIFIERS if name != "protocol"]

    fields = _match(header, columns)
    if written_by is None and meter.of_flows:
        problem = InputError if _evidence({key(name) for name in header}, columns) >= 2 else NotFlows
        for column in columns if dialect.columns else []:
            if column.name not in fields and column.role != "left out":
                raise problem(f"the mapping names the column {column.spellings[0]!r}, which the file lacks")
        if absent := [name for name in ("duration", *["timestamp"] * meter.gives_end) if name not in fields]:
            raise problem(f"the table {lacking(meter, absent)}")
    used = {place for place, _ in fields.values()}
    reserved = {column.name for column in columns_of(meter)} | {"label"}
    for place, name in enumerate(name.strip() for name in header):
        is_index = not name or re.fullmatch(r"(?i)unnamed: \d+|index|__index_level_\d+__", name)
        if place not in used and not is_index and name not in reserved:
            fields.setdefault(name, (place, 1.0))
    return Layout(meter, dict(sorted(fields.items(), key=lambda field: field[1][0])), written_by is not None)
