"""A user's flows and settings, checked and made ready to tune on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from aegislib.detectors.cap import benign_rows_needed, checked_cap
from aegislib.errors import InputError, number_between, whole_number
from aegislib.flows.counts import READS, Counts, counts_for, share_out_of_order
from aegislib.flows.dataset import Dataset, dataset_of, joined
from aegislib.flows.formats import Dialect
from aegislib.flows.inputs import gather_inputs
from aegislib.flows.labels import BENIGN, families, label_account, require_label
from aegislib.flows.schema import schema_of
from aegislib.flows.sources import Flows, opened
from aegislib.flows.splits import SHARES, TEST, TRAIN, VALIDATION
from aegislib.threats.box import Box
from aegislib.threats.budget import Budget
from aegislib.threats.edits import Edits
from aegislib.threats.threat import Threat

FEWEST_ROWS = 20
MAX_CLEAN_DROP = 0.03


@dataclass(frozen=True)
class Task:
    """Flows that have been read, labelled and split, with the settings that the later steps need.

    held_out: the test rows are whole files of their own. out_of_order: with context, `share_out_of_order`.
    """

    train: Dataset
    validation: Dataset
    test: Dataset
    held_out: bool
    threat: Threat
    max_fpr: float
    max_clean_drop: float
    seed: int
    dialect: Dialect
    benign: str | None
    ignore: str | None
    account: dict[str, int]
    labels: dict[str, dict[str, int]]
    columns: list[str]
    out_of_order: float

    def alone(self) -> Task:
        """The same flows, without their context."""
        parts = (self.train, self.validation, self.test)
        whole, part = joined(*parts).alone(), np.repeat(range(3), [len(each) for each in parts])
        train, validation, test = (whole[part == k] for k in range(3))
        threat = Edits.restored(train.schema, *self.threat.stored())
        return replace(self, train=train, validation=validation, test=test, threat=threat)

    def counts(self) -> pd.DataFrame:
        """Flows, by family and split."""
        parts = {"train": self.train, "validation": self.validation, "test": self.test}
        counted = pd.DataFrame({name: part.about["family"].value_counts() for name, part in parts.items()})
        return counted.set_axis(counted.index.astype("str")).sort_index()


def _split(data: Dataset, seed: int) -> tuple[Dataset, ...]:
    held_out = data.about["held_out"].to_numpy()
    if not held_out.any():
        return data.split(seed)
    parts = np.full(len(data), TEST)
    parts[~held_out] = data[~held_out].parts(seed, (SHARES[0] / sum(SHARES), 1))
    return tuple(data[parts == part] for part in (TRAIN, VALIDATION, TEST))


def _require_enough(task: Task) -> None:
    about = pd.concat([part.about[["family", "pattern"]] for part in (task.train, task.validation)])
    is_benign = about["family"] == BENIGN
    attacks, harmless = int((~is_benign).sum()), about["pattern"][is_benign].nunique()
    if harmless < (needed := benign_rows_needed(task.max_fpr)):
        raise InputError(
            f"a false-positive cap of {task.max_fpr:g} needs {needed:,} distinct benign rows to calibrate on, "
            f"and there are {harmless:,} beside the test rows: add benign flows or raise --max-fpr"
        )
    cut = (task.train, task.validation) if task.held_out else (task.train, task.validation, task.test)
    if min(attacks, harmless) < FEWEST_ROWS * 0.8 or any(len(set(p.is_attack)) < 2 for p in cut):
        raise InputError(
            f"{attacks} attack flows and {harmless} distinct benign ones are too few to split: "
            f"give at least {FEWEST_ROWS} of one attack family, and as many benign"
        )


def prepare(
    flows: Flows | None = None,
    *,
    benign_files: Flows | None = None,
    attack_files: Flows | None = None,
    hold_out: Flows | None = None,
    context: bool = False,
    max_fpr: float = 0.01,
    max_clean_drop: float = MAX_CLEAN_DROP,
    pad: int = Budget.pad,
    packets: int = Budget.packets,
    delay: float = Budget.delay,
    reshape: float = Budget.reshape,
    eps: float | None = None,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
    format: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    dates: str | None = None,
    seed: int = 0,
) -> Task:
    """Read, label and split. The arguments are those of `tune`."""
    max_fpr, seed, budget = checked_cap(max_fpr), whole_number("seed", seed), Budget(pad, packets, delay, reshape)
    max_clean_drop = number_between("max_clean_drop, a fraction (0.03 is 3 points),", max_clean_drop, 0, 1)
    if context and eps is not None:
        raise InputError("context is for the edits that a sender can make, so it cannot be given with eps")
    dialect = Dialect.of(format, columns, label, dates)
    given = [None if each is None else opened(each, dialect) for each in (flows, benign_files, attack_files)]
    flows, benign_files, attack_files = given
    marked = {"benign_files": benign_files, "attack_files": attack_files, "held_out": hold_out}
    table, marks = gather_inputs(flows, marked, dialect, also=READS if context else ())
    if (held_out := marks.pop("held_out")).all():
        raise InputError("every flow is held out, so there is nothing to train on")
    counts = counts_for(table) if context else Counts()
    schema = replace(schema_of(table), context=counts)
    require_label(table, label)
    family, source = (
        families(table, benign, ignore, columns=given[0].columns if given[0] else (), **marks),
        table["source"],
    )
    labels = label_account(table, family)
    if hold_out is not None:  # another day's log may have the same name
        table["source"] = source.mask(held_out & source.isin(source[~held_out]), (source + " (held out)").str.strip())
    data, account = dataset_of(table, family, schema, held_out=held_out)
    out_of_order = share_out_of_order(table, counts.seconds) if context else 0.0
    del table
    if len(classes := set(data.is_attack[~data.about["held_out"]])) < 2:
        found = "no labelled row" if not classes else "only attack rows" if classes.pop() else "only benign rows"
        raise InputError(
            f"the input holds {found} to train on, and tuning needs both classes: check --benign and --ignore"
        )
    if hold_out is not None and not data.about["held_out"].any():
        raise InputError("every held-out row is unlabelled or ignored, so there is nothing to test on")

    train, validation, test = _split(data, seed)
    threat: Threat = Edits.around(schema, train.rows, budget) if eps is None else Box.around(schema, train.rows, eps)
    task = Task(
        train,
        validation,
        test,
        hold_out is not None,
        threat,
        max_fpr,
        max_clean_drop,
        seed,
        dialect,
        benign,
        ignore,
        account,
        labels,
        next(each for each in given if each is not None).columns,
        out_of_order,
    )
    _require_enough(task)
    return task
