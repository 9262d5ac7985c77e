"""What a detector sees of the flows around a flow. One interface serves `tune`, `score` and the game's windows."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import pandas as pd

from aegislib.flows.features import Columns
from aegislib.flows.meters import Meter

# Takes each batch of canonical flows in the order of the log, with its measured columns, and gives the context's.
type Follower = Callable[[pd.DataFrame, Columns], Columns]


class Context(Protocol):
    """kind: its name in a saved policy. streams: it can answer a flow as soon as that has arrived."""

    kind: ClassVar[str]
    streams: ClassVar[bool]

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that it takes beside the measurements."""

    @property
    def counts(self) -> tuple[str, ...]:
        """The columns of a row that count flow starts, which fall if an attacker slows down."""

    def names(self, measured: tuple[str, ...]) -> tuple[str, ...]:
        """The columns of a row."""

    def features(self, flow: Columns, meter: Meter) -> Columns:
        """From the columns of a row."""

    def follower(self, dates: str | None) -> Follower:
        """One that has seen nothing yet. dates: as for `read_flows`."""

    def stored(self) -> dict[str, Any]:
        """The arguments that make it again."""
