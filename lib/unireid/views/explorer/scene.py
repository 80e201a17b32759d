"""What the explorer shows, without any widget, and the cache that makes it quick to open again."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from pyarrow import parquet
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel
from unireid.models.storage import load, model_digest
from unireid.utils.digests import digest, source_digest
from unireid.utils.files import FORMATS, atomic_write
from unireid.views.explorer.layouts import lay_out
from unireid.views.explorer.points import Points
from unireid.views.explorer.space import Space, vectors_of

VECTOR_CODE = source_digest("views/explorer/space.py", "models/model.py", "data/images.py", "metrics.py")
LAYOUT_CODE = source_digest("views/explorer/layouts.py", "views/spaces.py")


class Side(NamedTuple):
    space: Space
    places: np.ndarray
    faithfulness: float


class Scene(NamedTuple):
    points: Points
    sides: list[Side]

    def worst(self, side: int, count: int) -> pd.Series:
        return pd.Series(self.sides[side].space.ap).dropna().nsmallest(count)

    def most_changed(self, count: int) -> pd.Series:
        """The last side's AP less the first's."""
        change = pd.Series(self.sides[-1].space.ap - self.sides[0].space.ap).dropna()
        return change[change.abs().nlargest(count).index]

    def export(self, file: Path) -> None:
        """A row for each model and each point that it places."""
        tables = []
        for space, places, _ in {side.space.name: side for side in self.sides}.values():
            found = {"model": space.name, "x": places[:, 0], "y": places[:, 1], "ap": space.ap}
            table = self.points.table.assign(**found).rename_axis("point").reset_index()[space.shown]
            rows = space.vectors[space.task][space.shown].numpy()
            embeddings = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
            part = pa.Table.from_pandas(table, preserve_index=False)
            tables.append(part.append_column("embedding", embeddings.cast(pa.large_list(pa.float32()))))
        stamp = {"format": "points", "version": str(FORMATS["points"])}
        with atomic_write(file) as draft:
            parquet.write_table(pa.concat_tables(tables).replace_schema_metadata(stamp), draft)


class Atlas:
    """Saved models by name, and the benchmarks to look at them on. All in `cache` can be made again."""

    def __init__(
        self, models: Mapping[str, Path], catalog: Catalog, cache: Path, device: torch.device
    ) -> None:
        self.models, self.catalog, self.cache, self.device = models, catalog, cache, device
        self._model, self._points = lru_cache(4)(self._opened), lru_cache(2)(partial(Points, catalog=catalog))

    def scene(self, names: Sequence[str], benchmarks: Sequence[Benchmark], centred: bool = False) -> Scene:
        """Each later model's layout is aligned with the first one's."""
        points, sides = self._points(tuple(benchmarks)), list[Side]()
        recipe: list[Any] = [LAYOUT_CODE, centred]
        for name in names:
            model, identity = self._model(name)
            keys = [[VECTOR_CODE, identity, benchmark.fingerprint] for benchmark in benchmarks]
            parts = [
                self._kept(key, partial(vectors_of, model, benchmark))
                for key, benchmark in zip(keys, benchmarks, strict=True)
            ]
            vectors = parts[0] if len(parts) == 1 else {k: torch.cat([p[k] for p in parts]) for k in parts[0]}
            space, anchor = (
                Space(name, model, points, vectors),
                torch.tensor(sides[0].places) if sides else None,
            )
            recipe = [*recipe, keys]
            flat = self._kept(recipe, partial(lay_out, space, centred, anchor))
            sides.append(Side(space, flat["places"].numpy(), float(flat["faithfulness"])))
        return Scene(points, sides)

    def _opened(self, name: str) -> tuple[ReidModel, str]:
        return load(self.models[name], self.device), model_digest(self.models[name])

    def _kept(self, recipe: Any, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        file = self.cache / f"{digest(recipe)}.safetensors"
        try:
            return load_file(file)
        except (OSError, SafetensorError):  # not there yet, or damaged
            tensors = make()
        with atomic_write(file) as draft:
            save_file(tensors, draft)
        return tensors
