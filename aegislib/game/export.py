"""The blue champion as a policy that `aegis score` runs. Nothing of red's goes with it."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.detectors.detector import part_of
from aegislib.detectors.heads import Head, Heads
from aegislib.detectors.trees import UNIT, Trees, joined_nodes
from aegislib.errors import InputError
from aegislib.flows.labels import BENIGN
from aegislib.game.arena import MAX_FPR, Arena
from aegislib.game.emulator import Emulator
from aegislib.game.records import Records, layout_of
from aegislib.policy.policy import Policy
from aegislib.policy.reasons import Explainer
from aegislib.threats.budget import Budget

PLAYBOOKS = ("watch and deceive", "block the source", "quarantine the host")


def blue_detectors(arena: Arena, blues: Tensor) -> list[Heads]:
    """blues: (n, dim). Each is the booster and one more tree, which takes off the threshold of the family it names."""
    booster, naming = part_of(arena, 0), part_of(arena, 1)
    family, detectors = (naming["value"] * UNIT).long(), []
    for thresholds in arena["thresholds"][Emulator([arena]).steps(blues.float().cpu()[None])[0]]:
        nodes = joined_nodes([booster, naming | {"value": (-thresholds[family] / UNIT).int()}])
        detectors.append(Heads({"blue": Head(Trees(nodes, logistic=True), 1.0, 0.0)}, 0.0))
    return detectors


def blue_policy(arena: Arena, blue: Tensor, records: Records) -> Policy:
    """records: those that the arena was built from. The responses are advice, kept in `metrics["response"]`."""
    if not isinstance(arena, dict):
        raise InputError("arena must be one arena, as `build_arena` returns")
    blue, size = torch.as_tensor(blue), 3 + len(arena["stages"])
    if blue.shape != (size,) or not ((blue >= 0) & (blue <= 1)).all():
        raise InputError(f"blue must be {size} numbers from 0 to 1, such as `brc_ashade_rf(...).blue[0, 0]`")
    if layout_of(records) != arena["layout"]:
        raise InputError("these records have another meter or other features than those that built the arena")
    moving, isolation, playbook = blue[:3].tolist()
    response = {"moving_target": moving, "isolation": isolation, "playbook": PLAYBOOKS[min(2, int(3 * playbook))]}
    threat, x, is_attack = records.under(Budget())[0], records.features(), records.family != BENIGN
    family = pd.Series(records.family[is_attack])
    explainer = Explainer.fitted(threat.schema, x[~is_attack], x[is_attack], family, np.ones(len(family)))
    detector = blue_detectors(arena, blue[None])[0].knowing(x[~is_attack])
    quantiles = np.quantile(detector.score(x[is_attack]).numpy(), (np.arange(100) + 0.5) / 100).tolist()
    metrics = {"response": response, "attack_score_quantiles": quantiles}
    benign, ignore = records.patterns
    return Policy(detector, threat, MAX_FPR, benign=benign, ignore=ignore, metrics=metrics, explainer=explainer)
