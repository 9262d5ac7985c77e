"""Reading a command's several inputs into one table: flows, files that are all of one class, and held-out files."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.flows import parsing
from aegislib.flows.dataset import ABOUT
from aegislib.flows.formats import ENDS, LABELS, Dialect, measured
from aegislib.flows.labels import ATTEMPTS
from aegislib.flows.reading import Names, gather_flows, meter_of, same_kind
from aegislib.flows.sources import Flows


def _in_both(flows: pd.DataFrame, more: pd.DataFrame, same_file: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each row of each, whether it is also a flow of the other. A row matches one copy at most.

    A time or a source port tells one flow from another that measures the same. With neither, equal rows may be mere
    repeats, so they match only where a whole file of `more` does. same_file: rows match only in files of one name.
    """
    names = (*measured(meter_of(flows), flows), "timestamp", *ENDS)
    shared = [name for name in names if name in flows and name in more]

    def numbered(table: pd.DataFrame) -> pd.MultiIndex:
        ends = {name: parsing.labels(table[name]).array for name in ENDS if name in shared}
        ends |= {"file": table["source"].str.replace(".*/", "", regex=True).array} if same_file else {}
        key = pd.util.hash_pandas_object(table[shared].assign(**ends), index=False).reset_index(drop=True)
        return pd.MultiIndex.from_arrays([key, key.groupby(key).cumcount()])

    ours, theirs = numbered(flows), numbered(more)
    found = theirs.isin(ours)
    if {"timestamp", "src_port"}.isdisjoint(shared):
        found = pd.Series(found).groupby(more["source"].array).transform("all").to_numpy()
    return ours.isin(theirs[found]), found


def gather_inputs(
    flows: Flows | None,
    marked: dict[str, Flows | None],
    dialect: Dialect,
    read: Names = None,
    *,
    also: Collection[str] = (),
    parse_times: bool = True,
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """`flows` and the `marked` inputs in one table, and for each mark which of its rows have it.

    A file that is in several inputs is there once, with the marks of them all. A flow that is "held_out" is so in
    every file that has it. also: more columns to keep.
    """
    inputs = {name: each for name, each in {"": flows, **marked}.items() if each is not None}
    if not inputs:
        raise InputError("no input file was given")
    keep = (*LABELS, ATTEMPTS, *ABOUT, *also, *(ENDS if len(inputs) > 1 else ()))
    table, *others = same_kind(
        [gather_flows(each, dialect, keep, read, parse_times=parse_times) for each in inputs.values()]
    )
    marks = {name: np.full(len(table), name == next(iter(inputs))) for name in marked}
    for name, more in zip(list(inputs)[1:], others, strict=True):
        marks[name], known = _in_both(table, more, same_file=name != "held_out")
        table = pd.concat([table, more[~known]])
        marks = {each: np.r_[rows, np.full((~known).sum(), each == name)] for each, rows in marks.items()}
    return table, marks
