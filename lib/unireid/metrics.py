"""Ranking scores under the official photo (I2I) and text (T2I) protocols."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from unireid.reranking import Reranking
from unireid.utils.devices import full_precision
from unireid.utils.errors import UserError

METRICS = ("rank1", "rank5", "rank10", "map", "minp")
STEPS = 10_000  # of a threshold, between the cosines 0 and 1
Rows = list[np.ndarray]  # for each query, some rows of the gallery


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


def evaluate(
    query: Any,
    gallery: Any,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
    rerank: bool = False,
    *,
    chunk: int = 512,
) -> Scores:
    """Rank the gallery by cosine for each query, `chunk` queries at a time.

    With cameras, gallery items that share the query's person and camera are ignored (the I2I protocol).
    A query left without a match is skipped and counted. Ties go against the match.
    `rerank` ranks by k-reciprocal re-ranking instead, which also looks at the other queries.
    """
    query, gallery = _unit_rows(query, "query"), _unit_rows(gallery, "gallery")
    matches, own = _matches(query, gallery, query_ids, gallery_ids, query_cameras, gallery_cameras)
    first, ap, inp = np.full((3, len(query)), np.nan)
    count_ranks = _ranks_on_device if gallery.is_cuda else _ranks_on_host
    with full_precision(gallery.device):
        reranked = Reranking(query, gallery) if rerank else None
        for part, similarity in _cosines(query, gallery, chunk):
            similarity = reranked(similarity, part.start) if reranked else similarity
            for i, ranks in enumerate(count_ranks(similarity, matches[part], own[part]), part.start):
                if len(ranks):
                    precision = np.arange(1, len(ranks) + 1) / ranks
                    first[i], ap[i], inp[i] = ranks[0], precision.mean(), precision[-1]

    scored = ~np.isnan(ap)
    if not scored.any():
        rule = "" if query_cameras is None else " from another camera"
        raise UserError(f"No query has a match{rule} in the gallery, so there is nothing to score.")
    rank1, rank5, rank10, mean_ap, mean_inp = (
        100 * float(values[scored].mean()) for values in (first <= 1, first <= 5, first <= 10, ap, inp)
    )
    return Scores(rank1, rank5, rank10, mean_ap, mean_inp, int((~scored).sum()), 100 * ap)


def threshold(query: Any, gallery: Any, *labels: Any, false_matches: float = 1.0) -> tuple[float, float]:
    """The lowest cosine that only so many percent of the pairs of different people reach, in steps of 1e-4.

    Also gives the percentage of the right pairs that reach it. `labels` are those that `evaluate` takes.
    """
    query, gallery = _unit_rows(query, "query"), _unit_rows(gallery, "gallery")
    matches, own = _matches(query, gallery, *labels)
    right, wrong = np.zeros((2, 2 * STEPS + 2), np.int64)
    with full_precision(gallery.device):
        for part, cosines in _cosines(query, gallery, 128):
            steps = cosines.clamp_(-1, 1).add_(1).mul_(STEPS).int().cpu().numpy()
            wrong += np.bincount(steps.ravel(), minlength=len(wrong))
            for row, found, same_person in zip(steps, matches[part], own[part], strict=True):
                np.add.at(right, row[found], 1)
                np.subtract.at(wrong, row[same_person], 1)
    step = int(np.argmax(wrong[::-1].cumsum()[::-1] <= wrong.sum() * false_matches / 100))
    return (step - STEPS) / STEPS, 100 * float(right[step:].sum() / max(right.sum(), 1))


def _matches(
    query: Tensor,
    gallery: Tensor,
    query_ids: Any,
    gallery_ids: Any,
    query_cameras: Any = None,
    gallery_cameras: Any = None,
) -> tuple[Rows, Rows]:
    """For each query, the gallery rows that count as its matches, and all rows of its person."""
    if query.shape[1] != gallery.shape[1]:
        raise UserError(f"Queries have {query.shape[1]} dimensions and the gallery has {gallery.shape[1]}.")
    if (query_cameras is None) != (gallery_cameras is None):
        raise UserError("Give cameras for both the queries and the gallery, or for neither.")
    query_ids, gallery_ids = _codes(query_ids, gallery_ids, len(query), len(gallery), "ids")
    by_person = np.argsort(gallery_ids, kind="stable")
    starts, ends = (np.searchsorted(gallery_ids[by_person], query_ids, side) for side in ("left", "right"))
    own = [by_person[start:end] for start, end in zip(starts, ends, strict=True)]
    if query_cameras is None:
        return own, own
    seen_from, cameras = _codes(query_cameras, gallery_cameras, len(query), len(gallery), "cameras")
    return [rows[cameras[rows] != camera] for rows, camera in zip(own, seen_from, strict=True)], own


def _cosines(query: Tensor, gallery: Tensor, chunk: int) -> Iterator[tuple[slice, Tensor]]:
    """So many queries at a time. Each block takes the memory of the last."""
    block = gallery.new_empty(min(chunk, len(query)), len(gallery))
    for start in range(0, len(query), chunk):
        part = slice(start, start + chunk)
        yield part, torch.mm(query[part].to(gallery), gallery.T, out=block[: len(query[part])])


def _ranks_on_host(block: Tensor, matches: Rows, own: Rows) -> Iterator[np.ndarray]:
    """On as many threads as the product had. numpy's sort lets the others run."""
    rows, threads = list(zip(block.cpu().numpy(), matches, own, strict=True)), torch.get_num_threads()
    share = -(-len(rows) // threads)
    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(
            lambda start: [_ranks(*row) for row in rows[start : start + share]], range(0, len(rows), share)
        )
        return chain(*parts)


def _ranks(similarity: np.ndarray, found: np.ndarray, same_person: np.ndarray) -> np.ndarray:
    """A match's rank is a count of the items above it, so only those above the worst match are sorted."""
    best_first = np.sort(similarity[found])[::-1]
    similarity[same_person] = -np.inf
    is_rival = similarity >= best_first.min(initial=np.inf)
    # Where most are rivals, picking them out costs more than sorting all.
    rivals = similarity if np.count_nonzero(is_rival) > len(similarity) / 2 else similarity.compress(is_rival)
    rivals.sort()
    return len(rivals) - np.searchsorted(rivals, best_first) + np.arange(1, len(found) + 1)


def _ranks_on_device(block: Tensor, matches: Rows, own: Rows) -> Iterator[np.ndarray]:
    """The same count for all rows at once, by a sort, which a GPU does fast. Only the ranks leave it."""

    def marked(columns: Rows) -> tuple[Tensor, Tensor]:
        rows = np.arange(len(block)).repeat([len(each) for each in columns])
        return torch.tensor(rows).to(block.device), torch.tensor(np.concatenate(columns)).to(block.device)

    places = [np.arange(len(each)) for each in matches]
    levels = block.new_full((len(block), max(map(len, matches)) + 1), -torch.inf)
    levels[marked(places)] = block[marked(matches)]
    block[marked(own)] = -torch.inf
    ahead = block.shape[1] - torch.searchsorted(block.sort().values, levels.sort(descending=True).values)
    for counts, place in zip(ahead.cpu().numpy(), places, strict=True):
        yield counts[: len(place)] + place + 1


def _unit_rows(embeddings: Any, name: str) -> Tensor:
    if not torch.is_tensor(embeddings):
        embeddings = torch.from_numpy(np.require(embeddings, requirements=["C", "W"]))
    rows = embeddings.detach()
    if rows.ndim != 2 or not rows.numel():
        raise UserError(
            f"The {name} embeddings must be a non-empty matrix, not of shape {tuple(rows.shape)}."
        )
    if broken := sum(int((~part.isfinite().all(dim=1)).sum()) for part in rows.split(4096)):
        raise UserError(f"{broken} of the {name} embeddings are not finite (NaN or infinite).")
    return normalize(rows.to(torch.promote_types(rows.dtype, torch.float32)), dim=1)


def _codes(query: Any, gallery: Any, queries: int, items: int, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels of any kind as integers that both sides share."""
    sides = [np.asarray(side.cpu() if torch.is_tensor(side) else side) for side in (query, gallery)]
    if [side.shape for side in sides] != [(queries,), (items,)]:
        raise UserError(f"Expected {name} for {queries} queries and {items} gallery items, one each.")
    codes = np.unique(np.concatenate(sides), return_inverse=True)[1].astype(np.int32)
    return codes[:queries], codes[queries:]
