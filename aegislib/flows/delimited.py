"""Delimited text: CSV as people save it, and Zeek's tab-separated logs."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from aegislib.errors import InputError
from aegislib.flows.formats import key
from aegislib.flows.lines import Parsed, Text, count, parsed_rows, pieces
from aegislib.flows.table import NotFlows, Raw, Skipped, Table, Wanted, log, numbered

MAX_COLUMNS = 2_000
HEAD_LINES = 100
MOST_STRAYS = 20  # stray quotes in one piece of text
BOM = b"\xef\xbb\xbf"
TOTAL = r"^\s*(grand |sub-?)?totals?:?\s*$"  # the first value of a spreadsheet's row of sums
BLANK = ["", "-"]
UNSET = r"-|\(empty\)|\d+"  # what Zeek writes after its counts: no tunnel, and the protocol's number
FIELDS = "#fields\t"
APPENDED = "   "  # IoT-23 appended its labels to Zeek's last field, with spaces in place of tabs

_NUMBER, _ADDRESS = r"[-+.\deE]+", r"[.:\da-f]+"
# Rows that come with no header, by their shape: the raw UNSW-NB15, and Zeek's conn.log as `tail` gives it.
HEADERLESS = {
    rf"{_ADDRESS},[^,]*,{_ADDRESS},[^,]*,[^,]+,[A-Za-z]+(,{_NUMBER}){{7}},[^,]*(,{_NUMBER}){{14}}(,\d{{10}}){{2}}"
    r"(,[^,]*){18},[01]": (
        "srcip,sport,dstip,dsport,proto,state,dur,sbytes,dbytes,sttl,dttl,sloss,dloss,service,Sload,Dload,Spkts,Dpkts,"
        "swin,dwin,stcpb,dtcpb,smeansz,dmeansz,trans_depth,res_bdy_len,Sjit,Djit,Stime,Ltime,Sintpkt,Dintpkt,tcprtt,"
        "synack,ackdat,is_sm_ips_ports,ct_state_ttl,ct_flw_http_mthd,is_ftp_login,ct_ftp_cmd,ct_srv_src,ct_srv_dst,"
        "ct_dst_ltm,ct_src_ltm,ct_src_dport_ltm,ct_dst_sport_ltm,ct_dst_src_ltm,attack_cat,Label"
    ),
    rf"{_NUMBER}\tC\w+(\t{_ADDRESS}\t\d+){{2}}\t\w+\t\S+(\t{_NUMBER}){{3}}\t[A-Z\d]+(\t[TF-]){{2}}\t\d+\t\S+"
    rf"(\t{_NUMBER}){{4}}\t.+": (
        "#fields ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes "
        "conn_state local_orig local_resp missed_bytes history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
    ).replace(" ", "\t"),
}


@dataclass(frozen=True)
class Shape:
    """names: one for each value of a row. above: the lines before the rows, of which `titles` say something.

    first_row: empty if there is none yet.
    zeek: it is Zeek's own layout, which has no quotes. appended: the names of labels that share the last value.
    """

    names: tuple[str, ...]
    separator: str
    above: int
    titles: tuple[str, ...]
    first_row: tuple[str, ...]
    zeek: bool
    appended: tuple[str, ...]


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="backslashreplace", newline="")


def _is_gap(line: str, separator: str) -> bool:
    return not line.strip(f' \t\r\n"{separator}') or line.startswith("#")


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str, list[str]]:
    """The number, separator and names of the first line that has about as many `known` names as any."""
    readings = [
        (number, separator, next(csv.reader([line.removeprefix(FIELDS)], delimiter=separator), []))
        for number, line in enumerate(lines)
        for separator in ",;\t|"
    ]
    counts = [len({key(name) for name in names} & known) for _, _, names in readings]
    likely = [reading for reading, found in zip(readings, counts, strict=True) if found > max(2, max(counts) / 2)]
    ranked = sorted(zip(readings, counts, strict=True), key=lambda each: (-each[1], -len(each[0][2])))
    return likely[0] if likely else ranked[0][0]


def shape_of(head: bytes, known: set[str]) -> Shape:
    lines = list(islice(_lines(head), HEAD_LINES))
    if not any(line.strip() for line in lines):
        raise NotFlows("the file is empty")
    if "\0" in lines[0]:
        raise InputError(
            "not UTF-8 text: save it as CSV in UTF-8. A packed file needs its own ending, such as .gz, and a capture "
            "must be unpacked and end in .pcap"
        )
    # The first line may be the end of one that was cut.
    implied = [
        [names, line] for line in lines[:2] for row, names in HEADERLESS.items() if re.fullmatch(row, line.strip())
    ]
    implied = implied if len({key(name) for name in re.split("[,\t]", lines[0])} & known) < 5 else []
    lines = implied[0] if implied else lines
    number, separator, names = _find_header(lines, known)
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{len(names):,} columns is past the limit of {MAX_COLUMNS:,}")
    zeek = lines[number].startswith(FIELDS)
    rows = [line for line in lines[number + 1 :] if not _is_gap(line, separator)]
    first = next(csv.reader(rows, delimiter=separator), names)
    if implied:  # what follows the usual columns is unknown, and may be a label
        names += ["" if re.fullmatch(UNSET, first[k]) else f"label {k + 1}" for k in range(len(names), len(first))]
    elif not "".join(first[len(names) :] + names[len(first) :]).strip():  # only one ends in a separator
        names = (names + [""] * len(first))[: len(first)]
    last, *appended = names[-1].split(APPENDED) if zeek else names[-1:]
    above, titles = 0 if implied else number + 1, [line for line in lines[:number] if not _is_gap(line, separator)]
    for title in titles:
        if sum(bool(re.search(r"\d", value)) for value in title.split(separator)) > max(2, len(names) / 2):
            raise InputError(f"the row that starts {title[:60]!r} is above the header: put the header first")
    values = tuple(value.strip() for value in first) if rows else ()
    return Shape((*names[:-1], last), separator, above, tuple(titles), values, zeek, tuple(appended))


class _StrayQuote(Exception):
    """line: the one that opens it. rest: the piece without that line."""

    def __init__(self, line: str, rest: bytes) -> None:
        self.line, self.rest = line, rest


def _refuse_swallowed_rows(piece: bytes, shape: Shape) -> None:
    """A stray quote makes one value of all the rows up to the next, and parsers say nothing of it. A value may span
    lines, but not if it holds a whole row's separators."""
    lines = _lines(piece).readlines()
    reader, start = csv.reader(lines, delimiter=shape.separator), 0
    try:
        for row in reader:
            if reader.line_num > start + 1 and any(v.count(shape.separator) >= len(shape.names) - 1 for v in row):
                break
            start = reader.line_num
        else:
            return
    except csv.Error:  # a value past the reader's limit of size
        pass
    raise _StrayQuote(lines[start], "".join(lines[:start] + lines[start + 1 :]).encode())


