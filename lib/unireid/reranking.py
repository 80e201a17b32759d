"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), on sparse matrices.

Two images are more likely to show one person if each is among the other's nearest neighbours. Every image is
encoded by such neighbours, and the Jaccard distance of two encodings is mixed into their usual distance.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

K1 = 20  # neighbours that encode an image
K2 = 6  # neighbours whose encodings are averaged
LAMBDA = 0.3  # the usual distance's share
BLOCK = 2**24  # numbers that are held at one time


class Reranking:
    def __init__(self, query: Tensor, gallery: Tensor) -> None:
        """The rows have length 1, so a squared distance is 2 - 2 cosine."""
        rows = torch.cat([query, gallery])
        nearest, self.farthest = _neighbours(rows)
        members = _expanded(_reciprocal(nearest), _reciprocal(nearest[:, : round(K1 / 2) + 1]))
        owner, member = members.nonzero()
        weights = np.exp(-(2 - 2 * _cosines(rows, owner, member)) / self.farthest[owner])
        encodings = _summing_to_1(csr_array((weights, (owner, member)), members.shape))
        encodings = _summing_to_1(_adjacency(nearest[:, :K2])) @ encodings  # the local query expansion
        self.queries = encodings[: len(query)]
        self.holders = encodings[len(query) :].T.tocsr()

    def __call__(self, cosines: Tensor, start: int) -> Tensor:
        """For the queries from `start` on, the final distances, negated so that higher is nearer."""
        final = 2 - 2 * cosines.cpu().numpy()
        for query, distance in enumerate(final, start):
            own = slice(*self.queries.indptr[query : query + 2])
            holders = self.holders[self.queries.indices[own]]  # Only they have anything in common with it.
            least = np.minimum(holders.data, self.queries.data[own].repeat(np.diff(holders.indptr)))
            common = np.bincount(holders.indices, least, len(distance))
            jaccard = 1 - common / (2 - common)
            distance[:] = LAMBDA * distance / self.farthest[query] + (1 - LAMBDA) * jaccard
        return torch.from_numpy(-final).to(cosines.device)


def cosine_blocks(query: Tensor, gallery: Tensor, size: int) -> Iterator[tuple[int, Tensor]]:
    """So many queries at a time, after the number of the first. Each block takes the memory of the last."""
    block = gallery.new_empty(min(size, len(query)), len(gallery))
    for number, rows in enumerate(query.split(size)):
        yield number * size, torch.mm(rows, gallery.T, out=block[: len(rows)])


def _neighbours(rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its nearest ones, itself among them, and its squared distance from the farthest."""
    nearest = np.empty((len(rows), min(K1 + 1, len(rows))), int)
    least = np.empty(len(rows), np.float32)
    for start, cosines in cosine_blocks(rows, rows, max(BLOCK // len(rows), 1)):
        part = slice(start, start + len(cosines))
        nearest[part] = cosines.topk(nearest.shape[1]).indices.numpy(force=True)
        least[part] = cosines.amin(dim=1).numpy(force=True)
    return nearest, (2 - 2 * least).clip(min=1e-12)


def _adjacency(nearest: np.ndarray) -> csr_array:
    owner = np.arange(len(nearest)).repeat(nearest.shape[1])
    return csr_array((np.ones(nearest.size, np.float32), (owner, nearest.ravel())), (len(nearest),) * 2)


def _reciprocal(nearest: np.ndarray) -> csr_array:
    adjacency = _adjacency(nearest)
    return adjacency * adjacency.T


def _expanded(reciprocal: csr_array, closer: csr_array) -> csr_array:
    """A neighbour brings its own `closer` neighbours along, if over two thirds of them are there already."""
    shared = (reciprocal @ closer.T) * reciprocal
    shared.data = (3 * shared.data > 2 * np.diff(closer.indptr)[shared.indices]).astype(np.float32)
    return reciprocal + shared @ closer


def _cosines(rows: Tensor, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    cosines = rows.new_empty(len(first))
    for start in range(0, len(first), 1024):
        part = slice(start, start + 1024)
        cosines[part] = torch.linalg.vecdot(rows[first[part]], rows[second[part]])
    return cosines.numpy(force=True)


def _summing_to_1(matrix: csr_array) -> csr_array:
    return diags_array(1 / matrix.sum(axis=1).clip(min=1e-12)) @ matrix
