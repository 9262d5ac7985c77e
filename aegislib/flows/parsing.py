"""Values as people write them, to numbers, protocols, times and labels."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from aegislib.errors import InputError
from aegislib.files import SPACE

MISSING = ["", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "(empty)", "#div/0!", "#num!"]
PROTOCOLS = {"icmp": 1, "igmp": 2, "tcp": 6, "udp": 17, "gre": 47, "esp": 50, "ipv6-icmp": 58, "ospf": 89, "sctp": 132}
OTHER_PROTOCOL = 255
DAY = 86_400
TIME_OF_DAY = r"([01]?\d|2[0-3])(:[0-5]\d){2}(\.\d+)?"
CICIDS2017_DAYS = ("2017-07-03", "2017-07-08")


class BadValue(InputError):
    """at: its place in the column."""

    def __init__(self, at: int, problem: str) -> None:
        super().__init__(at, problem)
        self.at, self.problem = at, problem

    def __str__(self) -> str:
        return self.in_rows(range(1, self.at + 2))

    def in_rows(self, rows: Any) -> str:
        """rows: the number of each of the column's."""
        return f"data row {rows[self.at]}, {self.problem}"


def _refuse(column: pd.Series, bad: pd.Series | np.ndarray, name: str, problem: str) -> NoReturn:
    at = int(np.argmax(bad))
    raise BadValue(at, f"column {name!r}: {str(column.iloc[at])[:40]!r} {problem}")


@contextmanager
def rows_numbered(rows: pd.Index) -> Iterator[None]:
    """For a block that parses columns of these rows."""
    try:
        yield
    except BadValue as error:
        raise InputError(error.in_rows(rows)) from None


def _cast(column: pd.Series, kind: pa.DataType) -> np.ndarray | None:
    """The values, if they are all written as a program would write them, or are blank."""
    text = pa.array(column.astype("str"))
    with suppress(pa.ArrowInvalid):
        if (blank := pc.is_in(text, pa.array(["", "-"]))).to_numpy(zero_copy_only=False).any():
            text = pc.if_else(blank, None, text)
        text[:10].cast(kind)  # a cast is slow to fail on many values
        return text.cast(kind).to_numpy(zero_copy_only=False)
    return None


def numbers(column: pd.Series, name: str, *, whole: bool = False) -> np.ndarray:
    """Floats, with NaN for an empty value. `whole` says that the column is a count."""
    if (kind := (written := column.values).dtype.kind) in "iufb":
        values, whole = np.asarray(written, float), whole and kind == "f"
    elif (plain := _cast(column, pa.float64())) is not None:
        values = plain
    else:
        values = _typed_numbers(column, name, whole)
    if whole and np.count_nonzero(fraction := np.floor(values) < values):
        _refuse(column, fraction, name, "is not a whole count: give the meter's own values, unscaled and ungrouped")
    return values


def _typed_numbers(column: pd.Series, name: str, whole: bool) -> np.ndarray:
    """Numbers with spaces, thousands separators or decimal commas. The column decides what its comma means."""
    text = (
        column.reset_index(drop=True).astype("str").fillna("").str.replace(f"{SPACE}|['’]", "", regex=True).str.lower()
    )
    text = text.str.replace("−", "-").str.replace("∞", "inf").mask(text.isin(MISSING), "nan")
    by_point = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?")
    by_comma = text.str.fullmatch(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+),\d*(e[-+]?\d+)?")
    point_seen = ((by_point & ~by_comma) | text.str.fullmatch(r"[-+]?(0?\.\d+|\d+\.(\d{1,2}|\d{4,}))")).any()
    comma_seen = ((by_comma & ~by_point) | text.str.fullmatch(r"[-+]?\d{1,3}(\.\d{3}){2,}")).any()
    if by_point.any() and not (point_seen or comma_seen or whole):
        _refuse(column, by_point, name, "could have a decimal comma or a thousands comma: save numbers as 1234.5")
    if comma_seen and not point_seen:
        text = text.str.replace(".", "").str.replace(",", ".")
    else:
        text = text.mask(by_point, text.str.replace(",", ""))
    bad = ~text.str.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)")
    if bad.any():
        _refuse(column, bad, name, "is not a number")
    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _distinct(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's place among the distinct values, and those values as text."""
    codes, distinct = (np.zeros(1, int), column) if len(column) == 1 else pd.factorize(column, use_na_sentinel=False)
    return codes, ["" if pd.isna(value) else str(value).strip() for value in distinct.tolist()]


def tidy(value: str) -> str:
    """The dash in CICIDS2017's "Web Attack" labels comes in four spellings, and 1 may come as 1.0."""
    value = re.sub(r"\x1b\[[\d;]*[mK]", "", value)  # the colours that grep leaves
    value = re.sub(r"\\x96|[\x96\ufffd–]", "-", unicodedata.normalize("NFKC", value).replace("\0", ""))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(value.split()).rstrip("."))


@lru_cache(maxsize=4096)
def _protocol(value: str) -> float:
    name = tidy(value).lower()
    if re.fullmatch(r"\d?[a-z][a-z\d/+._-]*", name) and name not in MISSING and not re.match(r"\de[-+\d]", name):
        return PROTOCOLS.get(name, OTHER_PROTOCOL)
    return numbers(pd.Series([name]), "protocol", whole=True)[0]


def protocols(column: pd.Series) -> np.ndarray:
    """IANA numbers from numbers or names. An unlisted name is 255, and an empty value NaN."""
    if column.dtype.kind in "iuf":
        return numbers(column, "protocol", whole=True)
    codes, distinct = _distinct(column)
    found = np.empty(len(distinct))
    for k, value in enumerate(distinct):
        try:
            found[k] = _protocol(value)
        except BadValue as error:
            raise BadValue(int((codes == k).argmax()), error.problem) from None
    return found[codes]


