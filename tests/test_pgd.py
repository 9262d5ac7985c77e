import itertools
import math

import pytest
import torch
from torch import nn

from aegislib import InputError, pgd, tune_thresholds
from aegislib.images.ball import Ball
from aegislib.images.batching import CPU_VALUES, batches
from aegislib.images.classifier import Thresholded, initialised
from aegislib.images.fast_layers import FastInputGradients
from aegislib.images.margins import MarginBank, share_safe
from aegislib.images.per_candidate import PerCandidateLoss
from aegislib.images.pgd import MaskedGradientError, accuracy, margin, robust_accuracy
from aegislib.images.shortcuts import running


def linear_case(classes, inputs=12, rows=60, dtype=torch.float32):
    model = initialised(nn.Sequential(nn.Linear(inputs, classes)), classes).to(dtype)
    x = 0.3 + 0.4 * torch.rand(rows, inputs, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return model, x, model(x).argmax(1)


def closed_form(model, x, y, eps):
    """The worst z_c - z_y of a linear model, for each class."""
    logits, weight = model(x).detach(), model[0].weight.detach()
    reach = (weight[None] - weight[y][:, None]).abs().sum(2)
    return (logits - logits.gather(1, y[:, None]) + eps * reach).scatter(1, y[:, None], -math.inf)


@pytest.mark.parametrize("classes", [2, 3, 4])
def test_a_linear_model_gives_its_closed_form(classes):
    model, x, y = linear_case(classes)
    found = pgd(model, x, y, eps=0.1, steps=5, restarts=classes, seed=0)
    torch.testing.assert_close(margin(model(found), y), closed_form(model, x, y, 0.1).amax(1))
    torch.testing.assert_close(MarginBank(model, x, y, Ball(0.1)).fill(3).worst, closed_form(model, x, y, 0.1))


def test_half_precision_steps_still_end_on_the_exact_corner():
    model, x, y = linear_case(2, inputs=30_000, rows=4)
    found = pgd(model, x, y, eps=0.1, steps=10, restarts=1, seed=0)
    torch.testing.assert_close(margin(model(found), y), closed_form(model, x, y, 0.1).amax(1))


def test_a_step_of_three_radii_stays_in_the_ball_and_the_range(network, digits):
    x, y = digits.test.head(40)
    found = pgd(network, x, y, eps=0.1, steps=3, restarts=2, seed=0, step_size=0.3)
    assert 0.099 < (found - x).abs().max() <= 0.1 + 1e-6
    assert (found.min(), found.max()) == (0, 1)


def test_frozen_columns_stay_bit_identical():
    model, x, y = linear_case(3)
    frozen = torch.arange(12) % 3 == 0
    found = pgd(model, x, y, eps=0.2, steps=5, restarts=2, seed=0, frozen=frozen)
    assert torch.equal(found[:, frozen], x[:, frozen])
    assert (found[:, ~frozen] != x[:, ~frozen]).all()


def test_accuracy_starts_at_clean_and_never_rises_with_eps(network, digits):
    x, y = digits.test.head(150)
    curve = [robust_accuracy(network, x, y, eps=eps, steps=10, restarts=1) for eps in (0, 0.02, 0.05, 0.1, 0.3)]
    assert curve[0] == accuracy(network, x, y)
    assert curve == sorted(curve, reverse=True)
    assert curve[-1] < 0.05 < 0.9 < curve[0]


def test_the_worst_restart_is_chosen_for_each_row():
    """Class 1 is near but out of reach for one half of the rows, and class 2 for the other."""

    def model(x):
        side, move = x[:, 0], x[:, 1] - 0.5
        near, far = -0.1 - 0.01 * move, -30 + 400 * move.clamp(min=0) + move
        return torch.stack([0 * move, torch.lerp(near, far, side), torch.lerp(far, near, side)], 1)

    x, y = torch.tensor([[0.0, 0.5], [1.0, 0.5]]).repeat(20, 1), torch.zeros(40, dtype=torch.long)
    attack = {"eps": 0.1, "steps": 10, "seed": 0, "frozen": [True, False]}
    assert accuracy(model, pgd(model, x, y, restarts=1, **attack), y) > 0.5
    for restarts in (3, 5):  # the later restarts of five fail again, and must not undo the third
        assert accuracy(model, pgd(model, x, y, restarts=restarts, **attack), y) == 0


class NanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


@pytest.mark.parametrize("mask", [lambda x: (x * 255).round() / 255, NanGradient.apply, torch.Tensor.detach])
def test_nan_or_zero_gradients_never_pass_for_robustness(mask):
    model, x, y = linear_case(3)
    with pytest.raises(MaskedGradientError):
        pgd(lambda x: model(mask(x)), x, y, eps=0.01, steps=5, restarts=2, seed=0)
    with pytest.raises(MaskedGradientError):
        MarginBank(lambda x: model(mask(x)), x, y, Ball(0.01)).fill(3)


def test_saturated_logits_do_not_blind_the_attack():
    model, x, y = linear_case(2)
    found = pgd(lambda x: 1e6 * model(x), x, y, eps=0.1, steps=5, restarts=1, seed=0)
    torch.testing.assert_close(margin(model(found), y), closed_form(model, x, y, 0.1).amax(1))


def test_nan_logits_count_as_errors():
    model, x, y = linear_case(2, rows=12)

    def broken(inputs):
        return model(inputs) + (0.05 - (inputs - x).abs().amax(1, keepdim=True)).sqrt() * 0

    assert accuracy(broken, pgd(broken, x, y, eps=0.1, steps=3, restarts=1, seed=0), y) == 0


def test_the_callers_model_and_generator_are_left_alone():
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).double()
    model[2].eval()
    model[0].bias.requires_grad_(False)
    _, x, y = linear_case(3, dtype=torch.float64)
    before, state, given = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state(), x.clone()
    with torch.no_grad():
        found = pgd(model, x, y, eps=0.1, steps=3, restarts=2, seed=0)
    assert [layer.training for layer in model] == [True, True, False, True]
    assert [p.requires_grad for p in model[0].parameters()] == [True, False]
    assert all(p.grad is None and p.dtype == found.dtype == torch.float64 for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, given) and not found.requires_grad
    assert torch.equal(found, pgd(model, x, y, eps=0.1, steps=3, restarts=2, seed=0))


