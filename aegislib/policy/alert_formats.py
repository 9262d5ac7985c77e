"""A policy's answers as bytes: CSV that is safe to open in a spreadsheet, or JSON lines for a SIEM."""

import ipaddress
import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from aegislib.errors import InputError
from aegislib.files import as_text
from aegislib.flows import parsing
from aegislib.flows.table import log
from aegislib.policy.policy import Policy
from aegislib.policy.reasons import PROTOCOL_NAMES
from aegislib.policy.stream import ANSWERS

MOST_BAD_TIMES = 20  # in one batch
ECS_VERSION = "8.11.0"


def csv_columns(identifiers: list[str]) -> list[str]:
    return ["source", "row", *identifiers, *ANSWERS, "policy"]


def csv_rows(answers: pd.DataFrame, columns: list[str], policy: Policy) -> bytes:
    """answers: indexed by data row. An identifier that they lack is left blank."""
    ours = {name: answers[name].to_numpy() for name in ("score", "alert", "repaired")}
    ours |= {"row": answers.index.to_numpy(), "policy": pa.repeat(policy.id, len(answers))}
    blank = pa.nulls(len(answers), pa.string())
    arrays = [ours[name] if name in ours else as_text(answers[name]) if name in answers else blank for name in columns]
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(arrays, columns), sink, pyarrow.csv.WriteOptions(include_header=False))
    return sink.getvalue().to_pybytes()


def _started(answers: pd.DataFrame, dates: str | None) -> list[str | None]:
    """In ISO 8601, where the log gives a date that can be read in only one way."""
    if "timestamp" not in answers or parsing.is_doubtful_time(str(answers["timestamp"].iat[0]).strip(), dates):
        return [None] * len(answers)
    written = answers["timestamp"]
    for _ in range(MOST_BAD_TIMES):
        try:
            times = parsing.times(written, dates).to_numpy()
            return [None if text == "NaT" else text for text in np.datetime_as_string(times, timezone="UTC").tolist()]
        except parsing.BadValue as error:
            log.warning(f"{error.in_rows(answers.index)}, so its @timestamp is the time of scoring")
            written = written.mask(np.arange(len(written)) == error.at)
    raise InputError("many of the flows' times cannot be read, and JSON lines need them: write CSV, or mend the times")


@lru_cache(maxsize=1 << 16)
def _host(address: str | None) -> dict[str, str]:
    """`ip` must be one, and a meter may write a hardware address or a code."""
    with suppress(ValueError):
        return {"address": address, "ip": str(ipaddress.ip_address(address))} if address else {}
    return {"address": str(address)}


def _port(port: str | None) -> dict[str, int]:
    with suppress(ValueError, TypeError):
        return {"port": int(port, 16) if port[:2] == "0x" else int(port)}  # type: ignore[index, arg-type]
    return {}


def _records(answers: pd.DataFrame, policy: Policy) -> Iterator[dict[str, Any]]:
    def texts(name: str) -> list[str | None]:
        return pa.array(as_text(answers[name], guarded=False)).to_pylist() if name in answers else [None] * len(answers)

    now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
    names = ("source", "flow_id", "src_ip", "src_port", "dst_ip", "dst_port", "protocol", "family", "reason")
    numbers = (answers.index, answers["score"], answers["alert"], answers["repaired"])
    rows = zip(_started(answers, policy.dialect.dates), *map(texts, names), *(n.tolist() for n in numbers), strict=True)
    for (
        start,
        source,
        flow,
        src,
        src_port,
        dst,
        dst_port,
        protocol,
        family,
        reason,
        row,
        score,
        alert,
        repaired,
    ) in rows:
        event = {"kind": "alert" if alert else "event", "module": "aegislib", "start": start, "reason": reason}
        event |= {"category": ["network", "intrusion_detection"], "type": ["connection"], "id": flow, "created": now}
        transport = PROTOCOL_NAMES.get(int(protocol), "").lower() if protocol and protocol.isdigit() else None
        yield {
            "@timestamp": start or now,
            "ecs": {"version": ECS_VERSION},
            "event": {name: value for name, value in event.items() if value},
            "source": _host(src) | _port(src_port),
            "destination": _host(dst) | _port(dst_port),
            "network": {"iana_number": protocol, "transport": transport} if transport else {},
            "rule": {"id": policy.id} | ({"name": family} if family else {}),
            "log": {"file": {"path": source}},
            "aegis": {
                "row": row,
                "score": score,
                "alert": alert,
                "repaired": repaired,
                "family": family,
                "reason": reason,
            },
        }


def json_rows(answers: pd.DataFrame, policy: Policy) -> bytes:
    """One object a line, with Elastic Common Schema's field names. Our own fields are under `aegis`."""
    return "".join(json.dumps(record) + "\n" for record in _records(answers, policy)).encode() if len(answers) else b""
