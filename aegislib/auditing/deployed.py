"""A user's model as a detector of written rows. Its score is a margin, so its threshold is always zero."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.auditing.decision import Decision
from aegislib.auditing.written import WrittenSchema
from aegislib.detectors.tree_search import PROVED
from aegislib.detectors.tree_sum import TOLERANCE, TreeSum


@dataclass(frozen=True)
class Deployed:
    """inputs: the model's, for each numbered flow. sums: its trees, as `Decision.tree_sums` gives them."""

    decision: Decision
    schema: WrittenSchema
    inputs: pd.DataFrame
    sums: tuple[TreeSum, ...] = ()
    threshold = 0.0

    @property
    def parts(self) -> dict[str, float]:
        return {self.decision.model.kind: 1.0}

    def on(self, device: torch.device) -> Self:
        """The model stays where it is, and the rows go to it."""
        return self

    @cached_property
    def _numbers(self) -> np.ndarray:
        return self.inputs.to_numpy(float, na_value=np.nan)

    @cached_property
    def _donated(self) -> np.ndarray:
        return self.schema.free.values.to_numpy(float, na_value=np.nan)

    def _parts(self, x: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's number, its rewritten inputs and its donors."""
        number, rewritten, donors = np.split(x.cpu().numpy(), [1, 1 + len(self.schema.rewriters)], 1)
        return number[:, 0].astype(int), rewritten, donors.astype(int)

    def table(self, x: Tensor) -> pd.DataFrame:
        """The model's inputs, in the types that they came in."""
        number, rewritten, donors = self._parts(x)
        table, free = self.inputs.take(number).reset_index(drop=True), self.schema.free
        for rewriter, values in zip(self.schema.rewriters, rewritten.T, strict=True):
            kind = table.dtypes.iat[rewriter.place]
            fits = kind.kind == "f" or (kind == np.int64 and (values % 1 == 0).all())
            table.isetitem(rewriter.place, pd.Series(values).astype(kind if fits else float))
        for k, (place, donor) in enumerate(zip(free.places, donors.T, strict=True)):
            if donor.any():
                theirs = free.values.iloc[donor - 1, k].reset_index(drop=True)
                table.isetitem(place, table.iloc[:, place].where(donor == 0, theirs))
        return table

    def matrix(self, x: Tensor) -> np.ndarray:
        """`table`, for a model that reads only numbers."""
        number, rewritten, donors = self._parts(x)
        matrix, places = self._numbers[number], self.schema.free.places
        matrix[:, [each.place for each in self.schema.rewriters]] = rewritten
        if donors.any():
            matrix[:, places] = np.where(
                donors > 0, self._donated[donors - 1, np.arange(len(places))], matrix[:, places]
            )
        return matrix

    def model_margins(self, x: Tensor) -> np.ndarray:
        return self.decision.margins(self.table(x)) if len(x) else np.empty(0)

    def score(self, x: Tensor) -> Tensor:
        """Our copy of its trees guides a search, since a probability flattens out. Only the model lets a row pass."""
        if len(self.sums) != 1:
            return torch.from_numpy(self.model_margins(x)).to(x.device)
        margins = self.sums[0].at(self.matrix(x))
        near = np.flatnonzero(margins <= TOLERANCE)
        alerts = self.model_margins(x[near]) > 0
        margins[near] = np.where(alerts, TOLERANCE, margins[near].clip(max=0))
        return torch.from_numpy(margins).to(x.device)

    def proves(self, low: Tensor, high: Tensor) -> Tensor:
        safe = np.zeros(len(low), bool)
        if self.sums and len(low):
            places, is_free = self.schema.free.places, self._parts(high)[2] > 0
            lows, highs = (
                self.matrix(torch.cat([end[:, : end.shape[1] - len(places)], low[:, end.shape[1] - len(places) :]], 1))
                for end in (low, high)
            )
            optional = np.isnan(self._numbers[self._parts(low)[0]])
            if is_free.any():
                lows[:, places] = np.fmin(lows[:, places], np.fmin.reduce(self._donated))
                highs[:, places] = np.fmax(highs[:, places], np.fmax.reduce(self._donated))
                optional[:, places] |= np.isnan(self._donated).any(0)
            # One class must win throughout, so it is the one that wins at a corner.
            likeliest = (
                np.argmax([each.at(lows) for each in self.sums], 0) if len(self.sums) > 1 else np.zeros(len(low))
            )
            for k, each in enumerate(self.sums):
                rows = np.flatnonzero(likeliest == k)
                safe[rows] = each.decide_with_missing(lows[rows], highs[rows], optional[rows]) == PROVED
        return torch.from_numpy(safe).to(low.device)

    def with_trees(self, x: Tensor) -> Self:
        """With its trees, if they decide these rows as the model itself does."""
        sums = tuple(self.decision.tree_sums())
        if not sums or any(kind.kind not in "biuf" for kind in self.inputs.dtypes):
            return self
        matrix = self.matrix(x)
        ours, alerts = np.max([each.at(matrix) for each in sums], 0), self.model_margins(x) > 0
        return replace(self, sums=sums) if ((ours > 0) == alerts)[np.abs(ours) > TOLERANCE].all() else self
