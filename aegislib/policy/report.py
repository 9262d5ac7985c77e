"""A policy's folder: the policy, its metrics, and a self-contained page for someone who has read neither paper."""

import json
from pathlib import Path
from typing import Any

import jinja2

from aegislib.files import PathLike, write_atomically
from aegislib.policy.policy import Policy
from aegislib.policy.summary import percent, time_span


def report_page(policy: Policy) -> str:
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"percent": percent, "grouped": "{:,.0f}".format, "time_span": time_span}
    template = pages.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(m=policy.metrics, plain=policy.metrics["before"].get("plain"), threat=policy.threat)


def metrics_json(metrics: dict[str, Any]) -> str:
    return json.dumps(metrics, indent=1, allow_nan=False) + "\n"


def save_with_report(policy: Policy, folder: PathLike) -> None:
    """The policy, metrics.json and report.html. Nothing in `folder` changes until all three are ready."""
    page, figures = report_page(policy), metrics_json(policy.metrics)
    policy.save(folder)
    write_atomically(Path(folder) / "metrics.json", figures)
    write_atomically(Path(folder) / "report.html", page)
