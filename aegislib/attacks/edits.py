"""What a sender can do to its own flow, and the row that a meter would then write.

An edit is eight whole numbers. In order:
  pad       bytes added to every forward packet (where the meter gives no forward count: to all of them together)
  packets   forward packets appended at the end
  size      bytes in each of those, above the meter's smallest empty packet
  acks      how many of them draw an empty acknowledgement, which comes at once
  ack_size  bytes counted for each, above the meter's smallest
  delay     microseconds added to the flow
  tail      percent of the delay spent before the appended packets, in equal gaps
  jitter    percent of the rest that lengthens the longest gap; what remains stretches all gaps evenly
"""

from typing import Any, NamedTuple

from aegislib.attacks.features import FAR, Columns, any_of, between_groups, packet_count
from aegislib.data.formats import Meter


class Edit(NamedTuple):
    """Each field is a tensor or an Interval."""

    pad: Any
    packets: Any
    size: Any
    acks: Any
    ack_size: Any
    delay: Any
    tail: Any
    jitter: Any


def edited(flow: Columns, edit: Edit, meter: Meter) -> Columns:
    """The measured columns after `edit`. An edit of zeros returns every value bit for bit."""
    acks, size = edit.acks.minimum(edit.packets), edit.size + meter.header[0]
    gaps = (packet_count(flow) - 1).clamp(min=0)
    delay = edit.delay * any_of(gaps + edit.packets)  # a lone packet has no gap to lengthen
    new = dict(flow, duration=flow["duration"] + delay)
    new["bwd_bytes"] = flow["bwd_bytes"] + acks * (edit.ack_size + meter.ack[0])
    if "packets" in flow:
        new["packets"] = flow["packets"] + edit.packets + acks
        new["fwd_bytes"] = flow["fwd_bytes"] + edit.pad + edit.packets * size
        return new

    new["fwd_packets"], new["bwd_packets"] = flow["fwd_packets"] + edit.packets, flow["bwd_packets"] + acks
    new["fwd_bytes"] = flow["fwd_bytes"] + edit.pad * flow["fwd_packets"] + edit.packets * size
    if meter.format == "cicflowmeter":
        new |= _sizes(flow, "fwd", edit.pad, edit.packets, size) | _sizes(flow, "bwd", 0, acks, 0)
        new |= _gaps(flow, edit, gaps, delay, acks)
    return new


def _pooled_std(variance: Any, count: Any, added: Any, more_deviation: Any) -> Any:
    """The sample deviation after `added` values bring `more_deviation` (a sum of squares) to `count` values."""
    freedom = (count + added - 1).clamp(min=1)
    return (variance * ((count - 1).clamp(min=1) / freedom) + more_deviation / freedom).clamp(min=0).sqrt()


def _sizes(flow: Columns, side: str, pad: Any, added: Any, size: Any) -> Columns:
    """One direction's size statistics after padding its packets and appending `added` more of `size` bytes."""
    count = flow[f"{side}_packets"]
    mean = flow[f"{side}_bytes"] / count.clamp(min=1) + pad
    variance = flow[f"{side}_length_std"].square()
    return {
        f"{side}_length_max": (flow[f"{side}_length_max"] + pad).maximum(any_of(added) * size),
        f"{side}_length_min": (flow[f"{side}_length_min"] + pad).minimum(FAR * (1 - any_of(added)) + size),
        f"{side}_length_std": _pooled_std(variance, count, added, between_groups(count, mean, added, size)),
    }


def _gaps(flow: Columns, edit: Edit, gaps: Any, delay: Any, acks: Any) -> Columns:
    duration, some_gaps = flow["duration"], gaps.clamp(min=1)
    tail_share = (edit.tail / 100 * any_of(edit.packets)).maximum(1 - any_of(gaps))
    tail, body = delay * tail_share, delay * (1 - tail_share)
    jitter, stretch = body * (edit.jitter / 100), body * (1 - edit.jitter / 100)

    # Stretching multiplies every gap. Gaps that are all zero grow by equal amounts instead.
    factor = 1 + stretch / duration.clamp(min=1)
    longest = flow["iat_max"] * factor + stretch / some_gaps * (1 - any_of(duration))
    lead = (flow["iat_max"] - duration / some_gaps).clamp(min=0) * factor  # of the longest gap over the mean
    deviation = jitter * (2 * lead + jitter * (1 - gaps / some_gaps.square()))

    # The appended gaps are equal, and each acknowledgement adds a gap of zero.
    tail_gap, added = tail / edit.packets.clamp(min=1), edit.packets + acks
    deviation = deviation + between_groups(edit.packets, tail_gap, acks, 0)
    deviation = deviation + between_groups(gaps, (duration + body) / some_gaps, added, tail / added.clamp(min=1))
    return {
        "iat_max": (longest + jitter).maximum(tail_gap).minimum(flow["iat_max"] + delay),
        "iat_std": _pooled_std((flow["iat_std"] * factor).square(), gaps, added, deviation),
    }
