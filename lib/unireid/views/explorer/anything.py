"""`unireid.explore`: the explorer on any images, with or without labels, and with no study."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from unireid.data.benchmarks import Benchmark, benchmark_of
from unireid.data.listings import listings_in, unlabelled_paths
from unireid.data.own import OwnSet
from unireid.data.public import recognise
from unireid.data.reading import IMAGE_SUFFIXES, Reading, Row, absolute, warn_of
from unireid.data.table import TESTED, has_captions
from unireid.models.model import ReidModel
from unireid.models.storage import load, locate, model_digest
from unireid.search import Index, open_index
from unireid.search.folders import digest_of
from unireid.utils.errors import UserError, printable, require
from unireid.views.display import is_attended
from unireid.views.explorer import Explorer
from unireid.views.explorer.embeddings import EmbeddingCache, image_vectors

UNLABELLED = "no labels"


def explore(
    data: str | Path,
    models: str | Path | Sequence[str | Path] = (),
    *,
    cache: str | Path | None = None,
    device: str = "auto",
    interactive: bool | None = None,
) -> Explorer:
    """One or two models' spaces of a folder, a CSV, a public set or an index.

    The default model is the index's, or else `siglip`. Embeddings outlast the explorer only in `cache`.
    """
    path = absolute(data)
    index = open_index(path, device=device) if _is_index(path) else None
    models = [models] if isinstance(models, str | Path) else list(models)
    models = models or [index.model_place if index else "siglip"]
    require(len(models) <= 2, f"The explorer shows one model or two, not {len(models)}.")
    places = {printable(str(model)): locate(model) for model in models}
    reading = _read(index.folder if index else path)
    table = reading.table
    if index:
        table = table[table["path"].isin([str(index.folder / file) for file in index.files])]
        if unlisted := len(index.files) - len(table):
            warnings.warn(
                f"Indexed images that are gone or unlisted, and left out: {unlisted:,}.", stacklevel=2
            )
    benchmarks = _benchmarks(table, printable(path.name))

    def opened(place: str | Path) -> ReidModel:
        if index and model_digest(locate(place)) == model_digest(index.model_place):
            return index.model
        return load(place, device)

    def label(_: Benchmark, rows: pd.DataFrame) -> pd.DataFrame:
        is_nobody = rows["identity"].isin(reading.distractors) | (reading.layout["name"] == UNLABELLED)
        return rows.assign(person=rows["identity"].mask(is_nobody))

    scratch = TemporaryDirectory()
    embeddings = EmbeddingCache(
        {name: {"i2i": place, "t2i": place} for name, place in places.items()},
        benchmarks,
        Path(cache or scratch.name).expanduser(),
        opened,
        label=label,
        embed_images=partial(_reusing, index),
        exports=Path.cwd(),
        scratch=scratch,
    )
    is_live = is_attended() if interactive is None else interactive
    source = printable(f"{path}. A match is not an identification.")
    return Explorer(embeddings, list(places), benchmarks[0], source, is_live, shows_figure=True)


def _is_index(path: Path) -> bool:
    return (path / "index.json").is_file() and any(path.glob("vectors-*.safetensors"))


def _read(path: Path) -> Reading:
    """With labels, if it has any. Labels that are faulty are refused, and not passed over."""
    require(path.suffix.lower() not in IMAGE_SUFFIXES, f"{path} is one image. Give the folder that holds it.")
    try:
        reading = OwnSet(path=path, val=0, test=1).read(path.stem or "data").checked()
    except UserError:
        if not path.exists() or recognise(path) or (path.is_dir() and listings_in(path)):
            raise
        reading = Reading(path if path.is_dir() else path.parent)
        files = list(reading.images_in(path)) if path.is_dir() else unlabelled_paths(path)
        if files is None:
            raise
        require(files, f"{path} holds no images.")
        rows = [
            Row(str(reading.root / file), str(row), None, "gallery", person="")
            for row, file in enumerate(files)
        ]
        reading.fill(rows, name=UNLABELLED)
    warn_of(reading.left_out)
    table = reading.inspect("data").table
    is_broken = table["content"] == 0
    require(not is_broken.all(), f"No image in {path} can be read as the crop of one person.")
    if is_broken.any():
        example = table["file"][is_broken].iloc[0]
        warnings.warn(f"Images that cannot be read: {is_broken.sum():,}, such as {example}.", stacklevel=3)
    reading.table = table[~is_broken]
    return reading


def _benchmarks(table: pd.DataFrame, name: str) -> list[Benchmark]:
    """The test images under their protocols, and then any others, which are each ranked against the rest."""
    is_tested = table["split"].isin(TESTED)
    found = []
    for title, rows in (name, table[is_tested]), (f"{name}, not for testing", table[~is_tested]):
        if len(rows):
            rows = rows if title == name else rows.assign(split="test")
            tasks = ["t2i", "i2i"] if has_captions(rows) else ["i2i"]
            found += [benchmark_of(rows, title, task) for task in tasks]
    require(found, f"{name} holds no images.")
    # A set of queries alone has nothing to search in but itself.
    return [each if len(each.gallery) else replace(each, gallery=each.query) for each in found]


def _reusing(index: Index | None, model: ReidModel, paths: pd.Series) -> dict:
    """An index's vectors, for the files that are still as they were."""
    if not index or model is not index.model:
        return image_vectors(model, paths)
    rows = {digest: row for row, digest in enumerate(index.digests)}
    found = np.array([rows.get(digest_of(Path(path)), -1) for path in paths])
    fresh = image_vectors(model, paths[found < 0])
    vectors = {task: stored[found] for task, stored in index.vectors.items()}
    for task in vectors:
        vectors[task][found < 0] = fresh[task]
    return vectors
