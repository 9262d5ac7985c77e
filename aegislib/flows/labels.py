"""Which rows are benign, which are attacks and of what family, and which are unlabelled. In doubt, it refuses."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from aegislib.errors import InputError
from aegislib.flows.formats import LABELS, key
from aegislib.flows.meters import METERS
from aegislib.flows.parsing import tidy

BENIGN = "benign"
BENIGN_WORDS = r"benign|normal|legit(imate)?|(non|not|no)[\W_]?(malicious|attack)"
DEFAULT_BENIGN = rf"^({BENIGN_WORDS}|0|false)([\W_](traffic|flows?))?$|^(flow=)?(from|to)-normal"  # the last: CTU-13
UNLABELLED = r"^(\W*|#?n/?a|tbd|nan|null|\(empty\)|unknown|unlabell?ed|no ?label|needmanuallabel)$"
BACKGROUND = r"^(background|flow=.*background.*)$"  # unlabelled in some datasets, and elsewhere perhaps benign
# Only the corrected CICIDS releases have this column. Their authors count the attempts that it explains as benign.
ATTEMPTS, ATTEMPTED = "attempted_category", " - Attempted"
MAYBE_BENIGN = r"^(clean|ok|good|safe|harmless|none|false positive)$"
ATTACK_NAMES = r"attacks?|malicious|malware|bot(net)?|d?dos|(port)?scan(ning)?|brute.?force|patator|flood|exploits?|c&c"
ATTACK_WORDS = rf"^(1|true)$|{ATTACK_NAMES}"
LABEL_COLUMNS = (
    r"(?!ipv6flow).*label.*|class(name)?|category|(is)?(attack|malicious)(cat|type|name)?|tag|target|verdict|y"
)
NUMBER = r"[-+]?\d+(\.\d+)?"
MAX_FAMILIES = 1_000
LISTED_LABELS = 20


def _matching(names: pd.Index, pattern: str, what: str = "") -> np.ndarray:
    """A regular expression, in any letter case, on whole words that are not negated, and on whole numbers.

    So `normal` matches neither `abnormal` nor `non-normal`, and `1` does not match `-1`.
    """
    if not np.isscalar(pattern):  # written out, a list would be a class of single letters
        raise InputError(f"{what} must be one regular expression, such as 'first|second', and not {pattern!r}")
    start = r"(?<![^\W_])"
    not_negated = rf"(?<!{start}no[nt][\W_])(?<!{start}(?:no|un)[\W_])"
    try:
        expression = re.compile(rf"{start}{not_negated}(?:{pattern})(?![^\W_])", re.IGNORECASE)
    except re.error as error:
        raise InputError(f"the {what} pattern {pattern!r} is not a regular expression: {error.msg}") from None
    found = (expression.fullmatch(name) if re.fullmatch(NUMBER, name) else expression.search(name) for name in names)
    return np.array([name == pattern or bool(match) for name, match in zip(names, found, strict=True)], bool)


def _listed(names: pd.Index) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def require_label(flows: pd.DataFrame, label: str | None) -> None:
    """A label column that was asked for by name must be there."""
    if label is not None and "label" not in flows:
        raise InputError(f"there is no column {label!r} to take labels from")


def file_stems(flows: pd.DataFrame) -> pd.Series:
    """Each row's file name, without its endings."""
    stems = {name: Path(re.sub(r"(?i)\.(gz|bz2|xz|zst)$", "", name)).stem for name in flows["source"].unique()}
    return flows["source"].map(stems)


def _refuse_unnamed_labels(columns: Iterable[str], otherwise: str) -> None:
    if suspects := [name for name in columns if name not in LABELS and re.fullmatch(LABEL_COLUMNS, key(name))]:
        raise InputError(f"the column {suspects[0]!r} may hold labels: name it with --label, or {otherwise}")


def _by_file(flows: pd.DataFrame) -> bool:
    """With no label column, the files are taken as one per class, and their names are the labels."""
    return "label" not in flows or bool(flows["label"].isna().all())


def require_ignored(flows: pd.DataFrame, ignore: str) -> None:
    """For callers that print no account of the labels, where a mistyped pattern would go unseen."""
    names = pd.Index((file_stems(flows) if _by_file(flows) else flows["label"]).dropna().unique()).sort_values()
    if not _matching(names, ignore, "ignore").any():
        raise InputError(f"no label matches {ignore!r}: choose among {_listed(names)}")


