"""Scoring a log as it comes. Any batches of the same rows, in the same order, get the same answers."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pandas.api.internals import create_dataframe_from_blocks
from torch import Tensor

from aegislib.flows.batch import Batch, text_array, values_of
from aegislib.flows.containers import errors_named
from aegislib.flows.formats import IDENTIFIERS, columns_of, layout_of
from aegislib.flows.meters import Meter
from aegislib.flows.reading import converted, flow_batches, gather_batch
from aegislib.flows.schema import rows_in_context
from aegislib.flows.sources import Flows
from aegislib.policy.reasons import DAMAGED, UNEXPLAINED

if TYPE_CHECKING:
    from aegislib.policy.policy import Policy

ANSWERS = {"score": "float64", "alert": "int8", "repaired": "int8", "family": "str", "reason": "str"}


_labels = lru_cache(maxsize=64)(pd.Index)


def _frame(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    """As `pd.DataFrame(columns, index)`, in a third of the time."""
    if any(not isinstance(each, np.ndarray) and each.dtype.kind != "O" for each in columns.values()):
        return pd.DataFrame(columns, index)
    arrays = (each[None] if isinstance(each, np.ndarray) else each for each in columns.values())
    blocks = [(array.copy(), np.array([place])) for place, array in enumerate(arrays)]
    return create_dataframe_from_blocks(blocks, index.view(), _labels(tuple(columns)).view())


def _spread(texts: Any, chosen: np.ndarray) -> Any:
    """The `texts` on the chosen rows, and an empty one on the others."""
    if len(texts) == len(chosen):
        return texts
    if not len(texts):
        return text_array(pa.repeat(pa.scalar("", pa.large_string()), len(chosen)))
    return texts.take(np.where(chosen, chosen.cumsum() - 1, -1), allow_fill=True, fill_value="")


def _with_unset(flows: pd.DataFrame, meter: Meter) -> pd.DataFrame:
    """Zeek's JSON leaves out the fields that are unset, so a batch of it may lack them all."""
    unset = [column.spellings[0] for column in columns_of(meter) if column.name in meter.unset]
    absent = all(name not in flows for name in unset) and "orig_pkts" in flows
    return flows.assign(**dict.fromkeys(unset, np.nan)) if absent else flows


class Stream:
    """Keeps a policy's counts of flow starts from one call of `score` to the next. Make one with `policy.stream()`."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._schema = policy, policy.threat.schema
        self._follower = self._schema.context.follower(policy.dialect.dates)

    def rows(self, flows: Flows) -> Iterator[tuple[Batch, Tensor, np.ndarray]]:
        """The next flows of the log in pieces of bounded size, each with its rows and which of those are damaged."""
        schema, context = self._schema, self._schema.context
        flows = _with_unset(flows, schema.meter) if isinstance(flows, pd.DataFrame) and schema.meter.unset else flows
        how = (flows, self.policy.dialect, (*IDENTIFIERS, *context.reads), schema.columns)
        for batch in flow_batches(*how) if context.streams else gather_batch(*how):
            self.policy.check(batch.meter, batch.columns, batch.source)
            with errors_named(batch.source):
                found = list(
                    converted(lambda each: (each, *rows_in_context(each, schema, self._follower)), batch, batch.live)
                )
            yield from found

    def answers(self, batch: Batch, rows: Tensor, damaged: np.ndarray) -> dict[str, Any]:
        """For one piece of `rows`: its identifiers, and the ANSWERS. Pieces may be answered side by side."""
        detector, explainer = self.policy.detector, self.policy.explainer
        with torch.inference_mode():
            x = self._schema.features(rows)
            scored, credit = (detector.score(x), x) if explainer is None else detector.explained(x, explainer.usual)
            above = (scores := scored.numpy()) > detector.threshold
            if explainer is None or not len(credit):
                family, reason = (text_array([text] * int(above.sum())) for text in ("", UNEXPLAINED))
            else:
                x = x if len(credit) == len(x) else x[np.flatnonzero(above)]
                family, reason = text_array(explainer.family(x)), text_array(explainer.reason(x, credit))
        family, reason = (_spread(texts, above) for texts in (family, reason))
        if damaged.any():
            scores = np.where(damaged, scores.clip(np.nextafter(detector.threshold, np.inf)), scores)
            family[damaged], reason[damaged] = "", DAMAGED
        given = {name: batch.columns[name] for name in IDENTIFIERS if name in batch.columns}
        identifiers = {name: values_of(column) for name, column in given.items()}
        flags = ((scores > detector.threshold).view(np.int8), damaged.view(np.int8))
        answers = dict(zip(ANSWERS, (scores, *flags, family, reason), strict=True))
        return {"source": batch.sources()} | identifiers | answers

    def score(self, flows: Flows) -> pd.DataFrame:
        """As `policy.score`, for the next flows of the log."""
        parts = [self.answers(*piece) for piece in self.rows(flows)]
        index = flows.index if isinstance(flows, pd.DataFrame) else None
        if len(parts) == 1:
            return _frame(parts[0], pd.RangeIndex(len(parts[0]["score"])) if index is None else index)
        if not parts:
            return self._no_answers(flows)
        answers = pd.concat([pd.DataFrame(part, copy=False) for part in parts], ignore_index=True)
        return answers if index is None else answers.set_axis(index)

    def _no_answers(self, flows: Flows) -> pd.DataFrame:
        """With the columns that any rows would have had."""
        types = {"source": "str"}
        if isinstance(flows, pd.DataFrame) and len(flows.columns):
            written_by = self._schema.meter.name if "meter" in flows else None
            fields = layout_of(tuple(map(str, flows.columns)), self.policy.dialect, written_by).fields
            types |= {name: flows.dtypes.iat[fields[name][0]] for name in IDENTIFIERS if name in fields}
            types |= {"protocol": "float64"} if "protocol" in types else {}
        index = flows.index if isinstance(flows, pd.DataFrame) else None
        return pd.DataFrame(index=index, columns=[*types, *ANSWERS]).astype(types | ANSWERS)
