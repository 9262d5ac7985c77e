"""From a model's outputs to its own decision. Where it is unclear which output means attack, it refuses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit, softmax
from scipy.stats import mannwhitneyu

from aegislib.auditing.models import TORCH, Model, first_line
from aegislib.detectors.tree_sum import TreeSum
from aegislib.errors import InputError
from aegislib.flows.labels import benign_classes

TINY = 1e-300
LEAST_SEPARATION = 0.55  # the chance that an attack outscores a benign flow


def _called(method: Callable[[pd.DataFrame], Any], table: pd.DataFrame) -> np.ndarray:
    try:
        found = method(table)
        found = np.asarray(found.detach().cpu() if hasattr(found, "detach") else found)
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"the model cannot score these flows: {first_line(error)}") from error
    if found.ndim not in (1, 2) or len(found) != len(table):
        raise InputError(f"the model must give a score for each of {len(table):,} rows, not an array of {found.shape}")
    return found


def _outputs(model: Model, table: pd.DataFrame) -> np.ndarray:
    """(n, outputs)."""
    found = _called(model.outputs, table).reshape(len(table), -1)
    if model.classes and found.dtype.kind not in "fb" and found.shape[1] == 1:
        found = found == np.array(model.classes)
    elif found.dtype.kind in "OU" and found.shape[1] == 1:  # the names of classes
        codes, names = pd.factorize(found[:, 0])
        found = ~np.isin(codes, benign_classes(names, None))[:, None]
    if found.dtype.kind not in "biuf" or np.isnan(found).any():
        raise InputError("the model must give numbers, higher for attacks, and gave text or NaN")
    return found.astype(float)


@dataclass(frozen=True)
class Decision:
    """benign: the place of the benign class. threshold: on the score of attack, or None for the likeliest class.

    logits: its outputs for each class need a softmax. obeys: only `model.verdicts` tells what it decides.
    """

    model: Model
    benign: int
    threshold: float | None
    logits: bool
    obeys: bool = False

    def margins(self, table: pd.DataFrame) -> np.ndarray:
        """(n,), above zero exactly where it alerts."""
        outputs = _outputs(self.model, table)
        if outputs.shape[1] == 1:
            margins = (outputs[:, 0] - (self.threshold or 0)) * (-1 if self.benign else 1)
        elif self.threshold is None:
            margins = np.delete(outputs, self.benign, 1).max(1) - outputs[:, self.benign]
            margins[(margins == 0) & (outputs.argmax(1) != self.benign)] = TINY  # a tie goes to the first class
        else:
            chances = softmax(outputs, 1) if self.logits else outputs
            margins = np.delete(chances, self.benign, 1).sum(1) - self.threshold
        return np.where(self.alerts(table), margins.clip(TINY), margins.clip(max=0)) if self.obeys else margins

    def alerts(self, table: pd.DataFrame) -> np.ndarray:
        assert self.model.verdicts is not None and self.model.classes is not None
        return _called(self.model.verdicts, table).ravel() != self.model.classes[self.benign]

    def tree_sums(self) -> list[TreeSum]:
        """For a model of trees: it alerts exactly where one of these is above zero."""
        if (forest := self.model.forest) is None or self.obeys:
            return []
        outputs, threshold = len(forest.base), 0.5 if self.threshold is None else self.threshold
        if (outputs > 2 and self.threshold is not None) or not 0 < threshold < 1:
            return []
        if outputs == 1:
            # The trees give the second class's chance. An estimator's threshold is on the attack's, whichever it is.
            second = 1 - threshold if self.benign and self.model.classes else threshold
            signs = np.array([[-1.0 if self.benign else 1.0]])
            bar = signs.item() * (logit(second) if forest.logits else second)
        else:
            signs = np.delete(np.eye(outputs) - np.eye(outputs)[self.benign], self.benign, 0)
            bar = logit(threshold) if forest.logits else 2 * threshold - 1
        return [TreeSum(forest.trees, each, float(forest.base @ each - bar), forest.single) for each in signs]

    def __str__(self) -> str:
        classes = self.model.classes
        benign = f"class {classes[self.benign]!r}" if classes else f"output {self.benign}"
        if self.obeys or self.threshold is None:
            return f"it alerts when it predicts anything but {benign}"
        side = "below" if self.benign and not classes else "above"
        return f"it alerts when its score is {side} {self.threshold:.6g}"


def _benign_place(model: Model, outputs: int, benign_class: Any, pattern: str | None) -> int:
    classes = model.classes or list(range(max(2, outputs)))
    if benign_class is not None:
        places = [k for k, name in enumerate(classes) if str(name) == str(benign_class)]
    else:
        places = benign_classes(classes, pattern if model.classes else None)
    if len(places) != 1:
        listed = ", ".join(map(repr, classes[:20]))
        if benign_class is not None:
            raise InputError(f"the benign class must be one of the model's own ({listed}), not {benign_class!r}")
        raise InputError(
            f"it is unclear which of the model's classes ({listed}) is benign: name it with --benign-class"
        )
    return places[0]


def decision_of(
    model: Model, table: pd.DataFrame, threshold: float | None, benign_class: Any, pattern: str | None
) -> Decision:
    """table: its inputs for all the flows. pattern: that of the flows' benign labels."""
    outputs = _outputs(model, table)
    some = np.random.default_rng(0).choice(len(table), min(len(table) // 3 + 1, 200), replace=False)
    if not np.allclose(_outputs(model, table.take(some).reset_index(drop=True)), outputs[some], rtol=1e-3, atol=1e-4):
        raise InputError(
            "the model gave two answers for the same flow, so it is random or depends on the other rows of its batch: "
            "give a function that scores each flow alone, and the same way each time"
        )
    benign = _benign_place(model, outputs.shape[1], benign_class, pattern)
    chances = bool(((outputs >= 0) & (outputs <= 1)).all())
    own = model.threshold if threshold is None else threshold
    if outputs.shape[1] == 1 and own is None:
        if not chances and model.kind != TORCH:
            raise InputError(
                "the model's scores are not from 0 to 1, so give the one above which it alerts: --threshold"
            )
        own = 0.5 if chances else 0.0
    elif outputs.shape[1] > 1 and threshold is None and own is not None:
        own = None if not chances else 1 - own if benign else own  # an estimator's own is on its second class
    decision = Decision(model, benign, own, logits=not (chances and np.allclose(outputs.sum(1), 1, atol=1e-3)))
    if threshold is not None and len(set((margins := decision.margins(table)) > 0)) == 1:
        scores = (-margins if outputs.shape[1] == 1 and benign else margins) + threshold
        raise InputError(
            f"the threshold {threshold:g} lies outside the model's scores, which run from {scores.min():.4g} to "
            f"{scores.max():.4g} on these flows: give one on that scale"
        )
    if threshold is None and model.verdicts and (decision.alerts(table) != (decision.margins(table) > 0)).any():
        return Decision(model, benign, own, decision.logits, obeys=True)
    return decision


def require_separation(margins: np.ndarray, is_attack: np.ndarray, guessed_inputs: bool) -> float:
    """The chance that an attack outscores a benign flow, if that is better than a coin's."""
    test = mannwhitneyu(margins[is_attack], margins[~is_attack], method="asymptotic")
    separation = float(test.statistic / is_attack.sum() / (~is_attack).sum())
    if test.pvalue < 0.01 and separation < 1 - LEAST_SEPARATION:
        raise InputError(
            f"the model scores attacks lower than benign flows (AUC {separation:.2f}), so its classes may be the other "
            "way round: name the benign one with --benign-class, which is 1 if it has two"
        )
    at_chance = guessed_inputs and (margins[is_attack] > 0).mean() <= (margins[~is_attack] > 0).mean() + 0.01
    if not test.pvalue < 0.01 or separation < LEAST_SEPARATION or at_chance:
        raise InputError(
            f"the model does not separate these attacks from these benign flows (AUC {separation:.2f}): check the "
            "labels, and that its inputs are these columns in these units"
            + ", naming them with --inputs"
            * guessed_inputs
        )
    return separation