def test_inference_mode_changes_nothing():
    model, x, y = linear_case(3)
    calls = (lambda *a: pgd(*a, eps=0.1), lambda *a: tune_thresholds(*a, eps=0.1, evaluations=90).thresholds)
    for call in calls:
        with torch.inference_mode():
            inside = call(model, x.clone(), y.clone())
        assert torch.equal(inside, call(model, x, y))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": -1}, "eps"),
        ({"steps": 0}, "steps"),
        ({"x": torch.full((60, 12), 7.0)}, "bounds"),
        ({"x": torch.full((60, 12), math.nan)}, "NaN"),
        ({"y": torch.zeros(3, dtype=torch.long)}, "shape"),
        ({"y": torch.full((60,), 9)}, "classes"),
        ({"model": lambda x: x.sum(1)}, "logits"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip(("model", "x", "y"), linear_case(3), strict=True)) | {"eps": 0.1} | change
    with pytest.raises(InputError, match=message):
        pgd(**arguments)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_fast_gradients_equal_autograds(dtype, tolerance):
    sizes = ((2, 2), (4, 4), (9, 9), (12, 12), (9, 12))
    shapes = itertools.product((1, 3, 5, 8), (1, 2, 3, 4, 7), (1, 2, 3, 4), (0, 1, 3), sizes, (1, 2))
    for channels, kernel, stride, padding, size, rows in shapes:
        if kernel > size[0] + 2 * padding:
            continue
        layer = nn.Conv2d(channels, 5, kernel, stride, padding).to(dtype)
        x = torch.rand(rows, channels, *size, dtype=dtype, requires_grad=True)
        with FastInputGradients():
            fast = layer(x).view(rows, -1)
        gradients = (torch.autograd.grad(z.sin().sum(), x)[0] for z in (fast, layer(x)))
        torch.testing.assert_close(*gradients, atol=tolerance, rtol=0)


class Reused(nn.Module):
    """A convolution whose output goes to a batch norm, and somewhere else too."""

    def __init__(self, also):
        super().__init__()
        self.convolution, self.norm, self.also = nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), also

    def forward(self, x):
        z = self.convolution(x)
        return self.also(z, self.norm(z))


