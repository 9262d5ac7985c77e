"""From a task to its calibrated detectors: the plain one, which is doing nothing, and the one to deploy."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aegislib.detectors.detector import Detector
from aegislib.detectors.ensemble import member_outputs
from aegislib.detectors.trees import Trees, averaged
from aegislib.detectors.user_model import user_members
from aegislib.flows.dataset import Dataset, joined
from aegislib.policy.effort import Effort
from aegislib.policy.outcomes import alerts
from aegislib.policy.shares import CLEAN_WORTH, AttackScores, BenignScores, tuned_shares
from aegislib.policy.task import Task
from aegislib.policy.training import PLAIN, learners, side_by_side
from aegislib.policy.weighting import FlowBank, tune_weights

LEAST_GAIN = 0.02  # of recall, that counts must add: they also bring the risk of benign bursts
FOLDS = 4  # the validation rows are the last


@dataclass(frozen=True)
class Trained:
    """name: of the deployed detector. benign, benign_scores: the flows that set its threshold, and their scores.

    validation_recall: its clean recall on the validation flows, from models that did not train on them.
    validation_proved: the same for its proved recall, averaged over the attackers.
    rounds: for each loop of attacks, the rows that newly fell in each round.
    """

    plain: Detector
    deployed: Detector
    name: str
    benign: Dataset
    benign_scores: np.ndarray
    validation_recall: float
    validation_proved: float
    rounds: dict[str, list[int]] = field(default_factory=dict)


def _cross_fitted(data: Dataset, fold: np.ndarray, task: Task, effort: Effort) -> dict[str, list[Trees]]:
    """For each head, a booster for each fold, fitted on the flows of the others."""
    distinct, place = data.distinct()
    factor = distinct.sample(effort.training_attacks, effort.training_benign, task.seed)
    rows = distinct[factor > 0]
    flows = [(np.bincount(place[fold != k], minlength=len(factor)) * factor)[factor > 0] for k in range(FOLDS)]
    heads = learners(rows, task.threat)
    jobs = [partial(head.fit, flows[k], FOLDS * task.seed + k) for head in heads.values() for k in range(FOLDS)]
    fitted = iter(side_by_side(jobs))
    return {name: [next(fitted) for _ in range(FOLDS)] for name in heads}


def harden(task: Task, effort: Effort) -> Trained:
    """Each head is the mean of its folds. Every flow is scored by the fold that did not train on it: the benign ones
    to set thresholds, and the attacks to share out the cap.

    The training flows are dealt into folds in runs, so that no one stretch of time sets the threshold. The validation
    flows are a fold of their own, so that their scores come from boosters that saw only the past.
    """
    data = joined(task.train, task.validation)
    fold = np.r_[task.train.folds(FOLDS - 1, task.seed), np.full(len(task.validation), FOLDS - 1)]
    boosters = _cross_fitted(data, fold, task, effort)

    benign, benign_fold, attacks = data.benign, fold[~data.is_attack], []
    scores = np.empty((len(boosters), len(benign)))
    for k, heads in enumerate(zip(*boosters.values(), strict=True)):
        distinct, place = benign[benign_fold == k].distinct()
        scores[:, benign_fold == k] = torch.stack([data.schema.scores(h.total, distinct.rows) for h in heads])[:, place]
        sample = data[data.is_attack & (fold == k)].thinned(effort.validation_attacks, 0, task.seed)
        attacks.append(AttackScores.of(heads, task.threat, sample))

    calibration = BenignScores(scores, benign.blocks(), task.max_fpr)
    shares = tuned_shares(calibration, attacks, task.max_clean_drop, task.seed)
    means = {name: averaged(folds) for name, folds in boosters.items()}
    plain = calibration.detector(means, np.array([float(name == PLAIN) for name in means]))
    clean, *proved = (attacks[-1].caught(calibration.bars(shares)) / attacks[-1].flows.sum()).tolist()
    deployed = calibration.detector(means, shares).knowing(usual_rows(benign, effort, task.seed))
    return Trained(plain, deployed, "hardened", benign, calibration.combined(shares), clean, float(np.mean(proved)))


def usual_rows(flows: Dataset, effort: Effort, seed: int) -> Tensor:
    """The features of a sample of the benign flows, which alerts are explained against."""
    return flows[(flows.sample(0, effort.usual_benign, seed) > 0) & ~flows.is_attack].features()


def harden_in_context(task: Task, effort: Effort) -> tuple[Task, Trained, dict[str, Any]]:
    """`harden` with the counts and without, and keep them only if the validation flows show that they help."""
    tasks = {"with_counts": task, "without": task.alone()}
    trained = {name: harden(each, effort) for name, each in tasks.items()}
    found = {name: (each.validation_recall, each.validation_proved) for name, each in trained.items()}
    clean_gain, proved_gain = np.subtract(found["with_counts"], found["without"])
    kept = bool(proved_gain + CLEAN_WORTH * clean_gain >= LEAST_GAIN and clean_gain >= -task.max_clean_drop)
    figures = {name: dict(zip(("clean_recall", "certified_recall"), each, strict=True)) for name, each in found.items()}
    chosen = "with_counts" if kept else "without"
    record = {"kept": kept, **task.threat.schema.context.stored(), "out_of_order": task.out_of_order}
    return tasks[chosen], trained[chosen], record | {"validation": figures}


def weight_own_models(task: Task, models: Any, effort: Effort) -> Trained:
    """A user's models trained on none of these flows, so all but the test flows can weight and calibrate them."""
    data, schema = joined(task.train, task.validation), task.threat.schema
    members, benign = user_members(models, schema.feature_names, task.benign), data.benign
    outputs = schema.scores(partial(member_outputs, members), benign.rows)
    attacks = data.thinned(effort.validation_attacks, 0, task.seed)
    bank = FlowBank.build(members, task.threat, attacks, outputs, benign.blocks(), task.max_fpr, task.seed)
    tuned, fallen = tune_weights(bank)
    scores, recall = bank.benign_scores(tuned.weights), float(alerts(tuned, task.validation.attacks).mean())
    return Trained(bank.evenly_weighted(), tuned.pruned(), "tuned", benign, scores, recall, 0.0, {"tuning": fallen})
