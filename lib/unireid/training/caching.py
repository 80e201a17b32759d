"""Which of a run's features are worth a cache: those of frozen layers, on inputs that come again."""

import shutil
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from unireid.data.augment import PAD
from unireid.models.feature_cache import FeatureCache
from unireid.models.model import ReidModel, evaluating, modules_of
from unireid.models.shortcuts import LastBlocks, QuickImageTower
from unireid.training.arms import Stage1, Stage2
from unireid.training.objective import Objective
from unireid.utils.distributed import is_main
from unireid.utils.errors import require
from unireid.utils.precision import has_fast_bf16

GIB = 2**30
CAPTIONS_SAMPLED = 256  # to estimate their length
WORTH_A_WORD = 2**26  # bytes
FOLDER_FACTOR = 2  # on store_gib, for all the caches of a study


def cache_features(objective: Objective, folder: Path) -> None:
    """Gives its towers their caches in `folder`. Training fills those as it goes."""
    if _computes_faster_than_it_reads(objective.model.device):
        return
    parts = [part for part in modules_of(objective, Objective) if hasattr(part.batches, "images")]
    with evaluating(objective):
        if all(part.arm.views or part.arm.image_augmentation.is_off for part in parts):
            _cache_images(objective, sum(map(_images, parts)), folder)
        for part in parts:
            _cache_captions(part, folder)


def cache_early_blocks(model: ReidModel, arm: Stage1 | Stage2, folder: Path) -> None:
    """For scoring a model that `arm` trains: only its last blocks then run on what has been seen before."""
    model.train_last(arm.image_blocks, arm.text_blocks)
    for tower in modules_of(model, LastBlocks):
        if tower.blocks and arm.store_gib and not _computes_faster_than_it_reads(model.device):
            tower.cache_early_blocks(folder, arm.store_gib, arm.precision)


def _computes_faster_than_it_reads(device: torch.device) -> bool:
    """The cache gives some thousand images a second, and holds up the step. GPUs since the A100 do more."""
    return device.type == "cuda" and has_fast_bf16(device)


def _images(part: Objective) -> int:
    """How many different images its batches can hold."""
    count = len(part.batches.images) + len(getattr(part.batches, "side_images", ()))
    if part.arm.image_augmentation.is_off:
        return count
    return count * (part.arm.views + isinstance(part.arm, Stage1))  # type: ignore[operator]  # and clean


def _cache_images(objective: Objective, count: int, folder: Path) -> None:
    arm = objective.arm
    image = objective.model.image
    blank = torch.zeros(1, 3, *arm.image.size)
    if image.blocks and not arm.patch_dropout:
        each = image.states(blank, image.blocks).half().nbytes
        if _fits("images", count * each, arm.store_gib):
            for tower in modules_of(objective, QuickImageTower):
                cache = tower.cache_early_blocks(folder, arm.store_gib, arm.precision)
            _make_room(cache, "images", count, each)
    if isinstance(arm, Stage2) and arm.can_cache:
        each = objective.model.image_tokens(blank).nbytes
        if _fits("images", count * each, arm.store_gib):
            _make_room(image.cache_output(folder, arm.store_gib, arm.precision), "images", count, each)
    if image.early_cache or image.output_cache:
        for loader in objective.loaders:  # Images are looked up on the host.
            loader.on_the_host += "pixels", "clean"


def _cache_captions(part: Objective, folder: Path) -> None:
    text = part.model.text
    if not (text and text.blocks and part.arm.text_augmentation.is_off):
        return
    captions = part.batches.captions
    ids = torch.from_numpy(captions[np.arange(len(captions))[:CAPTIONS_SAMPLED]])
    early, _ = text.trunk.cut(text.blocks)
    _, length, width = early(*text.inputs(ids[:1])).shape
    if text.trunk.is_causal:  # Its padding is not kept.
        length = int((ids != PAD).sum()) // len(ids)
    each = 2 * width * length
    if _fits("captions", len(captions) * each, part.arm.store_gib):
        cache = text.cache_early_blocks(folder, part.arm.store_gib, part.arm.precision)
        _make_room(cache, "captions", len(captions), each)


def _fits(what: str, size: int, gib: float) -> bool:
    if 0 < gib * GIB < size and is_main():
        tqdm.write(
            f"The {what}' features would take {size / GIB:.1f} GiB, and store_gib is {gib:g}: no cache."
        )
    return size <= gib * GIB


def _make_room(cache: FeatureCache, what: str, count: int, each: int) -> None:
    """Says the cache's size, and refuses one that the disk cannot hold."""
    size = max(count * each, cache.size)
    growth = size - cache.size
    cache.evict_others(FOLDER_FACTOR * cache.gib * GIB - size)
    cache.folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(cache.folder).free
    require(
        growth < free,
        f"The feature cache needs {size / GIB:.1f} GiB in {cache.folder}, and {free / GIB:.1f} are free. "
        "Make room, or do without it: by store_gib=0 in a study, or --blocks all in fine-tuning.",
    )
    if growth > WORTH_A_WORD and is_main():
        tqdm.write(
            f"The feature cache in {cache.folder} takes {each / 1000:.0f} kB for each of the {what}: up to "
            f"{size / GIB:.1f} GiB for the {count:,} that come now. Work is slower while it fills."
        )
