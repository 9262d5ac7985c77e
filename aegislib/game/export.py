"""The blue champion as a policy that `aegis score` runs. Nothing of red's goes with it."""

import torch
from torch import Tensor

from aegislib.detectors.ensemble import Ensemble
from aegislib.detectors.families import FamilyNetwork
from aegislib.game.arena import Arena
from aegislib.game.emulator import MAX_FPR, Emulator
from aegislib.game.records import Records
from aegislib.policy.policy import Policy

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
    return Policy(
        blue_detector(arena, blue),
        records.threat,
        MAX_FPR,
        metrics={"response": response},
        windows=records.windows is not None,
    )
