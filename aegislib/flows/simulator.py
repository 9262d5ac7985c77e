"""Simulated traffic: tables of packet times and sizes, metered into flow rows. Nothing is ever sent.

Each attack family has a benign look-alike, so no detector separates the classes perfectly.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from aegislib.errors import whole_number
from aegislib.flows.features import TCP, UDP
from aegislib.flows.metering import meter_packets

FIRST_DAY = pd.Timestamp("2024-01-01 08:00")
LONGEST_FLOW = 119e6
BURST = 40  # attack flows from one host at a stretch


class Behaviour(NamedTuple):
    """The medians of a kind of flow, which are drawn log-normally with `spread`. `gap` is in microseconds."""

    label: str
    share: float
    protocol: int
    port: int
    packets: float
    forward: float
    fwd_size: float
    bwd_size: float
    gap: float
    spread: float
    resets: float = 0.05


BEHAVIOURS = (
    Behaviour("BENIGN", 0.26, TCP, 443, 18, 0.45, 260, 900, 4e4, 0.8),  # browsing
    Behaviour("BENIGN", 0.17, UDP, 53, 2, 0.1, 40, 120, 8e3, 0.4),  # name look-ups
    Behaviour("BENIGN", 0.06, TCP, 22, 34, 0.5, 90, 140, 3e5, 0.7),  # remote shells
    Behaviour("BENIGN", 0.05, TCP, 443, 10, 0.5, 150, 250, 2e6, 0.7),  # keep-alives
    Behaviour("BENIGN", 0.04, TCP, 443, 50, 0.8, 900, 80, 8e3, 0.7),  # uploads
    Behaviour("BENIGN", 0.02, TCP, 80, 3, 0.7, 0, 0, 2e5, 1.0, 0.7),  # refused connections
    Behaviour("Scan", 0.08, TCP, 0, 2, 0.1, 0, 0, 90, 0.5, 0.9),
    Behaviour("Brute force", 0.07, TCP, 22, 24, 0.5, 25, 45, 1.5e5, 0.25, 0.3),
    Behaviour("Web exploit", 0.06, TCP, 80, 12, 0.55, 600, 330, 1.5e4, 0.25),
    Behaviour("Beacon", 0.06, TCP, 443, 8, 0.55, 70, 60, 3e6, 0.25),
    Behaviour("Exfiltration", 0.05, UDP, 53, 14, 0.5, 210, 30, 2e4, 0.3),
    Behaviour("Flood", 0.08, TCP, 80, 11, 0.6, 45, 1400, 1.5e3, 0.25, 0.8),
)


def simulate_packets(n: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The identifiers and labels of n flows, in time order, and their packets as `meter_packets` takes them."""
    n = whole_number("the number of flows", n, 1)
    draws = np.random.default_rng(whole_number("seed", seed))
    table = pd.DataFrame(BEHAVIOURS)
    kind = draws.choice(len(table), n, p=table["share"] / table["share"].sum())
    flows = table.iloc[kind].reset_index(drop=True)

    # Benign hosts talk all along. Each attack family comes in bursts, from one host at a time.
    attack = (flows["label"] != "BENIGN").to_numpy()
    burst = pd.factorize(kind * n + flows.groupby(kind).cumcount().to_numpy() // BURST)[0]
    span = max(n / 8, 30)
    start = np.where(attack, draws.uniform(0, span, n)[burst] + draws.uniform(0, 20, n), draws.uniform(0, span, n))
    flows["timestamp"] = FIRST_DAY + pd.to_timedelta(np.rint(start * 1e6), unit="us")
    flows["host"] = np.where(attack, draws.integers(2, 14, n)[burst], draws.integers(2, 14, n))
    flows = flows.sort_values("timestamp", kind="stable", ignore_index=True)

    def per_flow(column: str) -> np.ndarray:
        return (flows[column] * np.exp(flows["spread"] * draws.normal(size=n))).to_numpy()

    count = np.rint(per_flow("packets")).clip(2, 400).astype(int)
    flow = np.repeat(np.arange(n), count)
    place = np.arange(len(flow)) - np.repeat(count.cumsum() - count, count)
    last, tcp = place == count[flow] - 1, (flows["protocol"] == TCP).to_numpy()[flow]
    forward = (place == 0) | (draws.random(len(flow)) < flows["forward"].to_numpy()[flow])
    size = np.where(forward, per_flow("fwd_size")[flow], per_flow("bwd_size")[flow])
    empty = tcp & ((place < 2) | last | (draws.random(len(flow)) < 0.25))
    size = np.rint(size * draws.lognormal(0, 0.2, len(flow))).clip(0, 1460) * ~empty
    gaps = np.ceil(per_flow("gap")[flow] * draws.exponential(size=len(flow))) * (place > 0)
    gaps = np.floor(gaps * np.minimum(1, LONGEST_FLOW / np.bincount(flow, gaps))[flow])
    reset = tcp & last & (draws.random(n) < flows["resets"].to_numpy())[flow]
    packets = pd.DataFrame(
        {
            "flow": flow,
            "time": pd.Series(gaps).groupby(flow).cumsum(),
            "size": size,
            "forward": forward,
            "syn": tcp & (place < 2) & ~reset,
            "fin": tcp & last & ~reset,
            "rst": reset,
            "psh": tcp & (size > 0),
        }
    )
    identifiers = pd.DataFrame(
        {
            "timestamp": flows["timestamp"],
            "src_ip": "192.0.2." + flows["host"].astype(str),
            "src_port": draws.integers(32768, 61000, n),
            "dst_ip": "198.51.100." + pd.Series(draws.integers(1, 60, n)).astype(str),
            "dst_port": flows["port"].where(flows["port"] > 0, draws.integers(1, 1024, n)),
            "protocol": flows["protocol"].astype(float),
            "label": flows["label"],
        }
    )
    return identifiers, packets


def simulate_flows(n: int = 12_000, seed: int = 0) -> pd.DataFrame:
    """n simulated flows, labelled and in time order, as `read_flows` would return them."""
    identifiers, packets = simulate_packets(n, seed)
    return identifiers.join(meter_packets(packets)).assign(source="simulated", meter="cicflowmeter-corrected")
