"""A model as a folder that needs no network and no training data to open."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from unireid.models.model import ReidModel
from unireid.models.official import import_official
from unireid.models.specs import ModelSpec
from unireid.utils.devices import pick_device
from unireid.utils.digests import digest, file_digest
from unireid.utils.errors import UserError, lacks_memory
from unireid.utils.files import atomic_write, read_json, write_json


def save(model: ReidModel, folder: Path) -> None:
    with atomic_write(folder) as draft:
        write_json(draft / "model.json", "model", model.spec.model_dump(mode="json"))
        weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
        save_file(weights, draft / "weights.safetensors")
        if model.image.spec.library == "transformers":
            model.image.trunk.net.config.save_pretrained(draft / "image")
        if model.text and model.text.tokenizer.hub:
            model.text.trunk.net.config.save_pretrained(draft / "text")
            model.text.tokenizer.hub.save_pretrained(draft / "text")


def load(folder: str | Path, device: str | torch.device = "auto") -> ReidModel:
    """Rebuild a saved model, ready to embed. A file is taken as an official RDE or IRRA checkpoint."""
    folder = Path(folder).expanduser().resolve()
    if folder.is_file():
        return import_official(folder).to(pick_device(device)).eval()
    if not (folder / "model.json").is_file():
        raise UserError(f"{folder} holds no model. A study leaves one in OUT/<profile>/model.")
    spec = ModelSpec.parse(read_json(folder / "model.json", "model"), str(folder / "model.json"))
    try:
        with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away.
            model = ReidModel(spec, saved=folder)
        model.load_state_dict(load_file(folder / "weights.safetensors"))
    except Exception as error:  # Three libraries read its parts, and each has its own ways to fail.
        if lacks_memory(error):
            raise
        raise UserError(f"The model in {folder} is damaged: {error}") from None
    return model.to(pick_device(device)).eval()


def model_digest(model: Path) -> str:
    """Changes with a saved model's settings or weights, and not with its place."""
    files = [model] if model.is_file() else [model / "model.json", model / "weights.safetensors"]
    return digest([file_digest(file) for file in files])
