"""One edit of a flow, and the row that a meter would then write. Each outcome here is one that packets can produce."""

from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from aegislib.flows.features import FAR, Columns, any_of, between_groups, packet_count
from aegislib.flows.meters import Meter
from aegislib.threats.budget import Clock, least_header, packets_each_way


class Edit(NamedTuple):
    """Each field is a tensor. Packets and their sizes are as the meter counts them, and times in microseconds.

    First the flow is reshaped:
      send, reply      factors on the payload of each forward and each backward packet
      fewer_sent       forward packets left out
      more_replies     backward packets added (if negative, left out), each right behind another
      more_size        payload in each of those added
      speed            a factor on every gap
    Then it is added to:
      pad_smallest, pad, pad_largest   bytes added to the smallest forward packet, to each other, and to the largest
      echoed           the share of that padding which comes back
      packets, size    forward packets appended, and the bytes of each
      answers, answer_size, resets     how many of those draw an answer, its bytes, and how many answers are resets
      lag              from an appended packet to its answer
      delay            time added
      tail             the share of the delay spent before the appended packets, in equal gaps
      jitter           the share of the rest that lengthens the longest gap; what remains stretches all gaps evenly
      claimed          bytes that the sender acknowledges and the receiver never sent
    """

    send: Tensor
    reply: Tensor
    fewer_sent: Tensor
    more_replies: Tensor
    more_size: Tensor
    speed: Tensor
    pad_smallest: Tensor
    pad: Tensor
    pad_largest: Tensor
    echoed: Tensor
    packets: Tensor
    size: Tensor
    answers: Tensor
    answer_size: Tensor
    resets: Tensor
    lag: Tensor
    delay: Tensor
    tail: Tensor
    jitter: Tensor
    claimed: Tensor

    def table(self) -> pd.DataFrame:
        """A row for each edit, and a column for each field."""
        return pd.DataFrame(
            torch.stack(torch.broadcast_tensors(*self), -1).flatten(0, -2).numpy(), columns=self._fields
        )


def edited(flow: Columns, edit: Edit, meter: Meter, clock: Clock) -> Columns:
    """The measured columns after `edit`. The edit that changes nothing returns every value bit for bit."""
    fwd, bwd = packets_each_way(flow, meter)
    sent, header = fwd.high - edit.fewer_sent, least_header(flow, meter)
    padding = (edit.pad_largest * any_of(sent) + edit.pad_smallest * (sent > 1) + edit.pad * (sent - 2).relu()).floor()

    def growth(volume: Tensor, packets: Tensor, factor: Tensor) -> Tensor:
        return ((volume - packets * header).relu() * (factor - 1)).round()

    forward = growth(flow["fwd_bytes"], fwd.high, edit.send) - edit.fewer_sent * header
    backward = growth(flow["bwd_bytes"], bwd.low, edit.reply) + edit.more_replies * (header + edit.more_size)
    added_time = flow["duration"] * (edit.speed - 1) + edit.delay + edit.lag * (edit.answers == edit.packets)
    new = flow | {
        "duration": flow["duration"] + (added_time / clock.tick).trunc() * clock.tick,
        "fwd_bytes": flow["fwd_bytes"] + forward + padding + edit.packets * edit.size,
        "bwd_bytes": flow["bwd_bytes"] + backward + (padding * edit.echoed).floor() + edit.answers * edit.answer_size,
    }
    changes = {
        "packets": edit.packets - edit.fewer_sent + edit.more_replies + edit.answers,
        "fwd_packets": edit.packets - edit.fewer_sent,
        "bwd_packets": edit.more_replies + edit.answers,
        "bwd_psh_flags": edit.more_replies * any_of(edit.more_size),
        "bwd_rst_flags": edit.resets,
    }
    new |= {name: flow[name] + change for name, change in changes.items() if name in flow}
    if "response_body_bytes" in flow:
        new["response_body_bytes"] = (flow["response_body_bytes"] * edit.reply).round()
    if "bwd_payload_bytes" in flow:
        answered = edit.answers * (edit.answer_size - header) + (padding * edit.echoed).floor()
        new["bwd_payload_bytes"] = (flow["bwd_payload_bytes"] * edit.reply).round() + edit.claimed
        new["bwd_payload_bytes"] += answered * (header != meter.headers.tcp)
    if "iat_max" in flow:
        new |= _forward_sizes(flow, edit) | _backward_sizes(flow, edit) | _gaps(flow, edit)
    return new


