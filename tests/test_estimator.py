"""`CertifiedBoosting`, against scikit-learn's checks, brute force and a published table."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_moons
from sklearn.utils.estimator_checks import parametrize_with_checks

from aegislib import CertifiedBoosting, InputError
from aegislib.images.mnist import load_digits


@parametrize_with_checks([CertifiedBoosting(0.05, max_iter=20, min_samples_leaf=2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("eps", [1, 2, (0, 2, 1)])
def test_it_certifies_exactly_the_rows_that_brute_force_cannot_break(eps):
    """Thresholds lie halfway between whole numbers, so a box's whole points reach every leaf that the box does."""
    draws = np.random.default_rng(0)
    x = draws.integers(0, 21, (1500, 3))
    y = np.where(np.hypot(x[:, 0] - 8, x[:, 1] - 10) + x[:, 2] / 4 + draws.normal(size=1500) < 10, "in", "out")
    model = CertifiedBoosting(eps, (0, 20), max_iter=40).fit(x[:1200], y[:1200])
    x, y = x[1200:], y[1200:]
    steps = itertools.product(*(range(-k, k + 1) for k in np.broadcast_to(eps, 3)))
    unbroken = np.all([model.predict((x + step).clip(0, 20)) == y for step in steps], 0)
    assert np.array_equal(model.certify(x, y), unbroken) and 0.3 < unbroken.mean() < model.score(x, y) - 0.05
    assert np.array_equal(model.certify(x, y, eps=0), model.predict(x) == y)


def test_it_passes_over_a_perfect_feature_that_the_attacker_can_flip():
    x, y = make_moons(2000, noise=0.1, random_state=0)
    x = np.c_[x, 0.1 * y]
    plain, hardened = (CertifiedBoosting(eps, max_iter=50).fit(x[:1500], y[:1500]) for eps in (0, 0.1))
    assert plain.certify(x[1500:], y[1500:], eps=0.1).mean() < 0.2
    assert hardened.certify(x[1500:], y[1500:]).mean() > 0.9


def test_a_radius_that_hides_everything_leaves_the_commoner_class():
    x, y = make_moons((300, 100), random_state=0)
    assert np.array_equal(CertifiedBoosting(50, max_iter=5).fit(x, y).certify(x, y), y == 0)


def test_radii_are_matched_to_columns_by_name():
    x, y = make_moons(300, noise=0.1, random_state=0)
    table = pd.DataFrame(x, columns=["a", "b"])
    named, listed = (
        CertifiedBoosting(eps, max_iter=9).fit(table, y) for eps in (pd.Series({"b": 0.3, "a": 0}), [0, 0.3])
    )
    assert np.array_equal(named.decision_function(table), listed.decision_function(table))


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"eps": -1}, [0, 1], "at least 0"),
        ({"eps": [1, 2, 3]}, [0, 1], "each of the 2 features"),
        ({"bounds": (0, 1)}, [0, 1], "feature 1 holds 2, outside"),
        ({"bounds": (1, 0)}, [0, 1], "in that order"),
        ({"bounds": (0, None)}, [0, 1], "with inf"),
        ({"eps": pd.Series({"b": 0.3, "a": 0})}, [0, 1], "X has no names"),
        ({"bounds": ({"b": 0, "a": 0}, 9)}, [0, 1], "X has no names"),
        ({"bounds": 5}, [0, 1], r"\(low, high\)"),
        ({}, ["0", "1"], "y holds '0'"),
    ],
)
def test_bad_input_is_named(settings, labels, message):
    x = [[0, 0], [1, 2]]
    with pytest.raises(InputError, match=message):
        CertifiedBoosting(max_iter=2, **settings).fit(x, [0, 1]).certify(x, labels)


def test_it_proves_as_much_as_the_published_trees_on_real_digits(real_data):
    """Andriushchenko and Hein (2019, Table 2) prove 1.4% error for 1 against 5. This has a quarter of the trees."""
    data = load_digits("mnist", real_data)
    train, test = ((x.flatten(1)[(y == 1) | (y == 5)], y[(y == 1) | (y == 5)]) for x, y in (data.train, data.test))
    assert CertifiedBoosting(0.3, (0, 1), max_iter=50).fit(*train).certify(*test).mean() >= 1 - 0.016
