"""A frozen encoder's features, computed once for a few augmented views of each picture."""

import math
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from unireid.training.arms import Stage2
from unireid.training.objective import Objective
from unireid.utils.distributed import all_gather, broadcast, is_main
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write

CACHE_FILE = "features-v1.npy"


class FeatureCache:
    """[picture, view, token, dim] in half precision. Token 0 is the pooled feature.

    It is a memory-mapped file, so it stays in memory as far as it fits, once for all processes and workers.
    """

    def __init__(self, file: Path) -> None:
        self.file = file

    def fill(self, shape: tuple[int, ...], blocks: Iterable[Tensor]) -> None:
        """`blocks` are the features of consecutive pictures."""
        header = {"descr": np.dtype(np.half).str, "fortran_order": False, "shape": shape}
        with atomic_write(self.file) as draft, draft.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(block.half().cpu().numpy().tobytes())

    def __getitem__(self, places: tuple[np.ndarray, np.ndarray]) -> Tensor:
        return torch.from_numpy(self._mapped[places])

    @cached_property
    def _mapped(self) -> np.ndarray:
        try:
            return np.load(self.file, mmap_mode="r")
        except (ValueError, EOFError) as error:
            raise UserError(f"{self.file} is damaged; delete it, and it is made again. {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}  # A worker maps the file for itself.


@torch.no_grad()
def cache_features(objective: Objective, arm: Stage2, folder: Path) -> None:
    """Gives the objective's batches a cache in `folder`, unless it would be too large."""
    model, cache, images = objective.model, FeatureCache(folder / CACHE_FILE), len(objective.batches.images)
    one = model.image_tokens(torch.zeros(1, 3, *arm.image.size, device=model.device))
    shape = (images, arm.views or 0, *one.shape[1:])
    if (gib := 2 * math.prod(shape) / 2**30) > arm.store_gib:
        if is_main():
            tqdm.write(f"{gib:.0f} GiB of features are past store_gib: using the live encoder.", sys.stderr)
        return
    if not broadcast(cache.file.exists()):
        if gib >= (free := broadcast(shutil.disk_usage(folder).free / 2**30)):
            raise UserError(
                f"The frozen features need {gib:.1f} GiB in {folder}, and {free:.1f} are free. "
                "Make room, or lower stage2.views, or lower stage2.store_gib to use the live encoder."
            )
        blocks = _features(objective, np.array_split(np.arange(images), math.ceil(images / arm.batch)))
        if is_main():
            cache.fill(shape, blocks)
        for _ in blocks:  # The other processes only help to embed.
            pass
    objective.batches.cache = broadcast(cache)
    objective.loader.close()  # New workers will know of the cache.


def _features(objective: Objective, blocks: list[np.ndarray]) -> Iterator[Tensor]:
    shown = tqdm(blocks, "caching features", mininterval=2, delay=10, disable=not is_main())
    for views, rows in zip(objective.load(blocks, "views"), shown, strict=True):
        with objective.autocast():
            tokens = torch.stack([objective.model.image_tokens(pixels) for pixels in views.values()], dim=1)
        yield all_gather(tokens, len(rows))
