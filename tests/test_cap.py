"""The cap and the intervals, against closed forms and against traffic whose true rate is known."""

import numpy as np
import pytest
from scipy import stats

from aegislib import InputError
from aegislib.detectors.cap import benign_rows_needed, block_interval, capped_threshold, require_benign, wilson
from aegislib.policy.shares import BenignScores


@pytest.mark.parametrize("rows", [299, 1000, 54_321])
def test_with_independent_flows_the_threshold_is_the_exact_binomial_one(rows):
    k = rows - 1 - int(capped_threshold(np.arange(rows, dtype=float), np.arange(rows), 0.01))
    assert stats.beta.sf(0.01, k + 1, rows - k) <= 0.05 < stats.beta.sf(0.01, k + 2, rows - k - 1)


def test_too_few_flows_are_refused():
    assert benign_rows_needed(0.01) == 299
    with pytest.raises(InputError, match="at least 299"):
        require_benign(298, 0.01)


def test_the_cap_holds_on_bursts_where_counting_flows_as_independent_breaks_it():
    """Each burst shares one uniform score, so the true false-positive rate of a threshold t is exactly 1 - t."""
    draws = np.random.default_rng(0)
    blocks = np.repeat(np.arange(1500), draws.geometric(0.1, 1500))
    scores = draws.random((600, 1500))[:, blocks]
    broken = [(1 - capped_threshold(scores, each, 0.01) > 0.01).mean() for each in (blocks, np.arange(len(blocks)))]
    assert 0.005 < broken[0] < 0.09 and broken[1] > 0.25


def test_intervals_match_scipy_and_cover_the_truth_on_bursts():
    assert wilson(7 / 50, 50) == pytest.approx(list(stats.binomtest(7, 50).proportion_ci(method="wilson")), abs=1e-6)
    draws = np.random.default_rng(0)
    blocks = np.repeat(np.arange(80), draws.geometric(0.05, 80))
    outcomes = (draws.random((400, 80)) < 0.3)[:, blocks]
    for each, covered in ((blocks, (0.9, 0.99)), (np.arange(len(blocks)), (0, 0.4))):
        low, high = np.array([block_interval(row, each) for row in outcomes]).T
        assert covered[0] < ((low < 0.3) & (high > 0.3)).mean() < covered[1]
    assert block_interval(np.ones(9000), np.zeros(9000, int))[0] < 0.25  # one burst is one draw


def test_the_search_over_shares_sets_the_threshold_that_all_the_flows_would():
    draws = np.random.default_rng(0)
    scores, blocks = (draws.normal(size=5000) + draws.normal(size=(3, 5000))).round(1), draws.integers(0, 200, 5000)
    benign, shares = BenignScores(scores, blocks, 0.02), np.r_[np.eye(3), draws.dirichlet([1, 1, 1], 30)]
    assert np.array_equal(benign.threshold(shares), capped_threshold(benign.combined(shares), blocks, 0.02))
