"""A model as a folder that needs no network and no training data to open."""

import json
from pathlib import Path

import safetensors.torch
import torch

from unireid.models.model import ReidModel
from unireid.models.official import import_official
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import ModelSpec
from unireid.utils.devices import pick_device
from unireid.utils.digests import digest, file_digest
from unireid.utils.errors import UserError, lacks_memory, require
from unireid.utils.files import atomic_write, read_json, write_json
from unireid.utils.precision import Precision


def save(model: ReidModel, folder: Path) -> None:
    with atomic_write(folder) as draft:
        write_json(draft / "model.json", "model", model.spec.model_dump(mode="json"))
        weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
        # Python does all the writing, so any path will do, and a full disk is an OSError.
        (draft / "weights.safetensors").write_bytes(safetensors.torch.save(weights))
        if model.image.spec.library == "transformers":
            model.image.trunk.config.save_pretrained(draft / "image")
        if model.text and model.text.tokenizer.hub:
            hub = model.text.tokenizer.hub
            model.text.trunk.config.save_pretrained(draft / "text")
            (draft / "text/tokenizer.json").write_bytes(hub.backend_tokenizer.to_str().encode())
            (draft / "text/tokenizer_config.json").write_text(json.dumps(hub.special_tokens_map))


def locate(model: str | Path) -> str | Path:
    """A pretrained model's name, or else an absolute path. A model that is saved under that name wins."""
    path = Path(model).expanduser().resolve()
    is_saved = path.is_file() or (path / "model.json").is_file()
    name = str(model).lower()
    return name if name in PRETRAINED and not is_saved else path


def load(folder: str | Path, device: str | torch.device = "auto", precision: Precision = "auto") -> ReidModel:
    """A model that is ready to embed: a saved one, `clip`, `siglip`, or an official RDE or IRRA file.

    It embeds in half precision where that is faster. `precision="fp32"` gives the exact embeddings.
    """
    require(precision in ("auto", "fp32"), f"precision must be 'auto' or 'fp32', not {precision!r}.")
    place = locate(folder)
    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away.
        if isinstance(place, str):
            model = ReidModel(PRETRAINED[place])
        else:
            model = import_official(place) if place.is_file() else _saved(place)
    model.precision = precision
    return model.to(pick_device(device)).eval()


def _saved(folder: Path) -> ReidModel:
    file = folder / "model.json"
    require(
        file.is_file(),
        f"{folder} holds no model. A study leaves one in OUT/<profile>/model, and these need no training: "
        f"{', '.join(PRETRAINED)}.",
    )
    fields = read_json(file, "model")
    for tower in fields.values():
        if isinstance(tower, dict) and tower.get("library") == "open_clip" and "head_width" not in tower:
            tower |= {"head_width": 64, "mlp_ratio": 4}  # Format 1 built every architecture so.
    spec = ModelSpec.parse(fields, str(file))
    try:
        model = ReidModel(spec, saved=folder)
        model.load_state_dict(safetensors.torch.load((folder / "weights.safetensors").read_bytes()))
    except Exception as error:  # Three libraries read its parts, and each has its own ways to fail.
        if lacks_memory(error):
            raise
        raise UserError(f"The model in {folder} is damaged: {error}") from None
    return model


def model_digest(model: str | Path) -> str:
    """Of what `locate` gave. It changes with a model's settings or weights, and not with its place."""
    if isinstance(model, str):
        return digest([PRETRAINED[model].image.name, PRETRAINED[model].image.size])
    files = [model] if model.is_file() else [model / "model.json", model / "weights.safetensors"]
    return digest([file_digest(file) for file in files])
