"""CUDA against the CPU: on a real card where there is one, and always on the stand-in of `mock_gpu.py`.

The two draw different random numbers, so searches are compared by what they reach.
"""

import copy

import pytest
import torch
from mock_gpu import mock_gpu

from aegislib import minimize, pgd, tune, tune_thresholds
from aegislib.flows.schema import repaired_rows
from aegislib.game.arena import build_arena
from aegislib.game.coevolution import Settings, brc_ashade_rf
from aegislib.game.double_oracle import solve_game
from aegislib.game.emulator import Emulator
from aegislib.game.opponents import best_response, play
from aegislib.game.records import Replay
from aegislib.images.ball import Ball
from aegislib.images.margins import MarginBank
from aegislib.images.per_candidate import PerCandidateLoss
from aegislib.images.pgd import robust_accuracy
from aegislib.images.queries import STRETCH, query_attack
from aegislib.policy.effort import Effort
from aegislib.policy.outcomes import outcomes, proved
from aegislib.policy.task import prepare
from aegislib.search.driver import METHODS
from aegislib.search.functions import sphere
from aegislib.threats.attack import worst_moves
from aegislib.threats.box import Box


@pytest.fixture(scope="module")
def arena(flows):
    return build_arena(*Replay.of(flows, windows=True).split(0), 0)


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.gpu), "mock"])
def cuda(request):
    if request.param == "mock":
        request.getfixturevalue("card")
    return torch.device("cuda", 0)


@pytest.fixture
def card():
    with mock_gpu() as card:
        yield card


def test_attack_bank_and_tuning(network, digits, cuda):
    cpu, gpu = (network, *digits.test.head(500)), (copy.deepcopy(network).to(cuda), *digits.test.head(500).to(cuda))
    assert robust_accuracy(*gpu, eps=0.1) == pytest.approx(robust_accuracy(*cpu, eps=0.1), abs=0.01)
    here, there = (MarginBank(*case, Ball(0.1)).fill(40).worst.amax(1).cpu() for case in (cpu, gpu))
    assert (here - there).abs().mean() < 0.05
    here, there = (tune_thresholds(*case, eps=0.1) for case in (cpu, gpu))
    assert there.thresholds.is_cuda and there.robust_accuracy == pytest.approx(here.robust_accuracy, abs=0.03)


@pytest.mark.gpu
def test_a_recurrent_network_is_attacked_through_cudnn():
    cells, x = torch.nn.LSTM(8, 4, 2, dropout=0.5, batch_first=True).cuda().eval(), torch.rand(32, 6, 8).cuda()
    y = cells(x)[0][:, -1].argmax(1)
    assert not pgd(lambda v: cells(v)[0][:, -1], x, y, eps=0.1).equal(x)


@pytest.mark.parametrize("method", METHODS)
def test_optimizers(method, cuda):
    bound = torch.full((5,), 10.0, device=cuda)
    result = minimize(sphere, -bound, bound, method=method, evaluations=4000, runs=3)
    assert result.x.is_cuda and result.fun.max() < 0.5


