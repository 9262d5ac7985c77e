"""How far an attacker may edit a flow, and what a flow's row says of the room for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aegislib.errors import number_between, whole_number
from aegislib.flows.features import NO_PROTOCOL, TCP, Columns, any_of
from aegislib.flows.meters import Meter
from aegislib.threats.intervals import Interval

ROUND_TRIP = 1e6  # microseconds: the longest that a receiver is taken to need to answer
SPEED_UP = 2  # under `reshape`, of a flow's packets
SLOWDOWN = 2  # under `reshape`, of the rate at which flows start
MOST = 1e6  # of any part of a budget


@dataclass(frozen=True)
class Budget:
    """pad: bytes a packet. packets: appended packets. delay: seconds.

    reshape: the factor by which the reply may grow or shrink, and what is sent may shrink. 1 is the `add` attacker.
    """

    pad: int = 250
    packets: int = 10
    delay: float = 5.0
    reshape: float = 1.25

    def __post_init__(self) -> None:
        checked = {name: number_between(name, getattr(self, name), int(name == "reshape"), MOST) for name in vars(self)}
        vars(self).update(checked | {name: whole_number(name, checked[name]) for name in ("pad", "packets")})

    def scaled(self, name: str, factor: float) -> float:
        """One part, multiplied. For `reshape` that is the part above 1."""
        base = int(name == "reshape")
        value = min(base + (getattr(self, name) - base) * factor, MOST)
        return int(value) if name in ("pad", "packets") else value

    @property
    def speed_up(self) -> float:
        return SPEED_UP if self.reshape > 1 else 1

    @property
    def slowdown(self) -> float:
        return SLOWDOWN if self.reshape > 1 else 1

    def fewest(self, packets: Tensor) -> Tensor:
        return (packets / self.reshape).ceil()

    def most(self, packets: Tensor) -> Tensor:
        return (packets * self.reshape).floor()


class Clock(NamedTuple):
    """What a meter's own rows show of its settings, in microseconds: its resolution, and its longest flow."""

    tick: float = 1.0
    longest: float = 0.0

    @classmethod
    def of(cls, durations: Tensor) -> Clock:
        return cls(float(max(1, np.gcd.reduce(durations.long().numpy()))), float(durations.max()))


def protocol_of(flow: Columns) -> Tensor:
    return flow["protocol"] if "protocol" in flow else torch.full_like(flow["duration"], NO_PROTOCOL)


def least_header(flow: Columns, meter: Meter) -> Tensor:
    return meter.headers.other + (meter.headers.tcp - meter.headers.other) * (protocol_of(flow) == TCP).double()


def packets_each_way(flow: Columns, meter: Meter) -> tuple[Interval, Interval]:
    """Forward and backward packets. Where the meter gives only a total, the ranges that its bytes allow."""
    if "packets" not in flow:
        return Interval(*[flow["fwd_packets"]] * 2), Interval(*[flow["bwd_packets"]] * 2)
    total, header = flow["packets"], least_header(flow, meter)
    volumes = flow["fwd_bytes"], flow["bwd_bytes"]
    least = [any_of(volume) for volume in volumes]
    most = [
        torch.where(header > 0, (volume / header).floor(), total).minimum(total - other).maximum(own)
        for volume, own, other in zip(volumes, least, least[::-1], strict=True)
    ]
    fwd, bwd = (Interval((total - most[1 - k]).maximum(least[k]).minimum(most[k]), most[k]) for k in (0, 1))
    return fwd, bwd
