"""Bounds on each measured column of a flow, over everything that an attacker can do to it within a budget.

They must contain every real outcome, and may contain more. They assume no timeout and no largest packet, so they
hold however the meter is set up, and where it sees packets before the network card cuts them to size.
"""

import torch
from torch import Tensor

from aegislib.flows.features import NO_PROTOCOL, TCP, UDP, Columns, any_of, packet_count
from aegislib.flows.meters import Meter
from aegislib.flows.schema import LARGEST
from aegislib.threats.budget import ROUND_TRIP, Budget, Clock, least_header, packets_each_way, protocol_of
from aegislib.threats.intervals import Interval


def column_bounds(flow: Columns, budget: Budget, meter: Meter, clock: Clock) -> dict[str, Interval]:
    """flow: measured columns, each (n,). A budget of nothing gives every column back as it was."""
    protocol, header, factor = protocol_of(flow), least_header(flow, meter), budget.reshape
    fwd, bwd = packets_each_way(flow, meter)
    appended, largest_appended = budget.packets * meter.copies, meter.headers.largest + budget.pad

    def least_bytes(volume: Tensor, packets: Interval) -> Tensor:
        """Payload shrinks and headers do not, but the packets left out may have had the largest headers."""
        kept = budget.fewest(packets.low) * header
        dropped = (packets.high - budget.fewest(packets.high)) * meter.headers.largest
        return (kept + (volume - kept - dropped).clamp(min=0) / factor).floor().minimum(volume)

    # The reply at its largest, before the receiver reacts to anything added.
    replies = budget.most(bwd.high)
    reply_payload = (flow["bwd_bytes"] - bwd.low * header).clamp(min=0)
    reply = flow["bwd_bytes"] + (reply_payload * (factor - 1)).ceil() + (replies - bwd.high) * meter.headers.largest
    if "bwd_length_max" in flow:
        largest_reply = (flow["bwd_length_max"] * factor).ceil()
    else:
        largest_reply = (reply / bwd.low.clamp(min=1)).clamp(min=meter.size_cap).minimum(reply)

    # TCP may acknowledge or reset each appended or padded packet, even where it had been silent.
    tcp = ((protocol == TCP) | (protocol == NO_PROTOCOL)).double()
    acks = tcp * (appended + fwd.high * (budget.pad > 0))
    # Any other receiver that answered may answer each appended request as fully, and echo a ping's padding.
    answering = (protocol != TCP) * any_of(bwd.high)
    echoing = answering * (protocol != UDP)
    each = (replies / fwd.low.clamp(min=1)).ceil()
    answer = (each * largest_reply).minimum(reply).maximum(echoing * each * largest_appended)
    reactions = acks.maximum(answering * appended * each)
    reaction_bytes = (acks * meter.headers.largest).maximum(
        answering * appended * answer + echoing * replies * budget.pad
    )

    more_replies, fewer_replies = replies - bwd.high, bwd.high - budget.fewest(bwd.high)
    fewer = fewer_replies + fwd.high - budget.fewest(fwd.high)
    wait = budget.delay * 1e6 + ROUND_TRIP * any_of(reactions)
    wait = wait + clock.tick * any_of(wait)

    def quickest(time: Tensor) -> Tensor:
        """The meter's clock may have rounded the time up."""
        return (time - clock.tick * (factor > 1)).clamp(min=0).div(budget.speed_up).floor() - clock.tick * (factor > 1)

    def with_reply(count: Tensor, reacted: Tensor | float = 0) -> Interval:
        """A count of the reply's packets of some kind. The last of them stays."""
        return Interval((count - fewer_replies).maximum(any_of(count)), count + more_replies + reacted)

    bounds = {name: Interval(column, column) for name, column in flow.items()}
    bounds["duration"] = Interval(quickest(flow["duration"]).clamp(min=0), flow["duration"] + wait)
    sent = (fwd.high + meter.first_twice) * budget.pad + appended * largest_appended
    bounds["fwd_bytes"] = Interval(least_bytes(flow["fwd_bytes"], fwd), flow["fwd_bytes"] + sent)
    bounds["bwd_bytes"] = Interval(least_bytes(flow["bwd_bytes"], bwd), reply + reaction_bytes)
    if "packets" in flow:
        total = flow["packets"]
        bounds["packets"] = Interval(
            budget.fewest(total).maximum(total - fewer), total + appended + more_replies + reactions
        )
    else:
        bounds["fwd_packets"] = Interval(budget.fewest(fwd.low), fwd.high + appended)
        bounds["bwd_packets"] = Interval(budget.fewest(bwd.low), replies + reactions)
    for name in flow.keys() & {"bwd_psh_flags", "bwd_urg_flags", "bwd_rst_flags"}:
        bounds[name] = with_reply(flow[name], acks if name == "bwd_rst_flags" else 0)
    for name in flow.keys() & {"response_body_bytes", "bwd_payload_bytes"}:
        bounds[name] = Interval((flow[name] / factor).floor(), (flow[name] * factor).ceil())
    if "bwd_payload_bytes" in flow:  # Zeek reads it off the sender's acknowledgement numbers
        claimed = torch.where(acks > 0, LARGEST, bounds["bwd_payload_bytes"].high + reaction_bytes)
        bounds["bwd_payload_bytes"] = Interval(bounds["bwd_payload_bytes"].low, claimed)
    if "iat_max" not in flow:
        return bounds

    largest = {
        "fwd": (flow["fwd_length_max"] + budget.pad).clamp(min=largest_appended * (appended > 0)),
        "bwd": (largest_reply + echoing * budget.pad).maximum(any_of(reactions + more_replies) * meter.headers.largest),
    }
    for side, high in largest.items():
        bounds[f"{side}_length_max"] = Interval((flow[f"{side}_length_max"] / factor).floor(), high)
        if budget.pad or appended or factor > 1:
            bounds |= _up_to(flow, high, f"{side}_length_min", f"{side}_length_std")
    if factor == 1:
        bounds |= _with_every_packet_kept(flow, bounds, budget.pad, protocol == TCP)
    # Packets left out join two gaps. New ones from the receiver take at most a round trip off the longest.
    longest = quickest(flow["iat_max"]) - ROUND_TRIP * any_of(more_replies + tcp * (budget.pad > 0))
    mean_gap = bounds["duration"].low / (packet_count(bounds).high - 1).clamp(min=1)
    bounds["iat_max"] = Interval(
        longest.maximum(mean_gap.floor()).minimum(flow["iat_max"]),
        ((1 + fewer) * flow["iat_max"]).minimum(flow["duration"]).maximum(flow["iat_max"]) + wait,
    )
    if budget.delay or budget.pad or appended or factor > 1:
        bounds |= _up_to(flow, bounds["iat_max"].high, "iat_std")
    return bounds


def _with_every_packet_kept(flow: Columns, bounds: Columns, pad: int, is_tcp: Tensor) -> dict[str, Interval]:
    """Under `add`, the smallest packet sent can only be padded, and a TCP reply only gains packets."""
    sent, least, spread = (bounds[name] for name in ("fwd_length_min", "bwd_length_min", "bwd_length_std"))
    stays = is_tcp & (flow["bwd_packets"] > 0)
    kept = ((flow["bwd_packets"] - 1).relu() / (bounds["bwd_packets"].high - 1).clamp(min=1)).sqrt() * (1 - 1e-6)
    return {
        "fwd_length_min": Interval(sent.low, (flow["fwd_length_min"] + pad).minimum(sent.high)),
        "bwd_length_min": Interval(least.low, flow["bwd_length_min"].where(stays, least.high)),
        "bwd_length_std": Interval(spread.low.maximum(flow["bwd_length_std"] * kept * stays), spread.high),
    }


def _up_to(flow: Columns, largest: Tensor, *names: str) -> dict[str, Interval]:
    """The least value and the deviation of a sample lie between zero and its largest value."""
    return {name: Interval(torch.zeros_like(largest), largest.maximum(flow[name])) for name in names}
