"""The three detectors that are compared: plain, tuned as the papers do, and hardened."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from aegislib.attacks.threats import Threat
from aegislib.defence.cap import benign_rows_needed, capped_threshold
from aegislib.defence.hardening import Trainer
from aegislib.defence.rows import Labelled, joined
from aegislib.defence.weighting import FlowBank, missed_attacks, missed_or_unproved, tune_weights
from aegislib.models.ensemble import PLAIN, Detector, Member, Sharpened, blend, member_outputs, sharpened
from aegislib.models.foreign import foreign_members
from aegislib.progress import progress

# Rows beyond these are sampled, which keeps time and memory flat on large inputs.
TRAINING_ATTACKS, TRAINING_BENIGN, VALIDATION_ATTACKS, VALIDATION_BENIGN = 16_000, 24_000, 3_000, 10_000


@dataclass(frozen=True)
class Candidates:
    """detectors: "plain", "tuned" and, unless the members are the user's own, "hardened"; the last is deployed.

    trainer: what fitted the deployed members, or None for the user's own.
    calibration, calibration_scores: the benign rows that set its threshold, and their out-of-fold scores.
    rounds: for each loop, the rows that newly fell to each fresh attack.
    """

    detectors: dict[str, Detector]
    trainer: Trainer | None
    calibration: pd.DataFrame
    calibration_scores: Tensor
    rounds: dict[str, list[int]]

    @property
    def deployed(self) -> Detector:
        return list(self.detectors.values())[-1]


def trainer_for(data: Labelled, threat: Threat, max_fpr: float, seed: int) -> Trainer:
    """A tight cap needs many benign rows, and is estimated well with ten times the fewest."""
    benign = max(TRAINING_BENIGN, 10 * benign_rows_needed(max_fpr))
    return Trainer(data.thinned(TRAINING_ATTACKS, benign, seed), threat, max_fpr, seed)


def fitted(trainer: Trainer, names: Iterable[str], description: str) -> tuple[dict[str, Member], Tensor]:
    """The named members, and their out-of-fold outputs on the benign training rows, (rows, members)."""
    members, outputs = {}, []
    for name in progress(list(names), description):
        members[name] = trainer.member(name)
        outputs.append(trainer.out_of_fold(name))
    return members, torch.stack(outputs, 1)


def validation_bank(trainer: Trainer, names: Iterable[str], validation: Labelled) -> FlowBank:
    """Fit the named members, and bank their outputs on attacked validation rows."""
    members, out_of_fold = fitted(trainer, names, "training")
    enough = max(VALIDATION_BENIGN, benign_rows_needed(trainer.max_fpr))
    validation = validation.thinned(VALIDATION_ATTACKS, enough, trainer.seed)
    held_out = member_outputs(members, trainer.threat.schema.features(validation.benign.rows))
    benign = torch.cat([out_of_fold, held_out])
    return FlowBank.build(members, trainer.threat, validation, benign, trainer.max_fpr, trainer.seed)


def _weighted_foreign(data: Labelled, threat: Threat, max_fpr: float, seed: int, models: Any) -> Candidates:
    members, benign = foreign_members(models, threat.schema.feature_names), data.benign
    outputs = member_outputs(members, threat.schema.features(benign.rows))
    sample = data.thinned(VALIDATION_ATTACKS, VALIDATION_BENIGN, seed)
    bank = FlowBank.build(members, threat, sample, outputs, max_fpr, seed)
    tuned, fallen = tune_weights(bank, missed_attacks(bank))
    scores = blend(bank.only(list(tuned.members)).benign.cpu(), tuned.weights)
    return Candidates({"plain": bank.evenly_weighted(), "tuned": tuned}, None, benign.about, scores, {"tuning": fallen})


def build_candidates(
    train: Labelled,
    validation: Labelled,
    threat: Threat,
    *,
    max_fpr: float,
    seed: int,
    models: Any = None,
    baselines: bool = True,
) -> Candidates:
    """Members fitted on `train` are weighted on `validation`. Those chosen are then refitted on both, since the
    validation rows are the most recent, and the threshold is set from their out-of-fold scores.

    baselines: also deliver the plain and the tuned detector. The hardened one is the same either way.
    """
    if models is not None:
        return _weighted_foreign(joined(train, validation), threat, max_fpr, seed, models)
    first = trainer_for(train, threat, max_fpr, seed)
    bank = validation_bank(first, first.names, validation)
    plain, rounds = bank.only(list(PLAIN)), {"hardening": first.fallen}
    untuned, chosen = plain.evenly_weighted(), {}
    if baselines:
        chosen["plain"] = untuned
        chosen["tuned"], rounds["tuning"] = tune_weights(plain, missed_attacks(plain))
    even = untuned.weights.to(bank.rows.device)
    noise_limit = max(float(plain.edited_benign_rate(even, plain.threshold(even))), 2 * max_fpr)
    bank = bank.sharpened()
    chosen["hardened"], rounds["selection"] = tune_weights(bank, missed_or_unproved(bank, noise_limit))

    final = trainer_for(joined(train, validation), threat, max_fpr, seed)
    needed = list(dict.fromkeys(name for detector in chosen.values() for name in detector.members))
    members, out_of_fold = fitted(final, needed, "refitting")
    for stage, detector in chosen.items():
        benign = out_of_fold[:, [needed.index(name) for name in detector.members]]
        chosen[stage], scores = _refitted(detector, {name: members[name] for name in detector.members}, benign, max_fpr)
    return Candidates(chosen, final, final.data.benign.about, scores, rounds)


def _refitted(
    detector: Detector, members: dict[str, Member], benign: Tensor, max_fpr: float
) -> tuple[Detector, Tensor]:
    """`detector` with new members, calibrated on their outputs `benign`, and its scores there."""
    if any(isinstance(member, Sharpened) for member in detector.members.values()):
        members, raised = sharpened(members, benign, max_fpr)
        benign = raised(benign)
    scores = blend(benign, detector.weights)
    # Only a family left out can be short of benign rows, and its figure is then taken at the strictest threshold.
    threshold = capped_threshold(scores, max_fpr) if len(scores) >= benign_rows_needed(max_fpr) else scores.max()
    return Detector(members, detector.weights, float(threshold)), scores


def without_family(deployed: Detector, trainer: Trainer, family: str) -> Detector:
    """The deployed members, trained afresh on rows without `family`, under the deployed weights.

    To save time they train on half the benign rows, are calibrated on the rest, and get one round of hardening.
    """
    rest = trainer.data[(trainer.data.about["family"] != family).to_numpy()]
    spare = rest.spare_benign(2)
    kept_back = trainer.threat.schema.features(rest[spare].rows)
    fresh = Trainer(rest[~spare], trainer.threat, trainer.max_fpr, trainer.seed, kept_back, rounds=1)
    return _refitted(deployed, *fitted(fresh, deployed.members, f"without {family}"), trainer.max_fpr)[0]
