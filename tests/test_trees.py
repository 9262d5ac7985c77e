import itertools

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

from aegislib.detectors.boosting import Binned, bin_edges
from aegislib.detectors.perceptron import train_perceptron
from aegislib.detectors.trees import averaged, from_forest
from aegislib.flows.schema import repaired_rows, schema_of
from aegislib.threats.attack import worst_moves
from aegislib.threats.budget import Budget, Clock
from aegislib.threats.edits import Edits


def train_boosting(x, is_attack, seed):
    return Binned.points(x).fit(is_attack.numpy(), np.ones(len(x)), seed)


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
    trees = Binned.points(points[0]).fit(points[1].numpy(), np.ones(len(points[1])), 0, max_iter=20)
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


def test_the_mean_of_boosters_is_one_sum_of_trees(points):
    boosters = [Binned.points(points[0]).fit(points[1].numpy(), np.ones(1500), 0, max_leaf_nodes=k) for k in (4, 20)]
    mean = torch.stack([each.total(points[0]) for each in boosters]).mean(0)
    torch.testing.assert_close(averaged(boosters).total(points[0]), mean, atol=1e-4, rtol=0)


def test_certified_boosting_learns_a_band_and_its_proof_holds_at_every_point_of_a_box():
    """Attacks lie in a band of the first feature, which no monotone detector could pick out. The second feature
    gives them away as captured, but not once they can move."""
    draws = torch.Generator().manual_seed(0)
    x, is_attack = torch.rand(4000, 2, generator=draws), torch.arange(4000) < 2000
    x[:, 0] = torch.where(is_attack, 0.45 + x[:, 0] / 10, (x[:, 0] * 0.7 + 0.65) % 1)
    x[:, 1] = x[:, 1] / 50 + 0.03 * is_attack
    x[:400, 0] = torch.rand(400, generator=draws)
    reach = 0.05 * is_attack[:, None]
    certified = Binned.boxes(x - reach, x + reach, [0, 1]).fit(is_attack.numpy(), np.ones(4000), 0)
    low, high = x[400:2000] - 0.05, x[400:2000] + 0.05
    assert (certified.least_total(low, high) > certified.total(x[2000:]).quantile(0.99)).all()
    plain = train_boosting(x, is_attack, 0)
    assert (plain.least_total(low, high) > plain.total(x[2000:]).quantile(0.99)).double().mean() < 0.5

    steps = torch.cartesian_prod(*[torch.linspace(0, 1, 21)] * 2)
    truth = certified.total((x[:400, None] + (steps - 0.5) / 10).flatten(0, 1)).view(400, -1).amin(1)
    assert (certified.least_total(x[:400] - 0.0501, x[:400] + 0.0501) <= truth).all()


def test_on_a_tiny_forest_the_attack_matches_brute_force(flows):
    flows = flows.assign(meter="mapped-payload")
    schema = schema_of(flows)
    rows, is_attack = repaired_rows(flows, schema)[0], (flows["label"] != "BENIGN").to_numpy()
    forest = RandomForestClassifier(3, max_leaf_nodes=24, random_state=0).fit(schema.features(rows), is_attack)
    score = from_forest(forest, np.arange(len(schema.feature_names))).probability
    threat = Edits(schema, Budget(pad=0, packets=6, delay=0, reshape=1), Clock(tick=1e7))  # too coarse to see a lag
    rows = rows[torch.tensor(is_attack)][:300]

    steps = itertools.product(torch.linspace(0, 1, 15).tolist(), repeat=2)
    every = torch.tensor([[threat.move(packets=a, answers=b) for a, b in steps]])
    truth = score(threat.apply(rows, every).flatten(0, 1)).view(len(rows), -1).amin(1)
    found, best = worst_moves(score, threat, rows, queries=1024, seed=0)
    assert torch.equal(found, truth.double())
    assert torch.equal(score(threat.apply(rows, best[:, None])[:, 0]).double(), found)
    assert (truth < score(schema.features(rows))).sum() > 20