def _benign_labels(names: pd.Index, has_attempts: bool, left_out: np.ndarray) -> np.ndarray:
    """Where the user has named none."""
    if (names.str.fullmatch(NUMBER) & ~left_out).sum() > 2:
        raise InputError(f"the labels are numbers ({_listed(names)}): say which is benign, with --benign")
    is_benign = _matching(names, DEFAULT_BENIGN) | (names.str.endswith(ATTEMPTED) & has_attempts)
    if (doubtful := _matching(names, f"{BENIGN_WORDS}|{BACKGROUND}|{MAYBE_BENIGN}") & ~is_benign & ~left_out).any():
        raise InputError(
            f"{_listed(names[doubtful])} may be benign or an attack: name every benign label with --benign, "
            "and any to leave out with --ignore"
        )
    return is_benign


def benign_classes(classes: Iterable[object], benign: str | None) -> list[int]:
    """The places of a model's classes that `benign` matches or else that plainly are benign, as for labels."""
    names = pd.Index([tidy(str(name)) for name in classes], dtype="str")
    patterns = [benign] if names.str.fullmatch(NUMBER).sum() > 2 else [benign, DEFAULT_BENIGN]
    matches = (np.flatnonzero(_matching(names, pattern, "benign")).tolist() for pattern in filter(None, patterns))
    return next(filter(None, matches), [])


def _as_labelled(flows: pd.DataFrame, benign: str | None, ignore: str | None) -> tuple[pd.Series, pd.Series]:
    """Each row's label as written, and "benign", its family as written, or NaN."""
    by_file, meter = _by_file(flows), flows["meter"].iat[0]
    if not by_file and flows["label"].isna().any():  # only a file without the column leaves it undefined
        source = flows["source"][flows["label"].isna().to_numpy()].iat[0]
        raise InputError(
            f"{source} has no label column, and other files have one: give it with --benign-files or --attack-files"
        )
    written = file_stems(flows) if by_file else flows["label"]
    codes, names = pd.factorize(written, sort=True)
    if len(names) > 10 * MAX_FAMILIES:
        raise InputError(f"the label column has {len(names):,} distinct values, so it is not a label")
    ignored = _matching(names, ignore, "ignore") if ignore else np.zeros(len(names), bool)
    unlabelled = _matching(names, UNLABELLED) | (_matching(names, BACKGROUND) & METERS[meter].background)
    if benign or by_file:
        is_benign = _matching(names, benign or BENIGN_WORDS, "benign") & (names != "")
        if benign and (overruled := (names.str.lower() == BENIGN) & ~is_benign & ~ignored).any() and is_benign.any():
            raise InputError(f"the pattern {benign!r} leaves out {_listed(names[overruled])}: give '{benign}|benign'")
        if not benign and (mixed := is_benign & _matching(names, ATTACK_NAMES)).any():
            raise InputError(f"the name of {_listed(names[mixed])} says both benign and attack: rename it, or label it")
    else:
        is_benign = _benign_labels(names, ATTEMPTS in flows, ignored | unlabelled)

    family = written
    if METERS[meter].family_by_file:
        family = file_stems(flows).mask(lambda stem: stem == "", "attack")
    elif "family" in flows:
        family = flows["family"].mask(flows["family"].fillna("").isin(["", "-", "(empty)"]), written)
    return written, _tidied(family, ~(is_benign | ignored | unlabelled)[codes]).mask(
        (is_benign & ~ignored)[codes], BENIGN
    )


def _tidied(family: pd.Series, is_attack: np.ndarray) -> pd.Series:
    """One spelling for each attack family, and NaN on the other rows."""
    spellings = family[is_attack].drop_duplicates().sort_values()
    if len(spellings) > MAX_FAMILIES:
        raise InputError(f"{len(spellings):,} attack families is past the limit of {MAX_FAMILIES:,}: check --label")
    tidy = spellings.str.replace(r"(?i)^malicious +", "", regex=True)  # IoT-23, once saved again as CSV
    tidy = tidy.groupby(tidy.str.casefold().to_numpy()).transform("first")
    tidy = tidy.mask(tidy.str.casefold() == BENIGN, "labelled " + tidy)
    return family.map(dict(zip(spellings, tidy, strict=True))).astype("str").where(is_attack)


