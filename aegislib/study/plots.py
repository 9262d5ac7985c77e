"""One look for every figure, one colour for each method, and the files that figures and tables are saved as."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import pandas as pd
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aegislib.files import as_text, replacing, write_atomically
from aegislib.study.effects import bootstrap_interval

# Okabe and Ito's colour-blind-safe palette, extended from Paul Tol's.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#777777",
)
METHODS = {
    "aapo": ("AAPO", RED),
    "ashade": ("archived SHADE", "#882255"),
    "de": ("DE", BLUE),
    "jade": ("JADE", SKY),
    "shade": ("SHADE", GREEN),
    "lshade": ("L-SHADE", "#117733"),
    "pso": ("PSO", ORANGE),
    "ga": ("GA", PURPLE),
    "gwo": ("GWO", "#999933"),
    "hho": ("HHO", "#44AA99"),
    "cmaes": ("CMA-ES", "#332288"),
    "nsga2": ("NSGA-II", "#AA4499"),
    "brc": ("BRC-ASHADE-RF", RED),
    "rescored": ("BRC-ASHADE-RF, rescored", BLUE),
    "gradient": ("gradient", "#661100"),
    "random": ("random search", "#6699CC"),
    "clean-only": ("clean-only", "#AAAA66"),
    "none": ("no tuning", GREY),
    "madry": ("Madry training", "#000000"),
    "plain": ("plain", GREY),
    "tuned": ("tuned", RED),
    "hardened": ("hardened", BLUE),
}
STYLE: Any = {
    "figure.dpi": 80,
    "figure.figsize": (6.4, 3.8),
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "font.size": 9.5,
    "figure.labelsize": 9.5,
    "figure.titlesize": 10.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY]),
    "svg.hashsalt": "aegislib",
    "pdf.fonttype": 42,
}


def use_style() -> None:
    mpl.rcParams.update(STYLE)
    pd.set_option("display.max_rows", 120, "display.max_columns", 30, "display.width", 200, "display.max_colwidth", 110)


def label(method: str) -> str:
    return METHODS.get(method, (method,))[0]


def colour(method: str) -> str:
    return METHODS.get(method, (method, GREY))[1]


def mean_and_spread(table: pd.DataFrame, measure: str, rows: list[str]) -> pd.DataFrame:
    """Text such as "94.3 ± 1.2", the mean and standard deviation over seeds, for each `entrant` and `data`."""
    seeds = table.groupby(["entrant", "data"])[measure]
    text = seeds.mean().map("{:z.1f}".format).str.replace("-", "−") + seeds.std().map(" ± {:.1f}".format)
    return text.unstack().loc[rows, table["data"].unique()].rename(index=label).rename_axis(index=measure, columns=None)


def median_band(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """The median of `y` at each `x`, inside its interquartile band."""
    quartiles = table.groupby(x)[y].quantile([0.25, 0.5, 0.75]).unstack()
    (line,) = axes.plot(quartiles.index, quartiles[0.5], **style)
    axes.fill_between(quartiles.index, quartiles[0.25], quartiles[0.75], color=line.get_color(), alpha=0.2, lw=0)


def save_figure(figure: Figure, stem: Path) -> None:
    for suffix, metadata in ((".png", {"Software": None}), (".pdf", {"CreationDate": None})):
        with replacing(stem.with_suffix(suffix)) as scratch:
            figure.savefig(scratch, metadata=metadata)


def save_table(table: pd.DataFrame, stem: Path) -> None:
    flat = table if isinstance(table.index, pd.RangeIndex) else table.reset_index()
    flat = flat.set_axis([" ".join(map(str, c)).strip() if isinstance(c, tuple) else str(c) for c in flat], axis=1)
    latex = flat.style.hide().format(lambda v: f"{v:g}" if isinstance(v, float) else v, escape="latex", na_rep="")
    write_atomically(stem.with_suffix(".tex"), latex.format_index(escape="latex", axis=1).to_latex(hrules=True))
    safe = flat.apply(lambda column: column if column.dtype.kind in "iufb" else as_text(column))
    write_atomically(stem.with_suffix(".csv"), safe.to_csv(index=False, lineterminator="\n"))


def flow_chart(axes: Axes, boxes: dict[str, tuple[float, float, str]], arrows: list[tuple[str, str, str]]) -> None:
    """A schematic. boxes: name -> (x, y, text), in the unit square. arrows: (from, to, caption)."""
    frame = {"boxstyle": "round,pad=0.6", "facecolor": "#eef5fa", "edgecolor": BLUE}
    drawn = {name: axes.text(x, y, text, ha="center", va="center", bbox=frame) for name, (x, y, text) in boxes.items()}
    for start, end, caption in arrows:
        (x0, y0, _), (x1, y1, _) = boxes[start], boxes[end]
        ends = {"patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
        axes.annotate("", (x1, y1), (x0, y0), zorder=5, arrowprops={"arrowstyle": "-|>", "color": GREY, **ends})
        axes.annotate(
            caption,
            ((x0 + x1) / 2, (y0 + y1) / 2),
            (0, 0),
            textcoords="offset points",
            ha="center",
            va="center",
            color=GREY,
            fontsize=8.5,
            zorder=6,
            bbox={"facecolor": "white", "lw": 0, "pad": 1},
        )
    axes.set_axis_off()


def interval_bars(axes: Axes, samples: dict[str, Any], colours: dict[str, str] | None = None) -> None:
    """A row for each method: its seeds as dots, and their mean with a 95% bootstrap interval."""
    for place, (method, values) in enumerate(samples.items()):
        shade = (colours or {}).get(method) or colour(method)
        axes.plot(values, [place] * len(values), ".", color=shade, alpha=0.2)
        axes.plot(bootstrap_interval(values), [place, place], color=shade, lw=2.5)
        axes.plot(values.mean(), place, "o", color=shade, markeredgecolor="white")
    axes.set_yticks(range(len(samples)), map(label, samples))
    axes.set_ylim(len(samples) - 0.5, -0.5)
