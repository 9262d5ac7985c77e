"""Comparing a reviewer's own run with the committed one, claim by claim and figure by figure.

One flipped comparison sends a search down another path on another processor, so numbers are compared with
tolerances, never bit for bit.
"""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.files import file_digest
from aegislib.policy.summary import FIGURES

POINTS, SHARE = 2.0, 0.25  # a figure may be off by neither more points than this, nor more than this share of itself
TIMINGS = ("B3a", "B6e", "B7c", "B7e")  # these depend on the machine, so only their verdicts are compared
NUMBER = re.compile(r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?")


def _figures(text: str) -> list[float]:
    """The numbers in a claim's "ours", without their intervals."""
    return [float(number) for number in NUMBER.findall(re.sub(r"\[.*?\]", "", text.replace("−", "-")))]


def _close(ours: list[float], theirs: list[float]) -> bool:
    """Within POINTS and within SHARE, where a figure near zero always has 0.5 to spare."""
    if len(ours) != len(theirs):
        return False
    return bool((np.abs(np.subtract(ours, theirs)) <= np.clip(SHARE * np.abs(ours), 0.5, POINTS)).all())


def _findings(results: Path, record: dict) -> dict[str, tuple[str, str]]:
    """What one notebook found: name -> (verdict, figures as text)."""
    found: dict[str, tuple[str, str]] = {}
    for name, digest in record["files"].items():
        if not (results / name).is_file() or file_digest(results / name) != digest:
            raise InputError(f"{results / name} is missing, or is not the file that was computed")
        if name.endswith("_claims.csv"):
            table = pd.read_csv(results / name, dtype=str, keep_default_na=False)
            found |= {row.id: (row.verdict, row.ours) for row in table.itertuples()}
        elif name.endswith("_metrics.json"):
            metrics = json.loads((results / name).read_text(encoding="utf-8"))
            found |= {rate: ("", f"{100 * metrics[rate]:.2f}") for rate in FIGURES}
        elif name == "31_default.csv":
            means = (
                pd.read_csv(results / name).query("not withheld").groupby(["dataset", "detector"])["worst case"].mean()
            )
            found |= {f"{data}, {detector}": ("", f"{100 * rate:.1f}") for (data, detector), rate in means.items()}
    return found


def verify(theirs: Path, ours: Path) -> pd.DataFrame:
    """A row for each finding of the notebooks that were run under `theirs`, with `agrees`. Both are results folders."""
    rows = []
    for path in sorted((theirs / "provenance").glob("*.json")):
        if not (committed := ours / "provenance" / path.name).is_file():
            continue
        their_record, our_record = (json.loads(each.read_text(encoding="utf-8")) for each in (path, committed))
        if their_record["profile"] != our_record["profile"]:
            raise InputError(
                f"{path.stem} was run in the {their_record['profile']} profile, which has other data and sizes: "
                f"use --profile {our_record['profile']}"
            )
        their_findings = _findings(theirs, their_record)
        for name, (verdict, text) in _findings(ours, our_record).items():
            their_verdict, their_text = their_findings.get(name, ("missing", ""))
            agrees = verdict == their_verdict and (name in TIMINGS or _close(_figures(text), _figures(their_text)))
            rows.append((name, f"{verdict} {text}".strip(), f"{their_verdict} {their_text}".strip(), agrees))
    if not rows:
        raise InputError(
            f"{theirs} holds no claim or headline figure to compare: run `aegis reproduce --profile standard`"
        )
    return pd.DataFrame(rows, columns=["finding", "committed", "yours", "agrees"])
