import itertools

import numpy as np
import pytest
import torch
from scipy import stats

from aegislib import minimize
from aegislib.detectors.rules import ruled_alerts
from aegislib.images.ball import Ball
from aegislib.images.certificates import smoothed_radius
from aegislib.images.classifier import classifier_tensors
from aegislib.images.margins import MarginBank, share_safe
from aegislib.images.optimum import best_thresholds
from aegislib.images.pgd import accuracy, robust_accuracy
from aegislib.images.queries import STRETCH, query_attack
from aegislib.images.thresholds import threshold_reach
from aegislib.study.literal import literal_search
from aegislib.study.screening import morris_design, morris_effects
from aegislib.study.tuners import TUNERS, accuracies, counted_thresholds


@pytest.fixture(scope="module")
def table(network, digits):
    bank = MarginBank(network, *digits.validation.head(60), Ball(0.1)).fill(5)
    return {"clean": bank.clean, "worst": bank.worst, "y": bank.y}


def test_no_tuner_beats_the_milp_bound_or_its_budget(table):
    optimum = best_thresholds(**table, max_clean_drop=0.2, seconds=60)
    kept = {}
    for method in TUNERS:
        thresholds, used = counted_thresholds(method, table, max_clean_drop=0.2, evaluations=900, seed=0)
        kept[method] = round(accuracies(table, thresholds)["robust"] * 0.6)
        assert used == (0 if method == "none" else 900)
    assert (
        optimum.proved and kept["none"] < kept["gradient"] and optimum.bound - 3 <= max(kept.values()) <= optimum.bound
    )


def test_the_milp_matches_a_grid_search_on_three_classes():
    y = torch.arange(30) % 3
    clean = (torch.randn(30, 3, generator=torch.Generator().manual_seed(0)) - 1).scatter(1, y[:, None], -torch.inf)
    steps = torch.linspace(-1, 1, 400) * threshold_reach(clean, clean + 1)[0]
    every = torch.nn.functional.pad(torch.cartesian_prod(steps, steps), (1, 0))
    best = round(30 * float(share_safe(clean + 1, y, every).max()))
    assert best_thresholds(clean, clean + 1, y, max_clean_drop=1, seconds=60) == (best, best)


@pytest.mark.parametrize("labels_only", [False, True])
def test_query_attacks_count_queries_and_stay_in_the_ball(network, digits, labels_only):
    (x, y), asked = digits.test.head(30), []

    def counted(inputs):
        asked.append(len(inputs))
        logits = network(inputs)
        return torch.nn.functional.one_hot(logits.argmax(1), 10).float() if labels_only else logits

    found, after = query_attack(counted, x, y, eps=0.25, queries=400, labels_only=labels_only)
    assert sum(asked) == (1 + STRETCH * ((after - 1) / STRETCH).ceil()).clamp(max=400).sum()
    assert (found - x).abs().max() <= 0.25 + 1e-6 and found.min() >= 0 and found.max() <= 1
    assert torch.equal(network(found).argmax(1) != y, after.isfinite())
    assert (
        robust_accuracy(network, x, y, eps=0.25, steps=20)
        <= accuracy(network, found, y)
        < accuracy(network, x, y) - 0.1
    )


def test_smoothing_a_linear_classifier_approaches_its_true_distance():
    distance = torch.tensor([-0.2, 0.0, 0.1, 0.3, 0.5, 9.0])
    x, y = torch.nn.functional.pad(distance[:, None], (0, 3)), torch.zeros(6, dtype=torch.long)
    radius = smoothed_radius(lambda x: torch.stack([x[:, 0], -x[:, 0]], 1), x, y, sigma=0.25, draws=20_000)
    assert radius[:2].tolist() == [0, 0] and (radius[2:5] < distance[2:5].numpy()).all()
    np.testing.assert_allclose(radius[2:5], distance[2:5], atol=0.03)
    assert radius[5] == pytest.approx(0.25 * stats.norm.ppf(0.001 ** (1 / 20_000)))


def test_morris_on_a_linear_model():
    ranges, coefficients = {"a": (0, 2), "b": (10, 50), "c": (-1, 1)}, np.array([3, -0.5, 0])
    design = morris_design(ranges, 20)
    effects = morris_effects(ranges, design, design.reshape(-1, 3) @ coefficients)
    assert design.shape == (20, 4, 3)
    np.testing.assert_allclose(effects[["mu_star", "sigma"]], [[6, 0], [20, 0], [0, 0]], atol=1e-9)


def test_aapo_finds_the_best_order_of_rules():
    draws = torch.Generator().manual_seed(0)
    fires, verdicts = torch.rand(300, 5, generator=draws) < 0.5, torch.tensor([True, False, True, False, True])
    truth = ruled_alerts(fires, verdicts, torch.tensor([0.1, 0.9, 0.5, 0.3, 0.7]))
    assert truth.tolist() == [next((bool(verdicts[k]) for k in (1, 4, 2, 3, 0) if row[k]), False) for row in fires]

    def errors(keys):
        return (ruled_alerts(fires, verdicts, keys) != truth).double().mean(-1)

    assert errors(torch.tensor(list(itertools.permutations(range(5)))) / 5).median() > 0.1
    assert minimize(errors, [0] * 5, [1] * 5, method="aapo", evaluations=900).fun == 0


def test_the_literal_search_attacks_trial_and_incumbent_in_every_generation(network, table):
    size = {"population": 6, "generations": 5, "batch": 4, "restarts": 2, "steps": 3}
    found = {
        variant: literal_search(classifier_tensors(network), table, "mnist-5k", 50, 0.1, variant, size, 0)
        for variant in ("full", "worst restart", "no inner attack")
    }
    assert found["full"]["generation"].tolist() == list(range(6))
    assert [each["sample_steps"][0] for each in found.values()] == [(6 + 5 * 12) * 4 * 2 * 3] * 2 + [0]
    # The first generation has the same candidates, batch and starts in every variant.
    assert found["no inner attack"]["loss"][0] < found["full"]["loss"][0] < found["worst restart"]["loss"][0]


def test_islands_share_their_best():
    def f(x):
        return (x - 0.3).square().sum(-1)

    start = torch.tensor([[[0.3] * 3], [[0.9] * 3], [[0.9] * 3]], dtype=torch.float64)
    search = {"method": "aapo", "evaluations": 50, "population": 10, "runs": 3, "start": start}
    alone, together = (minimize(f, [0] * 3, [1] * 3, migrate_every=every, **search).fun for every in (None, 1))
    assert together[1:].sum() < alone[1:].sum()
