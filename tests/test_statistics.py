import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from aegislib import InputError, compare
from aegislib.study.effects import bootstrap_interval, cliffs_delta, cohens_d, hedges_g
from aegislib.study.statistics import critical_difference, holm, wilcoxon_p


def scores(blocks=12, methods=4, seed=0):
    values = np.random.default_rng(seed).integers(0, 5, (blocks, methods)) + np.arange(methods)
    return pd.DataFrame(values, columns=list("abcdefg")[:methods])


def test_critical_differences_match_demsars_table():
    for methods, q in {2: 1.960, 4: 2.569, 7: 2.949, 10: 3.164}.items():
        assert critical_difference(methods, 8) == pytest.approx(q * np.sqrt(methods * (methods + 1) / 48), rel=5e-4)


@pytest.mark.parametrize("seed", range(4))
def test_ranks_sum_and_direction_changes_nothing(seed):
    table = scores(seed=seed, methods=3 + seed)
    up, down = compare(table, higher_is_better=True), compare(-table, higher_is_better=False)
    assert up.mean_ranks.sum() == pytest.approx(table.shape[1] * (table.shape[1] + 1) / 2)
    assert up.mean_ranks.idxmin() == table.rank(axis=1).mean().idxmax()
    assert up.friedman_p == down.friedman_p == pytest.approx(stats.friedmanchisquare(*table.T.to_numpy()).pvalue)
    assert up.mean_ranks.equals(down.mean_ranks) and up.pairwise.equals(down.pairwise)
    for a, b in itertools.combinations(table, 2):
        assert (up.nemenyi.loc[a, b] < 0.05) == (abs(up.mean_ranks[a] - up.mean_ranks[b]) > up.critical_difference)


@pytest.mark.parametrize("table", [np.ones((6, 3)), np.ones((6, 2)), [[1, 1, 2]] * 6, [[1, 1, 1], [2, 2, 2]]])
def test_ties_and_equal_columns_give_no_nan(table):
    result = compare(table, higher_is_better=True)
    assert not result.pairwise.isna().any().any() and not result.nemenyi.isna().any().any()
    assert 0 <= result.friedman_p <= 1 and result.pairwise["p"][0] == 1


def test_even_wins_and_losses_among_ties_give_p_of_one():
    table = pd.DataFrame({"a": [0.3] * 15 + [0.2] * 40 + [0.1] * 15, "b": 0.2})
    result = compare(table, higher_is_better=True)
    assert result.pairwise["p_holm"].item() == result.friedman_p == 1


def test_wilcoxon_matches_brute_force_and_scipy():
    draws = np.random.default_rng(0)
    for _ in range(10):
        differences = draws.integers(-3, 6, 11).astype(float)
        nonzero = differences[differences != 0]
        ranks = stats.rankdata(abs(nonzero))
        every = np.array(list(itertools.product([-1, 1], repeat=len(ranks)))) @ ranks
        assert wilcoxon_p(differences) == pytest.approx((abs(every) >= abs(ranks @ np.sign(nonzero))).mean())
    smooth = draws.normal(0.3, 1, 40)
    assert wilcoxon_p(smooth) == pytest.approx(stats.wilcoxon(smooth, method="exact").pvalue)


def test_holm_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005]).tolist() == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_effect_sizes():
    a, b = np.array([2.0, 4, 6, 6]), np.array([1.0, 2, 3, 6])
    assert cliffs_delta(a, b) == pytest.approx(np.sign(a[:, None] - b).mean())
    assert cohens_d(a, b) == pytest.approx(stats.ttest_ind(a, b).statistic * np.sqrt(2 / 4))
    assert hedges_g(a, b) / cohens_d(a, b) == pytest.approx(0.8686, abs=1e-4)  # Hedges' table, 6 degrees of freedom


def test_the_bootstrap_interval_approaches_students():
    values = np.random.default_rng(0).normal(size=400)
    assert bootstrap_interval(values) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval()), abs=0.005
    )


def test_it_says_when_a_design_cannot_reach_significance():
    perfect = pd.DataFrame(np.arange(7) * np.arange(1, 9)[:, None])
    assert not compare(perfect, higher_is_better=True, control=6).cautions
    strict = compare(perfect, higher_is_better=True, control=6, alpha=0.01)
    assert "smallest possible Holm-adjusted p is 0.0469" in strict.cautions[0]
    assert strict.pairwise["p_holm"].tolist() == [6 / 128] * 6 and (strict.pairwise["difference"] > 0).all()
    assert len(compare(perfect.iloc[:2, :3], higher_is_better=True).cautions) == 3


@pytest.mark.parametrize("table", [[[1, 2]], [[1, np.nan], [1, 2]], [["a", "b"], ["c", "d"]]])
def test_bad_tables_are_refused(table):
    with pytest.raises(InputError):
        compare(table, higher_is_better=True)