def families(
    flows: pd.DataFrame,
    benign: str | None = None,
    ignore: str | None = None,
    *,
    benign_files: np.ndarray | None = None,
    attack_files: np.ndarray | None = None,
    known_attacks: Collection[str] | None = None,
    columns: Iterable[str] = (),
) -> pd.Series:
    """For each row, "benign" or its attack family; NaN where it is unlabelled or ignored.

    benign_files, attack_files: the rows of files that the user says are all of that class.
    known_attacks: if given, no label need be benign where all are these families, or plainly say attack.
    columns: the names of all the input's columns.
    """
    none = np.zeros(len(flows), bool)
    harmless, hostile = (none if rows is None else rows for rows in (benign_files, attack_files))
    if (harmless & hostile).any():
        raise InputError(f"{flows['source'][harmless & hostile].iat[0]} is among both the benign and the attack files")
    family = _tidied(file_stems(flows).replace("", "attack"), hostile).mask(harmless, BENIGN)
    if (rest := ~harmless & ~hostile).any():
        own = flows if rest.all() else flows[rest]
        if _by_file(own) and (own["source"].nunique() < 2 or not rest.all()):
            raise InputError(
                "no label column was found: name it with --label, or use --benign-files and --attack-files"
            )
        if _by_file(own):
            _refuse_unnamed_labels(columns, "label whole files with --benign-files and --attack-files")
        written, named = _as_labelled(own, benign, ignore)
        if not (named == BENIGN).any():
            _require_plain_attacks(written, named, benign, known_attacks, bool(harmless.any()))
        family[rest] = named.array
    return family


def _require_plain_attacks(
    written: pd.Series, family: pd.Series, benign: str | None, known: Collection[str] | None, benign_elsewhere: bool
) -> None:
    """No label is benign. A word for benign that we do not know would then pass for an attack."""
    names = pd.Index(written[family.notna() & ~family.isin(known or ())].unique()).sort_values()
    one_class_will_do = known is not None or benign_elsewhere
    unclear = names[~_matching(names, ATTACK_WORDS)] if one_class_will_do else names
    if benign and len(unclear):
        raise InputError(f"no label matches {benign!r}: choose among {_listed(unclear)}")
    if len(unclear):
        raise InputError(
            f"no label looks benign, so there may be only one class: if any of {_listed(unclear)} is benign, name it "
            "with --benign; if none is, give the files with --attack-files"
            + ", and any benign ones with --benign-files"
            * (not benign_elsewhere)
        )


def benign_rows(flows: pd.DataFrame, columns: Iterable[str], benign: str | None, ignore: str | None) -> pd.Series:
    """As `families`, for flows that are offered as benign. A file with no label is then all benign, unless the files'
    names mark only some as benign. columns: the names of all the input's columns."""
    if "label" not in flows or flows["label"].isna().any():
        _refuse_unnamed_labels(columns, "say that every flow is benign with --benign-files")
    if "family" in flows and "label" not in flows:
        flows = flows.assign(label=flows["family"])
    codes, names = pd.factorize(flows["label"].fillna("") if "label" in flows else pd.Series("", flows.index))
    blank = _matching(names, UNLABELLED) & ~(_matching(names, ignore, "ignore") if ignore else np.False_)
    plain = pd.Series(blank[codes]).groupby(flows["source"].array).transform("all").to_numpy()
    stems = file_stems(flows)
    named = stems.isin((each := pd.Index(stems[plain].unique()))[_matching(each, benign or BENIGN_WORDS, "benign")])
    if not named.any() and (hostile := _matching(each, ATTACK_NAMES)).any():
        raise InputError(f"the name of {_listed(each[hostile])} says attack: leave such files out")
    family = pd.Series(BENIGN, flows.index).where(named | ~named.any(), stems)
    if not plain.all():
        family[~plain] = families(flows[~plain], benign, ignore, known_attacks=()).array
    return family


def label_account(flows: pd.DataFrame, family: pd.Series) -> dict[str, dict[str, int]]:
    """How many rows of each label were taken as benign, as attacks and as unlabelled. Rare labels are summed."""
    written = (flows["label"] if "label" in flows else pd.Series(None, flows.index, "str")).fillna(flows["source"])
    counts = pd.DataFrame({"label": written.array, "family": family.array}).value_counts(dropna=False).reset_index()
    kind = np.where(counts["family"].isna(), "unlabelled", np.where(counts["family"] == BENIGN, BENIGN, "attack"))
    counts["label"] = counts["label"].mask(kind == "attack", counts["family"])
    account = {}
    for name in (BENIGN, "attack", "unlabelled"):
        rows = counts[kind == name].groupby("label")["count"].sum().sort_values(ascending=False, kind="stable")
        others = (
            {f"{len(rows) - LISTED_LABELS} others": int(rows[LISTED_LABELS:].sum())}
            if len(rows) > LISTED_LABELS
            else {}
        )
        account[name] = rows[:LISTED_LABELS].to_dict() | others
    return account
