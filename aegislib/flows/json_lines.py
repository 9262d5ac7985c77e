"""Logs with one JSON object a line, as Zeek and Suricata write them. A nested field is named `flow.start`."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from aegislib.flows.lines import Parsed, Text, parsed_rows, pieces
from aegislib.flows.table import NotFlows, Raw, Skipped, Table, Wanted, numbered

Path = tuple[str, ...]
TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.float64(), float: pa.float64()}

_SOMETIMES = {"duration": 0, "resp_bytes": 0}
_ZEEK = {"proto": "", "id.orig_h": "", "id.resp_h": "", "id.orig_p": 0, "id.resp_p": 0} | _SOMETIMES
_ZEEK |= dict.fromkeys(["orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"], 0)
_FLOW = dict.fromkeys(["pkts_toserver", "pkts_toclient", "bytes_toserver", "bytes_toclient"], 0)
_SURICATA = {"flow_id": 0, "src_ip": "", "src_port": 0, "dest_ip": "", "dest_port": 0, "proto": ""}
# A log's first records may lack fields: Zeek leaves out those that are unset, and a log may mix many kinds of record.
# By a field that every record of such a log has, these are the others to expect.
EXPECTED: dict[str, dict[str, Any]] = {
    "orig_pkts": _SOMETIMES,
    "_path": _ZEEK,
    "event_type": _SURICATA | {"flow": _FLOW | {"start": "", "end": ""}},
}


def is_json(head: bytes) -> bool:
    """Its first line may be the end of one that was cut."""
    return any(line.lstrip(b" \t[").startswith(b"{") for line in head.lstrip(b"\xef\xbb\xbf \r\n").split(b"\n", 2)[:2])


def _record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line, parse_constant=int)  # NaN is not JSON, and `int` refuses it
    except ValueError, RecursionError:
        return None
    return record if isinstance(record, dict) else None


def _leaves(record: dict[str, Any], above: Path = ()) -> Iterator[tuple[Path, pa.DataType]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, name))
        elif type(value) in TYPES:
            yield (*above, name), TYPES[type(value)]


def _fields(types: dict[Path, pa.DataType]) -> list[pa.Field]:
    def type_of(name: str) -> pa.DataType:
        inner = {path[1:]: kind for path, kind in types.items() if path[0] == name}
        return inner[()] if () in inner else pa.struct(_fields(inner))

    return [pa.field(name, type_of(name)) for name in dict.fromkeys(path[0] for path in types)]


def _parse(types: dict[Path, pa.DataType], piece: bytes) -> Parsed:
    def read(data: bytes) -> pa.Table:
        schema = pa.schema(_fields(types))
        rows = pyarrow.json.read_json(
            pa.BufferReader(data or b"\n"),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        columns = [pc.struct_field(rows[path[0]], list(path[1:])) if path[1:] else rows[path[0]] for path in types]
        return pa.table(columns, list(map(str, range(len(types)))))

    piece = piece if piece.isascii() else piece.decode("utf-8-sig", "replace").encode()
    try:
        return Parsed(read(piece), [], [])
    except pa.ArrowInvalid:  # find the lines at fault
        lines = [(line, _record(line)) for line in piece.decode().split("\n") if line.strip()]

    def problem(record: dict[str, Any] | None) -> str:
        if record is None:
            return "is not one JSON object"
        changed = (".".join(path) for path, kind in _leaves(record) if types.get(path, kind) != kind)
        return next((f"has another type of value in {name!r} than the first records have" for name in changed), "")

    judged = [(line, problem(record)) for line, record in lines]
    whole = "\n".join(line for line, fault in judged if not fault)
    return Parsed(read(whole.encode()), [], [each for each in judged if each[1]])


def json_table(name: str, text: Text) -> Table:
    lines = text.head.decode("utf-8-sig", "replace").strip().split("\n")
    if not (records := list(filter(None, map(_record, lines)))):
        raise NotFlows("not a JSON log, which has one whole object on each line, the first within 1 MB")
    records += [fields for mark, fields in EXPECTED.items() if mark in records[0]]
    types: dict[Path, pa.DataType] = {}
    for record in records:
        for path, kind in _leaves(record):
            types.setdefault(path, kind)
    paths = list(types)

    def batches(wanted: Wanted, skipped: Skipped) -> Iterator[Raw]:
        parse = partial(_parse, {paths[place]: types[paths[place]] for place in wanted.positions})
        rows = parsed_rows(parse, pieces(text.blocks(), quoted=False), skipped, live=text.live)
        return numbered(rows, wanted.positions)

    first_row = tuple(str(records[0].get(path[0], "")) for path in paths)
    return Table(name, tuple(".".join(path) for path in paths), batches, first_row, text.live)
