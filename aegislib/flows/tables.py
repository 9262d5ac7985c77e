"""Tables on disk, streamed in batches: delimited text, compressed or not, and Parquet. Values stay as written."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.formats import key
from aegislib.flows.quotes import CountedLines, refuse_swallowed_rows

MAX_COLUMNS = 2_000
HEAD_BYTES = 1 << 20  # the header and the first row lie within this many bytes
HEAD_LINES = 100
BATCH_BYTES = 8 << 20
BATCH_ROWS = 65_536
TOTAL = r"^\s*(grand |sub-?)?totals?:?\s*$"  # the first value of a spreadsheet's row of sums
APPENDED = "   "
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
TABLE_SUFFIXES = {".csv", ".tsv", ".binetflow", ".log", ".labeled", ".parquet", ".zip", *UNPACKERS}


@dataclass(frozen=True)
class Table:
    """`batches(positions, measurements)` yields those columns, named by position and indexed by data row from 1.

    measurements: some of the positions. A line of text that has nothing in any of them is a note or a gap, not a row.
    """

    name: str
    header: tuple[str, ...]
    batches: Callable[[list[int], list[int]], Iterator[pd.DataFrame]]


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.name.startswith(".")


def table_files(paths: Iterable[PathLike]) -> list[Path]:
    """The paths, with each folder replaced by the tables directly in it."""
    found: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        inside = sorted(filter(_is_table, path.iterdir())) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path}: the folder holds no CSV or Parquet file")
        found += inside
    if not found:
        raise InputError("no input file was given")
    return found


@contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Name the file in every error that reading it raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}" if name else str(error)) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, csv.Error, pa.ArrowException) as error:
        raise InputError(f"{name}: cannot be read: {str(error).splitlines()[0][:200]}") from None


def _distinct_names(files: list[Path]) -> list[str]:
    """Each file's name. Files that share one also get as many of their folders as tell them apart."""
    folders = defaultdict(list)
    for path in files:
        folders[path.name].append(path.absolute().parent)
    shared = {name: os.path.commonpath(each) for name, each in folders.items()}
    names = (path.absolute().relative_to(shared[path.name]).as_posix() for path in files)
    return [os.fsencode(name).decode(errors="backslashreplace") for name in names]


def open_tables(paths: Iterable[PathLike], known: set[str]) -> Iterator[Table]:
    """Every table in the files, folders and zip archives. The header is the line with most `known` names."""
    files = table_files(paths)
    for path, name in zip(files, _distinct_names(files), strict=True):
        suffix = path.suffix.lower()
        with errors_named(name):
            if not path.is_file():
                raise InputError("not a regular file")
            if suffix == ".parquet":
                tables = [_parquet_table(name, path)]
            elif suffix == ".zip":
                archive = zipfile.ZipFile(path)
                members = [each for each in sorted(archive.namelist()) if _is_table(Path(each))]
                tables = [_text_table(Path(each).name, partial(archive.open, each), known) for each in members]
                if not tables:
                    raise InputError("the archive holds no CSV file")
            else:
                tables = [_text_table(name, partial(UNPACKERS.get(suffix, open), path, "rb"), known)]
        yield from tables


def _numbered(batches: Iterable[pa.RecordBatch], positions: list[int]) -> Iterator[pd.DataFrame]:
    seen = 0
    for batch in batches:
        frame = batch.replace_schema_metadata(None).to_pandas().set_axis(positions, axis=1)
        yield frame.set_axis(pd.RangeIndex(seen + 1, seen + 1 + len(frame)))
        seen += len(frame)


def _parquet_table(name: str, path: Path) -> Table:
    header = tuple(pyarrow.parquet.read_schema(path).names)

    def batches(positions: list[int], _: list[int]) -> Iterator[pd.DataFrame]:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _numbered(file.iter_batches(BATCH_ROWS, columns=[header[p] for p in positions]), positions)

    return Table(name, header, batches)


