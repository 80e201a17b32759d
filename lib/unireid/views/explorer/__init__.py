"""The explorer: two models' embedding spaces side by side. `Study.explore` opens it."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from unireid.data.benchmarks import Benchmark
from unireid.utils.files import require_own
from unireid.views.explorer.embeddings import EmbeddingCache, EmbeddingSpace, export, is_export
from unireid.views.explorer.layout import FAITHFULNESS
from unireid.views.spaces import COLOURED
from unireid.views.style import DISTINCT, GREY, panels, styled

STATIC_PEOPLE = 40  # Without a widget nobody can zoom in, and a whole gallery would take minutes.


class Explorer:
    """Displayed, it is the widget, if there is someone to use one."""

    def __init__(
        self, cache: EmbeddingCache, names: Sequence[str], benchmark: Benchmark, source: str, live: bool
    ) -> None:
        self._cache, self._names, self._benchmark, self._controls = cache, names, benchmark, None
        crosses = " Crosses are captions." * (benchmark.task == "t2i")
        self.caption = f"Test people of {benchmark.name}.{crosses} In JupyterLab, a widget stands here."
        if live:
            from unireid.views.explorer.widget import Controls  # Slow to import, and no use headless.

            self._controls = Controls(cache, names, benchmark, source)

    @property
    def selection(self) -> pd.DataFrame:
        """The points that are selected in the widget."""
        return self._spaces()[0].points.table.iloc[self._controls.selected if self._controls else []]

    def export(self, file: str | Path) -> None:
        """Write every point of the benchmark, for each model shown, as Parquet."""
        require_own(file := Path(file).expanduser(), is_export)
        export(self._spaces(), file)

    @styled()
    def figure(self) -> Figure:
        """What stands in for the widget: a sample of the people, with a few in colour."""
        query, gallery = self._benchmark.query, self._benchmark.gallery
        people = query["person"].drop_duplicates().sample(frac=1, random_state=0)[:STATIC_PEOPLE]
        query, gallery = (rows[rows["person"].isin(people)] for rows in (query, gallery))
        spaces = self._cache.spaces(self._names, [replace(self._benchmark, query=query, gallery=gallery)])
        figure, axes = panels(len(spaces), height=3.8)
        points = spaces[0].points
        colours = np.take([*DISTINCT[:COLOURED], GREY], points.person, mode="clip")
        sizes = np.where(points.person < COLOURED, 36, 8)
        for panel, space in zip(axes, spaces, strict=True):
            for rows, marker in ((~points.is_caption, "o"), (points.is_caption, "x")):
                x, y = space.xy[rows].T
                panel.scatter(x, y, s=sizes[rows], c=colours[rows], marker=marker, lw=1)
            panel.set(title=textwrap.fill(space.name, 55), xticks=[], yticks=[])
            panel.set_xlabel(FAITHFULNESS.format(space.faithfulness), size=7.5)
        figure.suptitle("The explorer's opening view: where the same few people lie for each model")
        return figure

    def _spaces(self) -> list[EmbeddingSpace]:
        return self._controls.spaces if self._controls else self._cache.spaces(self._names, [self._benchmark])

    def _ipython_display_(self) -> None:
        if self._controls:
            display(self._controls)
