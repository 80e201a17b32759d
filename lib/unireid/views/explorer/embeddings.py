"""What the explorer shows, without any widget: points, each model's embeddings of them, and rankings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BytesIO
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
from torch.nn.functional import normalize
from tqdm import tqdm

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.data.images import read_image
from unireid.models.model import ReidModel, Task
from unireid.models.storage import model_digest
from unireid.search import embed_description
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import FORMATS, atomic_write
from unireid.views.layout import LANDING, landing, lay_out

CODE = source_digest(
    "views/explorer/embeddings.py",
    "views/layout.py",
    "models/*.py",
    "data/images.py",
    "data/benchmarks.py",
    "metrics.py",
)
COLUMNS = ["data set", "modality", "role", "person", "camera", "file", "path", "caption"]
TOP = 10
Query = int | str | bytes  # one of the points, a description, or the content of an image file


class Points:
    """Each benchmark's gallery, and then its queries. The columns of `table` after COLUMNS are attributes."""

    def __init__(self, benchmarks: Sequence[Benchmark], catalog: Catalog) -> None:
        parts = [_table(benchmark, catalog) for benchmark in benchmarks]
        self.benchmarks = benchmarks
        self.table = pd.concat(parts, ignore_index=True)
        self.is_caption = (self.table["modality"] == "caption").to_numpy()
        self.person = pd.factorize(self.table["person"])[0]  # -1 for a distractor
        self._starts = np.cumsum([0, *map(len, parts)])

    def candidates(self, point: int) -> np.ndarray:
        """The points that this one is ranked against, under its own benchmark's protocol."""
        number = int(np.searchsorted(self._starts, point, side="right")) - 1
        benchmark = self.benchmarks[number]
        start = self._starts[number]
        row = point - start
        size = len(benchmark.gallery)
        query = benchmark.gallery.iloc[[row]] if row < size else benchmark.query.iloc[[row - size]]
        gallery = start + np.flatnonzero(~benchmark.ignored(query))
        return gallery[gallery != point]


class Ranking(NamedTuple):
    task: Task
    found: np.ndarray  # points, the best first
    cosines: np.ndarray
    xy: np.ndarray  # where the query lands
    is_match: np.ndarray | None = None  # None if nobody knows who the query is
    first_match: int | None = None  # its rank in the whole gallery


@dataclass(frozen=True, eq=False)
class EmbeddingSpace:
    """One arm's embeddings of the points. Rankings use the full vectors, and never the layout."""

    name: str
    points: Points
    models: dict[Task, ReidModel]  # They differ only in a composed arm.
    vectors: dict[Task, Tensor]
    ap: np.ndarray  # NaN but for queries
    task: Task  # whose vectors are laid out
    xy: np.ndarray  # NaN for a caption, if the model has no text tower
    faithfulness: float

    @property
    def table(self) -> pd.DataFrame:
        """The points that this model places."""
        x, y = self.xy.T
        return self.points.table.assign(model=self.name, x=x, y=y, ap=self.ap).dropna(subset="x")

    def rank(self, query: Query) -> Ranking:
        if isinstance(query, int):
            return self._rank_point(query)
        task: Task = "t2i" if isinstance(query, str) else "i2i"
        if isinstance(query, str):
            vector = embed_description(self.models[task], query)
        else:
            vector = self.models[task].embed_images([BytesIO(query)])
        cosines = (self.vectors[task] @ torch.from_numpy(vector[0])).numpy()
        found = _best(cosines, np.flatnonzero(self.points.table["role"] == "gallery"), TOP)
        lands_among_captions = task == self.task == "t2i"
        alike = np.flatnonzero(self.points.is_caption == lands_among_captions)
        return Ranking(task, found, cosines[found], landing(self.xy, _best(cosines, alike, LANDING)))

    def _rank_point(self, point: int) -> Ranking:
        task: Task = "t2i" if self.points.is_caption[point] else "i2i"
        if task not in self.vectors:
            raise UserError("This model was trained without captions, so it cannot place one.")
        cosines = (self.vectors[task] @ self.vectors[task][point]).numpy()
        person = self.points.person
        is_match = (person == person[point]) & (person >= 0)
        gallery = self.points.candidates(point)
        first = None
        if is_match[gallery].any():
            best = cosines[gallery[is_match[gallery]]].max()
            first = 1 + int((cosines[gallery[~is_match[gallery]]] >= best).sum())
        found = _best(cosines, gallery, TOP)
        return Ranking(task, found, cosines[found], self.xy[point], is_match[found], first)


