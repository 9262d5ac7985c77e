"""Editing and metering simulated packets, with the corrected CICFlowMeter's definitions.

It works from the packets alone and shares no formula with the edit threat model, whose oracle it is.
"""

import numpy as np
import pandas as pd


def meter_packets(packets: pd.DataFrame) -> pd.DataFrame:
    """One canonical row per flow, indexed by flow.

    packets: `flow`, `time` (microseconds), `size` (payload bytes), and the booleans `forward`, `syn`, `fin`,
    `rst`, `psh`, sorted by flow and time.
    """
    flow, forward = packets["flow"], packets["forward"]
    time, size = packets["time"].groupby(flow), packets["size"].groupby(flow)
    gaps = time.diff().groupby(flow)
    duration = time.max() - time.min()
    seconds = duration.clip(lower=1) / 1e6
    row = {"duration": duration}
    for side, chosen in (("fwd", forward), ("bwd", ~forward)):
        sizes = packets["size"].where(chosen).groupby(flow)
        row |= {f"{side}_packets": sizes.count(), f"{side}_bytes": sizes.sum()}
        row |= {f"{side}_length_{name}": sizes.agg(name) for name in ("max", "min", "mean", "std")}
        row |= {f"{side}_segment_mean": sizes.mean(), f"{side}_packets_per_second": sizes.count() / seconds}
        row |= {f"{side}_{flag}_flags": (packets[flag] & chosen).groupby(flow).sum() for flag in ("psh", "rst")}
    row |= {f"iat_{name}": gaps.agg(name) for name in ("mean", "std", "max")}
    row |= {f"length_{name}": size.agg(name) for name in ("min", "max", "mean", "std")}
    row |= {f"{flag}_flags": packets[flag].groupby(flow).sum() for flag in ("fin", "syn", "rst")}
    row |= {
        "length_variance": size.var(),
        "packet_size_mean": size.mean(),
        "bytes_per_second": size.sum() / seconds,
        "packets_per_second": size.count() / seconds,
        "down_up_ratio": row["bwd_packets"] / row["fwd_packets"],
        "bwd_urg_flags": 0,
    }
    return pd.DataFrame(row).astype(float).fillna(0)


def edit_packets(packets: pd.DataFrame, edits: np.ndarray) -> pd.DataFrame:
    """Carry out an edit on each flow, packet by packet. edits: (flows, 8), as `attacks/edits.py` lists them."""
    edited = []
    for (number, flow), edit in zip(packets.groupby("flow"), edits, strict=True):
        pad, appended, size, acks, _, delay, tail, jitter = edit
        gaps = np.diff(flow["time"].to_numpy())
        waited = delay if not len(gaps) else delay * tail / 100 if appended else 0
        if len(gaps):
            shares = gaps / gaps.sum() if gaps.sum() else np.full(len(gaps), 1 / len(gaps))
            gaps = gaps + (delay - waited) * (1 - jitter / 100) * shares
            gaps[gaps.argmax()] += (delay - waited) * jitter / 100
        times = np.r_[0, gaps.cumsum()]
        edited.append(flow.assign(time=times, size=flow["size"] + pad * flow["forward"]))
        extra = []
        for k in range(int(appended)):
            sent = times[-1] + waited * (k + 1) / appended
            extra += [(sent, size, True), (sent, 0.0, False)][: 2 if k < acks else 1]
        if extra:
            flags = dict.fromkeys(["syn", "fin", "rst", "psh"], False)
            edited.append(pd.DataFrame(extra, columns=["time", "size", "forward"]).assign(flow=number, **flags))
    return pd.concat(edited, ignore_index=True)
