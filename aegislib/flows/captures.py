"""Packet captures, metered into flows by NFStream at its default settings. It only ever reads the file."""

import mmap
import struct
from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from aegislib.errors import InputError
from aegislib.flows.table import BATCH_ROWS, NotFlows, Raw, Skipped, Table, Wanted, log, numbered

FIELDS = (
    *("src_ip", "src_port", "dst_ip", "dst_port", "protocol", "bidirectional_first_seen_ms"),
    *("bidirectional_duration_ms", "src2dst_packets", "dst2src_packets", "src2dst_bytes", "dst2src_bytes"),
)
ETHERNET, ETHERNET_BYTES = 1, 14  # its link type, and its header
BYTE_ORDERS = {b"\xa1\xb2\xc3\xd4": ">", b"\xa1\xb2\x3c\x4d": ">", b"\x1a\x2b\x3c\x4d": ">"}
BYTE_ORDERS |= {mark[::-1]: "<" for mark in BYTE_ORDERS}
PCAPNG, INTERFACE_BLOCK, PACKET_BLOCKS = b"\n\r\r\n", 1, (2, 3, 6)


class Extent(NamedTuple):
    """packets: the whole ones. unread: the bytes after them."""

    link_type: int
    packets: int
    unread: int


def _extent(data: mmap.mmap) -> Extent:
    """NFStream stops at a cut or damaged record without a word, so we follow the records' lengths ourselves."""
    blocks = data[:4] == PCAPNG
    if len(data) < 24 or (order := BYTE_ORDERS.get(data[8:12] if blocks else data[:4])) is None:
        raise InputError("cannot be read as a packet capture: it is neither pcap nor pcapng")
    words, packets = struct.Struct(f"{order}IIII"), 0
    at, link_type = (0, 0) if blocks else (24, words.unpack_from(data, 8)[3] & 0xFFFF)
    while at + words.size <= len(data):
        kind, block_length, packet_length, _ = words.unpack_from(data, at)
        if not words.size <= (length := block_length if blocks else words.size + packet_length) <= len(data) - at:
            break
        if blocks and kind == INTERFACE_BLOCK:
            link_type = struct.unpack_from(f"{order}H", data, at + 8)[0]
        at, packets = at + length, packets + (not blocks or kind in PACKET_BLOCKS)
    return Extent(link_type, packets, len(data) - at)


def capture_table(name: str, path: Path) -> Table:
    try:
        from nfstream import NFStreamer
    except ImportError:
        raise InputError("reading a capture needs NFStream: run `pip install nfstream`") from None
    if not path.stat().st_size:
        raise NotFlows("the file is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        extent = _extent(data)

    def rows(names: list[str], skipped: Skipped) -> Iterator[pa.Table]:
        # On any other link, IP bytes are counted as if they had Ethernet's header. One meter keeps the flows in order.
        other_link, metered = extent.link_type != ETHERNET, 0
        try:
            streamer = NFStreamer(str(path.absolute()), n_dissections=0, n_meters=1, accounting_mode=int(other_link))
            flows = map(attrgetter(*FIELDS), streamer)
            while len(batch := pd.DataFrame(islice(flows, BATCH_ROWS), columns=FIELDS)):
                for side in ("src2dst", "dst2src"):
                    batch[f"{side}_bytes"] += other_link * ETHERNET_BYTES * batch[f"{side}_packets"]
                    metered += int(batch[f"{side}_packets"].sum())
                yield pa.Table.from_pandas(batch[names], preserve_index=False)
        except ValueError as error:
            raise InputError(f"cannot be read as a packet capture: {error}") from None
        if extent.packets and not metered:
            raise InputError(f"NFStream finds no IP packet on its link type, {extent.link_type}: capture on Ethernet")
        if metered < extent.packets:
            log.warning(f"{name}: skipped {extent.packets - metered:,} packets that are in no IP flow, such as ARP")
        if extent.unread:
            skipped.broken(f"the last {extent.unread:,} bytes, where the capture is cut short or damaged")

    def batches(wanted: Wanted, skipped: Skipped) -> Iterator[Raw]:
        return numbered(rows([FIELDS[place] for place in wanted.positions], skipped), wanted.positions)

    return Table(name, FIELDS, batches, ())
