"""The one look of all figures, in Okabe and Ito's and Paul Tol's colours for colour-blind readers."""

import math
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, BLACK = DISTINCT = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000",
)  # fmt: skip
INDIGO, WINE, OLIVE, PURPLE, TEAL, SAND = MORE = (
    "#332288",
    "#882255",
    "#999933",
    "#AA4499",
    "#44AA99",
    "#DDCC77",
)
GREY = "#BBBBBB"
MARKERS = "osD^v"

STYLE: Any = {
    **sns.axes_style("ticks"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=DISTINCT),
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a caption's dollar signs are text
}
WIDTH = 11.0  # inches


def styled() -> Any:
    """A decorator or a context."""
    return mpl.rc_context(STYLE)


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """In the order in which the names first come."""
    return dict(zip(dict.fromkeys(names), cycle([*DISTINCT, *MORE]), strict=False))


def panels(count: int, columns: int = 4, height: float = 2.8, **options: Any) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(min(WIDTH, 1 + 4.5 * columns), 0.6 + height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


@styled()
def save_figure(figure: Figure, file: Path, source: str) -> None:
    stamp = figure.text(1, -0.02, source, ha="right", va="top", size=8, color="#555555", wrap=True)
    figure.savefig(file, format="png", dpi=100, bbox_inches="tight")
    stamp.remove()
