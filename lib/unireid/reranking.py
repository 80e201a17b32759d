"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), on sparse matrices.

Two images are more likely to show one person if each is among the other's nearest neighbours. Every image is
encoded by such neighbours, and the Jaccard distance of two encodings is mixed into their usual distance.
"""

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

K1, K2, LAMBDA = (
    20,
    6,
    0.3,
)  # neighbours that encode an image, neighbours averaged, the usual distance's share
BLOCK = 2**24  # numbers that are held at one time


class Reranking:
    def __init__(self, query: Tensor, gallery: Tensor) -> None:
        """The rows have length 1, so a squared distance is 2 - 2 cosine."""
        rows = torch.cat([query.to(gallery), gallery])
        nearest, self.farthest = _neighbours(rows)
        members = _expanded(_reciprocal(nearest), _reciprocal(nearest[:, : round(K1 / 2) + 1]))
        owner, member = members.nonzero()
        weights = np.exp(-(2 - 2 * _cosines(rows, owner, member)) / self.farthest[owner])
        encodings = _summing_to_1(csr_array((weights, (owner, member)), members.shape))
        encodings = _summing_to_1(_adjacency(nearest[:, :K2])) @ encodings  # the local query expansion
        self.queries, self.holders = encodings[: len(query)], encodings[len(query) :].T.tocsr()

    def __call__(self, cosines: Tensor, start: int) -> Tensor:
        """For the queries from `start` on, the final distances, negated so that higher is nearer."""
        final = 2 - 2 * cosines.cpu().numpy()
        for query, distance in enumerate(final, start):
            own = slice(*self.queries.indptr[query : query + 2])
            holders = self.holders[self.queries.indices[own]]  # Only they have anything in common with it.
            least = np.minimum(holders.data, self.queries.data[own].repeat(np.diff(holders.indptr)))
            common = np.bincount(holders.indices, least, len(distance))
            distance[:] = LAMBDA * distance / self.farthest[query] + (1 - LAMBDA) * (
                1 - common / (2 - common)
            )
        return torch.from_numpy(-final).to(cosines.device)


def _neighbours(rows: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its nearest ones, itself among them, and its squared distance from the farthest."""
    size, count = max(BLOCK // len(rows), 1), min(K1 + 1, len(rows))
    nearest, least = rows.new_empty((len(rows), count), dtype=torch.long), rows.new_empty(len(rows))
    block = rows.new_empty(min(size, len(rows)), len(rows))
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        cosines = torch.mm(rows[part], rows.T, out=block[: len(rows[part])])
        nearest[part], least[part] = cosines.topk(count).indices, cosines.amin(dim=1)
    return nearest.cpu().numpy(), (2 - 2 * least).clamp(min=1e-12).cpu().numpy()


def _adjacency(nearest: np.ndarray) -> csr_array:
    owner = np.arange(len(nearest)).repeat(nearest.shape[1])
    return csr_array((np.ones(nearest.size, np.float32), (owner, nearest.ravel())), (len(nearest),) * 2)


def _reciprocal(nearest: np.ndarray) -> csr_array:
    return (adjacency := _adjacency(nearest)) * adjacency.T


def _expanded(reciprocal: csr_array, closer: csr_array) -> csr_array:
    """A neighbour brings its own `closer` neighbours along, if over two thirds of them are there already."""
    shared = (reciprocal @ closer.T) * reciprocal
    shared.data = (3 * shared.data > 2 * np.diff(closer.indptr)[shared.indices]).astype(np.float32)
    return reciprocal + shared @ closer


def _cosines(rows: Tensor, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    parts = (torch.from_numpy(side).long().split(1024) for side in (first, second))
    cosines = rows.new_empty(len(first))
    for place, one, other in zip(cosines.split(1024), *parts, strict=True):
        place[:] = (rows[one] * rows[other]).sum(dim=1)
    return cosines.cpu().numpy()


def _summing_to_1(matrix: csr_array) -> csr_array:
    return diags_array(1 / matrix.sum(axis=1).clip(min=1e-12)) @ matrix
