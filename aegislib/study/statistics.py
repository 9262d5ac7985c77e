"""Comparing methods over blocks, after Demšar (2006). The tests themselves are scipy's and scikit-posthocs'."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from aegislib.errors import InputError, number_between
from aegislib.study.effects import bootstrap_interval, cliffs_delta, cohens_d, hedges_g

EXACT_BLOCKS = 200


@dataclass(frozen=True)
class Comparison:
    """mean_ranks: 1 is best. critical_difference: Nemenyi's, in ranks. nemenyi: its p-value for each pair.

    pairwise: a row for each pair (`a`, `b`). The difference, its bootstrap interval and the effect sizes are
        positive where `a` is better. `p` is Wilcoxon's, two-sided, and `p_holm` is adjusted over all rows.
    cautions: what this design could never show, whatever the scores.
    """

    mean_ranks: pd.Series
    friedman_statistic: float
    friedman_p: float
    critical_difference: float
    nemenyi: pd.DataFrame
    pairwise: pd.DataFrame
    cautions: list[str]
    alpha: float

    def diagram(self, axes: Any = None, colours: dict[str, str] | None = None) -> Any:
        """The critical-difference diagram: a bar joins methods that Nemenyi's test cannot tell apart."""
        import matplotlib.pyplot as plt
        from scikit_posthocs import critical_difference_diagram

        axes = axes or plt.subplots(figsize=(7, 0.9 + 0.17 * len(self.mean_ranks)))[1]
        critical_difference_diagram(
            self.mean_ranks,
            self.nemenyi,
            alpha=self.alpha,
            ax=axes,
            color_palette=colours or dict.fromkeys(self.mean_ranks.index, "black"),
            label_fmt_left="{label} ({rank:.2f}) ",
            label_fmt_right=" ({rank:.2f}) {label}",
        )
        axes.grid(False)
        axes.set_xlabel(f"mean rank (1 is best); critical difference {self.critical_difference:.2f}")
        return axes


def critical_difference(methods: int, blocks: int, alpha: float = 0.05) -> float:
    quantile = stats.studentized_range.ppf(1 - alpha, methods, np.inf) / math.sqrt(2)
    return float(quantile * math.sqrt(methods * (methods + 1) / (6 * blocks)))


def holm(p: Any) -> np.ndarray:
    """Holm's step-down adjustment."""
    p = np.asarray(p, float)
    order, adjusted = p.argsort(), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def wilcoxon_p(differences: Any) -> float:
    """Two-sided signed-rank p. Zeros are dropped, so 15 wins, 40 ties and 15 equal losses give 1.

    Up to 200 differences it is exact, ties included. (With ties, scipy is exact only up to 13.)
    """
    differences = np.asarray(differences, float)
    # Rounded, so that 0.3 - 0.2 ties with 0.2 - 0.1.
    differences = np.array([float(f"{each:.9e}") for each in differences[differences != 0]])
    if len(differences) > EXACT_BLOCKS:
        return float(stats.wilcoxon(differences, method="asymptotic").pvalue)
    doubled = (2 * stats.rankdata(np.abs(differences))).astype(int)
    chance = np.ones(1)  # of each doubled rank sum, when every sign is a coin toss
    for rank in doubled:
        chance = (np.pad(chance, (0, rank)) + np.pad(chance, (rank, 0))) / 2
    smaller = min(doubled[differences > 0].sum(), doubled[differences < 0].sum())
    return min(1.0, 2 * float(chance[: smaller + 1].sum()))


def friedman(ranks: np.ndarray) -> tuple[float, float]:
    """The tie-corrected statistic and its χ² p-value, from ranks (blocks, methods)."""
    if (ranks == ranks[:, :1]).all():
        return 0.0, 1.0
    if ranks.shape[1] == 2:  # scipy wants three methods; with two, Friedman's test is the sign test
        wins, losses = int((ranks[:, 0] < 1.5).sum()), int((ranks[:, 0] > 1.5).sum())
        return (wins - losses) ** 2 / (wins + losses), float(stats.binomtest(wins, wins + losses).pvalue)
    statistic, p = stats.friedmanchisquare(*ranks.T)
    return float(statistic), float(p)


