"""Which patches and words the token-selection heads keep."""

import numpy as np
import torch

from unireid.data.images import as_batch
from unireid.models.model import ReidModel, evaluating


def kept_patches(model: ReidModel, picture: np.ndarray) -> np.ndarray:
    """True or false for each cell of the tower's grid."""
    with evaluating(model):
        attention = (
            model.image_features(as_batch(np.stack([picture])).to(model.device), ["t2i"])["t2i"]
            .attention[0]
            .cpu()
        )
    cells, (height, width) = len(attention), picture.shape[:2]
    # A CNN's grid follows from its stride, which only the number of cells gives away.
    divisors = (rows for rows in range(1, cells + 1) if cells % rows == 0)
    rows = min(divisors, key=lambda rows: abs(rows**2 / cells - height / width))
    is_striped = model.spec.image.library == "unireid"
    return _is_top(attention, model.kept(cells)).reshape(cells if is_striped else rows, -1)


def kept_words(model: ReidModel, text: str) -> list[tuple[str, bool]]:
    """The tokens that fit the context, each with whether it is kept."""
    tower = model.text_tower
    with evaluating(model):
        attention = tower(tower.tokenizer([text])).attention[0, 1:-1].cpu()
    is_kept = _is_top(attention, model.kept(tower.spec.context - 2))
    return list(zip(tower.tokenizer.spelt(text), is_kept.tolist(), strict=False))


def _is_top(attention: torch.Tensor, count: int) -> np.ndarray:
    return np.isin(np.arange(len(attention)), attention.topk(min(count, len(attention))).indices)
