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

    marks: of the meters with its format, only it writes all the columns of one of these sets.
    unread: columns of its format that mean something else here, and are left out.
    duration_unit: where that differs from its format's.
    size_cap: the largest packet on the wire, in the bytes that this meter counts.
    copies: how many times it counts each packet.
    first_twice: it counts a flow's first packet twice. We take one off the count, but its size is not known.
    icmp_payload: it counts the payload of protocols other than TCP and UDP.
    ends_at_close: packets after a FIN or a reset start another flow.
    of_flows: False for a table of numbers that are not flows.
    family_by_file: its labels describe single flows, so each capture is one attack family.
    states_in_words: it never writes a state as a number, so a file that does was label-encoded.
    background: the datasets in its format call their unlabelled flows "background".
    office_hours: it wrote the original CICIDS2017, whose clock has 12 hours and no AM or PM.
    whole_duration: it writes whole microseconds, so a fraction means other units, or a thousands point.
    gives_end: it writes when a flow ended, in place of its duration.
    unset: the columns that it leaves unset on a flow that took no time.
    flow_records: (column, a regular expression for its value) on the records that are flows, if it writes others.
    footer: a regular expression for the lines below its rows.
    one_way: how to make two-way records, if it can also write one for each direction.
    all_columns: how to make it write the columns that are needed.
    """

    name: str
    format: str
    needs: tuple[tuple[str, ...], ...] = (COUNTS,)
    marks: tuple[tuple[str, ...], ...] = ((),)
    unread: tuple[str, ...] = ()
    duration_unit: float | None = None
    headers: Headers = Headers()
    size_cap: int = 1460
    timeouts: Timeouts = Timeouts()
    copies: int = 1
    first_twice: bool = False
    icmp_payload: bool = True
    ends_at_close: bool = False
    of_flows: bool = True
    family_by_file: bool = False
    states_in_words: bool = False
    background: bool = False
    office_hours: bool = False
    whole_duration: bool = False
    gives_end: bool = False
    unset: tuple[str, ...] = ()
    flow_records: tuple[str, str] | None = None
    footer: str = ""
    one_way: str = ""
    all_columns: str = ""

    def __hash__(self) -> int:
        return hash(self.name)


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
_ARGUS: dict[str, Any] = LAYERS["frame"] | {
    "timeouts": Timeouts(5e6),
    "family_by_file": True,
    "states_in_words": True,
    "background": True,
    "flow_records": ("protocol", "(?!man$).*"),
    "all_columns": "write the file with `ra -u -c , -s +dur +sbytes`",
}
METERS = {
    meter.name: meter
    for meter in (
        Meter(
            "cicflowmeter-corrected",
            "cicflowmeter",
            marks=(("Fwd RST Flags",), ("Bwd RST Flags",), ("ICMP Code",), ("ICMP Type",), ("Total TCP Flow Time",)),
            **_CIC,
        ),
        Meter(
            "cicflowmeter-python",
            "cicflowmeter",
            marks=(("tot_fwd_pkts", "cwr_flag_count"),),
            unread=(*STATISTICS, "bwd_psh_flags", "bwd_urg_flags", "bwd_rst_flags"),
            duration_unit=1e6,
            timeouts=Timeouts(90e6),
            first_twice=True,
            **LAYERS["frame"],
        ),
        Meter(
            "cicflowmeter-original",
            "cicflowmeter",
            headers=Headers(usual=6, largest=6),  # it takes Ethernet's padding for payload
            ends_at_close=True,
            office_hours=True,
            **_CIC,
        ),
        Meter("argus", "argus", needs=(TOTALS,), unread=("fwd_packets", "bwd_packets", "bwd_bytes"), **_ARGUS),
        Meter("argus-by-direction", "argus", unread=("packets", "bytes"), **_ARGUS),
        Meter("unsw-nb15", "unsw-nb15", timeouts=Timeouts(60e6), copies=2, **LAYERS["ip"]),
        # Zeek waits 60 s on UDP, but 10 s on DNS, and a row need not say which it is.
        Meter(
            "zeek",
            "zeek",
            timeouts=Timeouts(math.inf, 5e6, 300e6, 10e6, 60e6),
            background=True,
            unset=("duration", "bwd_payload_bytes"),
            flow_records=("_path", "conn"),
            **LAYERS["ip"],
        ),
        # Suricata waits 300 s outside TCP once there is an answer, and 30 s until then.
        Meter(
            "suricata",
            "suricata",
            timeouts=Timeouts(math.inf, 60e6, 600e6, 30e6, 30e6),
            gives_end=True,
            flow_records=("event_type", "flow"),
            **LAYERS["frame"],
        ),
        Meter(
            "netflow",
            "netflow",
            timeouts=Timeouts(120e6, math.inf, 30e6, 30e6, 30e6),
            one_way="export two-way flows",
            **LAYERS["ip"],
        ),
        Meter(
            "nfdump",
            "nfdump",
            timeouts=Timeouts(300e6, math.inf, 60e6, 60e6, 60e6),
            footer=r"Summary|No matching flows|flows,bytes,packets,.*|\d+(,\d+){5}",
            one_way="write them with `nfdump -B -o csv`",
            **LAYERS["ip"],
        ),
        Meter("nfstream", "nfstream", timeouts=Timeouts(1800e6, math.inf, 120e6, 120e6, 120e6), **LAYERS["frame"]),
        *(Meter(f"mapped-{name}", "mapped", needs=(COUNTS, TOTALS), **layer) for name, layer in LAYERS.items()),
        Meter("table", "table", needs=((),), of_flows=False),
    )
}
