import pytest
import torch
from torch import nn

from aegislib import InputError, load_classifier, pgd, tune_thresholds
from aegislib.images.ball import Ball
from aegislib.images.bounds import CentreNorm, margin_bounds
from aegislib.images.certificates import proved_margins, tightened_margins
from aegislib.images.certified_training import fold_norms, train_certified, with_norms
from aegislib.images.classifier import (
    Contrast,
    Thresholded,
    classifier_bytes,
    classifier_tensors,
    contrast_network,
    initialised,
)
from aegislib.images.linear_bounds import linear_margin_bounds
from aegislib.images.margins import MarginBank
from aegislib.images.mnist import load_digits, read_idx
from aegislib.images.pgd import accuracy, robust_accuracy
from aegislib.images.thresholds import threshold_objective
from aegislib.images.training import train_digits


def test_idx_files_are_read_and_short_ones_refused(tmp_path):
    (path := tmp_path / "idx").write_bytes(b"\0\0\x08\x02" + (2).to_bytes(4) + (3).to_bytes(4) + bytes(range(6)))
    assert read_idx(path).tolist() == [[0, 1, 2], [3, 4, 5]]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="should hold 6"):
        read_idx(path)


def test_training_is_seeded_and_leaves_the_global_generator(digits):
    state = torch.get_rng_state()
    a, b, c = (train_digits(digits.train.head(256), epochs=1, seed=seed)[0].weight for seed in (0, 0, 1))
    assert torch.equal(a, b) and not torch.equal(a, c) and torch.equal(state, torch.get_rng_state())


def test_madry_training_beats_standard_under_attack(network, digits):
    hardened = train_digits(digits.train, "madry", epochs=5)
    attacked = [robust_accuracy(n, *digits.test.head(200), eps=0.1, steps=10, restarts=1) for n in (network, hardened)]
    assert attacked[1] > attacked[0] + 0.1


def test_certified_implies_unbroken_implies_correct_row_by_row(digits):
    network, (x, y) = train_digits(digits.train, "certified", epochs=8), digits.test.head(200)
    thresholds = torch.linspace(-0.3, 0.3, 10)
    model = Thresholded(network, thresholds)
    bounds = margin_bounds(network, *Ball(0.1).around(x), y)
    proved = (bounds - thresholds + thresholds[y, None]).amax(1) < 0
    unbroken = model(pgd(model, x, y, eps=0.1, steps=20, restarts=3)).argmax(1) == y
    correct = model(x).argmax(1) == y
    assert (proved <= unbroken).all() and (unbroken <= correct).all()
    assert 60 < proved.sum() < correct.sum()
    assert (MarginBank(network, x, y, Ball(0.1)).fill(5).worst <= bounds + 1e-4).all()


def test_a_saved_classifier_keeps_its_thresholds(network, digits, tmp_path):
    thresholds, x = torch.arange(10.0), digits.test.x[:20]
    (path := tmp_path / "model.safetensors").write_bytes(classifier_bytes(classifier_tensors(network, thresholds)))
    torch.testing.assert_close(load_classifier(path)(x), network(x) - thresholds)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read"):
        load_classifier(path)


def test_a_contrast_network_is_proved_as_it_was_trained_and_saved(digits, tmp_path):
    network = train_certified(digits.train, eps=0.1, widths=[8, 16, 64], epochs=6)
    (path := tmp_path / "model.safetensors").write_bytes(classifier_bytes(classifier_tensors(network)))
    model, (x, y) = load_classifier(path), digits.test.head(60)
    torch.testing.assert_close(model(x), network(x))
    loose, bounds = (prove(model.network, x, y, 0.1) for prove in (proved_margins, tightened_margins))
    assert (MarginBank(model, x, y, Ball(0.1)).fill(5).worst <= bounds + 1e-4).all()
    assert (bounds.amax(1) < 0).sum() > (loose.amax(1) < 0).sum() > 25


@pytest.mark.parametrize("seed", range(5))
def test_linear_bounds_lie_between_brute_force_and_intervals(seed):
    layers = [nn.Linear(2, 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 4)]
    network = initialised(nn.Sequential(Contrast(), *layers), seed).double().requires_grad_(False)
    low, high, y = torch.tensor([[0.2, 0.35]]).double(), torch.tensor([[0.5, 0.7]]).double(), torch.tensor([0])
    logits = network(torch.lerp(low, high, torch.cartesian_prod(*[torch.linspace(0, 1, 300).double()] * 2)))
    truth, loose = (logits[:, 1:] - logits[:, :1]).amax(0), margin_bounds(network, low, high, y)[0, 1:]
    tight = linear_margin_bounds(network, low, high, 0, torch.arange(1, 4))
    assert (tight >= truth - 1e-12).all() and (tight - truth).sum() < 0.3 * (loose - truth).sum()


def test_folding_the_norms_keeps_the_bounds(digits):
    network, (x, y) = contrast_network([4, 6, 8, 16]), digits.test.head(50)
    normed, box = with_norms(network, 0), Ball(0.05).around(x)
    with torch.no_grad():
        for norm in (layer for layer in normed if isinstance(layer, CentreNorm)):
            norm.gain.copy_(torch.linspace(-1, 2, len(norm.gain)))
        for _ in range(400):  # until the running statistics are this batch's
            expected = margin_bounds(normed, *box, y)
    fold_norms(normed)
    torch.testing.assert_close(margin_bounds(network, *box, y), expected, atol=1e-3, rtol=1e-3)


def test_answering_one_class_for_everything_never_ranks_first():
    """When nothing is robust, a constant answer keeps one class's share, and would win without the floor."""
    y = torch.arange(300) % 3
    clean = torch.full((300, 3), -1.0).scatter(1, y[:, None], -torch.inf)
    candidates = torch.tensor([[0.0, 0, 0], [-99, 0, 0]])
    assert threshold_objective(clean, clean + 2, y, 0.05)(candidates).argmin() == 0
    assert threshold_objective(clean, clean + 2, y, 1.0)(candidates).argmin() == 1


def test_no_clean_drop_means_none(network, digits):
    x, y = digits.validation.head(200)
    tuned = tune_thresholds(network, x, y, eps=0.1, seed=0, max_clean_drop=0, evaluations=600)
    assert accuracy(Thresholded(network, tuned.thresholds), x, y) >= accuracy(network, x, y)
    assert tuned.robust_accuracy > tuned.untuned_robust_accuracy


def test_tuning_lifts_held_out_robust_accuracy_on_real_mnist(real_data):
    data = load_digits("mnist", real_data)
    network, tuning, held_out = train_digits(data.train), data.validation.head(1000), data.test.head(2000)
    tuned = tune_thresholds(network, *tuning, eps=0.1, seed=0)
    model = Thresholded(network, tuned.thresholds)
    before, after = (robust_accuracy(m, *held_out, eps=0.1, steps=40) for m in (network, model))
    assert after >= before + 0.05
    assert accuracy(model, *held_out) >= accuracy(network, *held_out) - 0.05
    assert tuned.robust_accuracy == pytest.approx(robust_accuracy(model, *tuning, eps=0.1, steps=100), abs=0.01)
