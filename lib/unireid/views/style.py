"""The one look of all figures, in Okabe and Ito's and Paul Tol's colours for colour-blind readers."""

import math
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib as mpl
import noto_cjk_sans_jp_regular as cjk
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from PIL import Image

from unireid.utils.errors import printable

BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, BLACK = DISTINCT = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000",
)  # fmt: skip
MORE = ("#332288", "#882255", "#999933", "#AA4499", "#44AA99", "#DDCC77")
GREY = "#BBBBBB"
MARKERS = "osD^v"

fontManager.addfont(str(cjk.FONT_PATH))
STYLE: Any = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], ".15"),
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=DISTINCT),
    "font.family": ["DejaVu Sans", "Noto Sans CJK JP"],  # The second has Chinese, Japanese and Korean.
    "font.size": 9,
    "legend.frameon": False,
    "lines.solid_capstyle": "round",
    "patch.edgecolor": "white",
    "patch.force_edgecolor": True,
    "text.parse_math": False,  # a caption's dollar signs are text
}
WIDTH = 11.0  # inches
SIGNATURE = "unireid"  # in the metadata of each picture that we write
UNDRAWABLE = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"  # control codes, and bytes that are not Unicode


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
    """As PNG, with `source` in its corner."""
    # matplotlib's own wrapping would read dollar signs as mathematics.
    lines = textwrap.fill(source, int(15 * figure.get_figwidth()))
    stamp = figure.text(1, -0.02, lines, ha="right", va="top", size=8, color="#555555")
    for text in figure.findobj(Text):
        text.set_text(re.sub(UNDRAWABLE, lambda found: printable(found[0]), text.get_text()))
    if figure.legends and (layout := figure.get_layout_engine()):
        layout.execute(figure)
        figure.set_layout_engine("none")
        for legend in figure.legends:  # It would otherwise follow the page's edge down, onto the stamp.
            legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)
    figure.savefig(file, format="png", dpi=100, bbox_inches="tight", metadata={"Software": SIGNATURE})
    stamp.remove()


def is_signed(file: Path) -> bool:
    """Whether unireid wrote this PNG or GIF."""
    with suppress(Image.DecompressionBombError), Image.open(file, formats=["PNG", "GIF"]) as picture:
        return picture.info.get("Software") == SIGNATURE or picture.info.get("comment") == SIGNATURE.encode()
    return False
