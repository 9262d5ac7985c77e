"""Some consecutive flows under their canonical names. Making a DataFrame takes longer than scoring one flow does."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from aegislib.flows.meters import Meter

TEXT = pd.api.types.pandas_dtype("str")


def text_array(values: Any) -> pd.api.extensions.ExtensionArray:
    """From strings, or from an Arrow array of them."""
    array = values if isinstance(values, pa.Array) else pa.array(values, pa.large_string())
    return pd.arrays.ArrowStringArray(array, dtype=TEXT)


def values_of(column: Any) -> Any:
    """An array, or the one behind a Series, with its type unchanged."""
    if not isinstance(column, pd.Series):
        return column
    return column.values if isinstance(column.dtype, np.dtype) else column.array


@dataclass(frozen=True)
class Batch:
    """columns: an array for each measurement, and a Series for anything else, whose own index means nothing.

    index: each flow's data row. live: it came on a pipe.
    """

    columns: dict[str, Any]
    index: pd.Index
    source: str
    meter: Meter
    live: bool = False

    def __getitem__(self, kept: np.ndarray) -> Batch:
        return replace(self, columns={name: each[kept] for name, each in self.columns.items()}, index=self.index[kept])

    def __len__(self) -> int:
        return len(self.index)

    def repeated(self, text: str) -> pd.api.extensions.ExtensionArray:
        return text_array(pa.repeat(pa.scalar(text, pa.large_string()), len(self)))

    def sources(self) -> pd.api.extensions.ExtensionArray:
        """A table that `read_flows` made says where each of its rows came from."""
        return values_of(self.columns["source"]) if "source" in self.columns else self.repeated(self.source)

    def frame(self) -> pd.DataFrame:
        named = {"source": self.sources(), "meter": self.repeated(self.meter.name)}
        columns = {name: values_of(column) for name, column in self.columns.items()}
        return pd.DataFrame(columns | named, self.index, copy=False)