class _Sample(NamedTuple):
    """Sizes or gaps, by their count, mean, sample variance, least and largest."""

    count: Any
    mean: Tensor
    variance: Tensor
    least: Tensor
    largest: Tensor

    def with_more(self, added: Tensor, value: Tensor) -> _Sample:
        """With `added` more values, all equal."""
        count, freedom = self.count + added, (self.count + added - 1).clamp(min=1)
        variance = self.variance * ((self.count - 1).clamp(min=1) / freedom)
        return _Sample(
            count,
            self.mean + (value - self.mean) * (added / count.clamp(min=1)),
            variance + between_groups(self.count, self.mean, added, value) / freedom,
            torch.where(added > 0, value.minimum(self.least + FAR * (self.count == 0)), self.least),
            self.largest.maximum(any_of(added) * value),
        )

    def raised(self, value: Tensor, by: Tensor) -> _Sample:
        """With one of its values raised. Its least and largest are left to the caller."""
        count = self.count.clamp(min=1)
        squares = by * (2 * (value - self.mean) + by * (1 - 1 / count)) * (count > 1)  # one value has no spread
        return self._replace(mean=self.mean + by / count, variance=self.variance + squares / (count - 1).clamp(min=1))

    def columns(self, side: str) -> Columns:
        names = (f"{side}_length_{name}" for name in ("min", "max", "std"))
        return dict(zip(names, (self.least.round(), self.largest.round(), self.variance.relu().sqrt()), strict=True))


def _sizes(flow: Columns, side: str, factor: Tensor) -> _Sample:
    count = flow[f"{side}_packets"]
    least, largest, std = (flow[f"{side}_length_{name}"] * factor for name in ("min", "max", "std"))
    return _Sample(count, flow[f"{side}_bytes"] / count.clamp(min=1) * factor, std.square(), least, largest)


def _forward_sizes(flow: Columns, edit: Edit) -> Columns:
    """Larger packets get no less padding than smaller ones, so the smallest and the largest stay so."""
    sizes = _sizes(flow, "fwd", edit.send)
    smallest = torch.where(sizes.count > 1, edit.pad_smallest, edit.pad_largest)
    padded = sizes.raised(sizes.largest, edit.pad_largest - edit.pad)
    padded = padded.raised(sizes.least, (edit.pad_smallest - edit.pad) * (sizes.count > 1))
    padded = padded._replace(
        mean=padded.mean + edit.pad, least=sizes.least + smallest, largest=sizes.largest + edit.pad_largest
    )
    return padded.with_more(edit.packets, edit.size).columns("fwd")


def _backward_sizes(flow: Columns, edit: Edit) -> Columns:
    sizes = _sizes(flow, "bwd", edit.reply).with_more(edit.more_replies, edit.more_size)
    return sizes.with_more(edit.answers, edit.answer_size).columns("bwd")


def _gaps(flow: Columns, edit: Edit) -> Columns:
    count, duration = (packet_count(flow) - 1).relu(), flow["duration"] * edit.speed
    body, tail_gap = edit.delay * (1 - edit.tail), edit.delay * edit.tail / edit.packets.clamp(min=1)
    jitter, stretch = body * edit.jitter, body * (1 - edit.jitter)

    # Stretching multiplies every gap. Gaps that are all zero grow by equal amounts instead.
    factor = edit.speed * (1 + stretch / torch.where(duration > 0, duration, 1))
    mean = (duration + stretch) / count.clamp(min=1)
    longest = torch.where(duration > 0, flow["iat_max"] * factor, flow["iat_max"] + mean)
    zero = torch.zeros_like(mean)
    gaps = _Sample(count, mean, (flow["iat_std"] * factor).square(), zero, longest + jitter).raised(longest, jitter)

    # An answer cuts the gap after its packet in two, unless that packet is the last.
    cut = edit.answers.minimum((edit.packets - 1).relu())
    gaps = gaps.with_more(edit.more_replies, zero).with_more(edit.packets - cut, tail_gap)
    gaps = gaps.with_more(cut, tail_gap - edit.lag).with_more(edit.answers, edit.lag)
    return {"iat_max": gaps.largest.round(), "iat_std": gaps.variance.relu().sqrt()}


def one_piece(flow: Columns, pieces: int, meter: Meter, clock: Clock) -> Columns:
    """One of the equal flows that `flow` could be split into. Each needs a forward packet, so there may be fewer.

    This is an estimate: a row does not say which packets would go where.
    """
    count = (packets_each_way(flow, meter)[0].high / meter.copies).floor().clamp(1, pieces)
    divided = ("packets", "bytes", "_flags")
    piece = flow | {name: (column / count).ceil() for name, column in flow.items() if name.endswith(divided)}
    piece["duration"] = (flow["duration"] / count / clock.tick).floor() * clock.tick * (packet_count(piece) > 1)
    piece["duration"] = torch.where(count > 1, piece["duration"], flow["duration"])
    totals = {"fwd_length": piece["fwd_bytes"], "bwd_length": piece["bwd_bytes"], "iat": piece["duration"]}
    for name in flow:
        if (total := totals.get(name.rpartition("_")[0])) is not None:
            piece[name] = torch.where(count > 1, flow[name].minimum(total), flow[name])
    return piece
