import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import optimize, stats

from aegislib import InputError, Search, minimize
from aegislib.search import operators
from aegislib.search.aapo import diversity, operator_chances, updated_credit
from aegislib.search.ashade import CreditArchive
from aegislib.search.driver import METHODS
from aegislib.search.functions import FUNCTIONS, shifted_and_rotated, sphere
from aegislib.search.problem import checked_problem, project_simplex
from aegislib.search.shade import TERMINAL, Memory

BOX = [-100] * 4, [100] * 4
every_method = pytest.mark.parametrize("method", METHODS)


def problem(runs=1, dim=4):
    return checked_problem([0] * dim, [1] * dim, evaluations=100, runs=runs)


@every_method
def test_evaluations_are_counted_exactly_and_stay_in_the_box(method):
    seen = []

    def f(x):
        seen.append(x[0].clone())
        return sphere(x - 99)

    options = {"patience": None} if method == "aapo" else {}
    result = minimize(f, *BOX, method=method, evaluations=1013, **options)
    points = torch.cat(seen)
    assert len(points) == result.evaluations == 1013
    assert points.abs().max() <= 100
    assert result.fun == sphere(points - 99).min() == sphere(result.x - 99)
    assert (result.history.diff() <= 0).all()


@every_method
def test_every_method_beats_random_search(method):
    f = shifted_and_rotated("sphere", 4)
    result = minimize(f, *BOX, method=method, evaluations=3000, runs=3)
    blind = f(200 * torch.rand(3, 3000, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 100)
    assert result.x.shape == (3, 4) and (result.evaluations <= 3000).all()
    assert result.fun.median() < blind.amin(1).median() / 10
    assert len(result.fun.unique()) == 3


def test_a_seed_gives_the_same_run_in_another_process():
    code = (
        "import random, numpy, torch, aegislib; from aegislib.search.driver import METHODS\n"
        "torch.manual_seed({0}); numpy.random.seed({0}); random.seed({0})\n"
        "runs = [aegislib.minimize(lambda x: (x - 1).square().sum(-1), [-5] * 3, [5] * 3, method=m,"
        " evaluations=400, runs=2, seed={1}).x.tolist() for m in METHODS]\n"
    )

    def here(global_seed, seed):
        exec(code.format(global_seed, seed), names := {})
        return names["runs"]

    other = subprocess.run([sys.executable, "-c", code.format(1, 7) + "print(runs)"], capture_output=True, text=True)
    assert other.stdout.strip() == str(here(2, 7))
    assert all(a != b for a, b in zip(here(2, 7), here(2, 8), strict=True))


@every_method
def test_global_generators_are_not_advanced(method):
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    minimize(sphere, *BOX, method=method, evaluations=300)
    assert torch.equal(before[0], torch.get_rng_state())
    np.testing.assert_equal(before[1], np.random.get_state()[1:3])


@every_method
def test_nan_never_becomes_champion(method):
    def f(x):
        assert x.isfinite().all()
        return sphere(x).masked_fill(x[..., 0] < 10, math.nan)

    result = minimize(f, *BOX, method=method, evaluations=800, runs=2)
    assert (result.x[:, 0] >= 10).all() and result.fun.isfinite().all()
    with pytest.raises(InputError, match="nothing but NaN"):
        minimize(lambda x: x[..., 0] * math.nan, *BOX, method=method, evaluations=300)


@every_method
def test_edge_shapes(method):
    """One dimension, a fixed coordinate, float32, a flat objective, and a budget under one population."""
    assert minimize(sphere, [1], [2], method=method, evaluations=400, population=8).fun < 1.1
    pinned = minimize(
        lambda x: 0 * x[..., 0], torch.tensor([0.0, 3]), torch.tensor([1.0, 3]), method=method, evaluations=300
    )
    assert pinned.x[0, 1] == 3 and pinned.x.dtype == torch.float32
    assert minimize(sphere, *BOX, method=method, evaluations=3).evaluations == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lower": [0, 2], "upper": [1, 1]}, "above the upper bound in coordinate 1"),
        ({"lower": [0, 0], "upper": [1, 1, 1]}, "one length"),
        ({"upper": [math.inf] * 4}, "finite"),
        ({"lower": [], "upper": []}, "shape"),
        ({"method": "adam"}, "unknown method 'adam'"),
        ({"f": lambda x: x.sum((1, 2))}, r"\(runs, population\) = \(1, 100\)"),
        ({"f": lambda x: x}, "only nsga2"),
        ({"f": lambda x: None}, "must return a tensor"),
        ({"evaluations": 0}, "evaluations"),
        ({"population": 2}, "population"),
        ({"greed": 1}, "no option 'greed'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        minimize(**{"f": sphere, "lower": BOX[0], "upper": BOX[1], "method": "de", "evaluations": 200} | change)


@pytest.mark.parametrize(
    ("method", "function", "generations", "published"),
    [
        ("jade", "ackley", 500, 3.0e-9),
        ("shade", "ackley", 500, 2.5e-10),
        ("jade", "step", 100, 5.6),
        ("shade", "step", 100, 2.7),
    ],
)
def test_published_errors(method, function, generations, published):
    f, reach = FUNCTIONS[function]
    result = minimize(f, [-reach] * 30, [reach] * 30, method=method, evaluations=100 * (generations + 1), runs=10)
    assert abs(math.log10(result.fun.mean() / published)) < 1


def test_lshade_shrinks_to_four_archives_parents_and_moves_its_memory():
    search, sizes = Search(*BOX, method="lshade", evaluations=3000), []
    parents = search.ask()
    search.tell(sphere(parents))
    trials = search.ask()
    search.tell(sphere(trials))
    beaten = parents[sphere(trials) < sphere(parents)]
    archive = search.notes["archive"][0, : search.notes["archived"].item()]
    assert len(beaten) and sorted(archive.tolist()) == sorted(beaten.tolist())
    while not search.done:
        sizes.append(search.ask().shape[1])
        search.tell(sphere(search.ask()))
    assert parents.shape[1] == 18 * 4 and sizes[-2] == 4 and sizes == sorted(sizes, reverse=True)
    assert search.notes["archived"] == round(2.6 * 4)
    assert (search.notes["scale"] != 0.5).all() and (search.notes["rate"] != 0.5).all()


def test_memory_updates_by_hand():
    scale, rate, gain = torch.tensor([[[0.2, 0.8, 0.9]], [[0.1, 0.5, 0.9]], [[1.0, 3, 0]]]).double()
    plain, lehmer = Memory.fresh(problem(), 2), Memory.fresh(problem(), 2)
    plain.record(scale, rate, gain, lehmer_rate=False)
    lehmer.record(scale, rate, gain, lehmer_rate=True)
    assert plain.scale[0].tolist() == pytest.approx([(0.04 + 3 * 0.64) / (0.2 + 3 * 0.8), 0.5])
    assert plain.rate[0, 0] == pytest.approx(0.4) and lehmer.rate[0, 0] == pytest.approx(0.76 / 1.6)
    lehmer.record(scale, rate, 0 * gain, lehmer_rate=True)
    assert lehmer.position == 1 and lehmer.rate[0, 1] == 0.5
    lehmer.record(scale, 0 * rate, gain, lehmer_rate=True)
    assert lehmer.rate[0, 1] == TERMINAL


def test_partners_are_distinct_and_uniform():
    picks = torch.stack([torch.arange(5).expand(4000, 5), *operators.partners(problem(4000), 5, [5, 5, 7])])
    assert (picks.sort(0).values.diff(dim=0) > 0).all()
    assert stats.chisquare(picks[2, :, 2].bincount()[[0, 1, 3, 4]]).pvalue > 0.001
    assert picks[3].max() == 6


def test_scale_follows_a_cauchy_law_that_is_redrawn_below_zero():
    centre = torch.full((1, 1), 0.3, dtype=torch.float64)
    scale, _ = operators.draw_scale_and_rate(problem(), centre, centre, 40_000)
    law = stats.cauchy(0.3, 0.1)
    for at in (0.1, 0.3, 0.6, 0.999):
        assert (scale <= at).double().mean() == pytest.approx((law.cdf(at) - law.cdf(0)) / law.sf(0), abs=0.01)


def test_crossover_rate_and_midpoint_repair():
    zeros = torch.zeros(1, 4000, 10, dtype=torch.float64)
    for rate in (0.0, 0.3, 1.0):
        taken = operators.binomial_crossover(problem(dim=10), zeros, zeros + 1, rate).sum(2)
        assert taken.min() >= 1 and taken.mean() == pytest.approx(1 + 9 * rate, abs=0.1 * rate * (1 - rate) * 4)
    trial, parent = torch.tensor([[[[-3, 0.2, 7, 1]]], [[[0.5] * 4]]], dtype=torch.float64)
    assert operators.midpoint_repair(problem(), trial, parent).flatten().tolist() == [0.25, 0.2, 0.75, 1]


def test_archive_credit_is_earned_decays_and_is_evicted():
    archive, guide = CreditArchive.empty(problem(dim=1), 2), torch.zeros(1, 2, dtype=torch.long)
    archive.absorb(torch.tensor([[[1.0], [2]]]).double(), torch.tensor([[1.0, 5]]).double(), guide)
    assert archive.x.flatten().tolist() == [2, 1]
    archive.absorb(torch.tensor([[[3.0], [4]]]).double(), torch.tensor([[0.5, 0]]).double(), guide)
    assert archive.x.flatten().tolist() == [2, 3] and archive.credit.flatten().tolist() == [5.5, 0.5]
    archive.decay(0.5)
    assert archive.credit.flatten().tolist() == [2.75, 0.25]
    archive.decay(0.019)
    assert archive.count == 1


def test_simplex_projection_matches_a_quadratic_programme():
    for point in np.random.default_rng(0).normal(size=(10, 4)):
        nearest = optimize.minimize(
            lambda w, p=point: ((w - p) ** 2).sum(),
            np.full(4, 0.25),
            bounds=[(0, 1)] * 4,
            constraints=optimize.LinearConstraint(np.ones(4), 1, 1),
            tol=1e-12,
        )
        np.testing.assert_allclose(project_simplex(torch.tensor(point)), nearest.x, atol=1e-4)


@every_method
def test_every_candidate_is_repaired_onto_the_simplex(method):
    def f(x):
        assert (x >= 0).all() and torch.allclose(x[..., :3].sum(-1), torch.ones(1).double())
        return sphere(x - torch.tensor([0.7, 0.3, 0, 0.5]))

    assert minimize(f, [0] * 4, [1] * 4, method=method, evaluations=1000, simplex=3).fun < 0.05


def test_aapo_diversity_credit_and_temperature_by_hand():
    x = torch.tensor([[[0.05, 0.5], [0.95, 0.5]]], dtype=torch.float64)
    assert diversity(problem(dim=2), x)[0].tolist() == pytest.approx([math.log(2) / 2, 0.9])
    used = torch.nn.functional.one_hot(torch.tensor([[0, 0, 1, 2]]))
    credit = updated_credit(torch.full((1, 3), 1 / 3), used, torch.tensor([[4.0, 2, 1, 0]]), 0.7)
    assert credit[0].tolist() == pytest.approx([0.7 / 3 + 0.3 * share for share in (0.75, 0.25, 0)])
    diverse, collapsed = operator_chances(credit, torch.ones(1, 2)), operator_chances(credit, torch.zeros(1, 2))
    assert diverse[0, 0] > collapsed[0, 0] > 1 / 3


def test_aapo_stops_each_run_after_25_collapsed_generations():
    search, collapsed = Search(*BOX, method="aapo", evaluations=9000, runs=4), torch.zeros(4)
    search.tell(sphere(search.ask()))
    while not search.done:
        running = search.active[:, 0]
        collapsed = torch.where(running, (collapsed + 1) * (search.notes["diversity"] < 0.05).all(1), collapsed)
        search.tell(sphere(search.ask()))
    assert (collapsed == 25).all() and len(search.result().evaluations.unique()) > 1


def test_noisy_aapo_compares_on_common_draws():
    """The noise is far above the signal, but is shared within a call, so it must cancel."""
    noise = torch.Generator().manual_seed(0)
    result = minimize(
        lambda x: sphere(x) + 1e6 * torch.randn(len(x), 1, generator=noise),
        *BOX,
        method="aapo",
        evaluations=4000,
        runs=3,
        noisy=True,
    )
    assert (sphere(result.x) < 1).all() and (result.spent.diff()[:, 0] == 60).all()


def test_nsga2_finds_schaffers_front():
    result = minimize(
        lambda x: torch.cat([x**2, (x - 2) ** 2], -1), [-10], [10], method="nsga2", evaluations=1000, runs=2
    )
    for x, fun in result.fronts:
        assert -0.05 < x.min() < 0.1 and 1.9 < x.max() < 2.05
        assert (fun[:, 0].diff() > 0).all() and (fun[:, 1].diff() < 0).all()
