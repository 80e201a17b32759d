"""One model's embeddings of the points, and what they retrieve. No layout has a part in this."""

from dataclasses import dataclass
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unireid.data.benchmarks import Benchmark
from unireid.models.model import ReidModel
from unireid.search import embed_description, embed_pictures
from unireid.utils.errors import UserError
from unireid.views.explorer.points import Points

Query = int | str | bytes  # one of the points, a description, or the content of a picture file
TOP, LANDING = 10, 5


class Ranking(NamedTuple):
    found: np.ndarray  # points, the best first
    cosines: np.ndarray
    is_match: np.ndarray | None  # None if nobody knows who the query is
    first_match: int | None  # its rank in the whole gallery
    nearest: np.ndarray  # the points among which the query lands


@dataclass(frozen=True, eq=False)
class Space:
    name: str
    model: ReidModel
    points: Points
    vectors: dict[str, Tensor]  # as `vectors_of` gives them

    @property
    def ap(self) -> np.ndarray:
        return self.vectors["ap"].numpy()

    @property
    def task(self) -> str:
        """The space that is drawn: the one that pictures share with text, if there are captions to place."""
        return "t2i" if self.model.text and self.points.is_caption.any() else "i2i"

    @property
    def shown(self) -> np.ndarray:
        return ~self.points.is_caption | (self.task == "t2i")

    def rank(self, query: Query) -> Ranking:
        points = self.points
        if isinstance(query, int):
            task = "t2i" if points.is_caption[query] else "i2i"
            if task not in self.vectors:
                raise UserError("This model was trained without captions, so it cannot place one.")
            cosines = (self.vectors[task] @ self.vectors[task][query]).numpy()
            allowed, same = points.candidates(query), points.same_person(query)
            found, matches = _best(cosines, allowed, TOP), cosines[allowed & same]
            first = int((cosines[allowed & ~same] >= matches.max()).sum()) + 1 if len(matches) else None
            return Ranking(found, cosines[found], same[found], first, np.array([query]))
        if isinstance(query, str):
            task, vector = "t2i", torch.from_numpy(embed_description(self.model, query))
        else:
            task, vector = "i2i", torch.from_numpy(self.model.embed_images([BytesIO(query)]))
        cosines = (self.vectors[task] @ vector[0]).numpy()
        kin = points.is_caption if task == self.task == "t2i" else ~points.is_caption
        found = _best(cosines, points.in_gallery, TOP)
        return Ranking(found, cosines[found], None, None, _best(cosines, kin, LANDING))


def vectors_of(model: ReidModel, benchmark: Benchmark) -> dict[str, Tensor]:
    """A row for each point under each task that the model serves, and under `ap` each query's AP, or NaN."""
    gallery, query, task = benchmark.gallery, benchmark.query, benchmark.task
    paths = [*gallery["path"], *(query["path"] if task == "i2i" else ())]
    vectors, broken = embed_pictures(model, paths, f"embedding {benchmark.name}", delay=5)
    if broken:
        raise UserError(next(iter(broken.values())))
    if task == "t2i":  # Captions have no place in the photo space, and stand there as zeros.
        vectors = {
            name: torch.nn.functional.pad(rows, (0, 0, 0, len(query))) for name, rows in vectors.items()
        }
        if model.text:
            vectors["t2i"][len(gallery) :] = torch.from_numpy(model.embed_texts(query["caption"]))
    ap = torch.full([len(gallery) + len(query)], torch.nan)
    if task in vectors and benchmark.is_scorable:
        found, asked = vectors[task].split([len(gallery), len(query)])
        ap[len(gallery) :] = torch.from_numpy(benchmark.evaluate(asked, found).ap)
    return vectors | {"ap": ap}


def _best(cosines: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    rows = np.flatnonzero(allowed)
    return rows[torch.from_numpy(cosines[rows]).topk(min(count, len(rows))).indices.numpy()]
