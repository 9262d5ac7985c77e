"""A stray quote in a CSV file makes one value of all the rows up to the next, and parsers say nothing of it."""

import csv
from collections.abc import Iterable
from typing import Any

from aegislib.errors import InputError


class CountedLines:
    """A stream of bytes that counts its lines as it is read, and notes whether any has a quote."""

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream, self._ends, self._open_line, self.quoted = stream, 0, False, False

    @property
    def lines(self) -> int:
        return self._ends + self._open_line

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._ends += data.count(b"\n") or data.count(b"\r")
        self._open_line = data[-1] not in b"\r\n" if data else self._open_line
        self.quoted = self.quoted or b'"' in data
        return data

    def close(self) -> None:
        self.closed = True


def refuse_swallowed_rows(lines: Iterable[str], separator: str, columns: int) -> None:
    """A value may span lines, but not if it holds a whole row's separators."""
    reader, start = csv.reader(lines, delimiter=separator), 1
    try:
        for row in reader:
            if reader.line_num > start and any(value.count(separator) >= columns - 1 for value in row):
                break
            start = reader.line_num + 1
        else:
            return
    except csv.Error:  # a value past the reader's limit of size
        pass
    raise InputError(f"line {start} opens a quote that swallows the rows after it: close it, or remove it")