def _text(stream: IO[bytes]) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="backslashreplace", newline="")


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names."""
    if not any(line.strip() for line in lines):
        raise InputError("the file is empty")
    if "\0" in lines[0]:
        raise InputError("not UTF-8 text: save it as CSV in UTF-8, or as Parquet")
    readings = [
        (number, separator, next(csv.reader([line.removeprefix("#fields\t")], delimiter=separator), []))
        for number, line in enumerate(lines)
        for separator in ",;\t|"
    ]
    return max(readings, key=lambda reading: (len({key(n) for n in reading[2]} & known), len(reading[2]), -reading[0]))


def _text_table(name: str, opener: Callable[[], IO[bytes]], known: set[str]) -> Table:
    with opener() as stream:
        lines = list(islice(_text(io.BytesIO(stream.read(HEAD_BYTES))), HEAD_LINES))
    number, separator, header = _find_header(lines, known)
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{len(header):,} columns is past the limit of {MAX_COLUMNS:,}")
    zeek = lines[number].startswith("#fields")
    # IoT-23 appended its labels to Zeek's last field, with spaces in place of tabs.
    appended = header[-1].split(APPENDED)[1:] if zeek else []

    def is_filler(line: str) -> bool:
        return not line.strip(f' \t\r\n"{separator}') or line.startswith("#")

    # Rows may end in a separator that the header lacks, or the other way round.
    first = next(csv.reader((line for line in lines[number + 1 :] if not is_filler(line)), delimiter=separator), header)
    if not "".join(first[len(header) :] + header[len(first) :]).strip():
        header = (header + [""] * len(first))[: len(first)]
    names = [str(position) for position in range(len(header))]
    if appended:
        header = [*header[:-1], *header[-1].split(APPENDED)]

    def with_appended(batch: pa.RecordBatch) -> pa.RecordBatch:
        parts = pc.extract_regex(
            batch[names[-1]], APPENDED.join(f"(?P<p{k}>.*?)" for k in range(len(appended) + 1)) + "$"
        )
        values = [part.fill_null("") for part in parts.flatten()]
        return pa.record_batch(
            [*batch.columns[:-1], *values], [*batch.schema.names[:-1], *map(str, range(len(names) - 1, len(header)))]
        )

    def batches(positions: list[int], measurements: list[int]) -> Iterator[pd.DataFrame]:
        ragged: list[Any] = []
        parsed = number + 1  # lines

        def on_ragged_row(row: Any) -> str:
            if is_filler(row.text):
                return "skip"
            ragged.append(row)
            return "error"

        def data_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
            """Trimmed, and without totals, notes, gaps or repeats of the header. One column clears most batches."""
            nonlocal parsed
            parsed += batch.num_rows
            totals = pc.match_substring_regex(batch["0"], TOTAL, ignore_case=True)
            batch = (batch.filter(pc.invert(totals)) if pc.any(totals).as_py() else batch).select(wanted)
            batch = pa.record_batch([pc.ascii_trim_whitespace(column) for column in batch.columns], batch.schema.names)
            filler = pa.scalar(True)
            for position in measurements:
                spelt = pa.array(["", header[position].strip()])
                filler = pc.and_(filler, pc.is_in(batch[str(position)], spelt))
                if not pc.any(filler).as_py():
                    return batch
            return batch.filter(pc.invert(filler))

        wanted = [str(position) for position in positions]
        read = {0, *(min(position, len(names) - 1) for position in positions), *([len(names) - 1] if appended else [])}
        types = dict.fromkeys(map(str, sorted(read)), pa.string())
        with opener() as stream:
            counted = CountedLines(codecs.EncodedFile(stream, "utf-8", "utf-8-sig", "backslashreplace"))
            try:
                reader = pyarrow.csv.open_csv(
                    counted,
                    pyarrow.csv.ReadOptions(column_names=names, skip_rows=number + 1, block_size=BATCH_BYTES),
                    pyarrow.csv.ParseOptions(
                        delimiter=separator,
                        quote_char=False if zeek else '"',
                        newlines_in_values=True,
                        invalid_row_handler=on_ragged_row,
                    ),
                    pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types),
                )
                yield from _numbered(map(data_rows, map(with_appended, reader) if appended else reader), positions)
            except pa.ArrowInvalid:
                if not ragged:
                    raise
                raise InputError(
                    f"the row that starts {ragged[0].text[:60]!r} has {ragged[0].actual_columns} values "
                    f"where the header has {len(names)}"
                ) from None
        if counted.quoted and counted.lines > parsed and not zeek:
            with opener() as stream:
                refuse_swallowed_rows(_text(stream), separator, len(names))

    has_rows = any(not is_filler(line) for line in lines[number + 1 :]) or len(lines) == HEAD_LINES
    return Table(name, tuple(header), batches if has_rows else lambda *_: iter(()))
