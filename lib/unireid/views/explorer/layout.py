"""Embeddings on the plane, turned to match another layout, and how far to trust that."""

import numpy as np
import torch
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import normalize

from unireid.views.spaces import layout, nearest

MOST = 20_000  # UMAP places so many points. Any others land among them, as a typed query does.
LANDING, NEIGHBOURS, PROBES = 5, 10, 1000
FAITHFULNESS = f"Of a point's {NEIGHBOURS} nearest neighbours in the full space, this layout keeps {{:.0%}}."


def lay_out(rows: Tensor, is_caption: np.ndarray, centred: bool, anchor: np.ndarray) -> dict[str, Tensor]:
    """`xy` in the unit square, and its `faithfulness`. `anchor` is another layout, which may hold NaN."""
    if centred:
        rows = rows.clone()
        for part in (is_caption, ~is_caption):
            rows[part] = normalize(rows[part] - rows[part].mean(dim=0), dim=1)
    is_anchored, xy = np.isfinite(anchor[:, 0]), np.empty((len(rows), 2))
    sample, rest = np.split(np.random.default_rng(0).permutation(len(rows)), [MOST])
    # Starting from the other layout keeps a cluster in its place, unless this model has reason to move it.
    xy[sample] = layout(rows[sample].numpy(), anchor[sample] if is_anchored.all() else None)
    if len(rest):
        xy[rest] = landing(xy[sample], nearest(rows[rest], rows[sample], LANDING)[0])
    if is_anchored.any():
        ours, theirs = (each[is_anchored] - each[is_anchored].mean(axis=0) for each in (xy, anchor))
        xy = xy @ orthogonal_procrustes(ours, theirs)[0]
    middle, extent = (xy.min(axis=0) + xy.max(axis=0)) / 2, np.ptp(xy, axis=0).max()
    scaled = torch.from_numpy(0.5 + (xy - middle) / (extent or 1)).float().clamp(0, 1)
    return {"xy": scaled, "faithfulness": torch.tensor(faithfulness(rows, xy))}


def landing(xy: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """A median, since a mean would fall into the empty space between two clusters."""
    return np.median(xy[neighbours], axis=-2)


def faithfulness(rows: Tensor, xy: np.ndarray) -> float:
    """The share of a point's nearest neighbours in the full space that are its nearest on the plane too."""
    probes, count = np.random.default_rng(0).permutation(len(rows))[:PROBES], min(NEIGHBOURS + 1, len(rows))
    true = nearest(rows[probes], rows, count)[0]
    drawn = KDTree(xy).query(xy[probes], range(1, count + 1))[1]
    shared = sum(len(set(a) & set(b) - {probe}) for a, b, probe in zip(true, drawn, probes, strict=True))
    return shared / len(probes) / max(count - 1, 1)
