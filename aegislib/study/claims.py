"""The claims ledger: each of the papers' claims, what we measured, and a verdict from a fixed rule.

A claimed lead or loss is reproduced if ours has its sign, is significant (Wilcoxon, Holm over datasets, 0.05) and
is at least half its size on every dataset; partly if it is significant on some, or smaller. A claimed level is
reproduced if ours is within 2 points of it or better, and a time or ratio if within 20% or better. A level that
doing nothing also reaches is not the method's doing. Only a paper's own claims count for or against it.

A verdict's control is other figures put to the same rule, to show that the rule could have answered otherwise.
"""

from collections.abc import Callable, Iterable, Mapping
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
MIXED = "its own parts: some pass and some fail"


class Claim(NamedTuple):
    id: str
    item: str
    paper: str
    ours: str
    data: str
    verdict: str
    control: str = ""  # what it is, and after a colon what the rule says of it


def with_interval(values: Any) -> str:
    values = np.atleast_1d(np.asarray(values, float))
    mean, low, high = np.round([values.mean(), *bootstrap_interval(values)], 4) + 0.0
    return f"{mean:.3g}" + (f" [{low:.3g}, {high:.3g}]" if len(values) > 1 else "")


def _verdict(checks: Any) -> str:
    return REPRODUCED if np.all(checks) else PARTLY if np.any(checks) else NOT_REPRODUCED


def _control(checks: Any, control: tuple[str, Any] | None) -> str:
    """control: its name and its own checks. Checks that differ among themselves need no other."""
    if control is not None:
        return f"{control[0]}: {_verdict(control[1])}"
    return MIXED if _verdict(checks) == PARTLY else ""


def _lead_verdict(paper: float | None, samples: list[np.ndarray]) -> str:
    means = np.array([each.mean() for each in samples])
    shown = (holm([wilcoxon_p(each) for each in samples]) <= 0.05) & (means > 0)
    return PARTLY if shown.all() and (means < (paper or 0) / 2).any() else _verdict(shown)


def lead(id: str, item: str, paper: float | None, differences: Mapping[str, Any]) -> Claim:
    """paper: the claimed lead in points, or None if it gives no size. differences: paired, for each dataset.

    The control of a lead that we find is the same differences with random signs. That of any other is the same
    spread about the claimed lead, or about one standard deviation, and so tells whether we had the seeds to see it.
    """
    samples = [np.asarray(each, float) for each in differences.values()]
    verdict = _lead_verdict(paper, samples)
    others: list[np.ndarray]
    if verdict == REPRODUCED:
        draws = np.random.default_rng(0)
        name, others = "random signs", [each * draws.choice([-1, 1], len(each)) for each in samples]
    else:
        name = "a planted lead of one standard deviation" if paper is None else "the claimed lead, planted"
        others = [each - each.mean() + (paper or each.std()) for each in samples]
    ours, control = "; ".join(map(with_interval, samples)), f"{name}: {_lead_verdict(paper, others)}"
    return Claim(id, item, "ahead" if paper is None else f"{paper:g}", ours, "; ".join(differences), verdict, control)


def level(
    id: str,
    item: str,
    paper: float,
    values: Mapping[str, Any],
    *,
    lower_is_better: bool = False,
    ratio: bool = False,
    untuned: Mapping[str, Any] | None = None,
    control: tuple[str, Any] | None = None,
) -> Claim:
    """values: in the paper's unit (percent, unless it is a time or a `ratio`), for each dataset.

    untuned: the same, for doing nothing. It is the control wherever it reaches the level too.
    control: a name, and one sample of values that should get another verdict.
    """
    slack, sign = 0.2 * paper if ratio else 2, -1 if lower_is_better else 1

    def met(samples: Iterable[Any]) -> list[bool]:
        return [bool(sign * (np.mean(each) - paper) >= -slack) for each in samples]

    ours, checks = list(map(with_interval, values.values())), met(values.values())
    verdict, other = _verdict(checks), control and (control[0], met([control[1]]))
    if untuned is not None:
        ours = [
            f"{text}, and {np.mean(untuned[data]):.3g} with no tuning" for data, text in zip(values, ours, strict=True)
        ]
        if any(checks) and np.less_equal(checks, met(untuned.values())).all():
            verdict, other = UNEARNED, ("no tuning", met(untuned.values()))
    return Claim(id, item, f"{paper:g}", "; ".join(ours), "; ".join(values), verdict, _control(checks, other))


def paired(table: pd.DataFrame, measure: str, first: str, second: str, by: str = "entrant") -> dict[str, pd.Series]:
    """For each `data` in a table of results, seed by seed: the `measure` of `first` less that of `second`."""
    wide = table.pivot(index=["data", "seed"], columns=by, values=measure)
    return {data: wide.loc[data, first] - wide.loc[data, second] for data in table["data"].unique()}


def both_ways(claims: Callable[[str], list[Claim]]) -> list[Claim]:
    """`claims` of "detection", and again of "attacked detection". The BRC paper does not say which it reports."""
    again = claims("attacked detection")
    return claims("detection") + [c._replace(id=c.id + ATTACKED, item=f"{c.item}, under attack") for c in again]


def holds(
    id: str, item: str, paper: str, ours: str, data: str, checks: Any, control: tuple[str, Any] | None = None
) -> Claim:
    """A claim that is no single number: reproduced if all of `checks` are true, and partly if some are.

    control: a name, and the same checks on something that should get another verdict.
    """
    return Claim(id, item, paper, ours, data, _verdict(checks), _control(checks, control))


def not_testable(id: str, item: str, paper: str, reason: str) -> Claim:
    return Claim(id, item, paper, reason, "none", NOT_TESTABLE)


def drawn(id: str, item: str) -> Claim:
    return Claim(id, item, "claims nothing", "drawn", "none", DRAWN)


def with_kinds(table: pd.DataFrame) -> pd.DataFrame:
    """Rows by id, with their `kind`. Only a paper's own claims keep a verdict and its control.

    Our questions get an answer in its place.
    """
    kinds = {id: kind for kind, ids in KINDS.items() for id in ids.split()}
    kind = pd.Series(
        [kinds.get(id, "attacked" if id.endswith(ATTACKED) else "claim") for id in table.index], table.index
    )
    verdict = table["verdict"].mask(kind == "ours", table["verdict"].map(FINDINGS))
    verdict = verdict.mask(kind == "admitted", "the paper says so itself").mask(kind == "context", "not counted")
    control = table["control"].where(kind.isin(["claim", "attacked"]), "")
    return table.assign(verdict=verdict, control=control, kind=kind)


def record_claims(run: Run, claims: list[Claim]) -> pd.DataFrame:
    """Keep a notebook's verdicts for the ledger, and return them for display."""
    table = pd.DataFrame(claims)
    # With a true minus sign and no leading plus, no cell looks like a formula to a spreadsheet.
    table["ours"] = table["ours"].str.replace(r"(^|[ \[])-(\d)", r"\1−\2", regex=True).str.removeprefix("+")
    run.table("claims", lambda: table.assign(notebook=run.notebook))
    return with_kinds(table.set_index("id"))
