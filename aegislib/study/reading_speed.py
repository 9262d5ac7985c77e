"""Our readers beside pyarrow's own, on simulated flows. Run it with `python -m aegislib.study.reading_speed`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from aegislib.flows.formats import IDENTIFIERS, Dialect, column_tables, measured
from aegislib.flows.reading import flow_batches, read_flows
from aegislib.flows.simulator import simulate_flows
from aegislib.flows.sources import opened
from aegislib.study.timing import in_turns


def as_zeek(flows: pd.DataFrame) -> pd.DataFrame:
    """Simulated flows under the names of Zeek's conn.log. It leaves a flow of one packet without a duration."""
    headers, lasted = np.where(flows["protocol"] == 6, 52, 28), flows["duration"] > 0
    counts = flows[["src_port", "dst_port", "fwd_packets", "bwd_packets", "fwd_bytes", "bwd_bytes"]].astype("Int64")
    columns = {
        "ts": (flows["timestamp"] - pd.Timestamp(0)).dt.total_seconds(),
        "uid": [f"C{k:017x}" for k in range(len(flows))],
        "id.orig_h": flows["src_ip"],
        "id.orig_p": counts["src_port"],
        "id.resp_h": flows["dst_ip"],
        "id.resp_p": counts["dst_port"],
        "proto": flows["protocol"].map({6: "tcp", 17: "udp"}),
        "service": None,
        "duration": (flows["duration"] / 1e6).where(lasted),
        "orig_bytes": counts["fwd_bytes"].where(lasted),
        "resp_bytes": counts["bwd_bytes"].where(lasted),
        **{"conn_state": "SF", "local_orig": "T", "local_resp": "F", "missed_bytes": 0, "history": "ShADadFf"},
        "orig_pkts": counts["fwd_packets"],
        "orig_ip_bytes": counts["fwd_bytes"] + headers * counts["fwd_packets"],
        "resp_pkts": counts["bwd_packets"],
        "resp_ip_bytes": counts["bwd_bytes"] + headers * counts["bwd_packets"],
        "tunnel_parents": None,
    }
    return pd.DataFrame(columns)


def write_logs(folder: Path, rows: int) -> dict[str, Path]:
    """The same simulated flows as CICFlowMeter's CSV, in Zeek's layout and as Zeek's JSON."""
    flows = simulate_flows(20_000)
    spelt = {column.name: column.spellings[0] for column in column_tables()["cicflowmeter"]}
    cic, zeek = flows.reindex(columns=list(spelt), fill_value=0).rename(columns=spelt), as_zeek(flows)
    texts = {
        "CSV": ("flows.csv", cic[:0].to_csv(index=False), cic.to_csv(index=False, header=False)),
        "Zeek": (
            "conn.log",
            "#fields\t" + "\t".join(zeek) + "\n",
            zeek.to_csv(index=False, header=False, sep="\t", na_rep="-"),
        ),
        "JSON": ("conn.json", "", zeek.to_json(orient="records", lines=True)),
    }
    for name, header, body in texts.values():
        (folder / name).write_text(header + body * max(1, round(rows / len(flows))))
    return {kind: folder / name for kind, (name, _, _) in texts.items()}


def _rivals(kind: str, path: Path) -> dict[str, Callable[[], Any]]:
    ((table, layout),) = opened(path, Dialect()).tables
    numbers = set(measured(layout.meter, layout.fields)) - {"protocol"}
    used = {table.header[place]: name for name, (place, _) in layout.fields.items() if name in {*numbers, *IDENTIFIERS}}

    def arrow() -> pa.Table:
        if kind == "JSON":
            words = ("flow_id", "src_ip", "dst_ip", "protocol")
            schema = pa.schema({own: pa.string() if name in words else pa.float64() for own, name in used.items()})
            options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
            return pyarrow.json.read_json(path, parse_options=options)
        return pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(column_names=table.header, skip_rows=1),
            pyarrow.csv.ParseOptions(delimiter="\t" if kind == "Zeek" else ","),
            pyarrow.csv.ConvertOptions(include_columns=list(used), null_values=["", "-"]),
        )

    return {
        "pyarrow": arrow,
        "as score reads": lambda: sum(map(len, flow_batches(path, Dialect(), IDENTIFIERS))),
        "read_flows, every column": lambda: read_flows(path),
    }


def reading_times(rows: int = 1_000_000, turns: int = 5) -> pd.DataFrame:
    """Median seconds. pyarrow reads the columns that `aegis score` uses, on all its threads."""
    with tempfile.TemporaryDirectory() as folder:
        logs = write_logs(Path(folder), rows)
        return pd.DataFrame({kind: in_turns(_rivals(kind, path), turns)[0] for kind, path in logs.items()}).T


if __name__ == "__main__":
    print(reading_times().round(2))
