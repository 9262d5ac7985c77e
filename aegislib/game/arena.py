"""The game's bank. A detector's outputs depend on red's edits alone, so they are computed once for every level."""

import itertools
import re

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.detectors.families import FamilyNetwork, train_families
from aegislib.errors import InputError
from aegislib.flows.labels import BENIGN
from aegislib.game.records import Records

Arena = dict[str, Tensor]

LEVELS = 5  # of each of red's three edit controls
EPISODE = 256  # attack records at least
FEWEST = 10  # records that a family needs to take part
STAGES = {
    "reconnaissance": "scan|recon|analysis",
    "weaponization": "fuzz|generic",
    "delivery": "patator|brute|phishing",
    "exploitation": "exploit|heartbleed|sql|xss|shellcode|firefox",
    "installation": "infiltration$|backdoor|worm",
    "command and control": "bot|beacon|scenario_12",
    "actions on objectives": "dos|flood|exfiltration|scenario_11",
}


def red_move(rate: float, jitter: float, mutation: float) -> dict[str, float]:
    """Red's controls as a move: packet rate appends packets, jitter delays, and mutation pads."""
    return {"packets": rate, "answers": 1, "delay": jitter, "jitter": 1, "pad": mutation, "size": mutation}


def level_moves() -> list[dict[str, float]]:
    """One for each of the LEVELS ** 3 settings of red's controls."""
    return [red_move(*steps) for steps in itertools.product(torch.linspace(0, 1, LEVELS).tolist(), repeat=3)]


def playing_families(*parts: Records) -> list[str]:
    counts = pd.DataFrame([pd.Series(part.family).value_counts() for part in parts]).drop(
        columns=BENIGN, errors="ignore"
    )
    names = sorted(counts.columns[(counts.sum() >= FEWEST) & counts.notna().all()])
    if not names:
        raise InputError(f"no attack family has {FEWEST} records, with some in every split")
    return names


def stage_families(names: list[str]) -> Tensor:
    """(stages, families), True where a stage draws on a family. A stage that none is mapped to draws on all."""
    mapped = torch.tensor(
        [[bool(re.search(pattern, name, re.IGNORECASE)) for name in names] for pattern in STAGES.values()]
    )
    mapped[-1] |= ~mapped.any(0)  # an unknown family is taken to be an end in itself
    return mapped | ~mapped.any(1, keepdim=True)


def _episode(records: Records, network: FamilyNetwork, names: list[str], draws: np.random.Generator) -> Arena:
    each = max(16, -(-EPISODE // len(names)))
    # A family with too few records repeats them. The sample stays in time order.
    pools = [np.flatnonzero(records.family == name) for name in names]
    chosen = np.stack([np.sort(np.resize(draws.permutation(pool), each)) for pool in pools])
    distinct, place = np.unique(chosen, return_inverse=True)
    features = records[distinct].features(level_moves())[torch.tensor(place)]
    log_odds, family = network.suspicion(features.movedim(2, 0))
    benign = records[np.flatnonzero(records.family == BENIGN)].features()
    benign_odds, benign_family = network.suspicion(benign)
    return {
        "log_odds": log_odds.float(),
        "family": family.to(torch.uint8),
        "features": features[:, :, 0].clone(),
        "shares": torch.tensor([len(pool) for pool in pools]) / sum(map(len, pools)),
        "benign_odds": benign_odds.float(),
        "benign_family": benign_family.to(torch.uint8),
    }


def build_arena(train: Records, validation: Records, test: Records, seed: int) -> Arena:
    """Train the detector, and bank its outputs on an episode of validation records and one of test records.

    Under "validation/" and "test/": log_odds and family (levels, families, records), the unedited features, each
    family's share of the records, and the outputs on every benign record.
    """
    names, draws = playing_families(train, validation, test), np.random.default_rng(seed)
    family = torch.tensor(pd.Index([BENIGN, *names]).get_indexer(train.family))
    x = train.features()[family >= 0]
    network = train_families(x, family[family >= 0], len(names), seed)
    arena = network.state_dict() | {"stages": stage_families(names), "least": x.amin(0), "most": x.amax(0)}
    for part, records in (("validation", validation), ("test", test)):
        arena |= {f"{part}/{name}": tensor for name, tensor in _episode(records, network, names, draws).items()}
    return arena
