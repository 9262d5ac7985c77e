"""The AAPO paper's flow detectors: a forest, boosting and a perceptron, and boosting retrained on its own evasions."""

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.boosting import Binned
from aegislib.detectors.ensemble import BOOSTING, member_outputs, paper_members
from aegislib.detectors.trees import Trees
from aegislib.flows.dataset import Dataset, joined
from aegislib.policy.task import Task
from aegislib.policy.weighting import FlowBank
from aegislib.search.cutting_plane import cutting_plane
from aegislib.threats.attack import towards_faces, worst_moves
from aegislib.threats.threat import Threat

FOLDS = 4
ROUNDS, QUERIES = 5, 32
EDITED_BENIGN_WEIGHT = 0.25  # against edited attacks; at 0, "looks edited" becomes the attack signal
SMALL_FAMILY = 50  # smaller families are weighted as if they had this many rows
FAR_EDITS = 10


def benign_folds(data: Dataset, folds: int, seed: int) -> np.ndarray:
    """A fold for each benign flow, and -1 for the attacks."""
    return np.where(data.is_attack, -1, data.folds(folds, seed))


def _training_flows(flows: Dataset, attacks: int, benign: int, seed: int) -> Dataset:
    """Repeats stay, since the cap and the recall count them."""
    return flows[flows.sample(attacks, benign, seed) > 0]


def kept_back(task: Task, attacks: int) -> tuple[Dataset, Dataset]:
    """Flows to train on, `attacks` of each class at most, and other benign flows to set thresholds with."""
    spare = benign_folds(task.train, 2, task.seed) == 1
    return _training_flows(task.train[~spare], attacks, attacks, task.seed), joined(
        task.train[spare], task.validation.benign
    )


def cross_fitted_bank(task: Task, attacks: int = 16_000, benign: int = 24_000, attacked: int = 3_000) -> FlowBank:
    """The three models, fitted on the training flows, with their outputs on attacked validation rows.

    Thresholds rest on the benign validation flows, and on the training ones as scored by copies that never saw them.
    """

    def members(flows: Dataset) -> dict:
        rows = _training_flows(flows, attacks, benign, task.seed)
        return paper_members(rows.features(), rows.is_attack, task.seed)

    fold, whole = benign_folds(task.train, FOLDS, task.seed), members(task.train)
    held = [(members(task.train[fold != k]), task.train[fold == k]) for k in range(FOLDS)]
    held.append((whole, task.validation.benign))
    outputs = torch.cat([member_outputs(fitted, flows.features()) for fitted, flows in held])
    blocks, sample = joined(*(flows for _, flows in held)).blocks(), task.validation.thinned(attacked, 0, task.seed)
    return FlowBank.build(whole, task.threat, sample, outputs, blocks, task.max_fpr, task.seed)


def retrained(rows: Dataset, threat: Threat, max_fpr: float, seed: int) -> Trees:
    """Adversarial training: fit, attack afresh, add what evades, and fit again, until no new row falls.

    Every row also enters after one random edit within the budget and one far beyond it. Families count alike.
    Meanwhile a quarter of the benign rows are held out to set a working threshold.
    """
    x, is_attack, everyone = rows.features(), rows.is_attack, np.arange(len(rows))
    family = rows.about["family"].cat.codes.to_numpy()
    share = 1 / np.bincount(family)[family].clip(SMALL_FAMILY)
    weight = np.where(is_attack, share * (~is_attack).sum() / share[is_attack].sum(), 1)
    draws = torch.rand(2, len(rows), 1, threat.dim, generator=torch.Generator().manual_seed(seed))
    examples: list[tuple[np.ndarray, Tensor, np.ndarray]] = [(everyone, x, weight)]
    for budget, moves in zip((threat, threat.scaled(FAR_EDITS)), towards_faces(threat, draws), strict=True):
        edited = budget.apply(rows.rows, moves)[:, 0]
        examples.append((everyone, edited, weight * np.where(is_attack, 1, EDITED_BENIGN_WEIGHT) / 2))
    spare, fell_before = benign_folds(rows, FOLDS, seed) == 0, np.zeros(len(rows), bool)

    def fit(kept: np.ndarray) -> Trees:
        owners, features, weights = zip(*examples, strict=True)
        owner, inputs = np.concatenate(owners), Binned.points(torch.cat(features), threat.bounded_features)
        return inputs.fit(is_attack[owner], np.concatenate(weights) * kept[owner], seed, **BOOSTING)

    def attack(member: Trees) -> int:
        threshold = member.probability(x[spare]).quantile(1 - max_fpr / 2)
        caught = np.flatnonzero(is_attack & (member.probability(x) > threshold).numpy())
        scores, moves = worst_moves(
            member.probability, threat, rows.rows[caught], queries=QUERIES, seed=seed + len(examples)
        )
        fell, moves = caught[(scores <= threshold).numpy()], moves[scores <= threshold]
        examples.append((fell, threat.apply(rows.rows[fell], moves[:, None])[:, 0], weight[fell]))
        new = int((~fell_before[fell]).sum())
        fell_before[fell] = True
        return new

    cutting_plane(lambda: fit(~spare), attack, ROUNDS)
    return fit(np.ones(len(rows)))