class EmbeddingCache:
    """Embeds and lays out each thing once. All in `folder` can be made again."""

    def __init__(
        self,
        models: Mapping[str, Mapping[Task, Path]],
        catalog: Catalog,
        folder: Path,
        load: Callable[[Path], ReidModel],
    ) -> None:
        """`models` gives, by name, the folder of the saved model for each task, and `load` opens one."""
        self.models = models
        self.catalog = catalog
        self.folder = folder
        self._load = lru_cache(4)(lambda model: (load(model), model_digest(model)))
        self._points = lru_cache(2)(partial(Points, catalog=catalog))

    def spaces(
        self, names: Sequence[str], benchmarks: Sequence[Benchmark], centred: bool = False
    ) -> list[EmbeddingSpace]:
        """Each later layout is aligned with the first."""
        points = self._points(tuple(benchmarks))
        key: list[Any] = [centred, *(benchmark.fingerprint for benchmark in benchmarks)]
        spaces: list[EmbeddingSpace] = []
        for name in names:
            models, vectors, ap = self._embedded(self.models[name], benchmarks)
            # Captions lie only in the space that text queries use.
            task: Task = "t2i" if "t2i" in vectors and points.is_caption.any() else "i2i"
            shown = ~points.is_caption | (task == "t2i")
            rows = vectors[task][shown]
            if centred:
                rows = centre(rows, points.is_caption[shown])
            xy = np.full((len(shown), 2), np.nan)
            anchor = spaces[0].xy if spaces else xy
            key += [task, self._load(self.models[name][task])[1]]
            layout = self._cached(key, lay_out, rows, anchor[shown])
            xy[shown] = layout["xy"].numpy()
            spaces.append(
                EmbeddingSpace(name, points, models, vectors, ap, task, xy, layout["faithfulness"].item())
            )
        return spaces

    def _embedded(self, folders: Mapping[Task, Path], benchmarks: Sequence[Benchmark]) -> tuple[Any, ...]:
        """The models and the vectors by task, and the APs. Each comes from the model that serves its task."""
        models, vectors, parts = {}, {}, {}
        for task, folder in folders.items():
            model, identity = self._load(folder)
            models[task] = model
            parts[task] = [
                self._cached([identity, each.fingerprint], embed, model, each) for each in benchmarks
            ]
            if task in model.tasks:
                vectors[task] = torch.cat([part[task] for part in parts[task]])
        aps = [parts[each.task][number]["ap"] for number, each in enumerate(benchmarks)]
        return models, vectors, np.concatenate(aps)

    def _cached(self, key: Any, compute: Callable[..., Any], *arguments: Any) -> dict[str, Tensor]:
        file = self.folder / f"{digest([CODE, key])}.safetensors"
        try:
            return load_file(file)
        except (OSError, SafetensorError):  # not there yet, or damaged
            tensors = compute(*arguments)
        with atomic_write(file) as draft:
            save_file(tensors, draft)
        return tensors


def embed(model: ReidModel, benchmark: Benchmark) -> dict[str, Tensor]:
    """A row for each point under each task that the model serves, and under `ap` each query's AP, or NaN."""
    gallery, query, task = benchmark.gallery, benchmark.query, benchmark.task
    paths = pd.concat([gallery, query] if task == "i2i" else [gallery])["path"]
    progress = tqdm(paths, f"embedding {benchmark.name}", unit="image", mininterval=1, delay=5)
    vectors = model.embed_pixels((read_image(path, model.spec.image.size) for path in progress), model.tasks)
    if task == "t2i":  # Captions have no place in the photo space, and stand there as zeros.
        vectors = {name: np.pad(rows, ((0, len(query)), (0, 0))) for name, rows in vectors.items()}
        if model.text:
            vectors["t2i"][len(gallery) :] = model.embed_texts(query["caption"])
    ap = np.full(len(gallery) + len(query), np.nan)
    if task in vectors and benchmark.is_scorable:
        gallery_rows, query_rows = np.split(vectors[task], [len(gallery)])
        ap[len(gallery) :] = benchmark.evaluate(query_rows, gallery_rows).ap
    return {name: torch.from_numpy(rows).float() for name, rows in [*vectors.items(), ("ap", ap)]}


def centre(rows: Tensor, is_caption: np.ndarray) -> Tensor:
    """Images and captions each lose their mean."""
    rows = rows.clone()
    for part in (is_caption, ~is_caption):
        rows[part] = normalize(rows[part] - rows[part].mean(dim=0))
    return rows


def export(spaces: Sequence[EmbeddingSpace], file: Path) -> None:
    """A Parquet file with a row for each model and each point that it places."""
    tables = []
    for space in {space.name: space for space in spaces}.values():
        table = space.table
        rows = space.vectors[space.task].numpy()[table.index]
        embeddings = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
        table = table.assign(path=table["path"].map(unicode)).reset_index(names="point")
        part = pa.Table.from_pandas(table, preserve_index=False)
        tables.append(part.append_column("embedding", embeddings.cast(pa.large_list(pa.float32()))))
    stamp = {"format": "points", "version": str(FORMATS["points"])}
    with atomic_write(file, is_export) as draft, draft.open("wb") as opened:
        parquet.write_table(pa.concat_tables(tables).replace_schema_metadata(stamp), opened)


def is_export(file: Path) -> bool:
    with file.open("rb") as opened:  # pyarrow refuses a name that is not Unicode.
        return (parquet.read_schema(opened).metadata or {}).get(b"format") == b"points"


def unicode(text: str) -> str:
    """A path may hold bytes that are not Unicode, which neither Parquet nor a browser takes."""
    return text.encode(errors="backslashreplace").decode()


def _table(benchmark: Benchmark, catalog: Catalog) -> pd.DataFrame:
    modality = "caption" if benchmark.task == "t2i" else "picture"  # as exported files have it
    gallery = benchmark.gallery.assign(role="gallery", modality="picture", caption=None)
    rows = pd.concat([gallery, benchmark.query.assign(role="query", modality=modality)], ignore_index=True)
    source = rows["person"].str.replace("/.*", "", regex=True)  # the set that a person was borrowed from
    labels = {
        "data set": benchmark.name + ": " + source if source.nunique() > 1 else benchmark.name,
        "person": rows["person"].mask(rows["identity"].isin(catalog.dataset(benchmark.name).distractors)),
        "camera": rows["camera"].astype("string").astype("str"),
        "caption": rows["caption"].astype("str"),
        "file": rows["file"].map(unicode),
    }
    return rows.assign(**labels)[COLUMNS].join(attributes(catalog, benchmark.name, rows))


def _best(cosines: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    return among[torch.from_numpy(cosines[among]).topk(min(count, len(among))).indices.numpy()]