def test_edits_scores_and_proofs(policy, flows, cuda):
    rows, threat, detector = repaired_rows(flows, policy.threat.schema)[0], policy.threat, policy.detector
    moves = torch.rand(len(rows), 4, threat.dim, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(threat.apply(rows.to(cuda), moves.to(cuda)).cpu(), threat.apply(rows, moves))
    features, moved = threat.schema.features(rows), detector.on(cuda)
    torch.testing.assert_close(moved.score(features.to(cuda)).cpu(), detector.score(features), atol=1e-6, rtol=1e-4)
    safe = proved(moved, threat, rows.to(cuda)).cpu()
    assert (safe != proved(detector, threat, rows)).sum() <= 1 < safe.sum()

    boxed = outcomes(detector, Box.around(threat.schema, rows, 1e-4), prepare(flows).test.attacks, Effort(32), 0).mean()
    assert boxed["certified_recall"] < boxed["worst_case_recall"] < boxed["clean_recall"]


def test_tune_finds_the_gpu_and_returns_a_policy_for_the_cpu(policy, flows, cuda):
    with pytest.MonkeyPatch.context() as patch:
        attacked_on = set()

        def watched(score, threat, rows, **settings):
            attacked_on.add(rows.device)
            return worst_moves(score, threat, rows, **settings)

        patch.setattr("aegislib.policy.outcomes.worst_moves", watched)
        tuned = tune(flows, queries=200, thorough=False)
    assert attacked_on == {cuda} and all(head.trees.nodes["value"].is_cpu for head in tuned.detector.heads.values())
    assert tuned.metrics["worst_case_recall"] == pytest.approx(policy.metrics["worst_case_recall"], abs=0.1)
    assert (tuned.score(flows)["alert"] == policy.score(flows)["alert"]).mean() > 0.9


def test_emulator(arena, cuda):
    here, there = Emulator([arena]), Emulator([arena], device=cuda)
    red, blue = (torch.rand(1, 100, len(low), generator=torch.Generator().manual_seed(0)) for low, _ in here.boxes)
    torch.testing.assert_close(there(red.to(cuda), blue.to(cuda)).value.cpu(), here(red, blue).value, atol=1e-4, rtol=0)
    assert brc_ashade_rf(there, Settings(generations=3)).blue.is_cuda
    assert best_response(there, solve_game(there, evaluations=200, seed=0), seed=0).red.is_cuda


def test_the_mock_enforces_cudas_rules(card):
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    for broken in (lambda: here + there, there.numpy, lambda: here[there.long()], lambda: torch.cat([here, there])):
        with pytest.raises((RuntimeError, TypeError)):
            broken()
    with pytest.raises(RuntimeError):
        there.uniform_(generator=torch.Generator())
    assert (2 * there[1:]).is_cuda and there.cpu().is_cpu and there.is_cuda
    assert more_waits(card, lambda n: [(there[there > 0], float(there[0]), there.cpu()) for _ in range(n)], 1, 2) == 3


def more_waits(card, work, short, long):
    """How many more times the host waits for a long run than for a short one."""
    counts = []
    for length in (short, long):
        card.waits = 0
        work(length)
        counts.append(card.waits)
    return counts[1] - counts[0]


# CMA-ES and NSGA-II are other libraries' code on the host, and HHO's batch of dives changes size.
@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("cmaes", "nsga2", "hho")])
def test_generations_do_not_wait_for_the_gpu(method, card):
    bound = torch.ones(30, device="cuda")

    def search(generations):
        minimize(sphere, -bound, bound, method=method, evaluations=20 * generations, population=20, runs=2)

    assert more_waits(card, search, 10, 60) <= (2 if method == "aapo" else 0)  # AAPO looks once in its patience


def test_attack_steps_do_not_wait_for_the_gpu(network, digits, policy, flows, card):
    model, (x, y) = copy.deepcopy(network).cuda(), digits.test.head(20).to("cuda")
    rows, detector = repaired_rows(flows[:20], policy.threat.schema)[0].cuda(), policy.detector.on(x.device)
    attacks = (
        lambda n: pgd(model, x, y, eps=0.1, steps=n),
        lambda n: MarginBank(model, x, y, Ball(0.1)).fill(n),
        lambda n: PerCandidateLoss(model, x, y, 0.1, restarts=2, steps=n, warm=True)(x.new_zeros(1, 3, 10)),
        lambda n: query_attack(model, x, y, eps=0.1, queries=n, labels_only=False),
        lambda n: worst_moves(detector.score, policy.threat, rows, queries=n, seed=0),
    )
    assert [more_waits(card, attack, 2, STRETCH) for attack in attacks] == [0] * len(attacks)


def test_games_do_not_wait_for_the_gpu(arena, card):
    game = Emulator([arena], device="cuda")
    assert more_waits(card, lambda n: play(game, "jade", evaluations=100 * n, coevolve=True, seed=0), 2, 10) == 0
    assert more_waits(card, lambda n: brc_ashade_rf(game, Settings(generations=n, surrogate=False)), 5, 40) == 0
