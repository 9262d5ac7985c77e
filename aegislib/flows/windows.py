"""The BRC paper's records: 41 features of the flows that one host starts in one second.

The paper does not list them. Ours cover volume, timing, protocol mix, diversity and size entropy. Flow files hold
no payload bytes, so the entropy of the flows' sizes, in powers of two, stands in for payload entropy.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.errors import InputError
from aegislib.flows.context import Follower
from aegislib.flows.features import Columns
from aegislib.flows.meters import Meter

QUANTITIES = ("packets", "fwd_bytes", "bwd_bytes", "duration", "packet_size", "byte_rate")
VARIED = ("src_port", "dst_port", "dst_ip")
FLAGS = ("state", "syn_flags", "fin_flags", "rst_flags")
CONTEXT = ("timestamp", "src_ip", "protocol", *VARIED, *FLAGS)
NAMES = (
    *(f"{quantity}_{statistic}" for statistic in ("mean", "std", "max", "entropy") for quantity in QUANTITIES),
    *(f"{quantity}_sum" for quantity in QUANTITIES[:3]),
    "unanswered_share",
    "flows",
    *(f"inter_arrival_{statistic}" for statistic in ("mean", "std", "skew", "max")),
    *(f"{protocol}_share" for protocol in ("tcp", "udp", "icmp")),
    *(f"{name}_diversity" for name in VARIED),
    "dst_port_entropy",
    "flag_entropy",
)
FIXED = 13  # the last of NAMES, which no edit changes
OCTAVES = 32


class Windows(NamedTuple):
    """owner: (flows,), each flow's window, numbered in time order. fixed: (windows, FIXED)."""

    owner: Tensor
    fixed: Tensor


def _codes(*columns: np.ndarray) -> np.ndarray:
    """Rows that agree in every column get one code."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        own, distinct = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes


def group_windows(flows: pd.DataFrame) -> Windows:
    """flows: canonical, with parsed times. A column of CONTEXT that is absent counts as constant."""
    if "timestamp" not in flows or "src_ip" not in flows or flows["timestamp"].hasnans:
        raise InputError("windows need a time and a source address for every flow")
    moment = flows["timestamp"].to_numpy("datetime64[us]").astype(np.int64)
    order = moment.argsort(kind="stable")
    column = {name: flows[name].to_numpy()[order] if name in flows else 0 * order for name in CONTEXT[1:]}
    owner = _codes(moment[order] // 1_000_000, column["src_ip"])
    count = np.bincount(owner)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner, values) / count

    def repeats(*columns: np.ndarray) -> np.ndarray:
        """For each flow, how many in its window share its value."""
        codes = _codes(owner, *columns)
        return np.bincount(codes)[codes]

    # Each flow's wait since the last in its window; the first waits from the start of the second.
    by_window, since = owner.argsort(kind="stable"), moment[order] % 1_000_000 / 1e6
    gaps, follows = since.copy(), np.diff(owner[by_window]) == 0
    gaps[by_window[1:][follows]] -= since[by_window[:-1][follows]]
    deviation, longest = gaps - mean(gaps)[owner], np.zeros(len(count))
    np.maximum.at(longest, owner, gaps)
    spread = np.sqrt(mean(deviation**2))
    fixed = [count, mean(gaps), spread, mean(deviation**3) / np.maximum(spread, 1e-6) ** 3, longest]
    fixed += [mean(column["protocol"] == number) for number in (6, 17, 1)]
    fixed += [mean(1 / repeats(column[name])) for name in VARIED]
    fixed += [mean(np.log2(count[owner] / repeats(*(column[n] for n in names)))) for names in (["dst_port"], FLAGS)]
    return Windows(torch.from_numpy(owner[order.argsort()]), torch.from_numpy(np.stack(fixed, 1)))


def window_features(flow: dict[str, Tensor], windows: Windows) -> Tensor:
    """flow: measured columns, each (flows, ...) -> (windows, ..., 41), float32. The trailing axes hold edits."""
    owner, fixed = windows
    packets = flow["packets"] if "packets" in flow else flow["fwd_packets"] + flow["bwd_packets"]
    volume, duration = flow["fwd_bytes"] + flow["bwd_bytes"], flow["duration"]
    quantities = [
        packets,
        flow["fwd_bytes"],
        flow["bwd_bytes"],
        duration,
        volume / packets.clamp(min=1),
        1e6 * volume / duration.clamp(min=1),
    ]
    values = torch.stack(torch.broadcast_tensors(*quantities), -1)
    shape, ones = (len(fixed), *values.shape[1:]), [1] * (values.ndim - 1)
    count, spread_owner = fixed[:, 0].view(-1, *ones), owner.view(-1, *ones).expand_as(values)

    def total(each: Tensor) -> Tensor:
        return each.new_zeros(len(fixed), *each.shape[1:]).index_add_(0, owner, each)

    mean = total(values) / count
    std = (total((values - mean[owner]).square()) / count).sqrt()
    largest = values.new_zeros(shape).scatter_reduce_(0, spread_owner, values, "amax")
    bucket = spread_owner * OCTAVES + torch.frexp(values).exponent.clamp(0, OCTAVES - 1)
    alike = torch.zeros(len(fixed) * OCTAVES, *shape[1:], dtype=torch.int32).scatter_add_(
        0, bucket, torch.ones_like(bucket, dtype=torch.int32)
    )
    entropy = total((count[owner] / alike.gather(0, bucket)).log2()) / count
    unanswered = total((values[..., 2:3] == 0).to(values)) / count
    rest = fixed.view(len(fixed), *ones[1:], -1).expand(*shape[:-1], -1)
    return torch.cat([mean, std, largest, entropy, (mean * count)[..., :3], unanswered, rest], -1).float()


@dataclass(frozen=True)
class HostSeconds:
    """The context in which a flow's row is its window's: the window's number, and its features.

    Files need not be in time order, so a window is whole only once they have all been read.
    """

    kind: ClassVar[str] = "host seconds"
    streams: ClassVar[bool] = False
    reads = CONTEXT
    counts = ()

    def names(self, measured: tuple[str, ...]) -> tuple[str, ...]:
        return ("window", *NAMES)

    def features(self, flow: Columns, meter: Meter) -> Columns:
        return {name: flow[name] for name in NAMES}

    def follower(self, dates: str | None) -> Follower:
        def follow(flows: pd.DataFrame, measured: Columns) -> Columns:
            windows = group_windows(flows)
            features = window_features(measured, windows)[windows.owner].double()
            return dict(zip(self.names(()), [windows.owner.double(), *features.T], strict=True))

        return follow

    def stored(self) -> dict[str, Any]:
        return {}
