"""Reading flows to train on beside flows to test on, with no flow on both sides."""

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.flows import parsing
from aegislib.flows.formats import LABELS, Dialect, measured
from aegislib.flows.reading import Flows, gather_flows, meter_of, same_kind

ENDS = ("src_ip", "src_port", "dst_ip", "dst_port")


def _also_held_out(flows: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """For each of `flows`, whether it is one of `held_out`. Each of those matches one copy at most.

    A time or a source port tells one flow from another that measures the same. With neither, equal rows may be mere
    repeats, so they match only where a whole held-out file does.
    """
    shared = [
        name for name in (*measured(meter_of(flows), flows), "timestamp", *ENDS) if name in flows and name in held_out
    ]

    def numbered(table: pd.DataFrame) -> pd.MultiIndex:
        ends = {name: parsing.labels(table[name]).array for name in ENDS if name in shared}
        key = pd.util.hash_pandas_object(table[shared].assign(**ends), index=False).reset_index(drop=True)
        return pd.MultiIndex.from_arrays([key, key.groupby(key).cumcount()])

    ours, theirs = numbered(flows), numbered(held_out)
    if {"timestamp", "src_port"}.isdisjoint(shared):
        theirs = theirs[pd.Series(theirs.isin(ours)).groupby(held_out["source"].array).transform("all")]
    return ours.isin(theirs)


def gather_with_hold_out(flows: Flows, hold_out: Flows, dialect: Dialect) -> tuple[pd.DataFrame, np.ndarray]:
    """Both in one table, and which of its rows are held out. A flow that is among both is only held out."""
    kept, held = same_kind([gather_flows(each, dialect, (*LABELS, "timestamp", *ENDS)) for each in (flows, hold_out)])
    kept = kept[~_also_held_out(kept, held)]
    if not len(kept):
        raise InputError("every flow is held out, so there is nothing to train on")
    return pd.concat([kept, held]), np.arange(len(kept) + len(held)) >= len(kept)
