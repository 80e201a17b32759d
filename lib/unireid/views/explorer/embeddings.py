"""What the explorer shows, without any widget: points, each model's embeddings of them, and rankings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from unireid.data.benchmarks import Benchmark
from unireid.data.images import read_image
from unireid.data.loader import read_ahead
from unireid.data.table import TEXT
from unireid.models.model import ReidModel, Task
from unireid.models.storage import model_digest
from unireid.search.index import embed_description
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write
from unireid.utils.points import unicode, write_points
from unireid.views.layout import LANDING, landing, lay_out

CODE = source_digest(
    "views/explorer/embeddings.py",
    "views/layout.py",
    "models/*.py",
    "utils/kernels.py",
    "data/images.py",
    "data/benchmarks.py",
    "metrics.py",
)
COLUMNS = ["data set", "modality", "role", "person", "camera", "file", "path", "caption"]
TOP = 10
Query = int | str | bytes  # one of the points, a description, or the content of an image file
Label = Callable[[Benchmark, pd.DataFrame], pd.DataFrame]  # blanks who is nobody, and adds any attributes


class Points:
    """Each benchmark's gallery, and then its queries. The columns of `table` after COLUMNS are attributes."""

    def __init__(self, benchmarks: Sequence[Benchmark], label: Label) -> None:
        parts = [_table(benchmark, label) for benchmark in benchmarks]
        self.benchmarks = benchmarks
        self.table = pd.concat(parts, ignore_index=True)
        self.is_caption = (self.table["modality"] == "caption").to_numpy()
        self.person = pd.factorize(self.table["person"])[0]  # -1 for a distractor, or with no labels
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
        if isinstance(query, str):
            task: Task = "t2i"
            vector = embed_description(self.models[task], query)
        else:
            task = "i2i"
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
        is_match = person == person[point]
        gallery = self.points.candidates(point)
        found = _best(cosines, gallery, TOP)
        if person[point] < 0:
            return Ranking(task, found, cosines[found], self.xy[point])
        matches = cosines[gallery[is_match[gallery]]]
        others = cosines[gallery[~is_match[gallery]]]
        first = 1 + int((others >= matches.max()).sum()) if len(matches) else None
        return Ranking(task, found, cosines[found], self.xy[point], is_match[found], first)


def image_vectors(model: ReidModel, paths: pd.Series) -> dict:
    images = read_ahead(partial(read_image, size=model.spec.image.size), paths, model.device)
    with tqdm(None, "embedding", len(paths), unit="image", mininterval=1, delay=5) as progress:
        return model.embed_pixels(images, model.tasks, progress.update)


@dataclass
class EmbeddingCache:
    """Embeds and lays out each thing once. All in `folder` can be made again."""

    models: Mapping[str, Mapping[Task, Any]]  # by name, the place of the model for each task
    benchmarks: Sequence[Benchmark]  # that the widget offers
    folder: Path
    load: Callable[[Any], ReidModel]
    label: Label
    exports: Path  # the folder that the widget's button writes to
    embed_images: Callable = image_vectors
    scratch: Any = None  # a temporary folder, which lasts as long as this does

    def __post_init__(self) -> None:
        self._load = lru_cache(4)(lambda model: (self.load(model), model_digest(model)))
        self._points = lru_cache(2)(partial(Points, label=self.label))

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
                self._cached([identity, each.fingerprint], embed, model, each, self.embed_images)
                for each in benchmarks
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


def embed(model: ReidModel, benchmark: Benchmark, embed_images: Callable) -> dict[str, Tensor]:
    """A row for each point under each task that the model serves, and under `ap` each query's AP, or NaN."""
    gallery = benchmark.gallery
    query = _own_queries(benchmark)
    task = benchmark.task
    vectors = embed_images(model, pd.concat([gallery, query] if task == "i2i" else [gallery])["path"])
    if task == "t2i":  # Captions have no place in the photo space, and stand there as zeros.
        vectors = {name: np.pad(rows, ((0, len(query)), (0, 0))) for name, rows in vectors.items()}
        if model.text:
            vectors["t2i"][len(gallery) :] = model.embed_texts(query["caption"])
    ap = np.full(len(gallery) + len(query), np.nan)
    if task in vectors and benchmark.is_scorable:
        queries = slice(-len(benchmark.query), None)
        ap[queries] = benchmark.evaluate(vectors[task][queries], vectors[task][: len(gallery)]).ap
    return {name: torch.from_numpy(rows).float() for name, rows in [*vectors.items(), ("ap", ap)]}


def centre(rows: Tensor, is_caption: np.ndarray) -> Tensor:
    """Images and captions each lose their mean."""
    rows = rows.clone()
    for part in (is_caption, ~is_caption):
        rows[part] = normalize(rows[part] - rows[part].mean(dim=0))
    return rows


def export(spaces: Sequence[EmbeddingSpace], file: Path) -> None:
    """A Parquet file with a row for each model and each point that it places."""

    def part(space: EmbeddingSpace) -> tuple:
        table = space.table
        return table.reset_index(names="point"), {"embedding": space.vectors[space.task].numpy()[table.index]}

    write_points(map(part, {space.name: space for space in spaces}.values()), file)


def _own_queries(benchmark: Benchmark) -> pd.DataFrame:
    """An image that is both a query and in the gallery is one point."""
    return benchmark.query[:0] if benchmark.query is benchmark.gallery else benchmark.query


def _table(benchmark: Benchmark, label: Label) -> pd.DataFrame:
    modality = "caption" if benchmark.task == "t2i" else "picture"  # as exported files have it
    gallery = benchmark.gallery.assign(role="gallery", modality="picture", caption="")
    query = _own_queries(benchmark).assign(role="query", modality=modality)
    given = pd.concat([gallery, query] if len(query) else [gallery], ignore_index=True)
    rows = label(benchmark, given)
    source = given["person"].str.replace("/.*", "", regex=True)  # the set that a person was borrowed from
    labels = {
        "data set": benchmark.name + ": " + source if source.nunique() > 1 else benchmark.name,
        "camera": rows["camera"].astype("string").astype(TEXT),
        "caption": rows["caption"].astype(TEXT).mask(rows["modality"] != "caption"),
        "file": rows["file"].map(unicode),
    }
    return rows.assign(**labels)[[*COLUMNS, *rows.columns.drop(given.columns)]]


def _best(cosines: np.ndarray, among: np.ndarray, count: int) -> np.ndarray:
    return among[torch.from_numpy(cosines[among]).topk(min(count, len(among))).indices.numpy()]
