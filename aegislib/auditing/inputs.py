"""The table that a model reads: the flows' own columns, found by the model's names for them."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from aegislib.auditing.models import TORCH, Model
from aegislib.errors import InputError
from aegislib.flows import parsing
from aegislib.flows.formats import IDENTIFIERS, LABELS, Layout, key
from aegislib.flows.reading import WRITTEN
from aegislib.flows.schema import Schema, repaired_rows
from aegislib.flows.table import Table


@dataclass(frozen=True)
class Inputs:
    """table: a row for each flow. names, scales: for each of its columns, the canonical name and the factor to our
    units. as_written: they are the meter's own values. guessed: the model did not name its columns, and neither did
    the user."""

    table: pd.DataFrame
    names: list[str]
    scales: list[float]
    as_written: bool
    guessed: bool


def _typed(column: pd.Series) -> pd.Series:
    """As pandas would read it from a file, except that Zeek's "-" among numbers is missing."""
    with suppress(InputError):
        parsing.numbers(column.iloc[:100], "")
        values = parsing.numbers(column, "")
        if column.dtype.kind == "f" or (column.dtype.kind == "O" and not np.isnan(values).all()):
            whole = (np.abs(values) < 2**53).all() and (values % 1 == 0).all()
            return pd.Series(values.astype(np.int64) if whole else values, column.index)
    return column


def _found(name: str, among: pd.Index) -> str | None:
    """Libraries change a name's spaces, and pandas numbers a name that comes twice."""
    for wanted, fold in ((name, str), (name, str.strip), (name, key), (name.removesuffix(".1"), key)):
        if match := next((each for each in among if fold(each) == fold(wanted)), None):
            return match
    return None


def _by_width(width: int | None, own: pd.DataFrame, names: dict[str, str], features: list[str]) -> list[str]:
    numeric = list(own.select_dtypes(["number", "bool"]))
    measures = [name for name in numeric if names[name] not in set(IDENTIFIERS) - {"protocol"}]
    fitting = {tuple(each) for each in (list(own), numeric, measures, features) if len(each) == width}
    if len(fitting) != 1:
        raise InputError(
            f"the model reads {width or 'some'} unnamed columns, and the flows have {len(numeric)} of numbers: "
            "name its columns in order with --inputs"
        )
    return list(fitting.pop())


def inputs_of(
    model: Model, given: list[str] | None, flows: pd.DataFrame, schema: Schema, sources: list[tuple[Table, Layout]]
) -> Inputs:
    """flows: canonical, with their columns as written too. The first source spells them, and all must have each."""
    (table, layout), flows = sources[0], flows.reset_index(drop=True)
    if any(other.canonical != layout.canonical for _, other in sources):
        raise InputError("some inputs have the meter's own columns and some are from `read_flows`: give one kind")
    shared = (name for name in layout.fields if all(name in other.fields for _, other in sources))
    fields = {table.header[layout.fields[name][0]]: (name, layout.fields[name][1]) for name in shared}
    labels = [name for name, (ours, _) in fields.items() if ours in LABELS]
    names = {name: ours for name, (ours, _) in fields.items() if ours not in (*LABELS, "source", "meter")}
    own = pd.DataFrame({name: flows[WRITTEN + ours] for name, ours in names.items()})
    own = own.apply(_typed) if table.name else own

    wanted = given or model.inputs
    guessed = wanted is None and (model.width is not None or model.numbers_only)
    if guessed:
        wanted = _by_width(model.width, own, names, schema.feature_names)
    elif given and model.width is not None and not model.inputs and model.kind != TORCH and len(given) != model.width:
        raise InputError(f"the model reads {model.width} columns, and --inputs names {len(given)}")
    wanted = list(own) if wanted is None else wanted
    if leak := next((name for name in wanted if name in labels), None):
        raise InputError(f"the model reads {leak!r}, which holds the labels, so it cannot be judged by them")

    found = [_found(name, own.columns) for name in wanted]
    is_ours = set(wanted) <= set(schema.feature_names) | set(names.values())
    if is_ours and (None in found or wanted == schema.feature_names):  # fitted on `flow_features` or `read_flows`
        features = pd.DataFrame(schema.features(repaired_rows(flows, schema)[0]).numpy(), columns=schema.feature_names)
        ours = features if set(wanted) <= set(features) else flows.combine_first(features)
        return Inputs(
            ours[wanted].astype({name: float for name in wanted if name in features}),
            wanted,
            [1.0] * len(wanted),
            False,
            guessed,
        )
    if None in found:
        raise InputError(
            f"the model reads {wanted[found.index(None)]!r}, which the flows, or some of their files, lack. "
            "If you compute it, give a function from the meter's columns to scores, "
            "so that it is computed for edited flows too"
        )
    columns = [name for name in found if name is not None]
    return Inputs(
        own[columns].set_axis(wanted, axis=1),
        [names[name] for name in columns],
        [fields[name][1] for name in columns],
        not layout.canonical,
        guessed,
    )
