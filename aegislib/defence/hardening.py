"""Members that are trained for the threat: one monotone in whatever a sender can raise, one retrained on attacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aegislib.attacks.bank import cutting_plane
from aegislib.attacks.features import trend
from aegislib.attacks.table_search import towards_faces, worst_moves
from aegislib.attacks.threats import Edits, Threat
from aegislib.defence.rows import Labelled
from aegislib.devices import best_device
from aegislib.models.ensemble import PLAIN, Member, train_boosting

EDITED_BENIGN_WEIGHT = 0.25  # against edited attacks; at 0, "looks edited" becomes the attack signal
SMALL_FAMILY = 50  # smaller families are weighted as if they had this many rows
FAR_EDITS = 10
ROUNDS, QUERIES = 5, 32
FOLDS = 4
MONOTONE = ("monotone", "focused")  # the second is the first again, with the attacks that it nearly missed weighted up
FOCUS = 5


@dataclass
class Trainer:
    """Fits any member on any subset of the training rows, with the same edits each time.

    kept_back: the features of other benign rows. If given, they stand in for cross-fitting, at a fifth of its cost.
    found: for each round of hardening, the rows that fell and their edited features.
    fallen: how many of those had not fallen before.
    """

    data: Labelled
    threat: Threat
    max_fpr: float
    seed: int
    kept_back: Tensor | None = None
    rounds: int = ROUNDS
    found: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    fallen: list[int] = field(default_factory=list)
    _members: dict[str, Member] = field(default_factory=dict)
    _out_of_fold: dict[str, Tensor] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*PLAIN, "retrained", *(MONOTONE if isinstance(self.threat, Edits) else ())]

    @cached_property
    def features(self) -> Tensor:
        return self.threat.schema.features(self.data.rows)

    @cached_property
    def is_attack(self) -> Tensor:
        return torch.tensor(self.data.is_attack)

    @cached_property
    def _weights(self) -> Tensor:
        """Each family counts alike, and all of them together as much as the benign rows."""
        family, attack = self.data.about["family"], self.data.is_attack
        share = 1 / family.map(family.value_counts()).to_numpy().clip(SMALL_FAMILY)
        return torch.tensor(np.where(attack, share * (~attack).sum() / share[attack].sum(), 1))

    @cached_property
    def _edited(self) -> list[Tensor]:
        """Every row, benign ones too, after one edit within the budget and after one far beyond it."""
        generator, rows = torch.Generator().manual_seed(self.seed), self.data.rows
        far = self.threat.scaled(FAR_EDITS) if isinstance(self.threat, Edits) else self.threat
        units = torch.rand(2, len(rows), 1, self.threat.dim, generator=generator)
        pairs = zip((self.threat, far), towards_faces(self.threat, units), strict=True)
        return [threat.apply(rows, threat.decode(rows, unit))[:, 0] for threat, unit in pairs]

    @cached_property
    def _focus(self) -> Tensor:
        strict = self.out_of_fold("monotone").quantile(1 - self.max_fpr / 2)
        return torch.where(self.is_attack & (self.member("monotone").probability(self.features) <= strict), FOCUS, 1)

    def member(self, name: str) -> Member:
        """Fitted on all the rows, once."""
        if name not in self._members:
            self._members[name] = self._harden() if name == "retrained" else self._fit(name)
        return self._members[name]

    def out_of_fold(self, name: str) -> Tensor:
        """Each benign row's probability from a copy of the member that never saw its stretch of time."""
        if self.kept_back is not None:
            return self.member(name).probability(self.kept_back)
        if name not in self._out_of_fold:
            folds, everyone = (~self.is_attack).nonzero()[:, 0].tensor_split(FOLDS), torch.ones_like(self.is_attack)
            copies = (
                self._fit(name, everyone.index_fill(0, fold, False)).probability(self.features[fold]) for fold in folds
            )
            self._out_of_fold[name] = torch.cat(list(copies))
        return self._out_of_fold[name]

    def _fit(self, name: str, keep: Tensor | None = None) -> Member:
        """keep: (n,), the rows to train on; None is all."""
        keep = torch.ones_like(self.is_attack) if keep is None else keep
        if name in PLAIN:
            trainer: Callable[..., Member] = PLAIN[name]  # type: ignore[assignment]
            return trainer(self.features[keep], self.is_attack[keep], self.seed)

        everyone = torch.arange(len(keep))
        share = torch.where(self.is_attack, 1.0, EDITED_BENIGN_WEIGHT)
        edited = self._edited[:1] if name in MONOTONE else self._edited
        parts = [(everyone, self.features, self._weights)]
        parts += [(everyone, x, self._weights * share / len(edited)) for x in edited]
        parts += [(rows, x, self._weights[rows]) for rows, x in (self.found if name == "retrained" else [])]
        rows, x, weight = (torch.cat(column) for column in zip(*parts, strict=True))
        weight = weight * self._focus[rows] if name == "focused" else weight
        # Under edits these use only features with a known trend. Bounds on the others are too loose to prove much.
        schema, steady = self.threat.schema, None
        if isinstance(self.threat, Edits):
            trends = (trend(feature, schema.meter) for feature in schema.feature_names)
            steady = {column: way for column, way in enumerate(trends) if way is not None}
        return train_boosting(
            x[keep[rows]],
            self.is_attack[rows][keep[rows]],
            self.seed,
            weight=weight[keep[rows]],
            columns=None if steady is None else list(steady),
            monotone=list(steady.values()) if steady and name in MONOTONE else None,
        )

    def _harden(self) -> Member:
        """Retrain, reset the threshold, attack afresh and bank what evades, until no new row falls.

        Meanwhile a quarter of the benign rows are held out to set a working threshold.
        """
        attacks, spare = self.is_attack.nonzero()[:, 0], torch.tensor(self.data.spare_benign(FOLDS))
        fell_before = torch.zeros_like(spare)

        def attack(member: Member) -> int:
            threshold = member.probability(self.features[spare]).quantile(1 - self.max_fpr / 2)
            caught = attacks[member.probability(self.features[attacks]) > threshold]
            seed = self.seed + 1 + len(self.found)
            score, rows = member.on(best_device()).probability, self.data.rows[caught].to(best_device())
            scores, moves = (each.cpu() for each in worst_moves(score, self.threat, rows, queries=QUERIES, seed=seed))
            fell, moves = caught[scores <= threshold], moves[scores <= threshold]
            self.found.append((fell, self.threat.apply(self.data.rows[fell], moves[:, None])[:, 0]))
            new = int((~fell_before[fell]).sum())
            fell_before[fell] = True
            return new

        _, self.fallen = cutting_plane(lambda: self._fit("retrained", ~spare), attack, self.rounds)
        return self._fit("retrained")
