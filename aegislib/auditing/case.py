"""A user's model and flows, checked against each other and made ready to attack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib.auditing.decision import Decision, decision_of, require_separation
from aegislib.auditing.deployed import Deployed
from aegislib.auditing.inputs import Inputs, inputs_of
from aegislib.auditing.models import model_of
from aegislib.auditing.written import WrittenSchema
from aegislib.errors import InputError, number_between, whole_number
from aegislib.flows.dataset import Dataset, dataset_of
from aegislib.flows.formats import Dialect
from aegislib.flows.inputs import gather_inputs
from aegislib.flows.labels import families, label_account, require_label
from aegislib.flows.reading import WRITTEN
from aegislib.flows.schema import schema_of
from aegislib.flows.sources import Flows, opened
from aegislib.threats.budget import Budget, Clock
from aegislib.threats.edits import Edits
from aegislib.threats.threat import after_random_moves

CHECKED_ROWS, CHECKED_EDITS = 1_000, 4  # of each class, on which our copy of a model's trees must agree with it


@dataclass(frozen=True)
class Case:
    """separation: the model's AUC. tuning: the arguments with which `tune` would take the same flows."""

    detector: Deployed
    threat: Edits
    data: Dataset
    inputs: Inputs
    separation: float
    seed: int
    account: dict[str, int]
    labels: dict[str, dict[str, int]]
    tuning: dict[str, Any]


def _deployed(decision: Decision, inputs: Inputs, data: Dataset) -> tuple[Deployed, Dataset]:
    """inputs: for each row of `data`. Flows that the model and the attacker see alike share a number."""
    table = inputs.table.set_axis(range(inputs.table.shape[1]), axis=1).assign(own=data.about["pattern"])
    alike = pd.util.hash_pandas_object(table, index=False)
    number, first = pd.factorize(alike)[0], ~alike.duplicated().to_numpy()
    inputs = replace(inputs, table=inputs.table[first].reset_index(drop=True))
    schema = WrittenSchema.of(data.schema, data[first].rows, inputs, ~data.is_attack[first])
    rows, about = torch.cat([data.rows, torch.from_numpy(number)[:, None]], 1), data.about.assign(pattern=number)
    return Deployed(decision, schema, inputs.table), Dataset(schema, rows, about.assign(damaged=False))


def prepare_audit(
    model: Any,
    flows: Flows | None = None,
    *,
    threshold: float | None = None,
    inputs: Sequence[str] | str | None = None,
    benign_class: Any = None,
    benign_files: Flows | None = None,
    attack_files: Flows | None = None,
    pad: int = Budget.pad,
    packets: int = Budget.packets,
    delay: float = Budget.delay,
    reshape: float = Budget.reshape,
    label: str | None = None,
    benign: str | None = None,
    ignore: str | None = None,
    format: str | None = None,
    columns: Mapping[str, str] | str | None = None,
    dates: str | None = None,
    seed: int = 0,
) -> Case:
    """The arguments are those of `audit`."""
    budget, seed = Budget(pad, packets, delay, reshape), whole_number("seed", seed)
    threshold = None if threshold is None else number_between("threshold", threshold, -np.inf)
    names = [name.strip() for name in inputs.split(",")] if isinstance(inputs, str) else inputs
    model, dialect = model_of(model), Dialect.of(format, columns, label, dates)
    given = [None if each is None else opened(each, dialect) for each in (flows, benign_files, attack_files)]
    marked: dict[str, Any] = dict(zip(("benign_files", "attack_files"), given[1:], strict=True))
    table, marks = gather_inputs(given[0], marked, dialect, also=(WRITTEN,))
    require_label(table, label)
    family = families(table, benign, ignore, columns=given[0].columns if given[0] else (), **marks)
    if not (schema := schema_of(table)).meter.of_flows:
        raise InputError("an audit edits flows, so it cannot take a table that is not flows")
    data, account = dataset_of(table, family, schema, place=np.arange(len(table)))
    if len(set(data.is_attack)) < 2:
        raise InputError("an audit needs both attacks and benign flows: check --benign and --ignore")

    sources = [source for each in given if each for source in each.tables]
    read = inputs_of(model, None if names is None else list(map(str, names)), table, schema, sources)
    read = replace(read, table=read.table.take(data.about["place"]).reset_index(drop=True))
    decision = decision_of(model, read.table, threshold, benign_class, benign)
    separation = require_separation(decision.margins(read.table), data.is_attack, read.guessed)
    detector, data = _deployed(decision, read, data)
    threat = Edits(data.schema, budget, Clock.of(data.schema.named(data.rows)["duration"]))
    edited = after_random_moves(threat, data.thinned(CHECKED_ROWS, CHECKED_ROWS, seed).rows, CHECKED_EDITS, seed)
    detector = detector.with_trees(torch.cat([data.distinct()[0].features(), edited]))

    tuning = {"flows": given[0], "label": label, "benign": benign, "ignore": ignore, "seed": seed} | marked
    tuning |= {"format": format, "columns": columns, "dates": dates} | vars(budget)
    return Case(detector, threat, data, read, separation, seed, account, label_account(table, family), tuning)
