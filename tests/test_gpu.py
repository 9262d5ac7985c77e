"""CUDA against the CPU. The two draw different random numbers, so searches are compared by what they reach."""

import copy

import pytest
import torch

from aegislib import minimize, tune_thresholds
from aegislib.attacks.margins import MarginBank
from aegislib.attacks.pgd import Ball, robust_accuracy
from aegislib.defence.rows import repaired_rows
from aegislib.game.arena import build_arena
from aegislib.game.coevolution import Settings, brc_ashade_rf
from aegislib.game.emulator import Emulator
from aegislib.game.records import Replay
from aegislib.search.driver import METHODS
from aegislib.search.functions import sphere

pytestmark = pytest.mark.gpu


def test_attack_bank_and_tuning(network, digits):
    cpu, cuda = (network, *digits.test.head(500)), (copy.deepcopy(network).cuda(), *digits.test.head(500).to("cuda"))
    assert robust_accuracy(*cuda, eps=0.1) == pytest.approx(robust_accuracy(*cpu, eps=0.1), abs=0.01)
    here, there = (MarginBank(*case, Ball(0.1)).fill(40).worst.amax(1).cpu() for case in (cpu, cuda))
    assert (here - there).abs().mean() < 0.05
    tuned = tune_thresholds(*cuda, eps=0.1)
    assert tuned.thresholds.is_cuda and tuned.robust_accuracy == pytest.approx(
        tune_thresholds(*cpu, eps=0.1).robust_accuracy, abs=0.03
    )


@pytest.mark.parametrize("method", METHODS)
def test_optimizers(method):
    bound = torch.full((5,), 10.0, device="cuda")
    result = minimize(sphere, -bound, bound, method=method, evaluations=4000, runs=3)
    assert result.x.is_cuda and result.fun.max() < 0.5


def test_edits(policy, flows):
    rows, threat = repaired_rows(flows, policy.threat.schema)[0], policy.threat
    moves = threat.random_moves(rows, 4, torch.Generator().manual_seed(0))
    torch.testing.assert_close(threat.apply(rows.cuda(), moves.cuda()).cpu(), threat.apply(rows, moves))


def test_emulator(flows):
    arena = build_arena(*Replay.of(flows, windows=True).split(0), 0)
    here, there = Emulator([arena]), Emulator([arena], device="cuda")
    policies = torch.rand(2, 1, 100, here.dim, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(there(*policies.cuda()).value.cpu(), here(*policies).value, atol=1e-4, rtol=0)
    assert brc_ashade_rf(there, Settings(generations=3)).blue.is_cuda
