"""Streaming a policy's answers to a CSV file that is safe to open in a spreadsheet."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from aegislib.files import PathLike, as_text, replacing
from aegislib.flows.formats import IDENTIFIERS
from aegislib.flows.sources import opened
from aegislib.policy.policy import Policy
from aegislib.progress import progress


class Tally(NamedTuple):
    flows: int
    alerts: int
    repaired: int


def write_alerts(policy: Policy, paths: Sequence[PathLike], out: PathLike) -> Tally:
    """One row per input flow, in order, in bounded memory. `out` appears only once every flow has an answer."""
    flows = opened(paths, policy.dialect)
    texts = ["source", *(name for name in flows.columns if name in IDENTIFIERS)]
    answers = [("score", pa.float64()), ("alert", pa.int8()), ("repaired", pa.int8())]
    schema = pa.schema(
        [(texts[0], pa.string()), ("row", pa.int64()), *((name, pa.string()) for name in texts[1:]), *answers]
    )
    tally = Tally(0, 0, 0)
    with (
        replacing(out) as scratch,
        pyarrow.csv.CSVWriter(
            str(scratch), schema, write_options=pyarrow.csv.WriteOptions(quoting_header="none")
        ) as writer,
        progress(None, "scoring", unit=" flows") as bar,
    ):
        for batch in policy.score_batches(flows):
            blank = pd.Series(None, batch.index, "str")
            batch = batch.assign(row=batch.index, **{name: as_text(batch.get(name, blank)) for name in texts})
            writer.write_table(pa.Table.from_pandas(batch, schema, preserve_index=False))
            tally = Tally(
                *(
                    int(a + b)
                    for a, b in zip(tally, (len(batch), batch["alert"].sum(), batch["repaired"].sum()), strict=True)
                )
            )
            bar.update(len(batch))
    return tally
