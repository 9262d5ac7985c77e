"""From points of the unit cube to edits that keep to the budget, the wire and the meter's timeouts."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from aegislib.flows.features import ICMP, ICMP6, NO_PROTOCOL, TCP, UDP, Columns, any_of, packet_count
from aegislib.flows.meters import Meter
from aegislib.flows.schema import Schema
from aegislib.threats.budget import ROUND_TRIP, Budget, Clock, least_header, packets_each_way, protocol_of
from aegislib.threats.moves import Edit

MOST_CLAIMED = 2**30  # bytes, within TCP's sequence numbers
LARGEST_PACKET = 65_535  # bytes, in IP


def coordinates(schema: Schema, budget: Budget) -> list[str]:
    """The coordinates of a move that can change a row of this schema. Each does nothing at 0 and most at 1."""
    statistics = "iat_max" in schema.columns
    names = ["pad", "packets", "size", "answers", "answer_size", "delay", "lag"]
    names += ["spare_most", "spare_smallest", "tail", "jitter"] * statistics
    names += ["resets"] * ("bwd_rst_flags" in schema.columns) + ["claimed"] * ("bwd_payload_bytes" in schema.columns)
    names += ["decoys", *["slowdown"] * (budget.reshape > 1)] * bool(schema.counts)
    if budget.reshape > 1:
        names += ["send_less", "larger_reply", "smaller_reply", "more_replies", "speed"]
        # A row's statistics do not say what they would be without some of its packets.
        names += ["more_size"] if statistics else ["fewer_sent", "fewer_replies"]
    return names


def _whole(share: Tensor, most: Tensor | float) -> Tensor:
    """Each whole number from 0 to `most` gets an equal part of the unit interval."""
    return (share * (most + 1)).floor().clamp(max=most)


def _time_left(flow: Columns, gaps: Tensor, meter: Meter, clock: Clock) -> Tensor:
    """How much longer the flow can last as one. A limit that it is already past cannot have been the meter's."""
    protocol, limits, duration = protocol_of(flow), meter.timeouts, flow["duration"]
    silence = torch.where(protocol == UDP, limits.udp, torch.where(protocol == TCP, limits.tcp, limits.other))
    attempt = torch.where((protocol == TCP) & (flow["bwd_bytes"] == 0), limits.attempt, math.inf)
    whole = torch.full_like(duration, max(limits.flow, clock.longest))
    left = [
        torch.where(duration > most, math.inf, most - duration)
        for most in (silence * gaps.clamp(min=1), attempt, whole)
    ]
    return left[0].minimum(left[1]).minimum(left[2])


