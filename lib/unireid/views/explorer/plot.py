"""An embedding space as a live scatter plot, and the colours of its points."""

from itertools import cycle
from pathlib import Path

import jscatter
import numpy as np
import pandas as pd
from jscatter.widget import JupyterScatter
from matplotlib.colors import to_hex

from unireid.data.simulation.people import COLOURS
from unireid.views.explorer.embeddings import EmbeddingSpace
from unireid.views.style import GREY

HEIGHT = 200
SCALE = (-0.05, 1.05)
AP = "query's AP"
BUTTONS = ["pan_zoom", "lasso", "reset", "download"]

# All of these show on white. The first are Okabe and Ito's, for colour-blind readers.
DISTINCT = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000"]
DISTINCT += map(to_hex, jscatter.glasbey_dark)
NAMED = {name: f"#{bytes(colour).hex()}" for name, colour in COLOURS.items()}
NAMED |= {"white": "#45C4C4", "gray": NAMED["grey"]}
AP_COLOURS = {
    "0 to 20": "#443983",
    "20 to 40": "#31688E",
    "40 to 60": "#21918C",
    "60 to 80": "#35B779",
    "80 to 100": "#90D743",
}
PALETTE = pd.Index([*DISTINCT, GREY, *AP_COLOURS.values(), *NAMED.values()]).unique()


class Plot(JupyterScatter):
    """jupyter-scatter's widget, with its lasso. It is given numbers only, never users' text."""

    _esm = f"{JupyterScatter._esm}\n{Path(__file__).with_suffix('.js').read_text()}"

    def __init__(self) -> None:
        # The widget has no usable defaults, so it takes those of a plot that has a point of each colour.
        rows = pd.DataFrame({"xy": np.linspace(0, 1, len(PALETTE)), "code": pd.Categorical(PALETTE, PALETTE)})
        scatter = jscatter.Scatter(
            "xy", "xy", rows, height=HEIGHT, axes=False, opacity=0.8, opacity_unselected=0.25
        )
        template = scatter.color(by="code", map=PALETTE.tolist()).size(by="xy").show(BUTTONS)
        names = [name for name in template.keys if name[0] != "_" and not template.traits()[name].read_only]
        super().__init__(None, **{name: getattr(template, name) for name in names})
        template.close()

    def draw(self, space: EmbeddingSpace, colours: pd.Series) -> None:
        xy = np.nan_to_num(np.interp(space.xy, SCALE, (-1, 1)), nan=1e4)  # No place is far out of sight.
        size = float(np.clip(160 / len(xy) ** 0.5, 2, 8))
        self.size = [size, 0.6 * size]
        self.points = np.column_stack([xy, PALETTE.get_indexer(colours), space.points.is_caption])

    def mark(self, selected: np.ndarray, cross: np.ndarray | None) -> None:
        self.selection = selected
        self.annotations = []
        if cross is not None:
            x, y = np.interp(cross, SCALE, (-1, 1)).tolist()
            self.annotations = [jscatter.VLine(x), jscatter.HLine(y)]


def colouring(space: EmbeddingSpace, by: str) -> tuple[pd.Series, dict[str, str]]:
    """Each point's colour, grey if it has no value, and a legend, which is empty if colours repeat."""
    if by == AP:
        values = pd.Series(np.minimum(space.ap // 20, 4)).map(dict(enumerate(AP_COLOURS)))
        legend = AP_COLOURS
    else:
        values = space.points.table[by]
        labels = sorted(values.dropna().unique(), key=lambda label: (len(label), label))  # 2 before 10
        colours = map(NAMED.__getitem__, labels) if set(labels) <= set(NAMED) else cycle(DISTINCT)
        legend = dict(zip(labels, colours, strict=False))
    if values.isna().any():
        legend = legend | {"(none)": GREY}
    return values.map(legend).fillna(GREY), legend if len(legend) <= len(DISTINCT) else {}
