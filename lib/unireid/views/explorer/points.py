"""The pictures and captions of some benchmarks, as one table of points."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark, viewpoints
from unireid.data.catalog import Catalog

COLUMNS = ["data set", "modality", "role", "person", "camera", "file", "path", "caption"]


class Points:
    """Each benchmark's gallery, and then its queries. Every other column of `table` is an attribute."""

    def __init__(self, benchmarks: Sequence[Benchmark], catalog: Catalog) -> None:
        parts = [_table(benchmark, catalog) for benchmark in benchmarks]
        self.benchmarks, self.table = benchmarks, pd.concat(parts, ignore_index=True)
        self.benchmark = np.arange(len(parts)).repeat([len(part) for part in parts])
        self.is_caption = (self.table["modality"] == "caption").to_numpy()
        self.in_gallery = (self.table["role"] == "gallery").to_numpy()
        self.person, self.camera = (pd.factorize(self.table[name])[0] for name in ("person", "camera"))
        self._view = pd.factorize(viewpoints(self.table))[0]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def attributes(self) -> list[str]:
        return [name for name in self.table if name not in COLUMNS]

    def same_person(self, point: int) -> np.ndarray:
        return (self.person == self.person[point]) & (self.person >= 0)

    def candidates(self, point: int) -> np.ndarray:
        """What this point is ranked against, under its own benchmark's protocol."""
        allowed = self.in_gallery & (self.benchmark == self.benchmark[point])
        if self.benchmarks[self.benchmark[point]].task == "i2i":
            allowed &= ~(self.same_person(point) & (self._view == self._view[point]))
        allowed[point] = False
        return allowed


def _table(benchmark: Benchmark, catalog: Catalog) -> pd.DataFrame:
    modality = "caption" if benchmark.task == "t2i" else "picture"
    gallery = benchmark.gallery.assign(role="gallery", modality="picture", caption=None)
    rows = pd.concat([gallery, benchmark.query.assign(role="query", modality=modality)], ignore_index=True)
    source = rows["person"].str.replace("/.*", "", regex=True)  # the set that a person was borrowed from
    labels = {
        "data set": benchmark.name + ": " + source if source.nunique() > 1 else benchmark.name,
        "person": rows["person"].mask(rows["identity"].isin(catalog.dataset(benchmark.name).distractors)),
        "camera": rows["camera"].astype("string").astype("str"),
        "caption": rows["caption"].astype("str"),
    }
    return rows.assign(**labels)[COLUMNS].join(attributes(catalog, benchmark.name, rows))
