"""The surrogate's forest, beside scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

from aegislib.game.forest import fit_forest

SETTINGS = {"trees": 60, "depth": 12, "leaf": 5, "seed": 0}


def table(rows, seed):
    """Friedman's first function and a step, on inputs that crowd together as a converging population does."""
    x = np.random.default_rng(seed).random((rows, 26)).astype(np.float32)
    x[rows // 2 :] = 0.7 + (x[rows // 2 :] - 0.7) / 20
    x[:, 20:] = x[:, 20:].round()
    smooth = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3] + 5 * x[:, 4]
    return x, np.stack([smooth, 8 * (x[:, 5] > 0.7) + x[:, 20]], 1)


def test_it_errs_and_disagrees_as_much_as_scikit_learns():
    (x, y), (new, truth) = table(5000, 0), table(2000, 1)
    theirs = RandomForestRegressor(60, max_depth=12, min_samples_leaf=5, max_features="sqrt", random_state=0).fit(x, y)
    both = fit_forest(x, y, **SETTINGS).votes(new), np.stack([tree.predict(new) for tree in theirs.estimators_])
    errors = [np.sqrt(((votes.mean(0) - truth) ** 2).mean(0)) for votes in both]
    np.testing.assert_allclose(*errors, rtol=0.15)
    np.testing.assert_allclose(*(votes.std(0).mean(0) for votes in both), rtol=0.15)


def test_a_node_holds_the_mean_of_the_draws_that_reach_it_and_takes_the_best_split():
    x = np.repeat(np.arange(12.0), 200)[:, None]
    y = np.random.default_rng(0).random((12, 2))[x[:, 0].astype(int)]
    deep, stump = (fit_forest(x, y, **SETTINGS | {"depth": depth}) for depth in (12, 1))
    np.testing.assert_allclose(deep.votes(x), np.broadcast_to(y, (60, *y.shape)), atol=1e-6)
    assert np.median(stump.threshold[:, 0]) == DecisionTreeRegressor(max_depth=1).fit(x, y).tree_.threshold[0]
    assert (stump.weight[:, 0] == len(x)).all() and (stump.weight[:, 1:3].sum(1) == len(x)).all()


def test_it_does_not_depend_on_the_threads(monkeypatch):
    votes = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        votes.append(fit_forest(*table(300, 0), **SETTINGS).votes(table(50, 1)[0]))
    assert np.array_equal(*votes)


@pytest.mark.filterwarnings("ignore")
def test_shap_values_add_up_to_its_prediction():
    import shap

    x, y = table(400, 0)
    forest = fit_forest(x, y, **SETTINGS)
    explainer = shap.TreeExplainer(forest.for_shap(1))
    shares = explainer.shap_values(x[:20])
    np.testing.assert_allclose(explainer.expected_value + shares.sum(1), forest.votes(x[:20]).mean(0)[:, 1], rtol=1e-5)
    assert np.abs(shares).mean(0).argmax() == 5
