"""Editing and metering simulated packets, with the corrected CICFlowMeter's definitions.

It works from the packets alone and shares no formula with the edit threat model, whose oracle it is.
"""

from typing import Any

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


def _edited_flow(flow: pd.DataFrame, edit: Any) -> pd.DataFrame:
    forward = flow["forward"].to_numpy()
    size = flow["size"].to_numpy() * np.where(forward, edit.send, edit.reply)
    by_size = np.flatnonzero(forward)[size[forward].argsort(kind="stable")]
    padding = np.full(len(by_size), edit.pad)
    padding[0], padding[-1] = edit.pad_smallest, edit.pad_largest
    size[by_size] += padding

    gaps, waited = np.diff(flow["time"].to_numpy()) * edit.speed, edit.delay * edit.tail
    if len(gaps):
        shares = gaps / gaps.sum() if gaps.sum() else np.full(len(gaps), 1 / len(gaps))
        gaps = gaps + (edit.delay - waited) * (1 - edit.jitter) * shares
        gaps[gaps.argmax()] += (edit.delay - waited) * edit.jitter
    times = np.r_[0, gaps.cumsum()]

    new = [(times[-1], edit.more_size, False, edit.more_size > 0, False)] * int(edit.more_replies)
    for k in range(int(edit.packets)):
        sent = times[-1] + waited * (k + 1) / edit.packets
        new.append((sent, edit.size, True, False, False))
        if k < edit.answers:
            new.append((sent + edit.lag, edit.answer_size, False, False, k < edit.resets))
    added = pd.DataFrame(new, columns=["time", "size", "forward", "psh", "rst"])
    kept = flow.assign(time=times, size=size)
    return pd.concat([kept, added.assign(flow=flow["flow"].iat[0], syn=False, fin=False)]) if new else kept


def edit_packets(packets: pd.DataFrame, edits: pd.DataFrame) -> pd.DataFrame:
    """Carry out an edit on each flow, packet by packet. edits: a row a flow, as `Edit.table` gives them."""
    pairs = zip(packets.groupby("flow"), edits.itertuples(), strict=True)
    return pd.concat([_edited_flow(flow, edit) for (_, flow), edit in pairs], ignore_index=True)