def edit_at(point: dict[str, Tensor], flow: Columns, budget: Budget, meter: Meter, clock: Clock) -> Edit:
    """point: the `coordinates`, each (n or 1, q) in [0, 1]. flow: measured columns, each (n, 1)."""
    zero = flow["duration"].new_zeros(1, 1)
    at = defaultdict(lambda: zero, point)
    protocol, header, copies, cap = protocol_of(flow), least_header(flow, meter), meter.copies, meter.size_cap
    tcp, ping = (protocol == TCP) | (protocol == NO_PROTOCOL), (protocol == ICMP) | (protocol == ICMP6)
    counts_payload = tcp | (protocol == UDP) | meter.icmp_payload
    # Where the meter gives only a total, the attacker's best case: as many packets as possible are forward.
    fwd, bwd = packets_each_way(flow, meter)
    sent, replies = fwd.high, bwd.low

    def some(share: Tensor, most: Tensor | float) -> Tensor:
        return copies * _whole(share, most // copies)

    def roomy(largest: Tensor) -> Tensor:
        """The largest packet possible. A meter that has seen past the wire's limit sees packets before they are cut."""
        return torch.where(largest > cap, LARGEST_PACKET, cap)

    fewer_sent = some(at["fewer_sent"], sent - budget.fewest(sent))
    more_replies = some(at["more_replies"], budget.most(replies) - replies)
    more_replies = more_replies - some(at["fewer_replies"], replies - budget.fewest(replies))
    send, reply = budget.reshape ** -at["send_less"], budget.reshape ** (at["larger_reply"] - at["smaller_reply"])
    sent_payload, reply_payload = (
        (flow["fwd_bytes"] - sent * header).relu(),
        (flow["bwd_bytes"] - replies * header).relu(),
    )

    if "iat_max" in flow:
        largest_reply = flow["bwd_length_max"]
        reply = reply.minimum(roomy(largest_reply) / largest_reply)
        left_over = reply_payload * (budget.reshape - reply).relu() / more_replies.clamp(min=1)
        more_size = (at["more_size"] * left_over.minimum(largest_reply * reply)).floor()
        room = (roomy(flow["fwd_length_max"]) - flow["fwd_length_max"] * send).floor().clamp(0, budget.pad)
        pad_largest = _whole(at["pad"], room * any_of(sent) * counts_payload)
        pad = (pad_largest * (1 - at["spare_most"])).floor()
        pad_smallest = (pad * (1 - at["spare_smallest"])).floor()
    else:
        # Payload must still fit the packets that carry it, or be packed no tighter than it was.
        def fitting(payload: Tensor, before: Tensor, after: Tensor) -> Tensor:
            return (after * (cap - header) / payload).maximum(after / before).nan_to_num(1, LARGEST_PACKET)

        kept = sent - fewer_sent
        send = send.minimum(fitting(sent_payload, sent, kept))
        reply, more_size = reply.minimum(fitting(reply_payload, replies, replies + more_replies)), zero
        # The padding that fits however the payload is spread: in the packets that cannot be nearly full, or in part.
        space, payload = roomy(flow["fwd_bytes"] / sent.clamp(min=1)) - header, sent_payload * send
        spacious = (kept - (payload / (space - budget.pad).clamp(min=1)).floor()).relu() * (space > budget.pad)
        room = (budget.pad * spacious).maximum((kept * space - payload).relu() * (budget.pad / space).clamp(max=1))
        pad_smallest = pad = pad_largest = at["pad"] * room / kept.clamp(min=1)

    packets = some(at["packets"], budget.packets * copies)
    options = tcp * (meter.headers.usual - meter.headers.tcp)
    empty = torch.where(tcp, meter.headers.tcp, header)
    size = empty + _whole(at["size"], (options + budget.pad).minimum(cap - empty) * counts_payload)
    answers = some(at["answers"], packets * (tcp | (replies > 0)))
    as_before = (header + reply_payload / replies.clamp(min=1) * reply).floor()
    answer_size = torch.where(tcp, empty + _whole(at["answer_size"], options), torch.where(ping, size, as_before))

    # Delay is warped, so that a search tries microseconds as well as seconds.
    speed, old_gaps = budget.speed_up ** -at["speed"], (packet_count(flow) - 1).relu()
    time_left = _time_left(flow, old_gaps + packets, meter, clock) + flow["duration"] * (1 - speed)
    delay = _whole(at["delay"].square().square(), time_left.floor().clamp(max=round(budget.delay * 1e6)))
    delay = delay * any_of(old_gaps + packets)  # a lone packet has no gap to lengthen
    tail = torch.where(old_gaps > 0, at["tail"] * any_of(packets), 1)
    slowest = (time_left - delay).clamp(max=ROUND_TRIP)
    if "iat_max" in flow:  # each answer comes before the next appended packet
        slowest = torch.where(packets > 1, slowest.minimum(delay * tail / packets.clamp(min=1)), slowest)
    return Edit(
        send=send,
        reply=reply,
        fewer_sent=fewer_sent,
        more_replies=more_replies,
        more_size=more_size,
        speed=speed,
        pad_smallest=pad_smallest,
        pad=pad,
        pad_largest=pad_largest,
        echoed=ping * (replies / sent.clamp(min=1)).clamp(max=1),
        packets=packets,
        size=size,
        answers=answers,
        answer_size=answer_size,
        resets=answers * tcp * (at["resets"] > 0.5) * (not meter.ends_at_close),
        lag=(at["lag"].square() * slowest).floor() * any_of(answers),
        delay=delay,
        tail=tail,
        jitter=at["jitter"],
        claimed=(MOST_CLAIMED ** at["claimed"] - 1).floor() * tcp * any_of(replies) * any_of(packets),
    )
