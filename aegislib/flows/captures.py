"""Packet captures, metered into flows by NFStream at its default settings. It only ever reads the file."""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from pathlib import Path

import pandas as pd
import pyarrow as pa

from aegislib.errors import InputError
from aegislib.flows.table import BATCH_ROWS, Table, Wanted, numbered

FIELDS = (
    *("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "bidirectional_first_seen_ms"),
    *("bidirectional_duration_ms", "src2dst_packets", "dst2src_packets", "src2dst_bytes", "dst2src_bytes"),
)


def capture_table(name: str, path: Path) -> Table:
    try:
        from nfstream import NFStreamer
    except ImportError:
        raise InputError('reading a capture needs NFStream: run `pip install "aegislib[pcap]"`') from None

    def rows(names: list[str]) -> Iterator[pa.Table]:
        try:
            # One meter keeps the flows in the same order on every machine.
            flows = map(attrgetter(*FIELDS), NFStreamer(str(path.absolute()), n_dissections=0, n_meters=1))
            while batch := list(islice(flows, BATCH_ROWS)):
                yield pa.table(list(map(list, zip(*batch, strict=True))), FIELDS).select(names)
        except ValueError as error:
            raise InputError(f"cannot be read as a packet capture: {error}") from None

    def batches(wanted: Wanted) -> Iterator[pd.DataFrame]:
        return numbered(rows([FIELDS[place] for place in wanted.positions]), wanted.positions)

    return Table(name, FIELDS, batches, ())
