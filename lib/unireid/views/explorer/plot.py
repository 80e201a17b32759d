"""An embedding space as a live scatter plot, and the colours of its points."""

from itertools import cycle

import jscatter
import numpy as np
import pandas as pd
from jscatter.widget import JupyterScatter

from unireid.data.simulation.people import COLOURS
from unireid.views.explorer.embeddings import COLUMNS, EmbeddingSpace, Points
from unireid.views.style import GREY

DISTINCT = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
MORE = ("#332288", "#882255", "#999933", "#AA4499", "#44AA99", "#DDCC77")
HEIGHT, SCALE = 240, (-0.03, 1.03)
AP = "query's AP"
VIRIDIS = ["#443983", "#31688E", "#21918C", "#35B779", "#90D743"]
AP_COLOURS = {f"{20 * step} to {20 * step + 20}": colour for step, colour in enumerate(VIRIDIS)}
NAMED = {name: f"#{bytes(colour).hex()}" for name, colour in (COLOURS | {"gray": COLOURS["grey"]}).items()}
PALETTE = pd.Index([*DISTINCT, *MORE, GREY, *VIRIDIS, *NAMED.values()]).unique()
BUTTONS = ["pan_zoom", "lasso", "reset", "download"]


class Plot(JupyterScatter):
    """jupyter-scatter's widget, with its lasso. It is given numbers only, never users' text."""

    # As it comes, it drops new points that arrive while it draws. This has it wait, and draw the latest.
    _esm = f"""{JupyterScatter._esm}
    JupyterScatterView.prototype.pointsHandler = async function (points) {{
      while (this.scatterplot.get("isDrawing")) await new Promise(requestAnimationFrame);
      if (points !== this.points) return;
      await this.scatterplot.draw(points);
      this.scatterplot.select(this.selection ?? [], {{ preventEvent: true }});
    }};
    """

    def __init__(self) -> None:
        # The widget has no usable defaults, so it takes those of a plot that has a point of each colour.
        rows = pd.DataFrame(
            {"xy": np.linspace(0, 1, len(PALETTE)), "code": pd.Categorical(range(len(PALETTE)))}
        )
        scatter = jscatter.Scatter("xy", "xy", rows, height=HEIGHT, axes=False, opacity=0.8)
        template = scatter.color(by="code", map=PALETTE.tolist()).size(by="xy").show(BUTTONS)
        names = [name for name in template.keys if name[0] != "_" and not template.traits()[name].read_only]
        super().__init__(
            None, **{name: getattr(template, name) for name in names} | {"opacity_unselected": 0.25}
        )
        template.close()

    def draw(self, space: EmbeddingSpace, colours: pd.Series) -> None:
        xy = np.nan_to_num(np.interp(space.xy, SCALE, (-1, 1)), nan=1e4)  # No place is far out of sight.
        size = float(np.clip(160 / len(xy) ** 0.5, 2, 8))
        self.size = [size, 0.6 * size]
        self.points = np.column_stack([xy, PALETTE.get_indexer(colours), space.points.is_caption])

    def mark(self, selected: np.ndarray, cross: np.ndarray | None) -> None:
        self.selection, self.annotations = selected, []
        if cross is not None:
            x, y = np.interp(cross, SCALE, (-1, 1)).tolist()
            self.annotations = [jscatter.VLine(x), jscatter.HLine(y)]


def colour_choices(points: Points) -> list[str]:
    cameras = ["camera"] if points.table["camera"].notna().any() else []
    return ["person", *cameras, "modality", "data set", AP, *points.table.columns[len(COLUMNS) :]]


def colouring(space: EmbeddingSpace, by: str) -> tuple[pd.Series, dict[str, str]]:
    """Each point's colour, grey if it has no value, and a legend, which is empty if colours repeat."""
    if by == AP:
        values, legend = pd.Series(np.minimum(space.ap // 20, 4)).map(dict(enumerate(AP_COLOURS))), AP_COLOURS
    else:
        values = space.points.table[by]
        labels = sorted(values.dropna().unique())
        colours = map(NAMED.__getitem__, labels) if set(labels) <= set(NAMED) else cycle(DISTINCT + MORE)
        legend = dict(zip(labels, colours, strict=False))
    none = {"(none)": GREY} if values.isna().any() else {}
    return values.map(legend).fillna(GREY), legend | none if len(legend) <= len(DISTINCT + MORE) else {}
