"""AAPO as its paper scores it: a fresh PGD for every candidate, on a fresh batch every generation."""

from typing import Any

import pandas as pd
import torch

from aegislib.images.per_candidate import PerCandidateLoss
from aegislib.search.driver import Search
from aegislib.study.digit_networks import Tensors, digits, network
from aegislib.study.tuners import accuracies

PAPER_SIZE = {"population": 30, "generations": 300, "batch": 64, "restarts": 10, "steps": 100}
REACH = 5.0  # of a threshold, in logits
# What each variant changes: in the attack, and in the search.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "full": ({}, {}),
    "worst restart": ({"aggregate": "worst"}, {}),
    "warm start": ({"warm": True}, {}),
    "no inner attack": ({"eps": 0.0}, {}),
    "no operator schedule": ({}, {"recency": 1.0}),  # credit never moves, so every operator stays equally likely
    "no Lévy steps": ({}, {"operators": ("de", "pso")}),
}


def literal_search(
    weights: Tensors, test: Tensors, dataset: str, pool: int, eps: float, variant: str, size: dict[str, int], seed: int
) -> pd.DataFrame:
    """A row a generation: the champion's loss on that generation's batch, and its accuracies on the table `test`.

    pool: the validation images that batches are drawn from. size: as PAPER_SIZE.
    """
    attack, options = VARIANTS[variant]
    attack = {"eps": eps, "seed": seed} | {name: size[name] for name in ("batch", "restarts", "steps")} | attack
    loss = PerCandidateLoss(network(weights), *digits(dataset, "validation", pool), **attack)
    reach, n = loss.x.new_full((10,), REACH), size["population"]
    options = options | {"noisy": True, "patience": None, "start": 0 * reach, "population": n, "seed": seed}
    search, champions = Search(-reach, reach, method="aapo", evaluations=n + 2 * n * size["generations"], **options), []
    while not search.done:
        search.tell(loss(search.ask()))
        champions.append(search.result().x[0])
    table = pd.DataFrame([accuracies(test, each) for each in torch.stack(champions).cpu()])
    table = table.assign(loss=search.result().history[0].tolist(), sample_steps=loss.sample_steps)
    return table.reset_index(names="generation")