def labels(column: pd.Series) -> pd.Series:
    codes, distinct = _distinct(column)
    return pd.Series(list(map(tidy, distinct)), dtype="str").take(codes).set_axis(column.index)


def times(column: pd.Series, dates: str | None = None, *, office_hours: bool = False) -> pd.Series:
    """Naive timestamps (UTC, where a zone is given), and NaT for an empty value.

    dates: "day-first" or "month-first". Without it, 03/07/2017 is read the way that every value allows. If both
        do, it is read the way that makes the capture shorter, provided that both put the rows in one order.
    office_hours: if they are the days of CICIDS2017, a time before 8 with no AM or PM is in the afternoon.
    Times of day with no date start on 2 January 1970, and one that is over 12 hours before the last is a day later.
    """
    column = column.reset_index(drop=True)
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).dt.as_unit("us")
    if column.dtype.kind in "iuf":
        return _from_epoch(numbers(column, "timestamp"), column.index)
    if (seconds := _cast(column, pa.float64())) is not None:
        return _from_epoch(seconds, column.index)
    for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (plain := _cast(column, kind)) is not None:
            return pd.Series(plain, column.index)
    text = column.astype("str").str.strip()
    text = text.mask(text.str.lower().isin(MISSING))
    if (is_number := text.dropna().str.fullmatch(r"\d+([.,]\d*)?")).all() or is_number.mean() > 0.5:
        return _from_epoch(numbers(text, "timestamp"), column.index)

    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if text.dropna().str.fullmatch(TIME_OF_DAY).all():
        seconds = pd.to_timedelta(text).dt.total_seconds().dropna()
        seconds[:] = np.unwrap(seconds, period=DAY) + DAY
        return _from_epoch(seconds.reindex(text.index).to_numpy(), text.index)
    text = text.str.replace(r"^(\d{1,2}[-/.]\d{1,2})[-/.](\d\d)( |$)", r"\1/20\2\3", regex=True)
    short = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4}),?"
    is_short = text.str.contains(short.replace("(", "(?:"), na=False)
    orders = {"day-first": r"\3-\2-\1", "month-first": r"\3-\1-\2"}
    if dates is not None and dates not in orders:
        raise InputError(f"dates must be day-first or month-first, not {dates!r}")
    tried = [dates] if dates else list(orders) if is_short.any() else ["day-first"]
    readings = [_year_first(text.str.replace(short, orders[order], regex=True), is_short) for order in tried]
    valid = [reading for reading in readings if (reading.notna() == text.notna()).all()]
    if not valid:
        closest = max(readings, key=lambda reading: reading.count())
        _refuse(column, closest.isna() & text.notna(), "timestamp", "is not a date and time")
    if len(valid) == 2 and (differs := valid[0].rank(method="min").ne(valid[1].rank(method="min")) & is_short).any():
        _refuse(column, differs, "timestamp", "could be day-first or month-first: say which with --dates")
    moments = min(valid, key=lambda reading: reading.max() - reading.min())
    bare = is_short & ~text.str.contains(r"(?i)m$", na=False)
    if office_hours and moments[bare].between(*CICIDS2017_DAYS).all() and moments[bare].dt.hour.between(1, 12).all():
        moments = moments.mask(bare & (moments.dt.hour < 8), moments + pd.Timedelta(hours=12))
    return moments


def is_doubtful_time(text: str, dates: str | None) -> bool:
    """Whether a time has no date, or one such as 03/07/2017 that only other rows could explain."""
    short = re.match(r"(\d{1,2})[-/.](\d{1,2})[-/.]", text)
    either_way = short is not None and short[1] != short[2] and max(map(int, short.groups())) <= 12
    return bool(re.fullmatch(TIME_OF_DAY, text)) or (either_way and dates is None)


def start_times(column: pd.Series, dates: str | None) -> np.ndarray:
    """`times` for a log that comes in batches. Counting needs only that a date is always read the same way, so where
    `dates` does not say, day-first is preferred."""
    with suppress(InputError):
        return times(column, dates or "day-first").to_numpy()
    return times(column, dates or "month-first").to_numpy()


def _from_epoch(values: np.ndarray, index: pd.Index) -> pd.Series:
    """Seconds, milliseconds, microseconds or nanoseconds since 1970, told apart by size."""
    whole = np.rint(values * np.array([1e6, 1e3, 1, 1e-3])[np.searchsorted([1e11, 1e14, 1e17], values)])
    known = np.abs(whole) < 1e17
    return pd.Series(np.where(known, np.where(known, whole, 0).astype("M8[us]"), np.datetime64("NaT", "us")), index)


def _year_first(text: pd.Series, rewritten: pd.Series) -> pd.Series:
    def parse(part: pd.Series, format: str) -> pd.Series:
        return pd.to_datetime(part, format=format, errors="coerce", utc=True).dt.tz_localize(None).dt.as_unit("us")

    half = text.str.contains(r"(?i)[ap]m$", na=False)
    moments = parse(text.str.replace(f"(?i){SPACE}*[ap]m$", "", regex=True), "ISO8601")
    shift = 12 * text.str.contains(r"(?i)pm$", na=False) - 12 * (moments.dt.hour >= 12)
    moments = moments + pd.to_timedelta((shift * half).to_numpy(), unit="h")
    named_month = moments.isna() & ~rewritten & text.str.contains(r"[A-Za-z]{3}", na=False)
    return moments.mask(named_month, parse(text.where(named_month), "mixed")).dt.as_unit("us")
