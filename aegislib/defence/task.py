"""A user's flows and settings, checked and made ready to tune on."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from aegislib.attacks.threats import Box, Budget, Edits, Threat
from aegislib.data.flows import Flows, column_names, gather_flows
from aegislib.data.formats import IDENTIFIERS, LABELS, Dialect
from aegislib.data.labels import families, require_label
from aegislib.defence.cap import benign_rows_needed, checked_cap
from aegislib.defence.rows import Labelled, distinct_rows, schema_of, split_rows
from aegislib.errors import InputError, whole_number

FEWEST_ROWS = 20


@dataclass(frozen=True)
class Task:
    """Flows that have been read, labelled and split, with the settings that the later steps need."""

    train: Labelled
    validation: Labelled
    test: Labelled
    threat: Threat
    max_fpr: float
    seed: int
    dialect: Dialect
    benign: str | None
    ignore: str | None
    account: dict[str, int]
    columns: list[str]

    def counts(self) -> pd.DataFrame:
        """Distinct rows, by family and split."""
        parts = {"train": self.train, "validation": self.validation, "test": self.test}
        counted = pd.DataFrame({name: part.about["family"].value_counts() for name, part in parts.items()})
        return counted.fillna(0).astype(int).sort_index()


def prepare(
    flows: Flows,
    *,
    max_fpr: float = 0.01,
    pad: int = Budget.pad,
    packets: int = Budget.packets,
    delay: float = Budget.delay,
    eps: float | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
    format: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    dates: str | None = None,
    seed: int = 0,
) -> Task:
    """Read, label, deduplicate and split, 70/15/15. The arguments are those of `tune`."""
    max_fpr, seed, budget = checked_cap(max_fpr), whole_number("seed", seed), Budget(pad, packets, delay)
    dialect = Dialect.of(format, columns, label)
    table = gather_flows(flows, dialect, (*LABELS, *IDENTIFIERS), dates=dates)
    schema = schema_of(table)
    if schema.meter.format == "table" and eps is None:
        raise InputError("a table that is not flows can only be attacked under the box: give its radius with --eps")
    require_label(table, label)
    data, account = distinct_rows(table, families(table, benign, ignore), schema)
    attacks, harmless = int(data.is_attack.sum()), int((~data.is_attack).sum())
    if not attacks or not harmless:
        found = "no labelled row" if not len(data) else "only attack rows" if attacks else "only benign rows"
        raise InputError(f"the input holds {found}, and tuning needs both classes: check --benign and --ignore")

    train, validation, test = split_rows(data, schema.meter, seed)
    if len(train.benign) + len(validation.benign) < benign_rows_needed(max_fpr):
        raise InputError(
            f"a false-positive cap of {max_fpr:g} needs {benign_rows_needed(max_fpr):,} distinct benign rows to "
            f"calibrate on, so about {benign_rows_needed(max_fpr) / 0.82 + 1:,.0f} with the test rows, and there are "
            f"{harmless:,}: add benign flows or raise --max-fpr"
        )
    if min(attacks, harmless) < FEWEST_ROWS or any(len(set(part.is_attack)) < 2 for part in (train, validation, test)):
        raise InputError(
            f"{attacks} distinct attack rows and {harmless} benign are too few to split: "
            f"give at least {FEWEST_ROWS} of one attack family, and as many benign"
        )
    threat = Edits(schema, budget) if eps is None else Box.around(schema, train.rows, eps)
    return Task(
        train, validation, test, threat, max_fpr, seed, dialect, benign, ignore, account, column_names(flows, dialect)
    )
