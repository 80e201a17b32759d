"""Queries and a gallery under one of the two official protocols."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from unireid.data.table import fingerprint
from unireid.metrics import Scores, evaluate
from unireid.utils.digests import digest
from unireid.utils.errors import UserError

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
        return digest([self.task, fingerprint(self.query), fingerprint(self.gallery)])

    @cached_property
    def skipped(self) -> int:
        """Queries that no model could answer, known before any training."""
        return int(unanswerable(self.query, self.gallery).sum()) if self.task == "i2i" else 0

    @property
    def is_scorable(self) -> bool:
        return self.skipped < len(self.query)

    @property
    def labels(self) -> list[Any]:
        """What the metrics take after the embeddings, under this benchmark's protocol."""
        columns = ["identity", "viewpoint"] if self.task == "i2i" else ["identity"]
        return [side[column] for column in columns for side in (self.query, self.gallery)]

    def evaluate(self, query_rows: Any, gallery_rows: Any, rerank: bool = False) -> Scores:
        return evaluate(query_rows, gallery_rows, *self.labels, rerank=rerank)  # type: ignore[misc]

    def ignored(self, query: pd.DataFrame) -> np.ndarray:
        """The gallery pictures that `evaluate` leaves out of the ranking for this one row."""
        is_ignored = (self.gallery["identity"] == query["identity"].item()).to_numpy() & (self.task == "i2i")
        is_ignored[is_ignored] = self.gallery[is_ignored]["viewpoint"] == query["viewpoint"].item()
        return is_ignored

    def require_scorable(self) -> None:
        if self.query.empty or self.gallery.empty:
            needs = "query and gallery, or test pictures" if self.task == "i2i" else "captioned test pictures"
            raise UserError(f"{self.name} cannot be an {self.task} benchmark: it needs {needs}.")
        if not self.is_scorable:
            cure = "Add such pictures."
            if pd.concat([self.query["camera"], self.gallery["camera"]]).nunique() == 1:
                cure = "All are from one camera. To score them anyway, list them in a CSV without cameras."
            raise UserError(
                f"No query of {self.name} has a match in its gallery: a picture of the same person, from "
                f"another camera, that is no copy. {cure}"
            )


def photo_tables(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The query and the gallery. A picture of the split `test` is in both."""
    query, gallery = (table[table["split"].isin([split, "test"])] for split in ("query", "gallery"))
    return query, query if query.index.equals(gallery.index) else gallery


def unanswerable(query: pd.DataFrame, gallery: pd.DataFrame) -> np.ndarray:
    """For each photo query, whether its person is missing from all other cameras."""
    seen = gallery["viewpoint"].groupby(gallery["identity"]).agg(frozenset).to_dict()
    views = zip(query["identity"], query["viewpoint"], strict=True)
    return np.array([seen.get(identity, frozenset()) <= {view} for identity, view in views], dtype=bool)


def caption_queries(table: pd.DataFrame) -> pd.DataFrame:
    return (
        table.assign(caption=table["captions"]).explode("caption", ignore_index=True).dropna(subset="caption")
    )
