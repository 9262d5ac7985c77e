"""Writing a policy's answers for files or a pipe, in bounded memory."""

import gzip
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from aegislib.files import replacing
from aegislib.flows.formats import IDENTIFIERS
from aegislib.flows.lines import in_order
from aegislib.flows.sources import Flows, opened
from aegislib.policy.alert_formats import csv_columns, csv_rows, json_rows
from aegislib.policy.alert_watch import RateWatch, Totals
from aegislib.policy.policy import Policy
from aegislib.policy.stream import Stream
from aegislib.progress import progress


@contextmanager
def _sink(out: Path | None, live: bool) -> Iterator[Any]:
    """A file takes its place only when it is whole, unless it is being followed."""
    with ExitStack() as stack:
        if out is None:
            yield sys.stdout.buffer
            return
        out.parent.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((out if live else stack.enter_context(replacing(out))).open("wb"))
        yield stack.enter_context(gzip.GzipFile("", "wb", 3, file)) if out.suffix.lower() == ".gz" else file


def write_alerts(
    policy: Policy, flows: Flows, out: Path | None, *, live: bool, alerts_only: bool = False, jsonl: bool = False
) -> Totals:
    """One answer for each flow, in order. out: None is standard output. live: write each as soon as it is due."""
    flows, stream = opened(flows, policy.dialect), Stream(policy)
    for table, layout in flows.tables:
        policy.check(layout.meter, layout.fields, table.name)
    columns = csv_columns([name for name in flows.columns if name in IDENTIFIERS])

    def answered(piece: Any) -> tuple[pd.DataFrame, bytes]:
        answers = pd.DataFrame(stream.answers(*piece), piece[0].index, copy=False)
        shown = answers[answers["alert"] == 1] if alerts_only else answers
        return answers, json_rows(shown, policy) if jsonl else csv_rows(shown, columns, policy)

    totals, watch, pieces = Totals(), RateWatch(policy.max_fpr), in_order(answered, stream.rows(flows))
    first = list(islice(pieces, 1))  # so that input which is refused at once leaves an earlier file as it was
    with _sink(out, live) as sink, progress(None, "scoring", unit=" flows", hidden=live or out is None) as bar:
        sink.write(b"" if jsonl else f"{','.join(columns)}\n".encode())
        for answers, written in chain(first, pieces):
            sink.write(written)
            sink.flush()
            totals.add(answers)
            watch.add(answers)
            bar.update(len(answers))
        sink.flush()
    return totals
