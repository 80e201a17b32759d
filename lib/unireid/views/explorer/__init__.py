"""The explorer: two models' embedding spaces side by side. `Study.explore` opens it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from IPython.display import display
from matplotlib.figure import Figure

from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.views.explorer.scene import Atlas, Scene
from unireid.views.explorer.still import still

STILL_PEOPLE = 40  # Without a widget nobody can zoom in, and a whole gallery would take minutes.


class Explorer:
    """Displayed, it is the widget, if there is someone to use one."""

    def __init__(
        self,
        runs: pd.DataFrame,
        first: Sequence[str],
        data: Catalog,
        benchmark: Benchmark,
        cache: Path,
        device: torch.device,
        source: str,
        live: bool,
    ) -> None:
        """`runs` has the columns `arm, target, seed, tasks, stale` and `model`, which is a folder."""
        runs = runs.drop_duplicates(["arm", "target", "seed"])
        labels = runs["arm"].astype(str)
        if len(data.roles.t2i) > 1:
            labels += (", tuned on " + runs["target"].astype(str)).where(runs["target"] != "", "")
        if runs["seed"].nunique() > 1:
            labels += (", seed " + runs["seed"].astype(str)).fillna("")
        atlas = Atlas(dict(zip(labels, runs["model"], strict=True)), data, cache, device)
        names = opening_pair(runs.assign(label=labels), first, benchmark)
        crosses = " Crosses are captions." * (benchmark.task == "t2i")
        self.caption = (
            f"Test people of {benchmark.name} by colour.{crosses} In JupyterLab, a widget stands here."
        )
        self._atlas, self._names, self._benchmark = atlas, names, benchmark
        self._controls = None
        if live:
            from unireid.views.explorer.widget import Controls  # Slow to import, and no use headless.

            self._controls = Controls(atlas, names, benchmark, source)

    @property
    def selection(self) -> pd.DataFrame:
        """The points that are selected in the widget."""
        return self._scene().points.table.iloc[self._controls.selected if self._controls else []]

    def export(self, file: str | Path) -> None:
        """Write every point of the benchmark, for each model shown, as Parquet."""
        self._scene().export(Path(file).expanduser())

    def figure(self) -> Figure:
        return still(self._atlas.scene(self._names, [self._sample()]))

    def _scene(self) -> Scene:
        return self._controls.scene if self._controls else self._atlas.scene(self._names, [self._benchmark])

    def _sample(self) -> Benchmark:
        query, gallery = self._benchmark.query, self._benchmark.gallery
        people = query["person"].drop_duplicates().sample(frac=1, random_state=0)[:STILL_PEOPLE]
        query, gallery = (rows[rows["person"].isin(people)] for rows in (query, gallery))
        return replace(self._benchmark, query=query, gallery=gallery)

    def _ipython_display_(self) -> None:
        if self._controls:
            display(self._controls)


def opening_pair(runs: pd.DataFrame, wanted: Sequence[str], benchmark: Benchmark) -> list[str]:
    """Two different runs: the wanted arms first, and each as it was tuned for this benchmark."""
    places: Mapping[str, int] = {
        arm: place for place, arm in enumerate(dict.fromkeys([*wanted, *runs["arm"]]))
    }
    ordered = runs.assign(place=runs["arm"].map(places), other=runs["target"] != benchmark.name)
    ordered = ordered.sort_values(["place", "other"], kind="stable").drop_duplicates("arm")
    return ordered.drop_duplicates("model")["label"][:2].tolist()
