"""What becomes of each attack row under an attacker: caught as captured, caught after a search, or proved."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.detectors.detector import Scorer
from aegislib.devices import best_device
from aegislib.flows.dataset import Dataset
from aegislib.flows.schema import ROWS_AT_ONCE
from aegislib.policy.effort import Effort
from aegislib.threats.attack import worst_moves
from aegislib.threats.threat import Threat

RECALLS = ("clean_recall", "worst_case_recall", "certified_recall")


def alerts(detector: Scorer, data: Dataset) -> np.ndarray:
    """As `aegis score` would answer, (n,)."""
    scores = data.schema.scores(detector.score, data.rows).numpy()
    return (scores > detector.threshold) | data.about["damaged"].to_numpy()


def proved(detector: Scorer, threat: Threat, rows: Tensor) -> Tensor:
    """Whether each row alerts whatever the attacker does, (n,). False means "not proved", not "evaded"."""
    return torch.cat([detector.proves(*threat.bounds(part)) for part in rows.split(ROWS_AT_ONCE)])


def _survival(detector: Scorer, threat: Threat, attacks: Dataset, effort: Effort, seed: int) -> np.ndarray:
    """1 where a row alerts after every move tried, or else 0. Rows left out of the sample get their family's mean."""
    factor, family = attacks.sample(effort.attacked_rows, 0, seed), attacks.about["family"]
    rows, survived = attacks[factor > 0].rows.to(best_device()), np.zeros(len(attacks))
    lowest, _ = worst_moves(
        detector.score, threat, rows, queries=effort.queries, seed=seed, good_enough=detector.threshold
    )
    survived[factor > 0] = (lowest > detector.threshold).cpu().numpy()
    spare = attacks.about["weight"] * (factor - 1).clip(0)  # what each attacked row stands for beside itself
    mean = (spare * survived).groupby(family).transform("sum") / spare.groupby(family).transform("sum")
    return np.where(factor > 0, survived, mean.fillna(0))


def outcomes(
    detector: Scorer, threat: Threat, attacks: Dataset, effort: Effort, seed: int, weaker: pd.DataFrame | None = None
) -> pd.DataFrame:
    """The three RECALLS for each of the distinct rows `attacks`, each from 0 to 1.

    weaker: the outcomes under an attacker that this one includes. A row that fell to it has fallen to this one.
    """
    clean = alerts(detector, attacks) if weaker is None else weaker["clean_recall"].to_numpy()
    standing = clean if weaker is None else weaker["worst_case_recall"].to_numpy() > 0
    detector, safe = detector.on(best_device()), np.zeros(len(attacks), bool)
    safe[standing] = proved(detector, threat, attacks[standing].rows.to(best_device())).cpu().numpy()
    survived, doubtful = safe.astype(float), standing & ~safe
    if doubtful.any():
        survived[doubtful] = _survival(detector, threat, attacks[doubtful], effort, seed)
    return pd.DataFrame(dict(zip(RECALLS, (clean, survived, safe), strict=True)))


def under_each_attacker(
    detector: Scorer, threat: Threat, attacks: Dataset, effort: Effort, seed: int
) -> dict[str, pd.DataFrame]:
    """`outcomes` under each attacker that `threat` includes, the weakest first."""
    tables, weaker = {}, None
    for name, attacker in threat.attackers().items():
        tables[name] = weaker = outcomes(detector, attacker, attacks, effort, seed, weaker)
    return tables
