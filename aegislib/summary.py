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


def stages(metrics: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each detector's figures, ending with the saved one's."""
    return metrics.get("before", {}) | {metrics.get("detector", "policy"): metrics}


def summary_text(metrics: dict[str, Any]) -> str:
    columns = stages(metrics)
    lines = [f"Against {metrics['threat']}:", " " * 32 + "".join(f"{name:>12}" for name in columns)]
    for key, text in FIGURES.items():
        lines.append(f"  {text:<30}" + "".join(f"{percent(stage[key]):>12}" for stage in columns.values()))
    if "worst_family" in metrics:
        weakest = metrics["worst_family"]
        lines.append(
            f"Weakest family: {weakest['family']!r}, at {percent(weakest['worst_case_recall'])} in the worst case."
        )
    rows = metrics["rows"]
    lines.append(
        f"Of {rows['read']:,} rows read, {rows['duplicates']:,} were duplicates, "
        f"{rows['unlabelled_or_ignored']:,} unlabelled or ignored, and {rows['repaired']:,} needed repair."
    )
    return "\n".join(lines)
