"""How fine-tuning trains: the recipes of the laptop profiles, fitted to a model and a user's data."""

import math
from typing import Any

import pandas as pd

from unireid.models.model import ReidModel
from unireid.models.specs import ImageSpec
from unireid.training.arms import Stage1, Stage2
from unireid.training.batches import steps_per_epoch
from unireid.utils.errors import require
from unireid.utils.files import PACKAGE
from unireid.utils.precision import has_fast_bf16
from unireid.utils.settings import parse_settings

NAME = "data"
EPOCHS = 4
RATES = {"timm": 2e-3, "unireid": 2e-3, "open_clip": 1e-5, "transformers": 1e-5}  # A CNN takes far more.
CACHE_GIB = 16
# These are for CLIP and SigLIP. scripts/tune_finetune.py compares the rates and the numbers of blocks.
ALL_BLOCKS_RATE = 5e-5
LAST_BLOCKS_RATE = 1e-4
SLOW_CPU_BLOCKS = 2
TOKEN_DROPOUT = 0.6
SMALL_BATCH = 8  # people


def arms_for(
    model: ReidModel, table: pd.DataFrame, steps: int, rate: float | None, seed: int, blocks: Any
) -> tuple[Stage1, Stage2]:
    image = model.spec.image
    if blocks == "auto":
        is_slow = model.device.type == "cpu" and not has_fast_bf16(model.device)
        is_deep = _is_clip(image) and (image.layers or math.inf) > SLOW_CPU_BLOCKS
        blocks = SLOW_CPU_BLOCKS if is_slow and is_deep else "all"
    require(
        blocks == "all" or (isinstance(blocks, int) and blocks > 0),
        f"blocks must be auto, all, or a number above 0, not {blocks!r}.",
    )
    first = _stage1(image, blocks, rate)
    epochs = min(EPOCHS, steps)
    first = first.but(
        seed=seed,
        epochs=epochs,
        steps=math.ceil(steps / epochs),
        batch={"size": min(first.batch.people, table["person"].nunique()) * first.batch.per_person},
    )
    second = _stage2(model, first)
    second = second.but(seed=seed, pairs=steps * second.batch)
    in_epoch = steps_per_epoch(second, table["captions"].list.len().sum())
    return first, second.but(epochs=max(round(steps / max(in_epoch, 1)), 1))


def _stage1(image: ImageSpec, blocks: Any, rate: float | None) -> Stage1:
    is_whole_clip = _is_clip(image) and blocks == "all"
    recipe = _recipe("laptop_clip" if is_whole_clip else "laptop", "stage1")
    arm = Stage1(**recipe, image=image, multi_camera=(NAME,))
    arm = arm.but(image_augmentation={"shift": image.size[0] // 24})
    small_batch = {"size": SMALL_BATCH * arm.batch.per_person}
    lr = RATES[image.library]
    if is_whole_clip:
        lr = ALL_BLOCKS_RATE
        arm = arm.but(batch=small_batch)
    if blocks != "all":
        arm = arm.but(**_cached(arm), image_blocks=blocks, batch=small_batch, centroid_pictures=2)
        if _is_clip(image):
            lr = LAST_BLOCKS_RATE
            arm = arm.but(token_dropout=TOKEN_DROPOUT)
    return arm.but(optimiser={"image_rate": rate or lr, "new_rate": rate or lr})


def _stage2(model: ReidModel, first: Stage1) -> Stage2:
    """The image encoder is frozen, so this is about the text encoder."""
    arm = Stage2(**_recipe("laptop", "stage2"), image=first.image, target=NAME)
    arm = arm.but(divide_from=None, image_augmentation={"shift": first.image_augmentation.shift})
    if first.image_blocks or _is_clip(first.image):
        arm = arm.but(**_cached(arm), image_blocks=first.image_blocks)
        if model.text and hasattr(model.text.trunk, "cut"):
            blocks = first.image_blocks or _recipe("laptop_clip", "stage2")["text_blocks"]
            blocks = min(blocks, len(model.text.trunk.blocks))
            arm = arm.but(text_blocks=blocks, text_augmentation=_off(arm.text_augmentation))
    if model.text:
        lr = first.optimiser.image_rate
        gentle = {"image_rate": lr / 4, "text_rate": min(lr, 2e-4), "new_rate": min(10 * lr, 5e-4)}
        arm = arm.but(text=model.spec.text, heads=model.spec.heads, optimiser=gentle)
    return arm


def _is_clip(image: ImageSpec) -> bool:
    """SigLIP counts too."""
    return image.is_clip_like and image.library != "unireid"


def _recipe(profile: str, stage: str) -> dict:
    file = PACKAGE / f"profiles/{profile}.yaml"
    return parse_settings(file.read_bytes(), file.name)[stage]


def _cached(arm: Stage1 | Stage2) -> dict:
    """No augmentation, since each view would be one more pass through the cached blocks."""
    return {"image_augmentation": _off(arm.image_augmentation), "store_gib": CACHE_GIB}


def _off(augmentation: Any) -> dict:
    return dict.fromkeys(dict(augmentation), 0)
