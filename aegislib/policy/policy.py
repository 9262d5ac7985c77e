"""A deployable detector, with what it needs to read flows and to be attacked again."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from aegislib.detectors.detector import Detector
from aegislib.errors import InputError
from aegislib.files import PathLike
from aegislib.flows.formats import IDENTIFIERS, Dialect
from aegislib.flows.reading import flow_batches, gather_flows
from aegislib.flows.schema import repaired_rows, require
from aegislib.flows.sources import Flows
from aegislib.flows.windows import CONTEXT, group_windows, window_features
from aegislib.threats.threat import Threat

METRICS_VERSION = 2


@dataclass(frozen=True)
class Policy:
    """dialect, benign, ignore: how its training files were read and labelled, which holds for later files too.

    metrics: its figures on test rows, as in metrics.json.
    windows: it scores one-second windows (`flows/windows.py`), and each flow gets its window's score.
    """

    detector: Detector
    threat: Threat
    max_fpr: float
    dialect: Dialect = field(default_factory=Dialect)
    benign: str | None = None
    ignore: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict, repr=False)
    windows: bool = False

    @property
    def threshold(self) -> float:
        return self.detector.threshold

    def check(self, flows: pd.DataFrame) -> None:
        """Refuse canonical flows that are another meter's, or that lack a column."""
        schema, source = self.threat.schema, flows["source"].iat[0] or "the input"
        if (meter := flows["meter"].iat[0]) != schema.meter.name:
            raise InputError(
                f"the policy was trained on rows from the {schema.meter.name} meter, and {source} comes from "
                f"{meter}; their values are not interchangeable, so tune a policy on that meter's flows"
            )
        require(schema.meter, schema.columns, flows.columns, source)

    def _batches(self, flows: Flows) -> Iterable[pd.DataFrame]:
        columns = self.threat.schema.columns
        if self.windows:  # files need not be in time order, so a window is whole only once all are read
            return [gather_flows(flows, self.dialect, (*IDENTIFIERS, *CONTEXT), columns)]
        return flow_batches(flows, self.dialect, IDENTIFIERS, columns)

    def _scores(self, batch: pd.DataFrame, rows: Tensor) -> Tensor:
        schema = self.threat.schema
        if self.windows:
            windows = group_windows(batch)
            return self.detector.score(window_features(schema.named(rows), windows))[windows.owner]
        return schema.scores(self.detector.score, rows)

    def score_batches(self, flows: Flows) -> Iterator[pd.DataFrame]:
        """`score` in pieces of bounded size, each indexed by data row and with its `source` file."""
        schema, batches = self.threat.schema, self._batches(flows)
        for batch in batches:
            self.check(batch)
            rows, repaired = repaired_rows(batch, schema)
            scores = self._scores(batch, rows).numpy()
            scores = np.where(repaired, scores.clip(np.nextafter(self.threshold, np.inf)), scores)
            answers = {
                "score": scores,
                "alert": (scores > self.threshold).astype("int8"),
                "repaired": repaired.astype("int8"),
            }
            identifiers = {name: batch[name] for name in ("source", *IDENTIFIERS) if name in batch}
            yield pd.DataFrame(identifiers | answers, batch.index)

    def score(self, flows: Flows) -> pd.DataFrame:
        """A row for each flow, in order: its identifiers, `score`, `alert` (0 or 1) and `repaired`.

        flows: paths, or a DataFrame from `read_flows` or with the meter's own column names. It needs no labels.
        `repaired` is 1 where a measurement was missing, infinite or negative. Such a flow always alerts.
        """
        parts = list(self.score_batches(flows)) or [pd.DataFrame(columns=["score", "alert", "repaired"])]
        answers = parts[0] if len(parts) == 1 else pd.concat(parts)
        answers.index = flows.index if isinstance(flows, pd.DataFrame) else pd.RangeIndex(len(answers))
        return answers

    def save(self, folder: PathLike) -> None:
        """Write `policy.safetensors` in `folder`. An earlier one is replaced in one step, or not at all.

        A detector that is no better than chance never replaces an earlier one: that raises a RuntimeError.
        """
        from aegislib.policy.policy_file import save_policy

        save_policy(self, folder)
