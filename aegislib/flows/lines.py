"""Text in pieces of whole lines, from a file or as it arrives on a pipe, parsed side by side and given in order."""

import os
import queue
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from aegislib.errors import InputError
from aegislib.flows.table import Skipped

HEAD_BYTES = 1 << 20  # the header and the first row lie within this many bytes
BATCH_BYTES = 16 << 20
LONGEST_LINE = 16 << 20
LONGEST_VALUE = 100  # lines that a quoted value may span, where it meets the end of a piece
GATHERING = 0.1  # seconds for which a pipe's lines are gathered into one piece
MOST_PARSERS = 4


@dataclass(frozen=True)
class Text:
    """head: its first bytes. blocks(): all its bytes. live: it is a pipe, which can be read only once."""

    head: bytes
    blocks: Callable[[], Iterator[bytes]]
    live: bool = False


class Parsed(NamedTuple):
    """notes: lines that are plainly not flows. broken: (line, what is wrong with it), for those that may have been."""

    rows: pa.Table
    notes: list[str]
    broken: list[tuple[str, str]]


def file_text(opener: Callable[[], IO[bytes]]) -> Text:
    def blocks() -> Iterator[bytes]:
        with opener() as stream:
            while block := stream.read(BATCH_BYTES):
                yield block

    with opener() as stream:
        return Text(stream.read(HEAD_BYTES), blocks)


class Pipe:
    """An input that is read as it arrives. Once `stopped`, it gives the whole lines that are waiting, and ends."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self.stopped, self.has_rows = descriptor, False, False

    def _gathered(self) -> tuple[bytes, bool]:
        """What arrives within a moment, and whether that was the end."""
        data, until = bytearray(), time.monotonic() + GATHERING
        while len(data) < BATCH_BYTES and (left := until - time.monotonic()) > 0:
            if select.select([self._descriptor], [], [], left)[0]:
                if not (more := os.read(self._descriptor, HEAD_BYTES)):
                    return bytes(data), True
                data += more
        return bytes(data), False

    def blocks(self) -> Iterator[bytes]:
        ended, rest = False, b""
        while not ended:
            stopped = self.stopped
            block, ended = self._gathered()
            block, ended = rest + block, ended or stopped
            end = _line_end(block, len(block)) if len(block) <= LONGEST_LINE or b"\n" in block else len(block)
            if end:
                yield block[:end]
            rest = block[end:]
        if rest and self.stopped:
            Skipped("stdin").broken(f"the last line, which is cut short: {rest[:60].decode(errors='replace')!r}")
        elif rest:
            yield rest

    def text(self, is_enough: Callable[[bytes], bool]) -> Text:
        """Wait until the whole lines so far show what the columns are."""
        head, rest = b"", self.blocks()
        for block in rest:
            head += block
            if len(head) >= HEAD_BYTES or is_enough(head):
                self.has_rows = True
                break

        def blocks() -> Iterator[bytes]:
            yield head
            yield from rest

        return Text(head[:HEAD_BYTES], blocks, live=True)


def _line_end(data: bytes, before: int) -> int:
    """Just past the last line break that comes before `before`, or 0."""
    return data.rfind(b"\n", 0, before) + 1 or data.rfind(b"\r", 0, before) + 1


def count(data: bytes, byte: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(byte)))


def _outside_quotes(data: bytes, end: int) -> int:
    """The last line end up to `end` with an even number of quotes before it. If none is near, a quote is stray."""
    cut, quotes = end, count(data, b'"') - data.count(b'"', end)
    for _ in range(LONGEST_VALUE):
        if quotes % 2 == 0:
            return cut
        earlier = _line_end(data, cut - 1)
        cut, quotes = earlier, quotes - data.count(b'"', earlier, cut)
    return end


def pieces(blocks: Iterable[bytes], *, quoted: bool) -> Iterator[bytes]:
    """The same bytes, cut at line ends. Only the last piece can lack one. quoted: never cut inside a quoted value."""
    rest = b""
    for block in blocks:
        if quoted and (b'"' in rest or b'"' in block):
            block, rest = rest + block, b""
            end = _outside_quotes(block, _line_end(block, len(block)))
        else:
            end = _line_end(block, len(block))
        if end:
            yield b"".join([rest, memoryview(block)[:end]])
        rest = block[end:] if end else rest + block
        if len(rest) > LONGEST_LINE:
            raise InputError(f"a line is past the limit of {LONGEST_LINE >> 20} MB")
    if rest:
        yield rest


def in_order(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, on other threads and a few items ahead. A result is given as soon as it is ready, even while the next
    item has yet to arrive."""
    workers = min(pa.cpu_count(), MOST_PARSERS)
    results: queue.Queue[Future[Any] | BaseException | None] = queue.Queue(workers)
    pool, closed = ThreadPoolExecutor(workers), threading.Event()

    def submit() -> None:
        last = None
        try:
            for item in items:
                results.put(pool.submit(work, item))
                if closed.is_set():
                    return
        except BaseException as error:
            last = error
        results.put(last)

    threading.Thread(target=submit, daemon=True).start()
    try:
        while (result := results.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            yield result.result()
    finally:
        closed.set()
        pool.shutdown(cancel_futures=True)
        while not results.empty():
            results.get()


def parsed_rows(
    parse: Callable[[bytes], Parsed], texts: Iterable[bytes], skipped: Skipped, *, live: bool
) -> Iterator[pa.Table]:
    """Each piece's rows. A broken line is refused, unless it is a last one that is still being written, or is on a
    pipe, where refusing would leave every later flow unanswered."""
    for unfinished, parsed in in_order(lambda piece: (piece[_line_end(piece, len(piece)) :], parse(piece)), texts):
        if parsed.notes:
            skipped.add(len(parsed.notes), parsed.notes[0])
        for line, problem in parsed.broken:
            if unfinished and line.strip() == unfinished.decode(errors="backslashreplace").strip():
                skipped.broken(f"the last line, which is cut short: {line[:60]!r}")
            elif live:
                skipped.broken(f"the row that starts {line[:60]!r}, which {problem}")
            else:
                raise InputError(f"the row that starts {line[:60]!r} {problem}: mend it, or remove it")
        yield parsed.rows