def _read(piece: bytes, shape: Shape, types: dict[int, pa.DataType]) -> tuple[pa.Table, list[Any]]:
    """The columns of `types`, named by position, and the rows that have too few or too many values."""
    ragged: list[Any] = []

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    quoted = not shape.zeek and b'"' in piece
    rows = pyarrow.csv.read_csv(
        pa.BufferReader(piece),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(len(shape.names)))),
            use_threads=False,
            block_size=len(piece) + 1 if quoted else None,
        ),
        pyarrow.csv.ParseOptions(delimiter=shape.separator, quote_char=quoted and '"', invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(
            include_columns=list(map(str, types)),
            column_types={str(place): kind for place, kind in types.items()},
            null_values=BLANK,
            check_utf8=False,
        ),
    )
    if quoted and (count(piece, b"\n") or count(piece, b"\r")) + (piece[-1] not in b"\r\n") > len(rows) + len(ragged):
        _refuse_swallowed_rows(piece, shape)
    return rows, ragged


def _with_appended(rows: pa.Table, shape: Shape) -> pa.Table:
    last = len(shape.names) - 1
    pattern = APPENDED.join(f"(?P<p{k}>.*?)" for k in range(len(shape.appended) + 1)) + "$"
    parts, rows = pc.extract_regex(rows[str(last)], pattern).flatten(), rows.drop_columns(str(last))
    for place, part in enumerate(parts, last):
        rows = rows.append_column(str(place), part.fill_null(""))
    return rows


