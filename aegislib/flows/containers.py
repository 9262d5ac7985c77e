"""The tables in files, folders, archives and workbooks. A file's ending says how it is packed."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import python_calamine

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.captures import capture_table
from aegislib.flows.delimited import delimited_table, shape_of
from aegislib.flows.json_lines import is_json, json_table
from aegislib.flows.lines import Pipe, Text, file_text
from aegislib.flows.table import BATCH_ROWS, NotFlows, Raw, Skipped, Table, Wanted, log, numbered

UNPACKERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
TEXT = r"\.(csv|tsv|binetflow|log|labell?ed|json|jsonl|ndjson)([.-][-\d]+)?"  # a rotated log ends in a number
CAPTURE = r"\.(pcap|pcapng|cap)\d*"
TABLE = rf"({TEXT}|{CAPTURE}|\.(parquet|zip|xlsx|gz|bz2|xz|zst))$"
UNREADABLE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile),
    *(csv.Error, pa.ArrowException, python_calamine.CalamineError),
)


class Entry(NamedTuple):
    """A table that has yet to be opened. among: the folder, archive or workbook that it was found in, if any."""

    name: str
    open: Callable[[], Table]
    among: str


@contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Name the file in every error that reading it raises."""
    try:
        yield
    except InputError as error:
        kind = NotFlows if isinstance(error, NotFlows) else InputError
        raise kind(f"{name}: {error}" if name else str(error)) from None
    except MemoryError:
        raise
    except UNREADABLE as error:
        raise InputError(f"{name}: cannot be read: {str(error).partition(chr(10))[0][:200]}") from None


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _tables_among(paths: Iterable[Path], holder: str, *, packed: bool) -> list[Path]:
    """Those with a table's ending. The others are named, unless they are hidden."""
    ending, how = (rf"{TEXT}$", "unpack them and give them") if packed else (TABLE, "give them")
    paths = sorted(path for path in paths if not path.name.startswith("."))
    tables = [path for path in paths if re.search(ending, path.name, re.IGNORECASE) and (packed or path.is_file())]
    rest = sorted({*paths} - {*tables})
    others = ", ".join(_printable(path.name) + "/" * (not packed and path.is_dir()) for path in rest)
    if not tables:
        found = f", only {others[:200]}: to have those read, {how} by name" if others else ""
        raise InputError(f"{holder} holds no file with the ending of a table{found}")
    if others:
        log.warning(f"{holder}: skipped {others}, which are read only if you {how} by name")
    return tables


def _distinct_names(files: list[Path]) -> list[str]:
    """Each file's name. Files that share one also get as many of their folders as tell them apart."""
    folders = defaultdict(list)
    for path in files:
        folders[path.name].append(path.absolute().parent)
    shared = {name: os.path.commonpath(each) for name, each in folders.items()}
    return [_printable(path.absolute().relative_to(shared[path.name]).as_posix()) for path in files]


def _text_table(name: str, text: Text, known: set[str]) -> Table:
    return json_table(name, text) if is_json(text.head) else delimited_table(name, text, known)


def _parquet_table(name: str, path: Path) -> Table:
    with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
        header, first = tuple(file.schema_arrow.names), next(file.iter_batches(1), None)

    def batches(wanted: Wanted, skipped: Skipped) -> Iterator[Raw]:
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
            columns = [header[place] for place in wanted.positions]
            yield from numbered(file.iter_batches(BATCH_ROWS, columns=columns), wanted.positions)

    return Table(name, header, batches, () if first is None else tuple(str(each[0]) for each in first.columns))


def _member(path: Path, member: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)


def _entries_in(path: Path, name: str, among: str, known: set[str]) -> list[Entry]:
    def text_entry(name: str, opener: Callable[[], IO[bytes]], among: str) -> Entry:
        return Entry(name, lambda: _text_table(name, file_text(opener), known), among)

    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError("not a regular file: only `aegis score` reads a pipe, as its only input")
    if suffix == ".parquet":
        return [Entry(name, partial(_parquet_table, name, path), among)]
    if re.fullmatch(CAPTURE, suffix):
        return [Entry(name, partial(capture_table, name, path), among)]
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = {Path(each): each for each in archive.namelist() if not each.endswith("/")}
        tables = _tables_among(members, name, packed=True)
        named = zip(tables, _distinct_names(tables), strict=True)
        return [text_entry(own, partial(_member, path, members[each]), among or name) for each, own in named]
    if suffix == ".xlsx":
        with path.open("rb") as stream:
            sheets = pd.read_excel(stream, None, header=None, dtype=object, na_filter=False, engine="calamine")
        texts = {title: sheet.to_csv(index=False, header=False).encode() for title, sheet in sheets.items()}
        named_texts = {f"{name}/{title}" if len(texts) > 1 else name: text for title, text in texts.items()}
        return [text_entry(own, partial(io.BytesIO, text), among or name) for own, text in named_texts.items()]
    return [text_entry(name, partial(UNPACKERS.get(suffix, open), path, "rb"), among)]


def entries(paths: Iterable[PathLike], known: set[str]) -> Iterator[Entry]:
    """Every table in the files, and directly in the folders. known: as for `delimited_table`."""
    files: list[tuple[Path, str]] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        folder = _printable(str(path)) if path.is_dir() else ""
        files += [
            (each, folder) for each in (_tables_among(path.iterdir(), folder, packed=False) if folder else [path])
        ]
    if not files:
        raise InputError("no input file was given")
    for (path, folder), name in zip(files, _distinct_names([path for path, _ in files]), strict=True):
        with errors_named(name):
            found = _entries_in(path, name, folder, known)
        yield from found


def pipe_entry(pipe: Pipe, known: set[str]) -> Entry:
    """Opening it waits for the first row."""

    def has_row(head: bytes) -> bool:
        return bool(head.strip()) and (is_json(head) or bool(shape_of(head, known).first_row))

    return Entry("stdin", lambda: _text_table("stdin", pipe.text(has_row), known), "")
