"""Checkpoints that the official RDE or IRRA code saved, as models of ours."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec
from unireid.utils.errors import UserError

OFFICIAL_SIZE = (384, 128)
SAFE_TORCH = "2.10"  # the first whose `weights_only` has no known hole
# Our prefixes and theirs, misspellings included. `visul_emb_layer.linear` looks like `.fc`, but is unused.
PREFIXES = {
    "image.trunk.net.": "base_model.visual.",
    "text.trunk.net.": "base_model.",
    "image_head.skip.": "visul_emb_layer.fc.",
    "text_head.skip.": "texual_emb_layer.linear.",
    **{
        f"{ours}.mlp.{place}.": f"{theirs}.mlp.{name}."
        for ours, theirs in (("image_head", "visul_emb_layer"), ("text_head", "texual_emb_layer"))
        for place, name in ((0, "layers.0"), (1, "bns.0"), (3, "layers.1"))
    },
}


def import_official(file: Path, size: tuple[int, int] = OFFICIAL_SIZE) -> ReidModel:
    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away.
        model = ReidModel(official_spec(file, size))
    theirs = _weights(file)
    try:
        model.load_state_dict({name: theirs[_their_name(name)] for name in model.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{file} does not have the layout of RDE or IRRA: {error}") from None
    return model


def official_spec(file: Path, size: tuple[int, int] = OFFICIAL_SIZE) -> ModelSpec:
    """Read from the weights' shapes. They do not tell height from width, so `size` must."""
    weights = _weights(file)

    def shape(name: str) -> torch.Size:
        if f"base_model.{name}" not in weights:
            raise UserError(f"{file} is not an RDE or IRRA model with a ViT: it lacks base_model.{name}.")
        return weights[f"base_model.{name}"].shape

    def tower(prefix: str, projection: str) -> dict[str, Any]:
        block = rf"base_model\.{prefix}transformer\.resblocks\.\d+\.ln_1\.weight"
        layers, (width, dim) = sum(bool(re.fullmatch(block, name)) for name in weights), shape(projection)
        clip = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": False}
        return clip | {"layers": layers, "width": width, "dim": dim}

    patches, patch = shape("visual.positional_embedding")[0] - 1, shape("visual.conv1.weight")[-1]
    if patches * patch**2 != size[0] * size[1]:
        raise UserError(
            f"{file} has {patches} patches of {patch} pixels, which do not tile a picture of {size[0]} x "
            f"{size[1]}. Give the `size` that it was trained at. A stride below the patch is not supported."
        )
    head = weights.get("visul_emb_layer.fc.weight")  # IRRA has no token heads.
    return ModelSpec(
        image=ImageSpec.parse(tower(r"visual\.", "visual.proj") | {"size": size, "patch": patch}),
        text=TextSpec.parse(tower("", "text_projection") | {"context": shape("positional_embedding")[0]}),
        heads=HeadSpec(token_dim=0 if head is None else len(head)),
    )


def _their_name(name: str) -> str:
    ours = next(filter(name.startswith, PREFIXES))
    return PREFIXES[ours] + name.removeprefix(ours)


def _weights(file: Path) -> dict[str, Tensor]:
    if torch.__version__ < SAFE_TORCH:
        raise UserError(
            f"{file} is refused: before version {SAFE_TORCH}, torch can be made to run code by such a file. "
            "Upgrade torch."
        )
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{file} is refused: it holds more than weights, so it could run code.") from None
    except (OSError, EOFError, RuntimeError, ValueError):
        reason = "not a whole file from torch.save" if file.exists() else "No such file or directory"
        raise UserError(f"Cannot read the checkpoint {file}: {reason}.") from None
    weights = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(weights, dict):
        raise UserError(f"{file} holds no weights by name.")
    return {str(key).removeprefix("module."): each for key, each in weights.items() if torch.is_tensor(each)}
