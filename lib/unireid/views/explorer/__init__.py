"""The explorer: two models' embedding spaces side by side. `unireid.explore` and `Study.explore` open it."""

from collections.abc import Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import pandas as pd
from IPython.display import Image, display
from matplotlib.figure import Figure

from unireid.data.benchmarks import Benchmark
from unireid.views.explorer.embeddings import EmbeddingCache, EmbeddingSpace, export
from unireid.views.spaces import umap

STATIC_PEOPLE = 40  # Without a widget nobody can zoom in, and a whole gallery would take minutes.


class Explorer:
    """Displayed, it is the widget, if there is someone to use one."""

    def __init__(
        self,
        cache: EmbeddingCache,
        names: Sequence[str],
        benchmark: Benchmark,
        source: str,
        live: bool,
        shows_figure: bool = False,
    ) -> None:
        self._cache = cache
        self._names = names
        self._benchmark = benchmark
        self._controls = None
        self._shows_figure = shows_figure  # where no widget can be used; a study shows and saves its own
        self.caption = (
            f"Test people of {benchmark.name}, a few in colour. In JupyterLab, a widget stands here."
        )
        if live:
            from unireid.views.explorer.widget import Controls  # Slow to import, and no use headless.

            self._controls = Controls(cache, names, benchmark, source)

    @property
    def selection(self) -> pd.DataFrame:
        """The points that are selected in the widget."""
        return self._spaces()[0].points.table.iloc[self._controls.selected if self._controls else []]

    def export(self, file: str | Path) -> None:
        """Write every point of the benchmark, for each model shown, as Parquet."""
        export(self._spaces(), Path(file).expanduser())

    def figure(self) -> Figure:
        """What stands in for the widget: a UMAP of a sample of the people."""
        shown = self._benchmark
        people = shown.query["person"].drop_duplicates().sample(frac=1, random_state=0)
        if len(people) > STATIC_PEOPLE:
            query, gallery = (
                rows[rows["person"].isin(people[:STATIC_PEOPLE])] for rows in (shown.query, shown.gallery)
            )
            shown = replace(shown, query=gallery if shown.query is shown.gallery else query, gallery=gallery)
        spaces = self._cache.spaces(self._names, [shown])
        tables = [space.table.assign(faithfulness=space.faithfulness) for space in spaces]
        return umap(pd.concat(tables, ignore_index=True).replace({"modality": {"picture": "image"}}))

    def _spaces(self) -> list[EmbeddingSpace]:
        return self._controls.spaces if self._controls else self._cache.spaces(self._names, [self._benchmark])

    def _ipython_display_(self) -> None:
        if self._controls:
            display(self._controls)
        elif self._shows_figure:
            png = BytesIO()
            self.figure().savefig(png)
            display(Image(png.getvalue()))
