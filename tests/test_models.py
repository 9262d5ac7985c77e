"""`pgd` and `tune_thresholds` on models that are not ours, judged by plain autograd."""

import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import aegislib
from aegislib import InputError
from aegislib.images import pgd as attack
from aegislib.images.classifier import initialised
from aegislib.images.pgd import margin
from aegislib.images.shortcuts import Shortcuts
from aegislib.study.run import open_run

EPS = 0.05


class Network(nn.Module):
    """A small convolutional network, with `middle` between its two layers."""

    def __init__(self, middle=lambda z: z, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, device="meta"), nn.Linear(8 * 144, 20, device="meta"))
        self.first, self.last = initialised(layers, 0)
        self.middle, self.before, self.after = middle, before, after

    def forward(self, x):
        return self.after(self.last(self.middle(self.first(self.before(x))).tanh().flatten(1)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.cells = nn.LSTM(12, 10, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.cells(x.flatten(1, 2))[0].mean(1)


GAINS = torch.linspace(-3, 3, 8 * 144)


def through_a_view(z):
    z.view(len(z), -1).mul_(GAINS)
    return z


def through_a_flattening(z):
    z.flatten(1).mul_(GAINS)
    return z


def under_a_view(z):
    flat = z.reshape(len(z), -1)
    z.mul_(GAINS.view(8, 12, 12))
    return flat


def routed(z):
    out, chosen = torch.zeros(z.shape), z.flatten(1).mean(1) > z.mean()
    out[chosen], out[~chosen] = z[chosen] * 2, z[~chosen]
    return out


def by_strides(z):
    return z.as_strided(z.shape, (8 * 144, 144, 12, 1))


MIDDLES = {
    "a write through a view": through_a_view,
    "a write through a flattening": through_a_flattening,
    "a write under a view": under_a_view,
    "raw strides": by_strides,
    "routing": routed,
    "lerp": lambda z: torch.lerp(z, GAINS.view(8, 12, 12), 0.3),
    "complex numbers": lambda z: torch.fft.ifft2(torch.fft.fft2(z) * 2).real,
    "a numpy step": lambda z: z * torch.from_numpy(np.sign(z.detach().numpy()) ** 2),
}


@pytest.fixture(scope="module")
def x():
    return torch.rand(48, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def labels_of(model, x):
    with torch.no_grad():
        return model(x.clone()).argmax(1)


def plain_pgd(model, x, y, steps=20):
    point = x.clone()
    for _ in range(steps):
        loss = nn.functional.cross_entropy(model(point.requires_grad_()), y)
        point = (
            (point + EPS / 4 * torch.autograd.grad(loss, point)[0].sign()).clamp(x - EPS, x + EPS).clamp(0, 1).detach()
        )
    return point


@pytest.mark.parametrize("form", MIDDLES)
def test_any_model_is_attacked_as_strongly_as_by_plain_pgd(x, form, monkeypatch):
    monkeypatch.setattr(attack, "likely_shortcuts", lambda *_: Shortcuts(True, True))  # on any processor
    model = Network(MIDDLES[form])
    y = labels_of(model, x)
    ours, plain = (
        margin(model(found), y).mean()
        for found in (aegislib.pgd(model, x, y, eps=EPS, steps=20), plain_pgd(model, x, y))
    )
    clean = margin(model(x), y).mean()
    assert ours - clean > 0.95 * (plain - clean) > 0


def test_a_write_that_the_checked_rows_do_not_show_is_still_noticed(x):
    model = Network(lambda z: through_a_view(z) if len(z) > attack.CHECKED_ROWS else z)
    y = labels_of(model, x)
    ours, plain = (
        margin(model(found), y).mean() for found in (aegislib.pgd(model, x, y, eps=EPS), plain_pgd(model, x, y))
    )
    assert ours > 0.9 * plain > 0


def test_a_model_that_normalises_in_place_leaves_the_inputs_alone(x):
    model, given = Network(before=lambda x: x.sub_(0.5).div_(0.25)), x.clone()
    y, same = labels_of(model, x), Network(before=lambda x: (x - 0.5) / 0.25)
    assert aegislib.pgd(model, given, y, eps=EPS).equal(aegislib.pgd(same, x, y, eps=EPS))
    aegislib.tune_thresholds(model, given, y, eps=EPS, evaluations=200)
    assert given.equal(x)


def test_a_recurrent_network_is_attacked_without_its_dropout_and_left_as_it_was(x):
    model = Recurrent().eval()
    y = labels_of(model, x)
    ours, plain = (
        margin(model(found), y).mean() for found in (aegislib.pgd(model, x, y, eps=EPS), plain_pgd(model, x, y))
    )
    clean = margin(model(x), y).mean()
    assert ours - clean > 0.95 * (plain - clean) > 0 and not model.cells.training and model.cells.dropout == 0.5


def test_a_function_over_a_module_in_training_mode_changes_nothing_and_a_random_one_is_refused(x):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), Network())
    y = labels_of(model.eval(), x)
    expected = aegislib.pgd(lambda v: model(v), x, y, eps=EPS, steps=3)
    model.train()
    assert aegislib.pgd(lambda v: model(v), x, y, eps=EPS, steps=3).equal(expected)
    assert model[0].num_batches_tracked == 0 and all(module.training for module in model.modules())
    with pytest.raises(InputError, match="two answers for the same input"):
        aegislib.pgd(Network(before=lambda x: x + 0.1 * torch.randn_like(x)), x, y, eps=EPS)


@pytest.mark.parametrize(
    "wrap", [lambda z: (z, None), lambda z: {"logits": z, "more": 1}, lambda z: SimpleNamespace(logits=z)]
)
def test_logits_may_come_in_a_tuple_or_by_name(x, wrap):
    y = labels_of(Network(), x)
    assert aegislib.pgd(Network(after=wrap), x, y, eps=EPS, steps=3).equal(
        aegislib.pgd(Network(), x, y, eps=EPS, steps=3)
    )


def test_arrays_other_precisions_and_bounds_for_each_channel(x):
    model = Network()
    y = labels_of(model, x)
    found = aegislib.pgd(model, x.double().numpy(), y.numpy(), eps=EPS)
    assert found.dtype == np.float64 and (labels_of(model, torch.tensor(found).float()) != y).float().mean() > 0.9
    low, high = torch.tensor([-1.0, -2, -3]), torch.tensor([1.0, 2, 3])
    scaled = (2 * x - 1) * high.view(3, 1, 1)
    found = aegislib.pgd(model, scaled, labels_of(model, scaled), eps=1, bounds=(low, high))
    assert found.amax((0, 2, 3)).equal(high) and found.amin((0, 2, 3)).equal(low)
    for half in (torch.float16, torch.bfloat16):
        tuned = aegislib.tune_thresholds(Network().to(half), x.to(half), y, eps=0.01, evaluations=200)
        assert tuned.thresholds.isfinite().all() and tuned.untuned_clean_accuracy > 0.9


def test_frozen_columns_by_number_and_arguments_that_would_mean_no_attack(x):
    model, table = initialised(nn.Sequential(nn.Linear(6, 3, device="meta")), 0), x.flatten(1)[:, :6]
    y = labels_of(model, table)
    moved = (aegislib.pgd(model, table, y, eps=EPS, frozen=[3]) != table).any(0)
    assert moved.tolist() == [True, True, True, False, True, True]
    for bad in ({"frozen": [6]}, {"frozen": [True]}, {"frozen": ["a"]}, {"step_size": -0.01}, {"step_size": 0}):
        with pytest.raises(InputError, match=next(iter(bad))):
            aegislib.pgd(model, table, y, eps=EPS, **bad)


@pytest.mark.parametrize("method", ["shade", "lshade", "ashade", "aapo", "jade", "pso", "ga"])
@pytest.mark.parametrize("largest", [sys.float_info.max, 1e307])
def test_the_largest_float_is_a_penalty_like_infinity(method, largest):
    def found(penalty):
        def f(x):
            assert x.isfinite().all()
            return x.square().sum(-1).where(x[..., 0] > 0, penalty)

        return aegislib.minimize(f, [-5] * 4, [5] * 4, method=method, evaluations=1500, runs=2).fun

    assert found(largest).equal(found(float("inf")))


def test_the_rounding_of_floats_breaks_no_tie():
    n = np.arange(1, 101)
    table = pd.DataFrame({"a": n * 0.01, "b": n / 100})
    result = aegislib.compare(table, higher_is_better=True)
    assert (table["a"] != table["b"]).any() and result.pairwise["p"].tolist() == [1] and result.friedman_p == 1
    with pytest.raises(InputError, match="True or False"):
        aegislib.compare(table, higher_is_better="False")


def test_a_data_folder_may_be_named_by_a_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AEGIS_DATA", "")
    given = {
        "profile": "quick",
        "mode": "compute",
        "out": 2018,
        "data": 2017,
        "jobs": 0,
        "scheduler": "",
        "force": False,
    }
    assert open_run("01_data", given).out.name == "2018" and aegislib.catalog.data_root().name == "2017"


def test_a_class_that_is_masked_out_does_not_stop_the_attack(x):
    masked = {
        value: Network(after=lambda z, v=value: z.masked_fill(torch.arange(20) == 3, v)) for value in (-1e9, -np.inf)
    }
    y = labels_of(masked[-1e9], x)
    found = [
        margin(model(aegislib.pgd(model, x, y, eps=EPS, restarts=20, steps=5)), y).mean() for model in masked.values()
    ]
    assert found[1] > 0.95 * found[0] > 0
    assert aegislib.tune_thresholds(masked[-np.inf], x, y, eps=EPS, evaluations=200).untuned_robust_accuracy < 0.1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_frozen_squeezing_and_fixed_batch_models(x):
    y = labels_of(Network(), x)
    frozen = torch.jit.freeze(torch.jit.trace(Network().eval(), x))
    for model in (frozen, Network(before=lambda x: x.reshape(48, 3, 12, 12))):
        assert (margin(model(aegislib.pgd(model, x, y, eps=EPS)), y) > 0).float().mean() > 0.9
    assert aegislib.pgd(Network(after=torch.squeeze), x[:1], y[:1], eps=EPS).equal(
        aegislib.pgd(Network(), x[:1], y[:1], eps=EPS)
    )
