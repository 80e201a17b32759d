"""Ranking scores under the official photo (I2I) and text (T2I) protocols: pure functions of arrays."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from unireid.reranking import Reranking, cosine_blocks
from unireid.utils.errors import UserError, require
from unireid.utils.precision import embedding

METRICS = ("rank1", "rank5", "rank10", "map", "minp")
STEPS = 10_000  # of a threshold, between the cosines 0 and 1
ITSELF = 1 - 1e-4  # the least cosine of two embeddings of one image, in half precision too
FEWEST_IN_A_CAMERA = 20
Rows = list[np.ndarray]  # for each query, some rows of the gallery
NO_ROWS = np.empty(0, int)


@dataclass(frozen=True)
class Scores:
    """Percentages over the queries that have a match. `ap` has one per query, NaN where skipped."""

    rank1: float
    rank5: float
    rank10: float
    map: float
    minp: float
    skipped: int
    ap: np.ndarray = field(repr=False, compare=False)

    @property
    def metrics(self) -> dict:
        return {name: getattr(self, name) for name in METRICS}


def evaluate(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    rerank: bool = False,
    *,
    per_camera: bool = False,
    chunk: int = 512,
) -> Scores:
    """Rank the gallery by cosine for each query, `chunk` queries at a time.

    With cameras, gallery items that share the query's person and camera are ignored (the I2I protocol).
    Where a camera is unknown, so is an item with the query's very embedding, which is the query itself.
    A query left without a match is skipped and counted. Ties go against the match.
    `rerank` ranks by k-reciprocal re-ranking instead, which also looks at the other queries.
    `per_camera` first has the embeddings of photos `standardised`.
    """
    if per_camera:
        query, gallery = standardised(query, gallery, query_cameras, gallery_cameras)
    labels = query_ids, gallery_ids, query_cameras, gallery_cameras
    by_query = []
    for similarity, matches, own in _compared(query, gallery, *labels, chunk=chunk, rerank=rerank):
        count_ranks = _ranks_on_device if similarity.is_cuda else _ranks_on_host
        for ranks in count_ranks(similarity, matches, own):
            precision = np.arange(1, len(ranks) + 1) / ranks
            by_query.append([ranks[0], precision.mean(), precision[-1]] if len(ranks) else [np.nan] * 3)

    first, ap, inp = np.transpose(by_query)
    scored = ~np.isnan(ap)
    if not scored.any():
        raise UserError(
            "No query has a match in the gallery: an image of its person from another camera or, where "
            "cameras are unknown, with another embedding than its own. So there is nothing to score."
        )
    means: Any = (100 * float(each[scored].mean()) for each in (first <= 1, first <= 5, first <= 10, ap, inp))
    return Scores(*means, skipped=int(sum(~scored)), ap=100 * ap)  # type: ignore[misc]


def standardised(query: Any, gallery: Any, query_cameras: Any, gallery_cameras: Any) -> tuple[Tensor, ...]:
    """Each dimension less its mean, and over its deviation, among the queries and gallery of one camera.

    That removes what a camera adds to all of its images, and needs no identities (Song, Park and Lee, 2025).
    """
    query, gallery = _comparable(query, gallery)
    sizes = len(query), len(gallery)
    lacking = "Standardising per camera needs the camera of every image."
    require(query_cameras is not None and gallery_cameras is not None, lacking)
    sides = _codes(query_cameras, gallery_cameras, sizes, "cameras")
    cameras = np.concatenate(sides)
    require(cameras.min() >= 0, lacking)
    names = [*_as_array(query_cameras), *_as_array(gallery_cameras)]
    rows = torch.cat([query, gallery])
    for camera in range(cameras.max() + 1):
        own = np.flatnonzero(cameras == camera)
        count = max(np.count_nonzero(side == camera) for side in sides)  # An image may be on both sides.
        require(
            count >= FEWEST_IN_A_CAMERA,
            f"Camera {names[own[0]]} has {count} images, too few to standardise by: its mean would be those "
            f"people's own. Give {FEWEST_IN_A_CAMERA} or more, or leave that camera out.",
        )
        deviation, mean = torch.std_mean(rows[own], dim=0)
        rows[own] = (rows[own] - mean) / (deviation + 1e-6)
    return rows.split(sizes)


def threshold(*arguments: Any) -> tuple[float, float]:
    """The lowest cosine that only 1% of the pairs of different people reach, in steps of 1e-4.

    Also gives the percentage of the right pairs that reach it. The arguments are those of `evaluate`.
    """
    right, wrong = np.zeros((2, 2 * STEPS + 2), int)
    for cosines, matches, own in _compared(*arguments):
        steps = cosines.clamp_(-1, 1).add_(1).mul_(STEPS).int().numpy(force=True)
        wrong += np.bincount(steps.ravel(), minlength=len(wrong))
        for row, found, same_person in zip(steps, matches, own, strict=True):
            np.add.at(right, row[found], 1)
            np.subtract.at(wrong, row[same_person], 1)
    step = int(np.argmax(wrong[::-1].cumsum()[::-1] <= wrong.sum() / 100))
    return (step - STEPS) / STEPS, 100 * float(right[step:].sum() / max(right.sum(), 1))


def _compared(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    chunk: int = 128,
    rerank: bool = False,
) -> Iterator[tuple[Tensor, Rows, Rows]]:
    """For each block of queries: its similarities, the rows that match each, and all rows of its person."""
    query, gallery = _comparable(query, gallery)
    sizes = len(query), len(gallery)
    has_junk = np.isin(_as_array(query_ids).astype(str), ["-1", "-1.0"]).any()
    query_ids, gallery_ids = _codes(query_ids, gallery_ids, sizes, "ids")
    require(min(query_ids) >= 0 and not has_junk, "Some queries have no id, or the id -1, which marks junk.")
    if query_cameras is None and gallery_cameras is None:
        query_cameras, gallery_cameras = (np.full(size, np.nan) for size in sizes)
    query_cameras, gallery_cameras = _codes(query_cameras, gallery_cameras, sizes, "cameras")
    rows_of = pd.Series(gallery_ids).groupby(gallery_ids).indices
    with embedding(gallery.device, "fp32"):
        reranked = Reranking(query, gallery) if rerank else None
        for start, cosines in cosine_blocks(query, gallery, chunk):
            own = [rows_of.get(person, NO_ROWS) for person in query_ids[start : start + chunk]]
            matches = []
            for place, rows in enumerate(own):
                camera = query_cameras[start + place]
                is_match = gallery_cameras[rows] != camera
                is_unknown = np.minimum(gallery_cameras[rows], camera) < 0
                if is_unknown.any():
                    is_another = cosines[place, rows].numpy(force=True) < ITSELF
                    is_match = np.where(is_unknown, is_another, is_match)
                matches.append(rows[is_match])
            yield reranked(cosines, start) if reranked else cosines, matches, own


def _ranks_on_host(block: Tensor, matches: Rows, own: Rows) -> Iterable[np.ndarray]:
    """On as many threads as the product had. numpy's sort lets the others run."""
    similarity = block.numpy(force=True)
    shares = np.array_split(range(len(block)), torch.get_num_threads())
    with ThreadPoolExecutor(len(shares)) as pool:
        return chain(
            *pool.map(lambda share: [_ranks(similarity[i], matches[i], own[i]) for i in share], shares)
        )


