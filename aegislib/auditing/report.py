"""An audit as a page and as text. Both give sizes by family, and never an edited row."""

from pathlib import Path
from typing import Any

from aegislib.policy.report import page
from aegislib.policy.summary import labels_text, percent

LISTED_COLUMNS = 6


def _cheapest(family: dict[str, Any], found: dict[str, Any] | None) -> str:
    if found is None:
        return "none is needed, since no flow is caught"
    if found["cheapest"]:
        return found["cheapest"]
    return "only several together" if family["worst_case_recall"] < family["clean_recall"] / 2 else "none was found"


def _edits(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {row["family"]: row for row in metrics["cheapest_edits"]}


def audit_page(metrics: dict[str, Any]) -> str:
    return page(Path(__file__).with_name("report.html"), m=metrics, edits=_edits(metrics), cheapest=_cheapest)


def audit_text(metrics: dict[str, Any]) -> str:
    verdict, model, tuned, edits = metrics["verdict"], metrics["model"], metrics["tuned"], _edits(metrics)
    lines = [f"Verdict: {verdict['result'].upper()}", *(f"  - {reason}" for reason in verdict["reasons"]), ""]
    lines.append(f"The model ({model['kind']}) is judged as deployed: {model['decision']}.")
    if model["inputs_guessed"]:
        lines.append(f"It does not name its columns, so it was given these, in order: {', '.join(model['inputs'])}")
    lines.append(
        f"On {metrics['attack_rows']:,} attack and {metrics['benign_rows']:,} benign flows, clean recall is "
        f"{percent(metrics['clean_recall'])} and the false-positive rate {percent(metrics['false_positive_rate'])}."
    )
    lines += [f"Against {metrics['threat']}:", f"  {'attacker':<10}{'worst found':>14}{'proved':>14}"]
    for name, stage in metrics["attackers"].items():
        proved = percent(stage["certified_recall"]) if model["proofs"] else "no proof"
        lines.append(f"  {name:<10}{percent(stage['worst_case_recall']):>14}{proved:>14}")
    lines.append("The cheapest edit that gets half of a family's caught flows past it:")
    by_edit: dict[str, list[str]] = {}
    for row in metrics["families"][:20]:
        by_edit.setdefault(_cheapest(row, edits.get(row["family"])), []).append(repr(row["family"][:40]))
    lines += [f"  {words}: {', '.join(names)}" for words, names in by_edit.items()]
    if leans := [row["column"] for row in metrics["leans_on"]["inputs"]]:
        more = f" and {len(leans) - LISTED_COLUMNS} more" * (len(leans) > LISTED_COLUMNS)
        lines.append(
            f"It leans on columns that our edits leave as they were: {', '.join(leans[:LISTED_COLUMNS])}{more}."
        )
    if "not_run" in tuned:
        lines.append(f"`aegis tune` was not run on these flows: {tuned['not_run']}.")
    else:
        lines.append(
            f"`aegis tune` on the same flows has clean recall {percent(tuned['clean_recall'])}, and proves "
            f"{percent(tuned['certified_recall'])} at a false-positive rate of {percent(tuned['false_positive_rate'])}."
        )
    return "\n".join([*lines, labels_text(metrics["labels"])])
