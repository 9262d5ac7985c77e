"""A policy's headline figures as text. It imports nothing heavy, so the command line can use it."""

from typing import Any

FIGURES = {
    "clean_recall": "clean recall",
    "worst_case_recall": "worst-case recall",
    "certified_recall": "certified recall",
    "false_positive_rate": "false-positive rate",
    "edited_benign_alert_rate": "alerts on edited benign flows",
}


def percent(rate: float | None) -> str:
    """Rounded, but never to 0% or 100% from a rate that is neither."""
    if rate is None:
        return "no rows"
    digits = next((d for d in range(1, 8) if 0 < round(100 * rate, d) < 100), 1)
    return f"{100 * rate:.{max(digits, 2 if 0 < rate < 0.02 else 1)}f}%"


def time_span(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def stages(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each detector's figures, ending with the saved one's."""
    return metrics.get("before", {}) | {metrics.get("detector", "policy"): metrics}


def headline_rows(metrics: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """For each detector, its headline figures by their names in words."""

    def rows(stage: dict[str, Any]) -> dict[str, float | None]:
        found = {FIGURES["clean_recall"]: stage["clean_recall"]}
        for name, attacker in stage.get("attackers", {}).items():
            found |= {f"{FIGURES[key]}, {name}": attacker[key] for key in ("worst_case_recall", "certified_recall")}
        return found | {FIGURES[key]: stage[key] for key in ("false_positive_rate", "edited_benign_alert_rate")}

    return {name: rows(stage) for name, stage in stages(metrics).items()}


def labels_text(labels: dict[str, dict[str, int]]) -> str:
    kinds = {"benign": "Taken as benign", "attack": "Taken as attacks", "unlabelled": "Left out"}
    return "\n".join(
        f"{text}: " + ", ".join(f"{name[:60]!r} ({count:,})" for name, count in labels[kind].items())
        for kind, text in kinds.items()
        if labels[kind]
    )


def slowdown_text(factor: int | None) -> str:
    return "still caught" if factor is None else "no need" if factor == 1 else f"{factor:,} times"


def context_lines(metrics: dict[str, Any]) -> list[str]:
    """What became of the counts of flow starts, or that there could be some."""
    if not (context := metrics.get("context")):
        hint = (
            "The flows have times and addresses. If they are whole logs, --context may catch scans and floods better."
        )
        return [hint] if metrics.get("context_possible") else []
    with_counts, without = (
        percent(context["validation"][name]["certified_recall"]) for name in ("with_counts", "without")
    )
    return [
        f"Counts of flow starts over {time_span(context['seconds'])} were {'kept' if context['kept'] else 'left out'}: "
        f"on validation flows, certified recall is {with_counts} with them and {without} without."
    ]


def summary_text(metrics: dict[str, Any]) -> str:
    verdict, columns, rows = metrics["verdict"], headline_rows(metrics), metrics["rows"]
    lines = [f"Verdict: {verdict['result'].upper()}", *(f"  - {reason}" for reason in verdict["reasons"]), ""]
    lines += [
        f"On {metrics.get('attack_rows', 0):,} attack and {metrics.get('benign_rows', 0):,} benign test flows, "
        f"against {metrics['threat']}:",
        " " * 32 + "".join(f"{name:>12}" for name in columns),
    ]
    for text in next(iter(columns.values())):
        lines.append(f"  {text:<30}" + "".join(f"{percent(column[text]):>12}" for column in columns.values()))
    if "worst_family" in metrics:
        weakest, distinct = metrics["worst_family"], metrics["distinct"]
        lines += [
            f"Counting each distinct row once, clean recall is {percent(distinct['clean_recall'])} "
            f"and the worst case {percent(distinct['worst_case_recall'])}.",
            f"Leaving out tiny families, the weakest is {weakest['family']!r}, "
            f"at {percent(weakest['worst_case_recall'])} in the worst case.",
        ]
    lines += context_lines(metrics)
    if metrics.get("false_alerts_a_day") is not None:
        lines.append(
            f"False alerts a day at these files' volume: {metrics['false_alerts_a_day']:,.0f}, "
            f"judging by {time_span(metrics['benign_seconds'])} of benign flows."
        )
    lines.append(
        f"Of {rows['read']:,} rows read, {rows['duplicates']:,} repeat another, "
        f"{rows['unlabelled_or_ignored']:,} were unlabelled or ignored, "
        f"and {rows['repaired']:,} lack a measurement{', so they always alert' if rows['repaired'] else ''}."
    )
    return "\n".join([*lines, labels_text(metrics["labels"])])
