import itertools

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from aegislib.attacks.table_search import worst_moves
from aegislib.attacks.threats import Budget, Edits
from aegislib.defence.certificates import certified
from aegislib.defence.rows import repaired_rows, schema_of
from aegislib.models.ensemble import Detector, bin_edges, train_boosting
from aegislib.models.perceptron import train_perceptron
from aegislib.models.trees import from_boosting, from_forest


@pytest.fixture(scope="module")
def points():
    x = torch.randn(1500, 5, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1e6, 1, 1e-3, 0])
    return x, (x[:, 0] * x[:, 2] + x[:, 1] / 1e6 + torch.randn(1500, generator=torch.Generator().manual_seed(1))) > 0


def beside_every_split(trees, x):
    """Rows on each threshold, and one float either side."""
    inner = trees.nodes["feature"] >= 0
    feature, cut = trees.nodes["feature"][inner].long(), trees.nodes["threshold"][inner]
    values = torch.cat([cut.nextafter(cut - 1e30), cut, cut.nextafter(cut + 1e30)])
    return x[torch.arange(len(values)) % len(x)].scatter(1, feature.repeat(3)[:, None], values[:, None])


@pytest.mark.parametrize("leaves", [2, 32, 33, 64])
def test_forests_agree_with_scikit_learn_on_and_beside_every_split(points, leaves):
    forest = RandomForestClassifier(5, max_leaf_nodes=leaves, random_state=0).fit(*points)
    trees = from_forest(forest, np.arange(5))
    x = beside_every_split(trees, points[0])
    np.testing.assert_allclose(trees.probability(x), forest.predict_proba(x)[:, 1], atol=1e-5)


def test_boosting_agrees_with_scikit_learn_on_and_beside_every_split(points):
    edges = [bin_edges(column.numpy()) for column in points[0].T]

    def binned(x):
        return np.stack(
            [np.searchsorted(cuts, column.double().numpy()) for cuts, column in zip(edges, x.T, strict=True)], 1
        )

    boosting = HistGradientBoostingClassifier(max_iter=20).fit(binned(points[0]), points[1])
    trees = from_boosting(boosting, np.arange(5), edges)
    x = beside_every_split(trees, points[0])
    np.testing.assert_allclose(trees.probability(x), boosting.predict_proba(binned(x))[:, 1], atol=1e-5)


def test_trees_without_a_split_give_the_base_rate():
    trees = train_boosting(torch.zeros(100, 2), torch.arange(100) < 25, 0)
    assert trees.probability(torch.ones(3, 2)).tolist() == pytest.approx([0.25] * 3, abs=1e-4)
    assert trees.lowest(torch.ones(0, 2), torch.ones(0, 2)).shape == (0,)


@pytest.mark.parametrize("train", [train_boosting, train_perceptron])
def test_scores_ignore_the_batch_and_bounds_hold(points, train):
    x, member = points[0], train(*points, 0)
    assert torch.equal(member.probability(x)[:200], torch.cat([member.probability(row) for row in x[:200].split(1)]))
    low, high = x - 0.1 * x.std(0), x + 0.1 * x.std(0)
    for share in torch.rand(20, *x.shape, generator=torch.Generator().manual_seed(0)).round():
        assert (member.lowest(low, high) <= member.probability(torch.where(share > 0, low, high))).all()
    torch.testing.assert_close(member.lowest(x, x), member.probability(x))


def test_on_a_tiny_forest_attack_and_certificate_match_brute_force(flows):
    schema = schema_of(flows)
    rows, is_attack = repaired_rows(flows, schema)[0], (flows["label"] != "BENIGN").to_numpy()
    forest = RandomForestClassifier(3, max_leaf_nodes=24, random_state=0).fit(schema.features(rows), is_attack)
    detector = Detector({"forest": from_forest(forest, np.arange(len(schema.feature_names)))}, torch.ones(1), 0.6)
    threat, rows = Edits(schema, Budget(pad=6, packets=4, delay=0)), rows[torch.tensor(is_attack)][:150]

    every = torch.tensor([[*move, 0, 0, 0, 0] for move in itertools.product(range(7), range(5), range(7), range(5))])
    moves = every.double().minimum(threat.limits(rows)[:, None])
    truth = detector.score(threat.apply(rows, moves).flatten(0, 1)).view(len(rows), -1).amin(1)
    found, best = worst_moves(detector.score, threat, rows, queries=2048, seed=0)
    assert torch.equal(found, truth)
    assert torch.equal(detector.score(threat.apply(rows, best[:, None])[:, 0]), found)
    assert (truth < detector.score(schema.features(rows))).sum() > 20
    assert torch.equal(certified(detector, threat, rows, splits=2000), truth > 0.6)
    assert certified(detector, threat, rows).sum() < (truth > 0.6).sum() < len(rows)
