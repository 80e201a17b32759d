"""What holds for every figure, whatever its theme: users' text stays text, and a saved one names its data."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import matplotlib as mpl
import noto_cjk_sans_jp_regular as cjk
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text
from PIL import Image

from unireid.utils.errors import printable

GREY = "#BBBBBB"
SIGNATURE = "unireid"
METADATA = {".png": {"Software": SIGNATURE}, ".pdf": {"Creator": SIGNATURE, "CreationDate": None}}
UNDRAWABLE = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"  # control codes, and bytes that are not Unicode
# For letters that the theme's font lacks. The second has Chinese, Japanese and Korean.
FALLBACK_FONTS = ["DejaVu Sans", "Noto Sans CJK JP"]
fontManager.addfont(str(cjk.FONT_PATH))


@contextmanager
def plain_text() -> Iterator[None]:
    """A context or a decorator, within which dollar signs are not mathematics, and any script has a font."""
    fonts = [*mpl.rcParams["font.family"], *FALLBACK_FONTS]
    with mpl.rc_context({"text.parse_math": False, "font.family": fonts}):
        yield


def save_figure(figure: Figure, file: Path, source: str) -> None:
    """As PNG or PDF, by the file's suffix, with `source` in its corner. Equal figures give equal bytes."""
    # matplotlib's own wrapping would read dollar signs as mathematics.
    lines = textwrap.fill(source, int(15 * figure.get_figwidth()))
    stamp = figure.text(1, -0.02, lines, ha="right", va="top", size=8, color="#555555", parse_math=False)
    for text in figure.findobj(Text):
        text.set_text(re.sub(UNDRAWABLE, lambda found: printable(found[0]), text.get_text()))
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *FALLBACK_FONTS])))
    _fix_layout(figure)
    figure.savefig(file, dpi=100, bbox_inches="tight", metadata=METADATA[file.suffix.lower()])
    stamp.remove()


def is_signed(file: Path) -> bool:
    """Whether unireid wrote this PNG."""
    with suppress(Image.DecompressionBombError), Image.open(file, formats=["PNG"]) as image:
        return image.info.get("Software") == SIGNATURE
    return False


def _fix_layout(figure: Figure) -> None:
    """Each saving would otherwise move the panels a little, and a legend would follow the page's edge."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine("none")
    for legend in figure.legends:
        anchor = legend.get_bbox_to_anchor().transformed(figure.transFigure.inverted())
        legend.set_bbox_to_anchor(anchor, figure.transFigure)
