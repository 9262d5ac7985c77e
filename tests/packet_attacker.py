"""An attacker that edits simulated packets as docs/threat-models.md allows, and a pcap file for a real meter to read.

It shares no code with the library's moves or bounds. Nothing is sent: the packets only ever go to a file.
"""

import ipaddress
import math
import struct
from typing import NamedTuple

import numpy as np
import pandas as pd

from aegislib.flows.schema import repaired_rows, schema_of
from aegislib.flows.simulator import simulate_packets

ICMP, TCP, UDP = 1, 6, 17


class Packet(NamedTuple):
    time: float
    size: int
    forward: bool
    syn: bool = False
    fin: bool = False
    rst: bool = False
    psh: bool = False


def as_rows(flows):
    schema = schema_of(flows)
    return schema, repaired_rows(flows, schema)[0]


def as_lists(packets):
    columns = packets[list(Packet._fields)].astype({"size": int})
    return [[Packet(*row) for row in flow.itertuples(index=False)] for _, flow in columns.groupby(packets["flow"])]


def as_table(flows):
    return pd.DataFrame(
        [(k, *packet) for k, flow in enumerate(flows) for packet in flow], columns=["flow", *Packet._fields]
    )


def awkward_packets(n, seed):
    """Simulated flows, some cut to one packet and some with no gaps at all."""
    identifiers, packets = simulate_packets(n, seed)
    packets = packets[(packets["flow"] % 10 != 0) | (packets["time"] == 0)]
    return identifiers, packets.assign(time=packets["time"].mask(packets["flow"] % 10 == 1, 0.0))


def _share(draws, *shape):
    """From 0 to 1, and often at either end."""
    return np.clip(draws.uniform(-0.5, 1.5, shape), 0, 1)[()]


def _totals(flow, forward):
    sizes = [packet.size for packet in flow if packet.forward == forward]
    return np.array([len(sizes), sum(sizes), max(sizes, default=0)])


def _reshaped(flow, draws, factor):
    """Proposals are drawn freely, and kept if each direction's count, payload and largest packet are within reach."""
    for _ in range(20):
        scale = {True: factor ** -_share(draws), False: factor ** (2 * _share(draws) - 1)}
        new = [p._replace(size=p.size + math.trunc(p.size * (scale[p.forward] - 1))) for p in flow]
        for _ in range(draws.integers(1 + len(flow) // 4) if len(flow) > 2 else 0):
            at = draws.integers(1, max(2, len(new) - 1))
            if draws.random() < 0.5 and len(new) > 2 and not new[at].rst:
                del new[at]
            elif not new[at].forward:
                new.insert(at, new[at]._replace(size=draws.integers(new[at].size + 1)))
        ranges = ((True, 1), (False, factor))
        if all(
            ((_totals(flow, s) / factor <= _totals(new, s)) & (_totals(new, s) <= _totals(flow, s) * up)).all()
            for s, up in ranges
        ):
            speed = 2 ** -_share(draws)
            return [p._replace(time=math.ceil(p.time * speed)) for p in new]
    return flow


def attacked(flow, protocol, draws, pad=250, packets=10, delay=5.0, reshape=1.25):
    """One flow's packets after a random attack, with a receiver that reacts."""
    flow = _reshaped(flow, draws, reshape) if reshape > 1 else flow
    replies = [packet.size for packet in flow if not packet.forward]
    count, round_trip = round(packets * _share(draws)), round(1e6 * _share(draws) ** 4)
    waits = np.floor(draws.dirichlet(np.full(len(flow) + count, 0.2)) * delay * 1e6 * _share(draws) ** 2).cumsum()
    padding = np.floor(pad * (_share(draws, len(flow)) if draws.random() < 0.5 else np.full(len(flow), _share(draws))))
    answering, closed = _share(draws), draws.random() < 0.5
    new, echo = [], 0
    for packet, wait, more in zip(flow, waits - waits[0], padding.astype(int), strict=False):
        echo = more if packet.forward else echo
        grown = echo if packet.forward or protocol == ICMP else 0
        new.append(packet._replace(time=packet.time + wait, size=packet.size + grown))
        if packet.forward and more and protocol == TCP and draws.random() < answering / 2:
            new.append(Packet(new[-1].time + round_trip, 0, False))
    for wait in waits[len(flow) :] - waits[0]:
        new.append(sent := Packet(flow[-1].time + wait, math.floor(pad * _share(draws)), True))
        if draws.random() < answering and (protocol == TCP or replies):
            size = 0 if protocol == TCP else sent.size if protocol == ICMP else draws.choice(replies)
            new.append(Packet(sent.time + round_trip, size, False, rst=protocol == TCP and closed))
    return sorted(new, key=lambda packet: packet.time)


def _frame(number, protocol, packet):
    """Ethernet, IP and a transport header. Odd flows other than pings use IPv6, and TCP has timestamps in some."""
    ports = (10_000 + number, 4_000)[:: 1 if packet.forward else -1]
    if protocol == TCP:
        options = b"\1\1\x08\x0a" + bytes(8) if number % 3 else b""
        flags = packet.fin | packet.syn << 1 | packet.rst << 2 | packet.psh << 3 | 16
        header = struct.pack("!HHIIBBHI", *ports, 0, 0, (20 + len(options)) << 2, flags, 1024, 0) + options
    elif protocol == UDP:
        header = struct.pack("!HHHH", *ports, 8 + packet.size, 0)
    else:
        header = struct.pack("!BBHI", 8 * packet.forward, 0, 0, 0)
    body, six = header + bytes(int(packet.size)), number % 2 and protocol != ICMP
    first = ipaddress.ip_address("2001:db8::1" if six else "198.18.0.1")
    addresses = b"".join(host.packed for host in (first + 1 + number, first)[:: 1 if packet.forward else -1])
    if six:
        return bytes(12) + struct.pack("!HIHBB", 0x86DD, 6 << 28, len(body), protocol, 64) + addresses + body
    return bytes(12) + struct.pack("!HBBHIBBH", 0x800, 0x45, 0, 20 + len(body), 0, 64, protocol, 0) + addresses + body


def write_pcap(path, flows, protocols):
    """Flow k starts k × 1.0037 ms in, so that flows differ in how a coarse clock rounds them."""
    timed = [
        (int(1.7e15 + k * 1003.7 + p.time), _frame(k, protocols[k], p)) for k, flow in enumerate(flows) for p in flow
    ]
    records = (
        struct.pack("<IIII", *divmod(time, 10**6), len(frame), len(frame)) + frame
        for time, frame in sorted(timed, key=lambda record: record[0])
    )
    path.write_bytes(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65_535, 1) + b"".join(records))
