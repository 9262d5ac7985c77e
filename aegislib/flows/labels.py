"""Which rows are benign, which are attacks and of what family, and which to ignore."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.flows.meters import METERS

BENIGN = "benign"
# The corrected CICIDS2017's authors count "- Attempted" flows as benign. CTU-13's background is unlabelled.
DEFAULT_BENIGN = r"^(benign|normal|0|false)$|(from|to)-normal|attempted$"
DEFAULT_IGNORE = r"^(flow=.*)?background"
MAX_FAMILIES = 1_000


def _matching(names: pd.Index, pattern: str, what: str) -> np.ndarray:
    """A regular expression, in any letter case, on whole words: `normal` does not match `abnormal`."""
    try:
        expression = re.compile(rf"(?<![^\W_])(?:{pattern})(?![^\W_])", re.IGNORECASE)
    except re.error as error:
        raise InputError(f"the {what} pattern {pattern!r} is not a regular expression: {error.msg}") from None
    return np.array([name == pattern or bool(expression.search(name)) for name in names], bool)


def _listed(names: pd.Index) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def require_label(flows: pd.DataFrame, label: str | None) -> None:
    """A label column that was asked for by name must be there."""
    if label is not None and "label" not in flows:
        raise InputError(f"there is no column {label!r} to take labels from")


def file_stems(flows: pd.DataFrame) -> pd.Series:
    """Each row's file name, without its endings."""
    stems = {name: Path(re.sub(r"(?i)\.(gz|bz2|xz)$", "", name)).stem for name in flows["source"].unique()}
    return flows["source"].map(stems)


def families(
    flows: pd.DataFrame, benign: str | None = None, ignore: str | None = None, *, needs_benign: bool = True
) -> pd.Series:
    """For each row, "benign" or its attack family; NaN where the label is empty or ignored.

    With no label column, the files are taken as one per class, and their names are the labels.
    needs_benign: it is an error if no label is benign.
    """
    by_file = "label" not in flows
    if not by_file and flows["label"].isna().any():  # only a file without the column leaves it undefined
        unlabelled = flows["source"][flows["label"].isna().to_numpy()].iat[0]
        raise InputError(f"{unlabelled} has no label column, and other files have one")
    if by_file and flows["source"].nunique() < 2:
        raise InputError("no label column was found: name it with --label, or give one file per class")
    codes, names = pd.factorize(file_stems(flows) if by_file else flows["label"], sort=True)
    if len(names) > 10 * MAX_FAMILIES:
        raise InputError(f"the label column has {len(names):,} distinct values, so it is not a label")
    is_benign = _matching(names, benign or (BENIGN + "|normal" if by_file else DEFAULT_BENIGN), "benign")
    ignored = _matching(names, DEFAULT_IGNORE, "ignore") & ~is_benign | (names == "")
    if ignore:
        ignored |= _matching(names, ignore, "ignore")
    if needs_benign and not is_benign.any() and not ignored.all():
        seen = "no label column, and no file name" if by_file else "no label"
        wanted = f"matches {benign!r}" if benign else "looks benign"
        raise InputError(
            f"{seen} {wanted}, so there is only one class: "
            f"add benign flows, or choose among {_listed(names)} with --benign"
        )

    family = pd.Series(names[codes], flows.index)
    if METERS[flows["meter"].iat[0]].family_by_file:
        family = file_stems(flows).mask(lambda stem: stem == "", "attack")
    elif "family" in flows:
        family = flows["family"].mask(flows["family"].fillna("").isin(["", "-", "(empty)"]), family)
    spellings = family[~(is_benign | ignored)[codes]].drop_duplicates().sort_values()
    if len(spellings) > MAX_FAMILIES:
        raise InputError(f"{len(spellings):,} attack families is past the limit of {MAX_FAMILIES:,}: check --label")
    tidy = spellings.str.replace(r"(?i)^malicious +", "", regex=True)  # IoT-23, once saved again as CSV
    tidy = tidy.groupby(tidy.str.casefold().to_numpy()).transform("first")
    tidy = tidy.mask(tidy.str.casefold() == BENIGN, "labelled " + tidy)
    family = family.map(dict(zip(spellings, tidy, strict=True))).astype("str")
    return family.mask(is_benign[codes], BENIGN).mask(ignored[codes])
