"""How a detector fares on a kind of attack that it has never seen: each family is left out of training in turn."""

from functools import partial
from typing import Any

import numpy as np
import torch

from aegislib.detectors.heads import Heads
from aegislib.flows.dataset import Dataset, joined
from aegislib.flows.labels import BENIGN
from aegislib.policy.effort import Effort
from aegislib.policy.measures import FULL_FAMILY, pooled
from aegislib.policy.outcomes import outcomes
from aegislib.policy.shares import BenignScores
from aegislib.policy.task import Task
from aegislib.policy.training import learners, side_by_side
from aegislib.threats.threat import Threat

SMALLER = {"max_iter": 20, "max_leaf_nodes": 12, "learning_rate": 0.5}


def smaller_detector(
    rows: Dataset, benign: Dataset, threat: Threat, shares: dict[str, float], max_fpr: float, seed: int
) -> Heads:
    """One small fit of each head on the distinct `rows`, calibrated on the other flows `benign`."""
    flows, x = rows.about["weight"].to_numpy(), benign.features()
    heads = {name: head.fit(flows, seed, **SMALLER) for name, head in learners(rows, threat).items() if name in shares}
    scores = torch.stack([head.total(x) for head in heads.values()]).numpy()
    return BenignScores(scores, benign.blocks(), max_fpr).detector(heads, np.array([shares[name] for name in heads]))


def unseen_families(task: Task, shares: dict[str, float], effort: Effort) -> list[dict[str, Any]]:
    """The recall on each of the largest families, of a smaller detector with the same `shares`, trained without it."""
    seed, sizes = task.seed, task.counts()[["train", "validation"]].sum(axis=1).drop(BENIGN)
    sizes = sizes.sort_values(ascending=False, kind="stable")
    if (sizes > 0).sum() < 2:
        return []
    parts = (task.train, task.validation)
    data = joined(*(part.reweighted(part.sample(effort.left_out_flows, effort.left_out_flows, seed)) for part in parts))
    spare = ~data.is_attack & (data.folds(2, seed) == 1)
    benign = data[spare]
    rows = data[~spare].thinned(effort.left_out_attacks, effort.left_out_benign, seed)
    names = sizes[sizes >= FULL_FAMILY].index[: effort.left_out_families]
    others = (rows[(rows.about["family"] != name).to_numpy()] for name in names)
    detectors = side_by_side(
        [partial(smaller_detector, each, benign, task.threat, shares, task.max_fpr, seed) for each in others]
    )
    found = []
    for name, detector in zip(names, detectors, strict=True):
        tested = data[(data.about["family"] == name).to_numpy()].thinned(effort.left_out_rows, 0, seed)
        figures = pooled(outcomes(detector, task.threat, tested, effort.lighter, seed), tested)
        found.append({"family": name, "rows": int(sizes[name])} | figures)
    return sorted(found, key=lambda row: row["worst_case_recall"])
