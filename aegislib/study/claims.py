"""The claims ledger: each of the papers' claims, what we measured, and a verdict from a fixed rule.

A claimed lead or loss is reproduced if ours has its sign, is significant (Wilcoxon, Holm over datasets, 0.05) and
is at least half its size on every dataset; partly if it is significant on some, or smaller. A claimed level is
reproduced if ours is within 2 points of it or better, and a time or ratio if within 20% or better. A level that
doing nothing also reaches is not the method's doing. Only a paper's own claims count for or against it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from aegislib.study.effects import bootstrap_interval
from aegislib.study.run import Run
from aegislib.study.statistics import holm, wilcoxon_p

REPRODUCED, PARTLY, NOT_REPRODUCED, UNEARNED, NOT_TESTABLE, DRAWN = VERDICTS = (
    "reproduced",
    "partly",
    "not reproduced",
    "reached without the method",
    "not testable",
    "drawn",
)
ATTACKED = "x"  # ends the id of a claim that is judged a second time, on detection under attack
# The rows that are not a paper's own claims. A4d repeats A8b, and B7b repeats B7a.
KINDS = {
    "admitted": "A6b A7b A7c A12a",
    "ours": "A5 A10e A10f A14a A14b A14c A14d B2f B2g B2h B6f B6g B7c",
    "context": "A1 A2 A4c A4d A13a B1 B7b",
}
FINDINGS = {REPRODUCED: "yes", PARTLY: "on some data", NOT_REPRODUCED: "no"}


class Claim(NamedTuple):
    id: str
    item: str
    paper: str
    ours: str
    data: str
    verdict: str


def with_interval(values: Any) -> str:
    values = np.atleast_1d(np.asarray(values, float))
    mean, low, high = np.round([values.mean(), *bootstrap_interval(values)], 4) + 0.0
    return f"{mean:.3g}" + (f" [{low:.3g}, {high:.3g}]" if len(values) > 1 else "")


def _verdict(full: list[bool], some: list[bool]) -> str:
    return REPRODUCED if all(full) else PARTLY if any(some) else NOT_REPRODUCED


def lead(id: str, item: str, paper: float | None, differences: Mapping[str, Any]) -> Claim:
    """paper: the claimed lead in points, or None if it gives no size. differences: paired, for each dataset."""
    means = np.array([np.mean(each) for each in differences.values()])
    shown = (holm([wilcoxon_p(each) for each in differences.values()]) <= 0.05) & (means > 0)
    ours = "; ".join(map(with_interval, differences.values()))
    verdict = _verdict(list(shown & (means >= (paper or 0) / 2)), list(shown))
    return Claim(id, item, "ahead" if paper is None else f"{paper:g}", ours, "; ".join(differences), verdict)


def level(
    id: str,
    item: str,
    paper: float,
    values: Mapping[str, Any],
    *,
    lower_is_better: bool = False,
    ratio: bool = False,
    untuned: Mapping[str, Any] | None = None,
) -> Claim:
    """values: in the paper's unit (percent, unless it is a time or a `ratio`), for each dataset. untuned: the same,
    for doing nothing."""
    slack, sign = 0.2 * paper if ratio else 2, -1 if lower_is_better else 1

    def met(table: Mapping[str, Any]) -> list[bool]:
        return [bool(sign * (np.mean(each) - paper) >= -slack) for each in table.values()]

    ours, verdict = list(map(with_interval, values.values())), _verdict(met(values), met(values))
    if untuned is not None:
        ours = [
            f"{text}, and {np.mean(untuned[data]):.3g} with no tuning" for data, text in zip(values, ours, strict=True)
        ]
        verdict = UNEARNED if any(met(values)) and np.less_equal(met(values), met(untuned)).all() else verdict
    return Claim(id, item, f"{paper:g}", "; ".join(ours), "; ".join(values), verdict)


def paired(table: pd.DataFrame, measure: str, first: str, second: str, by: str = "entrant") -> dict[str, pd.Series]:
    """For each `data` in a table of results, seed by seed: the `measure` of `first` less that of `second`."""
    wide = table.pivot(index=["data", "seed"], columns=by, values=measure)
    return {data: wide.loc[data, first] - wide.loc[data, second] for data in table["data"].unique()}


def both_ways(claims: Callable[[str], list[Claim]]) -> list[Claim]:
    """`claims` of "detection", and again of "attacked detection". The BRC paper does not say which it reports."""
    again = claims("attacked detection")
    return claims("detection") + [c._replace(id=c.id + ATTACKED, item=f"{c.item}, under attack") for c in again]


def holds(id: str, item: str, paper: str, ours: str, data: str, checks: Any) -> Claim:
    """A claim that is no single number: reproduced if all of `checks` are true, and partly if some are."""
    met = [bool(each) for each in np.ravel(checks)]
    return Claim(id, item, paper, ours, data, _verdict(met, met))


def not_testable(id: str, item: str, paper: str, reason: str) -> Claim:
    return Claim(id, item, paper, reason, "none", NOT_TESTABLE)


def drawn(id: str, item: str) -> Claim:
    return Claim(id, item, "claims nothing", "drawn", "none", DRAWN)


def with_kinds(table: pd.DataFrame) -> pd.DataFrame:
    """Rows by id, with their `kind`. Our questions get an answer in place of a verdict, and context gets neither."""
    kinds = {id: kind for kind, ids in KINDS.items() for id in ids.split()}
    kind = pd.Series(
        [kinds.get(id, "attacked" if id.endswith(ATTACKED) else "claim") for id in table.index], table.index
    )
    verdict = table["verdict"].mask(kind == "ours", table["verdict"].map(FINDINGS))
    verdict = verdict.mask(kind == "admitted", "the paper says so itself").mask(kind == "context", "not counted")
    return table.assign(verdict=verdict, kind=kind)


def record_claims(run: Run, claims: list[Claim]) -> pd.DataFrame:
    """Keep a notebook's verdicts for the ledger, and return them for display."""
    table = pd.DataFrame(claims)
    # With a true minus sign and no leading plus, no cell looks like a formula to a spreadsheet.
    table["ours"] = table["ours"].str.replace(r"(^|[ \[])-(\d)", r"\1−\2", regex=True).str.removeprefix("+")
    run.table("claims", lambda: table.assign(notebook=run.notebook))
    return with_kinds(table.set_index("id"))
