"""A policy's folder: the policy, its metrics, and a self-contained page for someone who has read neither paper."""

import json
from pathlib import Path
from typing import Any

import jinja2

from aegislib.files import PathLike
from aegislib.policy.policy import Policy
from aegislib.policy.policy_file import save_policy
from aegislib.policy.summary import context_lines, percent, slowdown_text, time_span


def page(template: Path, **values: Any) -> str:
    """From a template that extends `page.html`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    pages.filters |= {
        "percent": percent,
        "grouped": "{:,.0f}".format,
        "time_span": time_span,
        "slowdown": slowdown_text,
    }
    return pages.from_string(template.read_text(encoding="utf-8")).render(**values)


def report_page(policy: Policy) -> str:
    metrics = policy.metrics
    values = {"plain": metrics["before"].get("plain"), "threat": policy.threat, "context": context_lines(metrics)}
    return page(Path(__file__).with_name("report.html"), m=metrics, policy=policy.id, **values)


def metrics_json(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics, indent=1, allow_nan=False) + "\n"


def report_files(policy: Policy) -> dict[str, str]:
    """By name. A blue policy exported from the game has none."""
    if "detector" not in policy.metrics:
        return {}
    return {"metrics.json": metrics_json(policy.metrics), "report.html": report_page(policy)}


def save_with_report(policy: Policy, folder: PathLike) -> None:
    """The policy, metrics.json and report.html: all three, or none."""
    save_policy(policy, folder, report_files(policy))
