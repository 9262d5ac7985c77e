"""The blue champion as a policy that `aegis score` runs. Nothing of red's goes with it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.detectors.ensemble import Ensemble
from aegislib.detectors.families import FamilyNetwork
from aegislib.flows.labels import BENIGN
from aegislib.flows.windows import HostSeconds
from aegislib.game.arena import Arena
from aegislib.game.emulator import MAX_FPR, Emulator
from aegislib.game.records import Records
from aegislib.policy.policy import Policy
from aegislib.policy.reasons import Explainer
from aegislib.threats.window_edits import WindowEdits

PLAYBOOKS = ("watch and deceive", "block the source", "quarantine the host")


def blue_detector(arena: Arena, blue: Tensor) -> Ensemble:
    """blue: (dim,)."""
    network = FamilyNetwork.of(arena).with_thresholds(
        Emulator([arena]).thresholds(blue.float().cpu()[None, None])[0, 0]
    )
    return Ensemble({"families": network}, torch.ones(1, dtype=torch.float64), 0.5)


def blue_policy(arena: Arena, blue: Tensor, records: Records) -> Policy:
    """records: those that the arena was built from. The responses are advice, kept in `metrics["response"]`."""
    moving, isolation, playbook = blue[:3].tolist()
    response = {"moving_target": moving, "isolation": isolation, "playbook": PLAYBOOKS[min(2, int(3 * playbook))]}
    threat, x, is_attack = records.threat, records.features(), records.family != BENIGN
    if records.windows is not None:
        threat = WindowEdits(replace(threat.schema, context=HostSeconds()), threat.budget, threat.clock)
    family = pd.Series(records.family[is_attack])
    explainer = Explainer.fitted(threat.schema, x[~is_attack], x[is_attack], family, np.ones(len(family)))
    detector = blue_detector(arena, blue)
    quantiles = np.quantile(detector.score(x[is_attack]).numpy(), (np.arange(100) + 0.5) / 100).tolist()
    metrics = {"response": response, "attack_score_quantiles": quantiles}
    return Policy(detector, threat, MAX_FPR, metrics=metrics, explainer=explainer)