def _cautions(methods: int, blocks: int, pairs: int, alpha: float) -> list[str]:
    cautions = []
    if (least := min(1.0, pairs * 2.0 ** (1 - blocks))) > alpha:
        cautions.append(
            f"{blocks} blocks are too few for any pair to be significant: over {pairs} pairs the smallest possible "
            f"Holm-adjusted p is {least:.3g}, and {alpha:g} takes {math.ceil(1 + math.log2(pairs / alpha))} blocks"
        )
    if critical_difference(methods, blocks, alpha) > methods - 1:
        cautions.append(
            f"{blocks} blocks are too few for Nemenyi's test: no gap in rank can reach its critical difference"
        )
    if friedman(np.tile(np.arange(1.0, methods + 1), (blocks, 1)))[1] > alpha:
        cautions.append(f"{blocks} blocks are too few for Friedman's test, even if they all agreed")
    return cautions


def _scores(table: Any) -> pd.DataFrame:
    try:
        scores = pd.DataFrame(table).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the table must hold only numbers, a row a block and a column a method: {error}") from None
    if scores.shape[0] < 2 or scores.shape[1] < 2 or scores.columns.has_duplicates:
        raise InputError("the table needs at least two blocks (rows) and two distinctly named methods (columns)")
    if len(bad := np.argwhere(~np.isfinite(scores.to_numpy()))):
        block, method = scores.index[bad[0, 0]], scores.columns[bad[0, 1]]
        raise InputError(f"the score of {method!r} in block {block!r} is missing or infinite")
    return scores


def _rounded(values: Any, sizes: Any) -> Any:
    """To twelve digits of `sizes`, so that the rounding of floats breaks no tie."""
    places = 11 - np.floor(np.log10(np.abs(np.asarray(sizes)).clip(1e-300, 1e300))).astype(int)
    return values * 0 + np.vectorize(lambda value, digits: round(float(value), int(digits)))(values, places)


def compare(
    table: Any, *, higher_is_better: bool, control: Any = None, alpha: float = 0.05, seed: int = 0
) -> Comparison:
    """Compare methods (columns) over blocks (rows).

    Blocks must be independent. Seeds on one dataset support claims about that dataset only.
    control: test only this method against each other one, which makes Holm's family smaller.
    seed: for the bootstrap.
    """
    from scikit_posthocs import posthoc_nemenyi_friedman

    if not isinstance(higher_is_better, bool | np.bool_):
        raise InputError(f"higher_is_better must be True or False, not {higher_is_better!r}")
    scores, alpha = (
        _scores(table).pipe(lambda each: _rounded(each, each)) * (1 if higher_is_better else -1),
        number_between("alpha", alpha, 1e-9, 0.5),
    )
    blocks, methods = scores.shape
    if control is not None and control not in scores:
        raise InputError(f"the control {control!r} is not a column of the table")
    pairs = (
        list(itertools.combinations(scores, 2)) if control is None else [(control, b) for b in scores if b != control]
    )

    def tested(a: Any, b: Any) -> dict[str, Any]:
        ours, theirs = scores[a].to_numpy(), scores[b].to_numpy()
        low, high = bootstrap_interval(ours - theirs, 1 - alpha, seed)
        effects = {effect.__name__: effect(ours, theirs) for effect in (cliffs_delta, hedges_g, cohens_d)}
        return {
            "a": a,
            "b": b,
            "difference": (ours - theirs).mean(),
            "low": low,
            "high": high,
            **effects,
            "p": wilcoxon_p(_rounded(ours - theirs, np.maximum(abs(ours), abs(theirs)))),
        }

    pairwise = pd.DataFrame([tested(*pair) for pair in pairs])
    pairwise["p_holm"] = holm(pairwise["p"])
    pairwise["significant"] = pairwise["p_holm"] <= alpha
    ranks = scores.rank(axis=1, ascending=False)
    nemenyi = pd.DataFrame(posthoc_nemenyi_friedman(ranks.to_numpy()).to_numpy(), scores.columns, scores.columns)
    statistic, p = friedman(ranks.to_numpy())
    difference, cautions = critical_difference(methods, blocks, alpha), _cautions(methods, blocks, len(pairs), alpha)
    return Comparison(ranks.mean(), statistic, p, difference, nemenyi, pairwise, cautions, alpha)
