"""A detector's figures on flows that it has not seen. They count flows as they arrive, repeats included."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from aegislib.detectors.cap import block_interval
from aegislib.detectors.detector import Scorer
from aegislib.flows.dataset import Dataset
from aegislib.flows.parsing import PROTOCOLS
from aegislib.policy.effort import Effort
from aegislib.policy.outcomes import RECALLS, alerts, outcomes, under_each_attacker
from aegislib.threats.threat import Threat, after_random_moves

SIZES = (3, 10)  # of the whole budget; the last is also that of each part of it
SLOWDOWNS = [2**k for k in range(21)]
FULL_FAMILY = 20  # flows that a family needs to enter the average
SHORTEST_TIME = 60  # seconds of benign traffic from which a daily rate is given
EVALUATION_SEEDS = 10_000  # apart from those of any attack that tuning saw


def _by_family(table: pd.DataFrame, attacks: Dataset) -> pd.DataFrame:
    weight, family = attacks.about["weight"], attacks.about["family"].astype("str")
    flows = weight.groupby(family).sum()
    return table.mul(weight, axis=0).groupby(family).sum().div(flows, axis=0).assign(rows=flows.round().astype(int))


def _counted(families: pd.DataFrame) -> pd.DataFrame:
    return families[families["rows"] >= min(FULL_FAMILY, families["rows"].max())][list(RECALLS)]


def pooled(table: pd.DataFrame, attacks: Dataset) -> dict[str, float]:
    """The `outcomes` of distinct rows, over the flows that they stand for."""
    return {name: float(np.average(table[name], weights=attacks.about["weight"])) for name in table}


def _larger_budgets(
    detector: Scorer, threat: Threat, attacks: Dataset, at_budget: pd.DataFrame, effort: Effort, seed: int
) -> dict[str, Any]:
    factor = attacks.sample(effort.larger_budget_rows, 0, seed)
    sample, sampled = attacks.reweighted(factor), at_budget[factor > 0]

    def summed(table: pd.DataFrame, rows: Dataset, size: int) -> dict[str, Any]:
        average = _counted(_by_family(table, rows))["worst_case_recall"].mean()
        return {"size": size, **pooled(table, rows), "family_average": average}

    by_size, table = [summed(at_budget, attacks, 1)], sampled
    for size in SIZES:
        table = outcomes(detector, threat.scaled(size), sample, effort, seed, table)
        by_size.append(summed(table, sample, size))
    by_budget = [
        {"budget": name} | summed(outcomes(detector, larger, sample, effort, seed, sampled), sample, SIZES[-1])
        for name, larger in threat.each_scaled(SIZES[-1]).items()
    ]
    return {"by_size": by_size, "by_budget": by_budget}


def _slowdowns(detector: Scorer, threat: Threat, attacks: Dataset, effort: Effort, seed: int) -> list[dict[str, Any]]:
    """For each family, the least of SLOWDOWNS at which most of its flows pass: as they are, and with the weakest
    attacker's edits. None if they are still caught at the largest."""
    attacks = attacks.reweighted(attacks.sample(effort.larger_budget_rows, 0, seed))
    attacker, counts = next(iter(threat.attackers().values())), len(threat.schema.counts)
    needed = {
        family: dict.fromkeys(["unedited", "edited"]) for family in attacks.about["family"].astype("str").unique()
    }
    for factor in SLOWDOWNS:
        slowed = torch.cat([attacks.rows[:, :-counts], (attacks.rows[:, -counts:] / factor).ceil()], 1)
        found = _by_family(outcomes(detector, attacker, replace(attacks, rows=slowed), effort, seed), attacks)
        for kind, recall in (("unedited", "clean_recall"), ("edited", "worst_case_recall")):
            for family in found.index[found[recall] < 0.5]:
                needed[family][kind] = needed[family][kind] or factor
        if slowed[:, -counts:].max() == 1 or all(each["unedited"] for each in needed.values()):
            break
    return [{"family": family} | needed[family] for family in sorted(needed)]


