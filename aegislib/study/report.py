"""A policy's metrics as tables, a figure and a self-contained page, for someone who has read neither paper."""

import io
import json
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure

from aegislib.defence.policy import Policy
from aegislib.files import PathLike, write_atomically
from aegislib.study.plots import STYLE, colour
from aegislib.summary import FIGURES, percent, stages


def summary_table(metrics: dict[str, Any]) -> pd.DataFrame:
    """The five headline figures, in percent, for each detector."""
    return 100 * pd.DataFrame(
        {name: {text: stage[key] for key, text in FIGURES.items()} for name, stage in stages(metrics).items()}
    )


def draw_recall_curves(figure: Figure, metrics: dict[str, Any], data: str = "the test rows") -> Figure:
    """Worst-case and certified recall against the size of the attacker's budget."""
    axes = figure.subplots()
    for name, stage in stages(metrics).items():
        curve = pd.DataFrame(stage["by_size"])
        sizes = [0, *curve["size"]]
        for key, line, text in (
            ("worst_case_recall", "-o", "worst case found"),
            ("certified_recall", ":x", "certified"),
        ):
            recall = [100 * value for value in (stage["clean_recall"], *curve[key])]
            axes.plot(sizes, recall, line, color=colour(name), markersize=4, label=f"{name}, {text}")
        low, high = stage["intervals"]["worst_case_recall"]
        axes.vlines(1, 100 * low, 100 * high, color=colour(name))
    axes.set(xlabel="attacker's budget (1 is the one tuned for; bars there are 95% intervals)", ylabel="recall (%)")
    axes.set(ylim=(0, 103), xticks=[0, 1, 3, 10], title=f"Recall that survives, on {data}")
    figure.legend(loc="outside right center")
    return figure


def report_page(metrics: dict[str, Any]) -> str:
    drawing = io.StringIO()
    with mpl.rc_context(STYLE):
        draw_recall_curves(Figure((8, 3.6)), metrics).savefig(
            drawing, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"percent": percent, "grouped": "{:,}".format}
    template = pages.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    curves = "<svg" + drawing.getvalue().partition("<svg")[2]
    return template.render(m=metrics, stages=stages(metrics), figures=FIGURES, curves=curves)


def save_with_report(policy: Policy, folder: PathLike) -> None:
    """The policy, metrics.json and report.html. Nothing in `folder` changes until all three are ready."""
    page, figures = report_page(policy.metrics), json.dumps(policy.metrics, indent=1) + "\n"
    policy.save(folder)
    write_atomically(Path(folder) / "metrics.json", figures)
    write_atomically(Path(folder) / "report.html", page)