def _ranks(similarity: np.ndarray, found: np.ndarray, same_person: np.ndarray) -> np.ndarray:
    """A match's rank is a count of the items above it, so only those above the worst match are sorted."""
    best_first = np.sort(similarity[found])[::-1]
    similarity[same_person] = -np.inf
    is_above = similarity >= best_first.min(initial=np.inf)
    # Where most are above, picking them out costs more than sorting all.
    above = similarity if np.count_nonzero(is_above) > len(similarity) / 2 else similarity.compress(is_above)
    above.sort()
    return len(above) - above.searchsorted(best_first) + np.arange(len(found)) + 1


def _ranks_on_device(block: Tensor, matches: Rows, own: Rows) -> Iterable[np.ndarray]:
    """The same count for all rows at once, by a sort, which a GPU does fast. Only the ranks leave it."""

    def marked(columns: Rows) -> tuple:
        return np.arange(len(block)).repeat(list(map(len, columns))), np.concatenate(columns)

    places = [np.arange(len(each)) for each in matches]
    levels = block.new_full((len(block), max(map(len, matches)) + 1), -np.inf)
    levels[marked(places)] = block[marked(matches)]
    block[marked(own)] = -np.inf
    above = block.shape[1] - torch.searchsorted(block.sort().values, levels.sort(descending=True).values)
    return [counts[place] + place + 1 for counts, place in zip(above.numpy(force=True), places, strict=True)]


def _comparable(query: Any, gallery: Any) -> tuple[Tensor, Tensor]:
    gallery = _unit_rows(gallery, "gallery")
    query = _unit_rows(query, "query").to(gallery)
    if query.shape[1] != gallery.shape[1]:
        raise UserError(f"Queries have {query.shape[1]} dimensions and the gallery has {gallery.shape[1]}.")
    return query, gallery


def _as_array(labels: Any) -> np.ndarray:
    return np.asarray(labels.cpu() if torch.is_tensor(labels) else labels)


def _unit_rows(embeddings: Any, name: str) -> Tensor:
    if not torch.is_tensor(embeddings):
        embeddings = torch.from_numpy(np.require(embeddings, requirements=["C", "W"]))
    if embeddings.ndim != 2 or not embeddings.numel():
        raise UserError(
            f"The {name} embeddings must be a non-empty matrix, not of shape {(*embeddings.shape,)}."
        )
    rows = normalize(embeddings.detach().to(torch.promote_types(embeddings.dtype, torch.float32)))
    if broken := rows.sum(dim=1).isnan().sum():
        raise UserError(f"{broken} of the {name} embeddings are not finite (NaN or infinite).")
    return rows


def _codes(query: Any, gallery: Any, sizes: tuple, name: str) -> list[np.ndarray]:
    """Labels of any kind as integers that both sides share. A missing one is -1."""
    sides = [_as_array(query), _as_array(gallery)]
    if [side.shape for side in sides] != [(size,) for size in sizes]:
        raise UserError(f"Expected {name} for {sizes[0]} queries and {sizes[1]} gallery items, one each.")
    codes, _ = pd.factorize(np.concatenate(sides))
    return np.split(codes.astype(np.int32), sizes[:1])
