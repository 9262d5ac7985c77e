"""What each flow meter counts, and when it ends a flow. Times are in microseconds."""

import math
from dataclasses import dataclass
from typing import Any

COUNTS = ("duration", "fwd_packets", "bwd_packets", "fwd_bytes", "bwd_bytes")
TOTALS = ("duration", "packets", "fwd_bytes", "bytes")  # all that Argus gives
STATISTICS = (
    *(f"{side}_length_{name}" for side in ("fwd", "bwd") for name in ("max", "min", "std")),
    "iat_std",
    "iat_max",
)


@dataclass(frozen=True)
class Headers:
    """The bytes counted for a packet with no payload.

    tcp, other: the least, on TCP and on any other protocol. usual: TCP with timestamps. largest: that, over IPv6.
    """

    tcp: int = 0
    other: int = 0
    usual: int = 0
    largest: int = 0


@dataclass(frozen=True)
class Timeouts:
    """flow: the longest flow. attempt: the longest unanswered TCP one. tcp, udp, other: the longest silence."""

    flow: float = math.inf
    attempt: float = math.inf
    tcp: float = math.inf
    udp: float = math.inf
    other: float = math.inf


@dataclass(frozen=True)
class Meter:
    """format: its table in `columns.tsv`. needs: a file must have all of one of these sets of columns.

    marks: columns that only it writes, of the meters with its format.
    size_cap: the largest packet on the wire, in the bytes that this meter counts.
    copies: how many times it counts each packet.
    icmp_payload: it counts the payload of protocols other than TCP and UDP.
    ends_at_close: packets after a FIN or a reset start another flow.
    of_flows: False for a table of numbers that are not flows.
    family_by_file: its labels describe single flows, so each capture is one attack family.
    states_in_words: it never writes a state as a number, so a file that does was label-encoded.
    benign_ending: its authors end the labels of harmless attempts at an attack so, and count them as benign.
    office_hours: it wrote the original CICIDS2017, whose clock has 12 hours and no AM or PM.
    whole_duration: it writes whole microseconds, so a fraction means other units, or a thousands point.
    """

    name: str
    format: str
    needs: tuple[tuple[str, ...], ...] = (COUNTS,)
    marks: tuple[str, ...] = ()
    headers: Headers = Headers()
    size_cap: int = 1460
    timeouts: Timeouts = Timeouts()
    copies: int = 1
    icmp_payload: bool = True
    ends_at_close: bool = False
    of_flows: bool = True
    family_by_file: bool = False
    states_in_words: bool = False
    benign_ending: str = ""
    office_hours: bool = False
    whole_duration: bool = False


LAYERS: dict[str, dict[str, Any]] = {
    "payload": {},
    "ip": {"headers": Headers(40, 28, 52, 72), "size_cap": 1500},
    "frame": {"headers": Headers(54, 42, 66, 86), "size_cap": 1514},
}
_CIC: dict[str, Any] = {
    "needs": (COUNTS + STATISTICS,),
    "timeouts": Timeouts(120e6),
    "icmp_payload": False,
    "whole_duration": True,
}
METERS = {
    meter.name: meter
    for meter in (
        Meter(
            "cicflowmeter-corrected",
            "cicflowmeter",
            marks=("fwd_rst_flags", "bwd_rst_flags", "icmp_code", "icmp_type", "tcp_flow_time"),
            benign_ending=" - Attempted",
            **_CIC,
        ),
        Meter(
            "cicflowmeter-original",
            "cicflowmeter",
            headers=Headers(usual=6, largest=6),  # it takes Ethernet's padding for payload
            ends_at_close=True,
            office_hours=True,
            **_CIC,
        ),
        Meter(
            "argus",
            "argus",
            needs=(TOTALS,),
            timeouts=Timeouts(5e6),
            family_by_file=True,
            states_in_words=True,
            **LAYERS["frame"],
        ),
        Meter("unsw-nb15", "unsw-nb15", timeouts=Timeouts(60e6), copies=2, **LAYERS["ip"]),
        # Zeek waits 60 s on UDP, but 10 s on DNS, and a row need not say which it is.
        Meter("zeek", "zeek", timeouts=Timeouts(math.inf, 5e6, 300e6, 10e6, 60e6), **LAYERS["ip"]),
        Meter("netflow", "netflow", timeouts=Timeouts(120e6, math.inf, 30e6, 30e6, 30e6), **LAYERS["ip"]),
        *(Meter(f"mapped-{name}", "mapped", needs=(COUNTS, TOTALS), **layer) for name, layer in LAYERS.items()),
        Meter("table", "table", needs=((),), of_flows=False),
    )
}
