"""Embeddings on the plane, turned to match another layout, and how far to trust that."""

import warnings

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import KDTree
from torch import Tensor

MOST = 20_000  # UMAP places so many points. Any others land among them, as a typed query does.
LANDING = 5  # neighbours that decide where a point lands
NEIGHBOURS = 10
PROBES = 1000
FAITHFULNESS = "Of a point's 10 nearest neighbours, this layout keeps {:.0%}."


def lay_out(rows: Tensor, anchor: np.ndarray) -> dict[str, Tensor]:
    """For unit rows, `xy` in the unit square and its `faithfulness`. `anchor` is another layout, or NaN."""
    is_anchored = np.isfinite(anchor[:, 0])
    sample, rest = np.split(np.random.default_rng(0).permutation(len(rows)), [MOST])
    xy = np.empty((len(rows), 2))
    # Starting from the other layout keeps a cluster in its place, unless this model has reason to move it.
    xy[sample] = project(rows[sample], anchor[sample] if is_anchored.all() else "spectral")
    if len(rest):
        xy[rest] = landing(xy[sample], nearest(rows[rest], rows[sample], LANDING)[0])
    if is_anchored.any():
        ours, theirs = (each[is_anchored] - each[is_anchored].mean(axis=0) for each in (xy, anchor))
        xy = xy @ orthogonal_procrustes(ours, theirs)[0]
    middle = (xy.min(axis=0) + xy.max(axis=0)) / 2
    extent = np.ptp(xy, axis=0).max() or 1
    scaled = torch.from_numpy(0.5 + (xy - middle) / extent).float().clamp(0, 1)
    return {"xy": scaled, "faithfulness": torch.tensor(faithfulness(rows, xy))}


def project(rows: Tensor, start: np.ndarray | str) -> np.ndarray:
    """Two coordinates for each row, which UMAP moves there from `start`."""
    if len(rows) < 4:  # Too few for UMAP, and three points lie in a plane as they are.
        left, lengths, _ = np.linalg.svd((rows - rows.mean(dim=0)).numpy(), full_matrices=False)
        return np.pad(left * lengths, ((0, 0), (0, 2)))[:, :2]
    count = min(15, len(rows) - 1)
    neighbours, cosines = nearest(rows, rows, count)
    threads = torch.get_num_threads()
    try:
        with warnings.catch_warnings(action="ignore"):
            from umap import UMAP  # Slow to import, so only when a figure needs it.

            return UMAP(
                count,
                metric="cosine",
                precomputed_knn=(neighbours, (1 - cosines).clip(min=0)),
                init=start,
                min_dist=0.4,
                n_epochs=200,  # its default for large sets; small ones settle within that too
                random_state=0,
            ).fit_transform(rows.numpy())
    finally:
        # numba resets the threads that it shares with torch, and later runs would then round differently.
        torch.set_num_threads(threads)


def nearest(rows: Tensor, among: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each unit row, its `count` nearest of `among`, exactly, and their cosines."""
    cosines, found = zip(*((part @ among.T).topk(count) for part in rows.split(256)), strict=True)
    return torch.cat(found).numpy(), torch.cat(cosines).numpy()


def landing(xy: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """A median, since a mean would fall into the empty space between two clusters."""
    return np.median(xy[neighbours], axis=-2)


def faithfulness(rows: Tensor, xy: np.ndarray) -> float:
    """The share of a point's nearest neighbours in the full space that are its nearest on the plane too."""
    probes = np.random.default_rng(0).permutation(len(rows))[:PROBES]
    count = min(NEIGHBOURS + 1, len(rows))
    true = nearest(rows[probes], rows, count)[0]
    drawn = KDTree(xy).query(xy[probes], range(1, count + 1))[1]
    shared = sum(len(set(a) & set(b) - {probe}) for a, b, probe in zip(true, drawn, probes, strict=True))
    return shared / len(probes) / max(count - 1, 1)
