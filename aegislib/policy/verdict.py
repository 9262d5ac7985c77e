"""Whether a detector is fit to use, from its figures: pass, weak or fail, with the reasons."""

from collections.abc import Iterator
from typing import Any

from aegislib.detectors.cap import benign_rows_needed, wilson
from aegislib.policy.measures import FULL_FAMILY
from aegislib.policy.summary import percent

PASS, WEAK, FAIL = "pass", "weak", "fail"
HALF = 0.5
WIDEST_INTERVAL = 0.25
FLATTERING = 0.1
OUT_OF_ORDER = 0.05
FEWEST_ATTACKS = 100

Findings = Iterator[tuple[str, str]]


def _named(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _no_better_than_chance(metrics: dict[str, Any], max_fpr: float) -> bool:
    """Alerting at random, on as many flows as it does or may, would catch as much for all that we can tell.

    Where the test flows have too few attacks to say, the validation flows decide.
    """
    if metrics.get("attack_rows", 0) >= FULL_FAMILY:
        return metrics["intervals"]["clean_recall"][0] <= max(max_fpr, metrics["false_positive_rate"] or 0)
    validation = metrics.get("validation")
    return validation is not None and wilson(validation["clean_recall"], validation["attack_rows"])[0] <= max_fpr


def _on_false_positives(metrics: dict[str, Any], max_fpr: float) -> Findings:
    rate, cap = metrics["false_positive_rate"], f"the cap of {percent(max_fpr)}"
    if rate is None:
        yield WEAK, "There are no benign test flows, so the cap is untested."
        return
    if metrics["intervals"]["false_positive_rate"][0] > max_fpr:
        yield FAIL, f"It alerts on {percent(rate)} of benign test flows, which breaks {cap}."
    elif rate > max_fpr:
        yield WEAK, f"It alerts on {percent(rate)} of benign test flows, over {cap} but within sampling error."
    for row in metrics["protocols"] if len(metrics["protocols"]) > 1 else []:
        if row["interval"][0] > max_fpr and row["rows"] >= FULL_FAMILY:
            yield (
                WEAK,
                f"It alerts on {percent(row['false_positive_rate'])} of benign {row['protocol']} flows, over {cap}.",
            )
    if metrics["benign_rows"] < benign_rows_needed(max_fpr):
        yield WEAK, f"There are too few benign test flows ({metrics['benign_rows']:,}) to check {cap}."
    if (noise := metrics["edited_benign_alert_rate"]) > HALF:
        yield WEAK, f"It alerts on {percent(noise)} of benign flows once they are edited, so drift will make it noisy."


def _on_recall(metrics: dict[str, Any], max_fpr: float) -> Findings:
    clean, worst = metrics["clean_recall"], metrics["worst_case_recall"]
    enough = metrics.get("attack_rows", 0) >= FULL_FAMILY
    if _no_better_than_chance(metrics, max_fpr):
        caught, part = (clean, "test") if enough else (metrics["validation"]["clean_recall"], "validation")
        yield FAIL, f"It catches {percent(caught)} of unedited {part} attacks, which cannot be told from chance."
        return
    if not enough:
        yield WEAK, f"There are too few attack test flows ({metrics.get('attack_rows', 0)}) to measure recall."
        return
    if worst < HALF * clean:
        yield FAIL, f"The attacker takes most of its recall, from {percent(clean)} to {percent(worst)}."
    if clean < HALF:
        yield WEAK, f"It catches only {percent(clean)} of unedited attacks."
    if "max_clean_drop" in metrics and (plain := metrics["before"].get("plain")):
        least = plain["clean_recall"] - metrics["max_clean_drop"]
        if metrics["intervals"]["clean_recall"][1] < least:
            yield WEAK, f"Hardening took clean recall from {percent(plain['clean_recall'])} to {percent(clean)}."
    weak = [row for row in metrics["families"] if row["rows"] >= FULL_FAMILY and row["worst_case_recall"] < HALF]
    if weak and len(metrics["families"]) > 1:
        yield WEAK, f"In the worst case it misses most flows of {_named([row['family'] for row in weak])}."
    low, high = metrics["intervals"]["worst_case_recall"]
    if metrics["attack_rows"] < FEWEST_ATTACKS or high - low > WIDEST_INTERVAL:
        yield (
            WEAK,
            (
                f"{metrics['attack_rows']:,} attack test flows are too few, or too alike, to say much: "
                f"the worst case lies between {percent(low)} and {percent(high)}."
            ),
        )


def _on_audit(metrics: dict[str, Any]) -> Findings:
    """A user's model may read columns that ours never does."""
    worst, free = metrics["worst_case_recall"], metrics["attackers"].get("free")
    if free and free["worst_case_recall"] < HALF * metrics["clean_recall"] <= worst:
        yield (
            FAIL,
            f"A sender that also sets its free columns takes its recall to {percent(free['worst_case_recall'])}.",
        )
    if (lost := metrics["leans_on"]["stale_together"]) > FLATTERING:
        yield (
            WEAK,
            f"{percent(lost)} of its alerts rest on columns that we cannot recompute, so its recall is flattered.",
        )


def _on_context(context: dict[str, Any] | None) -> Findings:
    if context and context["kept"] and context["out_of_order"] > OUT_OF_ORDER:
        yield (
            WEAK,
            (
                f"{context['out_of_order']:.0%} of the lines are far out of time order, as in a sample. "
                "If the input is not whole logs, the counts of flows flatter it."
            ),
        )


def _on_new_families(metrics: dict[str, Any]) -> Findings:
    if untrained := metrics.get("untrained_families"):
        yield WEAK, f"It was tested on {_named(untrained)}, which it never saw in training."
    unseen = metrics.get("unseen_families", [])
    missed = [row["family"] for row in unseen if row["clean_recall"] < HALF]
    if len(missed) > HALF * len(unseen):
        yield (
            WEAK,
            (
                f"It may miss new kinds of attack: {len(missed)} of {len(unseen)} families "
                "were mostly missed when left out of training."
            ),
        )


def verdict(metrics: dict[str, Any], max_fpr: float) -> dict[str, Any]:
    """result: the worst of the findings. reasons: a sentence for each, the failures first."""
    found = [*_on_recall(metrics, max_fpr), *_on_false_positives(metrics, max_fpr), *_on_new_families(metrics)]
    found += _on_audit(metrics) if "leans_on" in metrics else ()
    found += _on_context(metrics.get("context"))
    found.sort(key=lambda finding: finding[0] != FAIL)
    return {
        "result": found[0][0] if found else PASS,
        "reasons": [reason for _, reason in found]
        or [f"The cap holds, and each family of {FULL_FAMILY} flows or more is mostly caught under attack."],
        "no_better_than_chance": _no_better_than_chance(metrics, max_fpr),
    }
