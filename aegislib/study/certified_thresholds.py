"""The best network's thresholds. Apart from `subjects`, so that a change to the search retrains no network."""

from aegislib.images.certificates import proved_margins
from aegislib.images.classifier import classifier_tensors
from aegislib.images.margins import class_margins
from aegislib.images.pgd import logits_of
from aegislib.study.digit_networks import Tensors, digits, network
from aegislib.study.tuners import fit_thresholds


def with_certified_thresholds(weights: Tensors, dataset: str) -> Tensors:
    """With the thresholds that certify the most validation images at no cost in clean accuracy."""
    model, (x, y) = network(weights), digits(dataset, "validation")
    table = {"clean": class_margins(logits_of(model, x), y), "worst": proved_margins(model, x, y, 0.1).float(), "y": y}
    return classifier_tensors(model, fit_thresholds("aapo", table, evaluations=3000, seed=0, max_clean_drop=0))
