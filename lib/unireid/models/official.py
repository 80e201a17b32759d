"""Checkpoints that the official RDE or IRRA code saved, as models of ours."""

import fnmatch
import math
import pickle
import re
from contextlib import suppress
from pathlib import Path

import torch

from unireid.models.model import ReidModel
from unireid.models.specs import ModelSpec
from unireid.utils.errors import UserError, require

USUAL_SIZES = [(384, 128), (256, 128), (224, 224)]
SAFE_TORCH = "2.10"  # the first whose `weights_only` has no known hole
# Our prefixes and theirs, misspellings included. `visul_emb_layer.linear` looks like `.fc`, but is unused.
PREFIXES = {
    "image.trunk.net.": "base_model.visual.",
    "text.trunk.net.": "base_model.",
    "image_head.skip.": "visul_emb_layer.fc.",
    "text_head.skip.": "texual_emb_layer.linear.",
    "image_head.mlp.0.": "visul_emb_layer.mlp.layers.0.",
    "image_head.mlp.1.": "visul_emb_layer.mlp.bns.0.",
    "image_head.mlp.3.": "visul_emb_layer.mlp.layers.1.",
    "text_head.mlp.0.": "texual_emb_layer.mlp.layers.0.",
    "text_head.mlp.1.": "texual_emb_layer.mlp.bns.0.",
    "text_head.mlp.3.": "texual_emb_layer.mlp.layers.1.",
}


def import_official(file: Path, size: tuple | None = None) -> ReidModel:
    model = ReidModel(official_spec(file, size))
    theirs = _weights(file)
    try:
        model.load_state_dict({name: theirs[_their_name(name)] for name in model.state_dict()})
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{file} does not have the layout of RDE or IRRA: {error}") from None
    return model


def official_spec(file: Path, size: tuple | None = None) -> ModelSpec:
    """Read from the weights' shapes. They do not tell height from width, so an unusual `size` must."""
    weights = _weights(file)

    def shape(name: str) -> torch.Size:
        name = f"base_model.{name}"
        require(name in weights, f"{file} is not an RDE or IRRA model with a ViT: it lacks {name}.")
        return weights[name].shape

    def tower(prefix: str, projection: str) -> dict:
        width, dim = shape(projection)
        layers = len(fnmatch.filter(weights, f"base_model.{prefix}transformer.resblocks.*.ln_1.weight"))
        clip = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": False}
        return clip | {"layers": layers, "width": width, "dim": dim}

    patches = shape("visual.positional_embedding")[0] - 1
    patch = shape("visual.conv1.weight")[-1]
    sizes = [size] if size else _configured_size(file) + USUAL_SIZES
    fitting = [each for each in sizes if math.prod(each) == patches * patch**2]
    require(
        fitting,
        f"{file} has {patches} patches of {patch} pixels, which tile no image of the sizes {sizes}. Put the "
        "configs.yaml of its training beside it. A stride below the patch is not supported.",
    )
    image = tower("visual.", "visual.proj") | {"size": fitting[0], "patch": patch}
    text = tower("", "text_projection") | {"context": shape("positional_embedding")[0]}
    token_dim = len(weights.get("visul_emb_layer.fc.weight", ()))  # IRRA has no token heads.
    return ModelSpec.parse({"image": image, "text": text, "heads": {"token_dim": token_dim}})


def _configured_size(file: Path) -> list:
    """Both code bases save their settings beside the weights, as YAML that is not safe to load."""
    with suppress(OSError, ValueError):
        settings = file.with_name("configs.yaml").read_text()
        return [tuple(map(int, size)) for size in re.findall(r"img_size:\D+(\d+)\D+(\d+)", settings)]
    return []


def _their_name(name: str) -> str:
    ours = next(filter(name.startswith, PREFIXES))
    return PREFIXES[ours] + name.removeprefix(ours)


def _weights(file: Path) -> dict:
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