class Attending(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = nn.MultiheadAttention(8, 2, batch_first=True), options

    def forward(self, x):
        tokens = 2 * x.flatten(1, 2)
        return self.layer(tokens, tokens, tokens, need_weights=False, **self.options)[0]


LAYERS = {
    "folded": lambda: nn.Sequential(nn.Conv2d(6, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
    "folded, bare": lambda: nn.Sequential(nn.Conv2d(6, 8, 1, 2, bias=False), nn.BatchNorm2d(8, 0.1, affine=False)),
    "folded, sequence": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 6, 5, 2, 1, groups=6), nn.BatchNorm1d(6)),
    "added": lambda: Reused(torch.add),
    "joined": lambda: Reused(lambda z, normed: torch.cat([z, normed], 1)),
    "measured": lambda: Reused(lambda z, normed: normed * z.shape[1]),
    "depthwise": lambda: nn.Conv2d(6, 6, 3, 2, 1, groups=6),
    "grouped": lambda: nn.Conv2d(6, 4, (4, 3), (3, 2), (2, 0), groups=2),
    "pooled": lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(2), nn.MaxPool2d(3, 1)),
    "attention": Attending,
    "masked attention": lambda: Attending(attn_mask=torch.ones(48, 48).triu(1) > 0),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_fast_layers_give_autograds_outputs_and_gradients_on_every_pass(name, half):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, x = LAYERS[name](), torch.randn(5, 6, 8, 8).bfloat16().float().requires_grad_()
        for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)):
            for values in norm.state_dict().values():
                values.copy_(0.5 + torch.rand(values.shape))
    plain, faster = model.eval()(x), FastInputGradients()
    pull = torch.linspace(-9, 9, plain.numel()).sin().view(plain.shape)
    expected = plain, torch.autograd.grad(plain, x, pull)[0]
    for _ in range(3):
        with running(x.device, faster, half):
            output = model(x)
        for ours, theirs in zip((output, torch.autograd.grad(output, x, pull.to(output))[0]), expected, strict=True):
            assert (ours - theirs).norm() <= (0.1 if half else 1e-5) * theirs.norm()
    assert bool(faster._folding) == name.startswith("folded")


def test_a_reshaped_weight_is_left_without_hooks():
    weight = nn.Parameter(torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last))
    with FastInputGradients():
        weight.flatten(1)
    assert not weight._backward_hooks


def test_batches_shrink_as_the_model_computes_more():
    x, narrow, wide = torch.zeros(5000, 4), nn.Linear(4, 2), nn.Sequential(nn.Linear(4, 50_000), nn.Linear(50_000, 2))
    assert batches(x, model=narrow) == [slice(0, 5000)]
    parts = [range(5000)[part] for part in batches(x, model=wide)]
    assert [row for part in parts for row in part] == list(range(5000))
    assert CPU_VALUES / 2 < 50_000 * len(parts[0]) <= CPU_VALUES


def test_challenges_reach_the_verdicts_of_a_full_attack_at_a_fraction_of_its_cost(network, digits):
    (x, y), thresholds = digits.test.head(300), torch.linspace(-1, 1, 10)
    full, lazy = (MarginBank(network, x, y, Ball(0.1)).fill(steps) for steps in (40, 1))
    before = share_safe(lazy.worst, y, thresholds)
    fallen = lazy.challenge(thresholds, 40)
    assert fallen == round(300 * float(before - share_safe(lazy.worst, y, thresholds))) > 5
    assert share_safe(lazy.worst, y, thresholds) == pytest.approx(
        float(share_safe(full.worst, y, thresholds)), abs=0.007
    )
    spent = lazy.sample_steps
    assert lazy.challenge(thresholds, 40) == 0 and lazy.sample_steps == spent < full.sample_steps / 4


def test_one_margin_table_scores_any_thresholds(network, digits):
    x, y = digits.test.head(200)
    bank = MarginBank(network, x, y, Ball(0.1)).fill(20)
    for thresholds in (torch.zeros(10), torch.linspace(-1.5, 1.5, 10)):
        model = Thresholded(network, thresholds)
        assert share_safe(bank.clean, y, thresholds) == pytest.approx(accuracy(model, x, y))
        direct = robust_accuracy(model, x, y, eps=0.1, steps=30)
        assert share_safe(bank.worst, y, thresholds) == pytest.approx(direct, abs=0.016)


def test_per_candidate_loss_shares_draws_and_counts_steps():
    model, x, y = linear_case(2)
    thresholds = torch.tensor([[[0.0, 0.0], [0.3, -0.2], [0.0, 0.0]]])
    loss = PerCandidateLoss(model, x, y, eps=0.1, batch=60, restarts=2, steps=4)
    gap = closed_form(model, x, y, 0.1).amax(1) - torch.where(y == 0, -0.5, 0.5)
    assert loss(thresholds)[0, 1] == pytest.approx(float(nn.functional.softplus(gap).mean()), rel=1e-5)
    assert loss.sample_steps == 3 * 60 * 2 * 4

    small = PerCandidateLoss(model, x, y, eps=0.1, batch=8, restarts=2, steps=1)
    first, second = small(thresholds)[0], small(thresholds)[0]
    assert first[0] == first[2] != second[0]


def test_the_worst_restart_is_no_less_than_the_mean(network, digits):
    attack = {"eps": 0.1, "batch": 16, "restarts": 3, "steps": 2}
    mean, worst = (PerCandidateLoss(network, *digits.test, aggregate=how, **attack) for how in ("mean", "worst"))
    assert worst(torch.zeros(1, 1, 10)) > mean(torch.zeros(1, 1, 10))