def recalls(
    detector: Scorer,
    threat: Threat,
    flows: Dataset,
    effort: Effort,
    seed: int,
    budgets: bool,
    further: Mapping[str, Threat],
) -> dict[str, Any]:
    """flows: attacks. budgets: also attack them with larger budgets."""
    (attacks, place), blocks = flows.distinct(), flows.blocks()
    tables = under_each_attacker(detector, threat, attacks, effort, seed)
    table = list(tables.values())[-1]
    tables |= {name: outcomes(detector, each, attacks, effort, seed, table) for name, each in further.items()}
    families = _by_family(table, attacks)
    weakest = _counted(families)["worst_case_recall"]

    def with_intervals(each: pd.DataFrame) -> dict[str, Any]:
        intervals = {name: block_interval(each[name].to_numpy(float)[place], blocks) for name in RECALLS}
        return pooled(each, attacks) | {"intervals": intervals}

    figures = with_intervals(table) | {
        "attack_rows": len(flows),
        "attackers": {name: with_intervals(each) for name, each in tables.items()},
        "distinct": table.mean().to_dict() | {"attack_rows": len(attacks)},
        "family_average": _counted(families).mean().to_dict(),
        "worst_family": {"family": weakest.idxmin(), "worst_case_recall": weakest.min()},
        "families": families.sort_values(["worst_case_recall", "certified_recall"]).reset_index().to_dict("records"),
        "splitting": [
            {"pieces": pieces}
            | pooled(pd.DataFrame({"recall": detector.score(piece).numpy() > detector.threshold}), attacks)
            for pieces, piece in threat.splits(attacks.rows).items()
        ],
    }
    if "src_ip" in flows.about and (known := flows.about["src_ip"].notna()).any():
        hosts = table.iloc[place[known]].groupby(flows.about["src_ip"][known].to_numpy()).mean()
        figures["hosts"] = hosts.mean().to_dict() | {"hosts": len(hosts)}
    if budgets and threat.schema.counts:
        figures["slowdown"] = _slowdowns(detector, threat, attacks, effort.lighter, seed)
    return figures | (_larger_budgets(detector, threat, attacks, table, effort.lighter, seed) if budgets else {})


def false_alarms(detector: Scorer, threat: Threat, flows: Dataset, effort: Effort, seed: int) -> dict[str, Any]:
    """flows: benign. The rate is on all of them, by protocol, and after two aimless edits of each of a sample."""
    (benign, place), blocks = flows.distinct(), flows.blocks()
    distinct = alerts(detector, benign)
    alerted, chosen = distinct[place], flows.sample(0, effort.edited_benign, seed) > 0
    edited = detector.score(after_random_moves(threat, flows[chosen].rows, 2, seed)) > detector.threshold
    edited_share = edited.view(-1, 2).double().mean(1).numpy()
    names = {number: name.upper() for name, number in PROTOCOLS.items()}
    protocol = pd.Series(flows.schema.named(flows.rows).get("protocol", np.nan), flows.about.index, float)
    seconds = flows.seconds_covered()
    return {
        "false_positive_rate": float(alerted.mean()),
        "edited_benign_alert_rate": float(edited_share.mean()),
        "false_alerts_a_day": float(alerted.sum() * 86_400 / seconds) if seconds >= SHORTEST_TIME else None,
        "benign_seconds": seconds,
        "benign_rows": len(flows),
        "distinct": {"false_positive_rate": float(distinct.mean()), "benign_rows": len(benign)},
        "intervals": {
            "false_positive_rate": block_interval(alerted, blocks),
            "edited_benign_alert_rate": block_interval(edited_share, blocks[chosen]),
        },
        "protocols": [
            {
                "protocol": name,
                "rows": len(rows),
                "false_positive_rate": float(alerted[rows].mean()),
                "interval": block_interval(alerted[rows], blocks[rows]),
            }
            for name, rows in protocol.groupby(protocol.map(names).fillna("other or unknown")).indices.items()
        ],
    }


def measure(
    detector: Scorer,
    threat: Threat,
    data: Dataset,
    effort: Effort,
    seed: int = 0,
    *,
    budgets: bool = True,
    further: Mapping[str, Threat] | None = None,
) -> dict[str, Any]:
    """Every figure for one detector. A headline figure with no flows behind it is None.

    further: attackers that include `threat`, which are measured beside the headline.
    """
    seed += EVALUATION_SEEDS
    caught = (
        recalls(detector, threat, data.attacks, effort, seed, budgets, further or {}) if data.is_attack.any() else {}
    )
    alarms = {} if data.is_attack.all() else false_alarms(detector, threat, data.benign, effort, seed)
    figures = dict.fromkeys([*RECALLS, "false_positive_rate", "edited_benign_alert_rate"]) | caught | alarms
    figures |= {shared: caught.get(shared, {}) | alarms.get(shared, {}) for shared in ("intervals", "distinct")}
    return figures | {"weights": detector.parts, "threshold": detector.threshold}
