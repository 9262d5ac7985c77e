"""A user's own fitted model as a member of the ensemble."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from aegislib.detectors.ensemble import Member
from aegislib.errors import InputError
from aegislib.flows.labels import benign_classes
from aegislib.images.models import evaluating


@dataclass(frozen=True)
class UserModel:
    """An estimator with `predict_proba`, or a torch module that returns logits, on the columns of `flow_features`.

    benign: the pattern of benign labels, by which an estimator's classes are told apart. A module's first is benign.
    """

    model: Any
    features: list[str]
    benign: str | None

    def on(self, device: torch.device) -> UserModel:
        """A user's model stays where it is, and the rows go to it."""
        return self

    def probability(self, x: Tensor) -> Tensor:
        try:
            chances = self._from_module(x) if isinstance(self.model, nn.Module) else self._from_estimator(x)
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(
                f"{type(self.model).__name__} cannot score the {len(self.features)} columns of flow_features: "
                f"{str(error).splitlines()[0]}"
            ) from error
        if chances.shape != x.shape[:1] or not ((chances >= 0) & (chances <= 1)).all():
            raise InputError(f"{type(self.model).__name__} did not give one probability for each row")
        return chances.float()

    def lowest(self, low: Tensor, high: Tensor) -> Tensor:
        """Nothing can be proved about a model that is only queried."""
        return low.new_zeros(len(low))

    def stored(self) -> tuple[None, dict[str, Tensor]]:
        """Saving it would take a pickle."""
        return None, {}

    def _from_module(self, x: Tensor) -> Tensor:
        with evaluating(self.model), torch.no_grad():
            logits = self.model(x.contiguous().to(next(self.model.parameters(), x))).to(x.device).double()
        logits = logits.reshape(len(x), -1) if len(x) else logits.new_empty(0, 1)
        return logits[:, 0].sigmoid() if logits.shape[1] == 1 else 1 - logits.softmax(1)[:, 0]

    def _from_estimator(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0)
        wanted = getattr(self.model, "feature_names_in_", None)
        table = x.cpu().numpy() if wanted is None else pd.DataFrame(x.cpu().numpy(), columns=self.features)[wanted]
        benign = next(iter(benign_classes(getattr(self.model, "classes_", []), self.benign)), 0)
        return torch.tensor(1 - np.asarray(self.model.predict_proba(table))[:, benign], device=x.device)


def user_members(models: Any, features: list[str], benign: str | None) -> dict[str, Member]:
    """One model, a list or a dictionary of them, checked."""
    if not isinstance(models, Mapping):
        listed = models if isinstance(models, Sequence) and not isinstance(models, str) else [models]
        models = {f"model {k + 1}": model for k, model in enumerate(listed)}
    if not models:
        raise InputError("models is empty")
    for name, model in models.items():
        if not (isinstance(model, nn.Module) or hasattr(model, "predict_proba")):
            raise InputError(f"{name} is neither a torch module nor an estimator with predict_proba")
        if unknown := [column for column in getattr(model, "feature_names_in_", []) if column not in features]:
            raise InputError(
                f"{name} reads {unknown[0]!r}, which an edited flow does not have: fit it on aegislib.flow_features"
            )
    return {str(name): UserModel(model, features, benign) for name, model in models.items()}
