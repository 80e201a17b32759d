"""Queries and a gallery under one of the two official protocols."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from unireid.utils.digests import digest
from unireid.utils.errors import UserError

if TYPE_CHECKING:
    from unireid.metrics import Scores

NO_CAMERAS = "no camera rule"
PROTOCOLS = {
    "i2i": "photo query, same-camera matches ignored if cameras are known",
    "t2i": "caption query, no camera rule",
}


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    task: Literal["i2i", "t2i"]
    split: Literal["test", "val"]
    query: pd.DataFrame  # for t2i a row per caption, in the column `caption`
    gallery: pd.DataFrame
    marks: tuple[str, ...]

    @cached_property
    def fingerprint(self) -> str:
        """Of all that a score depends on: the images' bytes and the labels, and no path."""
        rows = pd.concat([self.query, self.gallery])
        # Only which viewpoints are equal counts. Their numbers depend on rows that are not scored.
        scored = rows["viewpoint"].factorize()[0] if self.task == "i2i" else self.query["caption"]
        columns = [rows["content"], rows["identity"], rows["person"], scored]
        return digest([len(self.query), *(column.tolist() for column in columns)])

    @cached_property
    def skipped(self) -> int:
        """Queries that no model could answer, known before any training."""
        return int(unanswerable(self.query, self.gallery).sum()) if self.task == "i2i" else 0

    @property
    def is_scorable(self) -> bool:
        return self.skipped < len(self.query)

    @property
    def labels(self) -> list:
        """What the metrics take after the embeddings, under this benchmark's protocol."""
        ids = [self.query["identity"], self.gallery["identity"]]
        if self.task == "t2i":  # Captions have a viewpoint of their own, so every image of the person counts.
            return [*ids, np.zeros(len(self.query)), np.ones(len(self.gallery))]
        return [*ids, self.query["viewpoint"], self.gallery["viewpoint"]]

    def evaluate(
        self, query_rows: Any, gallery_rows: Any, rerank: bool = False, per_camera: bool = False
    ) -> "Scores":
        from unireid.metrics import evaluate, standardised  # They import torch, and an audit needs none.

        if per_camera:
            query_rows, gallery_rows = standardised(
                query_rows, gallery_rows, self.query["camera"], self.gallery["camera"]
            )
        return evaluate(query_rows, gallery_rows, *self.labels, rerank=rerank)  # type: ignore[misc]

    def ignored(self, query: pd.DataFrame) -> np.ndarray:
        """The gallery images that `evaluate` leaves out of the ranking for this one row."""
        same_person = self.gallery["identity"] == query["identity"].item()
        same_view = self.gallery["viewpoint"] == query["viewpoint"].item()
        return (same_person & same_view).to_numpy() & (self.task == "i2i")

    def require_scorable(self) -> None:
        if self.query.empty or self.gallery.empty:
            needs = "query and gallery, or test images" if self.task == "i2i" else "captioned test images"
            raise UserError(f"{self.name} cannot be an {self.task} benchmark: it needs {needs}.")
        if self.gallery["person"].nunique() < 2:
            raise UserError(
                f"{self.name} needs two or more test people, since one could not be mistaken for anyone."
            )
        if not self.is_scorable:
            raise UserError(
                f"No query of {self.name} has a match in its gallery: an image of the same person, from "
                "another camera, that is no copy. Add such images. To score those of a single camera, list "
                "them in a CSV without cameras."
            )


def benchmark_of(
    table: pd.DataFrame, name: str, task: Any, marks: Iterable[str] = (), split: Any = "test"
) -> Benchmark:
    """Of these rows. For validation, each is both a query and in the gallery."""
    query = gallery = table
    if task == "t2i":
        query = caption_queries(table)
    elif split == "test":
        query, gallery = photo_tables(table)
    if task == "i2i" and table["camera"].hasnans:
        marks = *marks, NO_CAMERAS
    return Benchmark(name, task, split, query, gallery, tuple(marks))


def photo_tables(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The query and the gallery. An image of the split `test` is in both."""
    query = table[table["split"].isin(["query", "test"])]
    gallery = table[table["split"].isin(["gallery", "test"])]
    return query, query if query.index.equals(gallery.index) else gallery


def unanswerable(query: pd.DataFrame, gallery: pd.DataFrame) -> np.ndarray:
    """For each photo query, whether its person is missing from all other cameras."""
    seen = gallery["viewpoint"].groupby(gallery["identity"]).agg(frozenset).to_dict()
    views = zip(query["identity"], query["viewpoint"], strict=True)
    return np.array([seen.get(identity, set()) <= {view} for identity, view in views], dtype=bool)


def caption_queries(table: pd.DataFrame) -> pd.DataFrame:
    exploded = table.assign(caption=table["captions"]).explode("caption", ignore_index=True)
    return exploded.dropna(subset="caption")