def _not_flows(rows: pa.Table, shape: Shape, telling: list[int]) -> pa.ChunkedArray | None:
    """Which rows are totals, notes, gaps or repeats of the header, if any are. One column clears most pieces."""
    header, empty = (*shape.names, *shape.appended), pa.scalar(bool(telling))
    for place in telling:
        column, spelt = rows[str(place)], pa.array([*BLANK, header[place].strip()])
        empty = pc.and_(empty, pc.is_in(column, spelt) if column.type == pa.string() else column.is_null())
        if not pc.any(empty).as_py():
            break
    if not shape.zeek and rows["0"].type == pa.string():
        empty = pc.or_(empty, pc.match_substring_regex(rows["0"], TOTAL, ignore_case=True))
    return empty if telling and pc.any(empty).as_py() else None


def _parse(shape: Shape, wanted: Wanted, piece: bytes) -> Parsed:
    strays: list[tuple[str, str]] = []
    while True:
        try:
            parsed = _parse_rows(shape, wanted, piece)
            return parsed._replace(broken=strays + parsed.broken)
        except _StrayQuote as stray:
            strays.append((stray.line, "opens a quote that swallows the rows after it"))
            piece = stray.rest if len(strays) < MOST_STRAYS else b""
            if not piece.strip():
                raise InputError(f"the row that starts {strays[0][0][:60]!r} {strays[0][1]}") from None


def _parse_rows(shape: Shape, wanted: Wanted, piece: bytes) -> Parsed:
    piece = piece if piece.isascii() else piece.decode(errors="backslashreplace").encode()
    last = len(shape.names) - 1
    texts = dict.fromkeys([0] * (not shape.zeek) + [min(place, last) for place in wanted.positions], pa.string())
    try:
        rows, ragged = _read(piece, shape, texts | dict.fromkeys(wanted.numbers, pa.float64()))
    except pa.ArrowInvalid:  # numbers as people type them, or a row of words
        rows, ragged = _read(piece, shape, texts)
    if shape.appended and max(wanted.positions) >= last:
        rows = _with_appended(rows, shape)
    trimmed = [pc.ascii_trim_whitespace(each) if each.type == pa.string() else each for each in rows.columns]
    rows, notes, broken = pa.table(trimmed, rows.column_names), [], []
    if (dropped := _not_flows(rows, shape, wanted.telling)) is not None:
        lines = (" ".join(map(str, filter(None, row.values()))) for row in rows.filter(dropped).to_pylist())
        rows, notes = rows.filter(pc.invert(dropped)), list(filter(None, lines))
    for row in ragged:
        if shape.zeek and row.text.startswith(FIELDS):
            _require_same_fields(row.text, shape, wanted)
        elif re.fullmatch(wanted.footer, row.text) or (row.text[:1] == "#" and not shape.zeek):
            notes.append(row.text)
        elif not _is_gap(row.text, shape.separator):
            broken.append((row.text, f"has {row.actual_columns} values where the header has {len(shape.names)}"))
    if piece[-1] not in b"\r\n" and last in wanted.numbers and not broken:
        log.warning("the last line has no line end, so its last value may be cut short")
    return Parsed(rows.select(list(map(str, wanted.positions))), notes, broken)


def _require_same_fields(line: str, shape: Shape, wanted: Wanted) -> None:
    """Zeek names its columns again whenever it starts a new log."""
    names = re.split(f"\t|{APPENDED}", line.removeprefix(FIELDS))
    ours = (*shape.names, *shape.appended)
    if len(names) != len(ours) or any(names[place] != ours[place] for place in wanted.positions):
        raise InputError("a later #fields line has other columns than the first: read the logs as separate files")


def _below(texts: Iterator[bytes], lines: int) -> Iterator[bytes]:
    """Without a byte order mark, or the first `lines` lines."""
    for piece in texts:
        start = len(BOM) * piece.startswith(BOM)
        for end in islice(re.finditer(rb"\r\n|\n|\r|\Z", piece), lines):
            start, lines = (end.end(), lines - 1) if end[0] else (len(piece), lines)
        if start < len(piece):
            yield from chain([piece[start:]], texts)


def delimited_table(name: str, text: Text, known: set[str]) -> Table:
    """known: the keys of the names by which the header is told from a title."""
    shape = shape_of(text.head, known)

    def batches(wanted: Wanted, skipped: Skipped) -> Iterator[Raw]:
        skipped.add(len(shape.titles), "".join(shape.titles[:1]).strip())
        texts = _below(pieces(text.blocks(), quoted=not (shape.zeek or text.live)), shape.above)
        rows = parsed_rows(partial(_parse, shape, wanted), texts, skipped, live=text.live)
        return numbered(rows, wanted.positions)

    return Table(name, (*shape.names, *shape.appended), batches, shape.first_row, text.live)
