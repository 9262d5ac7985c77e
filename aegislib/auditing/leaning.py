"""The inputs that a model leans on and that keep their values under our edits, which makes it look safer than it is."""

from typing import Any

import numpy as np

from aegislib.auditing.deployed import Deployed
from aegislib.auditing.inputs import Inputs
from aegislib.flows.dataset import Dataset
from aegislib.flows.formats import columns_of

LEAST_MOVED = 0.05  # of caught flows whose margin must change, for an input to be listed
# Why an input kept its value, by how the reason in `columns.tsv` starts. The first is the one that flatters most.
STALE, FREE, OTHER = (
    "edits change it, but we cannot recompute it",
    "the sender sets it for free",
    "our edits leave it alone",
)
UNKNOWN = "we do not know this column, so edits may change it"
WHY = {
    "edits change": STALE,
    "our own rates": STALE,
    "it mirrors": STALE,
    "this meter's other": STALE,
    "follows": STALE,
    "an identifier": "an identifier, which may give the label away",
}


def kept_inputs(detector: Deployed, inputs: Inputs) -> dict[int, str]:
    """By place, why each input that is not rewritten keeps its value."""
    schema = detector.schema
    reasons = {column.name: column.reason for column in columns_of(schema.meter)}
    kept = {}
    for place in sorted(set(range(len(inputs.names))) - {each.place for each in schema.rewriters}):
        reason = reasons.get(inputs.names[place])
        stale = next((why for start, why in WHY.items() if reason and reason.startswith(start)), OTHER)
        kept[place] = FREE if place in schema.free.places else UNKNOWN if reason is None else stale
    return {place: why for place, why in kept.items() if inputs.names[place] != "protocol"}


def leaning(detector: Deployed, inputs: Inputs, caught: Dataset, benign: Dataset, seed: int) -> dict[str, Any]:
    """Each kept input is given the values of random benign flows. `lost` is the share of caught flows that then pass.

    `stale_together` is the same for all those at once that edits change, or may.
    """
    kept, weight = kept_inputs(detector, inputs), caught.about["weight"].to_numpy()
    if not len(caught):
        return {"inputs": [], "stale_together": 0.0}
    table, chances = detector.table(caught.features()), benign.about["weight"] / benign.about["weight"].sum()
    donors = detector.table(benign[np.random.default_rng(seed).choice(len(benign), len(caught), p=chances)].features())
    margins = detector.decision.margins(table)

    def swapped(places: list[int]) -> tuple[float, float]:
        mixed = table.copy(deep=False)
        for place in places:
            mixed.isetitem(place, donors.iloc[:, place])
        found = detector.decision.margins(mixed)
        return float(np.average(found <= 0, weights=weight)), float(np.average(found != margins, weights=weight))

    each = [
        {"column": str(table.columns[place]).strip(), "why": why}
        | dict(zip(("lost", "moved"), swapped([place]), strict=True))
        for place, why in kept.items()
    ]
    leant_on = [row for row in each if row["lost"] > 0 or row["moved"] >= LEAST_MOVED]  # type: ignore[operator]
    return {
        "inputs": sorted(leant_on, key=lambda row: (-row["lost"], -row["moved"])),
        "stale_together": swapped([place for place, why in kept.items() if why in (STALE, UNKNOWN)])[0],
    }
