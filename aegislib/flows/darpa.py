"""DARPA Transparent Computing, Engagement 3: CDM18 JSON, streamed into rows that windows can be built from.

A row is what one process did to one object in one second. Its "packets" are events, forward for those that write or
act and backward for those that read; its "protocol" is TCP's number for network events and 0 for the rest.
"""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.containers import UNPACKERS, errors_named

# When each label file holds, in US Eastern time, from PIDSMaker's configuration.
ATTACK_TIMES = {
    "node_Nginx_Backdoor_06": ("2018-04-06 11:20", "2018-04-06 12:09"),
    "node_Nginx_Backdoor_11": ("2018-04-11 15:07", "2018-04-11 15:16"),
    "node_Nginx_Backdoor_12": ("2018-04-12 13:59", "2018-04-12 14:39"),
    "node_Nginx_Backdoor_13": ("2018-04-13 09:03", "2018-04-13 09:16"),
    "node_trace_e3_firefox_0410": ("2018-04-10 09:45", "2018-04-10 11:10"),
    "node_trace_e3_phishing_executable_0413": ("2018-04-13 14:14", "2018-04-13 14:29"),
    "node_trace_e3_pine_0413": ("2018-04-13 12:42", "2018-04-13 12:54"),
}
EVENT = "com.bbn.tc.schema.avro.cdm18.Event"
READS = {"EVENT_READ", "EVENT_RECVFROM", "EVENT_RECVMSG"}
NETWORK = {"EVENT_CONNECT", "EVENT_ACCEPT", "EVENT_SENDTO", "EVENT_SENDMSG", "EVENT_RECVFROM", "EVENT_RECVMSG"}
EVENTS_AT_ONCE = 500_000


class Attack(NamedTuple):
    name: str
    nodes: frozenset[str]
    start: int  # nanoseconds since 1970
    end: int


def read_attacks(folder: PathLike) -> list[Attack]:
    """The label files in `folder`. They have no header, and a node's UUID comes first."""
    attacks = []
    for path in sorted(Path(folder).glob("node_*.csv")):
        if path.stem not in ATTACK_TIMES:
            raise InputError(
                f"{path.name}: the time of this attack is not known; the known ones are {', '.join(ATTACK_TIMES)}"
            )
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            nodes = frozenset(row[0].strip().upper() for row in csv.reader(file) if row)
        start, end = (pd.Timestamp(moment, tz="America/New_York").value for moment in ATTACK_TIMES[path.stem])
        attacks.append(Attack(path.stem.removeprefix("node_"), nodes, start, end))
    if not attacks:
        raise InputError(f"{folder} holds no node_*.csv label file")
    return attacks


def _bare(value: Any) -> Any:
    """Avro's JSON wraps each member of a union, other than null, in its type's name."""
    return next(iter(value.values())) if isinstance(value, dict) else value


def _events(path: Path, attacks: list[Attack]) -> Iterator[tuple[Any, ...]]:
    with (
        errors_named(path.name),
        UNPACKERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig", errors="replace") as file,
    ):
        for number, line in enumerate(file, 1):
            try:
                event = json.loads(line.rstrip().removesuffix(","))["datum"].get(EVENT) if line.strip() else None
                if event is None:
                    continue
                time, kind, host = int(event["timestampNanos"]), event["type"], event["hostId"]
                process, target = (str(_bare(event[name]) or "").upper() for name in ("subject", "predicateObject"))
                size, reads = max(0, _bare(event["size"]) or 0), kind in READS
            except ValueError, KeyError, TypeError, AttributeError:
                raise InputError(f"line {number} is not a CDM18 record") from None
            hits = (a.name for a in attacks if a.start <= time <= a.end and (process in a.nodes or target in a.nodes))
            keys = (time // 10**9, host, process, target, 6.0 * (kind in NETWORK), next(hits, "benign"))
            yield (*keys, kind, time, time, not reads, reads, size * (not reads), size * reads)


def read_e3(paths: Iterable[PathLike], labels: PathLike) -> pd.DataFrame:
    """Labelled rows in time order, as `read_flows` gives them. Memory grows with the rows, not the events."""
    keys = ["second", "src_ip", "src_port", "dst_ip", "protocol", "label"]
    sums = dict.fromkeys(["fwd_packets", "bwd_packets", "fwd_bytes", "bwd_bytes"], "sum")
    combine = {"state": "min", "first": "min", "last": "max"} | sums
    attacks, parts = read_attacks(labels), []
    for events in (_events(Path(path), attacks) for path in paths):
        while batch := [event for _, event in zip(range(EVENTS_AT_ONCE), events, strict=False)]:
            parts.append(pd.DataFrame(batch, columns=[*keys, *combine]).groupby(keys, as_index=False).agg(combine))
    if not parts:
        raise InputError("the files hold no CDM18 event")
    rows = (
        pd.concat(parts)
        .groupby(keys, as_index=False)
        .agg(combine)
        .sort_values("first", kind="stable", ignore_index=True)
    )
    return (
        rows.drop(columns=["second", "first", "last"])
        .astype(dict.fromkeys(sums, float))
        .assign(
            timestamp=pd.to_datetime(rows["first"] // 1000, unit="us"),
            duration=((rows["last"] - rows["first"]) // 1000).astype(float),
            dst_port=rows["dst_ip"],
            source="darpa-e3",
            meter="mapped-payload",
        )
    )
