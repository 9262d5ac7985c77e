"""The features that a flow detector sees, computed from the columns that a meter measured.

A file's own rates and means are never read. Meters disagree on them (the original CICFlowMeter counts the first
packet twice, and writes Infinity), and an edited row must be described exactly as a real one is.
"""

from typing import Any

from aegislib.flows.meters import Meter

# Canonical column -> a tensor or an Interval. All of one kind, and broadcastable.
Columns = dict[str, Any]

ICMP, TCP, UDP, ICMP6 = 1, 6, 17, 58
NO_PROTOCOL = -1  # the row does not say, so it may be TCP
FAR = 1e18  # beyond any packet size: it takes an absent direction out of a minimum


def any_of(count: Any) -> Any:
    """1 where a whole count is positive, else 0."""
    return count.clamp(max=1)


def squared_deviations(std: Any, count: Any) -> Any:
    return std.square() * (count - 1).clamp(min=0)


def between_groups(count: Any, mean: Any, other_count: Any, other_mean: Any) -> Any:
    """The squared deviations that pooling two groups adds to those within them."""
    return (mean - other_mean).square() * (count * (1 - count / (count + other_count).clamp(min=1)))


def packet_count(flow: Columns) -> Any:
    return flow["packets"] if "packets" in flow else flow["fwd_packets"] + flow["bwd_packets"]


def never_acknowledged(protocol: Any) -> Any:
    """1 for a protocol that is known and is not TCP, else 0."""
    return any_of((protocol - TCP).square()) * any_of(protocol - NO_PROTOCOL)


def derived_features(flow: Columns, meter: Meter) -> Columns:
    """The measured columns, followed by everything that can be recomputed from them."""
    out = dict(flow)
    packets, volume = packet_count(flow), flow["fwd_bytes"] + flow["bwd_bytes"]
    seconds = flow["duration"].clamp(min=1) / 1e6
    out["bytes_per_second"], out["packets_per_second"] = volume / seconds, packets / seconds
    out["iat_mean"] = flow["duration"] / (packets - 1).clamp(min=1)
    out["length_mean"] = volume / packets.clamp(min=1)
    if meter.headers.tcp and "protocol" in flow:  # the part of the reply that no acknowledgement can inflate
        out["non_tcp_bwd_bytes"] = flow["bwd_bytes"] * never_acknowledged(flow["protocol"])
    if "packets" in flow:
        out["bytes"] = volume
        out["fwd_byte_share"] = flow["fwd_bytes"] / volume.clamp(min=1)
        return out

    for side in ("fwd", "bwd"):
        out[f"{side}_length_mean"] = flow[f"{side}_bytes"] / flow[f"{side}_packets"].clamp(min=1)
        out[f"{side}_packets_per_second"] = flow[f"{side}_packets"] / seconds
    out["down_up_ratio"] = flow["bwd_packets"] / flow["fwd_packets"].clamp(min=1)
    if "iat_max" in flow:
        fwd, bwd = flow["fwd_packets"], flow["bwd_packets"]
        out["length_max"] = flow["fwd_length_max"].maximum(flow["bwd_length_max"])
        out["length_min"] = flow["fwd_length_min"].minimum(flow["bwd_length_min"] + FAR * (1 - any_of(bwd)))
        spread = squared_deviations(flow["fwd_length_std"], fwd) + squared_deviations(flow["bwd_length_std"], bwd)
        spread = spread + between_groups(fwd, out["fwd_length_mean"], bwd, out["bwd_length_mean"])
        out["length_variance"] = spread.clamp(min=0) / (packets - 1).clamp(min=1)
        out["length_std"] = out["length_variance"].sqrt()
        out["packet_size_mean"] = out["length_mean"]
        out["fwd_segment_mean"], out["bwd_segment_mean"] = out["fwd_length_mean"], out["bwd_length_mean"]
    return out
