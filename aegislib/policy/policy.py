"""A deployable detector, with what it needs to read flows and to be attacked again."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import safetensors.torch

from aegislib.detectors.detector import Detector
from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.formats import Dialect
from aegislib.flows.meters import Meter
from aegislib.flows.schema import require
from aegislib.flows.sources import Flows
from aegislib.policy.reasons import Explainer
from aegislib.policy.stream import Stream
from aegislib.threats.threat import Threat

METRICS_VERSION = 2


@dataclass(frozen=True)
class Policy:
    """dialect, benign, ignore: how its training files were read and labelled, which holds for later files too.

    metrics: its figures on test rows, as in metrics.json.
    explainer: it gives alerts their family and reason. A policy of format 1 has none.
    """

    detector: Detector
    threat: Threat
    max_fpr: float
    dialect: Dialect = field(default_factory=Dialect)
    benign: str | None = None
    ignore: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    explainer: Explainer | None = field(default=None, repr=False)

    @property
    def threshold(self) -> float:
        return self.detector.threshold

    @cached_property
    def id(self) -> str:
        """Twelve hexadecimal digits, which change whenever the detector or its threshold does."""
        settings, tensors = self.detector.stored()
        return hashlib.sha256(json.dumps(settings).encode() + safetensors.torch.save(tensors)).hexdigest()[:12]

    def check(self, meter: Meter, columns: Iterable[str], source: str) -> None:
        """Refuse flows that are another meter's, or that lack a column."""
        schema, source = self.threat.schema, source or "the input"
        if meter.name != schema.meter.name:
            raise InputError(
                f"the policy was trained on rows from the {schema.meter.name} meter, and {source} comes from "
                f"{meter.name}; their values are not interchangeable, so tune a policy on that meter's flows"
            )
        require(schema.meter, schema.columns, columns, source)

    def stream(self) -> Stream:
        """For a log that comes in batches: its `score` keeps the counts of flow starts from one call to the next."""
        if not self.threat.schema.context.streams:
            raise InputError("this policy scores whole one-second windows, so it needs all its flows at once")
        return Stream(self)

    def score(self, flows: Flows) -> pd.DataFrame:
        """A row for each flow, in order: its identifiers, `score`, `alert` (0 or 1), `repaired`, `family` and `reason`.

        flows: paths, or a DataFrame from `read_flows` or with the meter's own column names. It needs no labels.
            A policy with context takes them as a whole log, in the order that it was written.
        `repaired` is 1 where a measurement was missing, infinite or negative. Such a flow always alerts.
        """
        if self.threat.schema.counts and isinstance(flows, pd.DataFrame) and len(flows) <= 1:
            raise InputError(
                "this policy counts flows, so it needs a whole log: for batches or Dask's partitions, make "
                "`stream = policy.stream()` once, and give each in turn to `stream.score`"
            )
        return Stream(self).score(flows)

    def save(self, folder: PathLike) -> None:
        """Write `policy.safetensors` in `folder`. An earlier one is replaced in one step, or not at all.

        A detector that is no better than chance never replaces an earlier one: that raises a RuntimeError.
        """
        from aegislib.policy.policy_file import save_policy

        save_policy(self, folder)
