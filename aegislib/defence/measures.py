"""What a detector keeps under a fresh, adaptive attacker, row by row and in sum."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from aegislib.attacks.table_search import worst_moves
from aegislib.attacks.threats import Box, Threat
from aegislib.data.cells import PROTOCOLS
from aegislib.defence.certificates import certified
from aegislib.defence.rows import Labelled, scored
from aegislib.defence.stand_in import stand_in_hints
from aegislib.devices import best_device
from aegislib.models.ensemble import Detector

QUERIES = 2_048  # a flow; tuning a decision layer spends 192 at most on any one detector
SIZES = (1, 3, 10)
SPLITS = 48
FULL_FAMILY = 20  # rows that a family needs to enter the average
ATTACKED_ROWS, EDITED_BENIGN_ROWS = 8_000, 20_000
RECALLS = ("clean_recall", "worst_case_recall", "certified_recall")


def withstand(
    detector: Detector, threat: Threat, rows: Tensor, *, queries: int, seed: int, splits: int = SPLITS
) -> tuple[Tensor, Tensor]:
    """For each row: whether it alerts after every move that was tried, and whether that is proved of all moves."""
    home, device = rows.device, best_device()
    detector, rows = detector.on(device), rows.to(device)
    proved = certified(detector, threat, rows)
    survived, doubtful = proved.clone(), (~proved).nonzero()[:, 0]
    if len(doubtful):
        hints = stand_in_hints(detector, threat, rows[doubtful], seed) if isinstance(threat, Box) else None
        search: dict[str, Any] = {"queries": queries, "seed": seed, "good_enough": detector.threshold, "hints": hints}
        standing = doubtful[worst_moves(detector.score, threat, rows[doubtful], **search)[0] > detector.threshold]
        survived[standing], proved[standing] = True, certified(detector, threat, rows[standing], splits=splits)
    return survived.to(home), proved.to(home)


def outcomes(
    detector: Detector, threat: Threat, attacks: Labelled, *, sizes: Sequence[float], queries: int, seed: int
) -> pd.DataFrame:
    """A row for each attack and edit size: family, weight, size and the three RECALLS as booleans.

    Budgets are nested, so a row that falls at one size is not attacked at the next, and a proof carries down.
    """
    clean = detector.alerts(threat.schema.features(attacks.rows))
    standing = clean
    tables: list[pd.DataFrame] = []
    for k, size in enumerate(sorted(sizes)):
        survived, proved = torch.zeros_like(clean), torch.zeros_like(clean)
        survived[standing], proved[standing] = withstand(
            detector, threat.scaled(size), attacks.rows[standing], queries=queries, seed=seed + 10_000 + k
        )
        for smaller in tables:
            smaller["certified_recall"] |= proved.numpy()
        flags = dict(zip(RECALLS, (clean.numpy(), survived.numpy(), proved.numpy()), strict=True))
        tables.append(attacks.about[["family", "weight"]].assign(size=size, **flags))
        standing = survived
    return pd.concat(tables, ignore_index=True)


def wilson(rate: float, rows: float) -> list[float]:
    """The 95% Wilson score interval."""
    z2 = 1.959964**2 / rows
    centre, half = (rate + z2 / 2) / (1 + z2), math.sqrt(z2 * rate * (1 - rate) + z2**2 / 4) / (1 + z2)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def recalls(table: pd.DataFrame) -> dict[str, Any]:
    """Pooled, by family, and against edit size, from `outcomes`."""

    def pooled(part: pd.DataFrame) -> dict[str, float]:
        return {name: float(np.average(part[name], weights=part["weight"])) for name in RECALLS}

    def by_family(part: pd.DataFrame) -> pd.DataFrame:
        grouped = part.groupby("family")
        return grouped[list(RECALLS)].mean().assign(rows=grouped.size())

    def counted(families: pd.DataFrame) -> pd.DataFrame:
        return families[families["rows"] >= min(FULL_FAMILY, families["rows"].max())][list(RECALLS)]

    at_budget = table[table["size"] == 1]
    families, weight = by_family(at_budget), at_budget["weight"]
    effective_rows = weight.sum() ** 2 / (weight**2).sum()
    weakest = counted(families)["worst_case_recall"]
    return pooled(at_budget) | {
        "attack_rows": len(at_budget),
        "intervals": {name: wilson(rate, effective_rows) for name, rate in pooled(at_budget).items()},
        "family_average": counted(families).mean().to_dict(),
        "worst_family": {"family": weakest.idxmin(), "worst_case_recall": weakest.min()},
        "families": families.sort_values(["worst_case_recall", "certified_recall"]).reset_index().to_dict("records"),
        "by_size": [
            {"size": size, **pooled(part), "family_average": counted(by_family(part))["worst_case_recall"].mean()}
            for size, part in table.groupby("size")
        ],
    }


def false_alarms(detector: Detector, threat: Threat, benign: Labelled, seed: int) -> dict[str, Any]:
    """On all the benign rows, by protocol, and after four aimless edits of each of a sample."""
    alerts = pd.Series(scored(detector.alerts, threat.schema, benign.rows).numpy())
    sample = benign.at_most(0, EDITED_BENIGN_ROWS, seed).rows
    moves = threat.random_moves(sample, 4, torch.Generator().manual_seed(seed + 20_000))
    names = {number: name.upper() for name, number in PROTOCOLS.items()}
    protocol = benign.about.get("protocol", pd.Series(np.nan, alerts.index))
    return {
        "false_positive_rate": float(alerts.mean()),
        "edited_benign_alert_rate": float(detector.alerts(threat.apply(sample, moves).flatten(0, 1)).double().mean()),
        "benign_rows": len(alerts),
        "protocols": [
            {
                "protocol": name,
                "rows": len(part),
                "false_positive_rate": part.mean(),
                "interval": wilson(part.mean(), len(part)),
            }
            for name, part in alerts.groupby(protocol.map(names).fillna("other or unknown"))
        ],
    }


def measure(
    detector: Detector,
    threat: Threat,
    data: Labelled,
    *,
    sizes: Sequence[float] = SIZES,
    queries: int = QUERIES,
    attacked_rows: int = ATTACKED_ROWS,
    seed: int = 0,
) -> dict[str, Any]:
    """Every figure for one detector on rows that it has not seen. A figure with no rows behind it is None.

    Past `attacked_rows`, the largest families are sampled, and their rows weighted to match.
    """
    figures: dict[str, Any] = dict.fromkeys([*RECALLS, "false_positive_rate", "edited_benign_alert_rate"])
    figures["intervals"] = {}
    if data.is_attack.any():
        attacks = data.thinned(attacked_rows, 0, seed)
        figures |= recalls(outcomes(detector, threat, attacks, sizes=sizes, queries=queries, seed=seed))
    if not data.is_attack.all():
        figures |= false_alarms(detector, threat, data.benign, seed)
        for name in ("false_positive_rate", "edited_benign_alert_rate"):
            rows = (
                figures["benign_rows"]
                if name == "false_positive_rate"
                else min(figures["benign_rows"], EDITED_BENIGN_ROWS)
            )
            figures["intervals"][name] = wilson(figures[name], rows)
    shares = dict(zip(detector.members, detector.weights.tolist(), strict=True))
    return figures | {"weights": shares, "threshold": detector.threshold}
