"""Search a folder of person crops by description or by photo."""

import uuid
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from unireid.data.images import read_image
from unireid.data.readers import IMAGE_SUFFIXES, image_names
from unireid.models.model import ReidModel
from unireid.models.storage import load, model_digest
from unireid.utils.errors import UserError
from unireid.utils.files import discard_drafts, flush, read_json, require_folder, write_json
from unireid.utils.settings import Settings

__all__ = ["Index", "build_index", "open_index"]

SIMULATED = "This model was trained on simulated people, so its rankings of real photos mean little."
VECTORS = f"vectors-{'[0-9a-f]' * 32}.safetensors"


class Listing(Settings):
    """`index.json`"""

    model: str
    model_digest: str
    folder: str
    files: list[object]  # below `folder`; pydantic's `str` would refuse a name that is not Unicode
    skipped: list[object]  # a message for each picture that could not be read
    vectors: str  # a file beside this one, with a row for each of `files` under each task's name


@dataclass(frozen=True, eq=False)
class Index:
    folder: Path
    files: list[str] = field(repr=False)
    skipped: list[str] = field(repr=False)
    model: ReidModel = field(repr=False)
    vectors: dict[str, Tensor] = field(repr=False)

    def search(self, text: str | None = None, image: str | Path | None = None, top: int = 10) -> pd.DataFrame:
        """The best matches first: `rank`, `score` (a cosine), `file` (below the folder) and `path`."""
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        if image is not None and text is None:
            query, task = self.model.embed_images([Path(image).expanduser()]), "i2i"
        elif text is not None and image is None:
            query, task = embed_description(self.model, text), "t2i"
        else:
            raise UserError("Give either a text or an image to search by.")
        _say_if_simulated(self.model)
        scores = (self.vectors[task] @ torch.from_numpy(query[0])).numpy()
        best = np.argsort(-scores, kind="stable")[:top]
        files = pd.Series([self.files[row] for row in best], dtype=object)
        paths = pd.Series([str(self.folder / file) for file in files], dtype=object)
        return pd.DataFrame({"rank": files.index + 1, "score": scores[best], "file": files, "path": paths})


def build_index(model: str | Path, folder: str | Path, out: str | Path, *, device: str = "auto") -> Index:
    """Embed every picture below `folder` with the saved `model`, and keep the result in the folder `out`."""
    model, folder, out = (Path(path).expanduser().resolve() for path in (model, folder, out))
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    if not (files := list(image_names(folder))):
        raise UserError(f"{folder} holds no pictures. These count: {' '.join(IMAGE_SUFFIXES)}.")
    if out.is_file():
        raise UserError(f"{out} is a file, and an index is a folder. Choose another name.")
    if (out / "index.json").exists():
        read_json(out / "index.json", "index")  # Someone else's file of that name must not be replaced.
    loaded, identity = load(model, device), model_digest(model)
    _say_if_simulated(loaded)
    require_folder(out)
    with FileLock(out / ".lock"):
        vectors, broken = embed_pictures(loaded, [folder / file for file in files], "indexing")
        if not (files := [file for row, file in enumerate(files) if row not in broken]):
            raise UserError(f"No picture in {folder} can be read. {broken[0]}")
        name, skipped = f"vectors-{uuid.uuid4().hex}.safetensors", list(broken.values())
        save_file(vectors, out / name)
        flush(out / name)
        listing = {"model": str(model), "model_digest": identity, "folder": str(folder), "vectors": name}
        # Until this one file is replaced, the earlier index stands.
        write_json(out / "index.json", "index", listing | {"files": files, "skipped": skipped})
        for earlier in set(out.glob(VECTORS)) - {out / name}:
            earlier.unlink()
        discard_drafts(out)
    for message in skipped:
        warnings.warn(f"Skipped. {message}", stacklevel=2)
    return Index(folder, files, skipped, loaded, vectors)


def open_index(index: str | Path, *, model: str | Path | None = None, device: str = "auto") -> Index:
    """`model` says where the index's model is now, if it has moved."""
    index = Path(index).expanduser().resolve()
    if not (index / "index.json").is_file():
        raise UserError(f"{index} holds no index. Make one with: unireid index MODEL IMAGE_DIR --out INDEX")
    listing = Listing.parse(read_json(index / "index.json", "index"), str(index / "index.json"))
    place, cure = Path(model or listing.model).expanduser(), "Give its place with --model, or index again."
    if not place.exists():
        raise UserError(f"The model of this index is not at {place}. {cure}")
    loaded = load(place, device)
    if model_digest(place) != listing.model_digest:
        raise UserError(f"The model at {place} has changed: it is not the one that made this index. {cure}")
    try:
        vectors = load_file(index / Path(listing.vectors).name)
    except (OSError, SafetensorError) as error:
        raise UserError(f"The index in {index} is damaged; make it again. {error}") from None
    if {len(rows) for rows in vectors.values()} != {len(listing.files)}:
        raise UserError(f"The index in {index} is damaged; make it again. Its files and vectors differ.")
    files, skipped = (list(map(str, names)) for names in (listing.files, listing.skipped))
    return Index(Path(listing.folder), files, skipped, loaded, vectors)


def embed_pictures(
    model: ReidModel, paths: Sequence[str | Path], label: str, delay: float = 0
) -> tuple[dict[str, Tensor], dict[int, str]]:
    """By task, a row for each picture that can be read; and by position, what is wrong with the others."""
    broken: dict[int, str] = {}

    def readable() -> Iterator[np.ndarray]:
        for row, path in enumerate(tqdm(paths, label, unit="picture", mininterval=1, delay=delay)):
            try:
                yield read_image(path, model.spec.image.size)
            except UserError as error:
                broken[row] = str(error)

    vectors = model.embed_pixels(readable(), model.tasks)
    return {task: torch.from_numpy(rows) for task, rows in vectors.items()}, broken


def embed_description(model: ReidModel, text: str) -> np.ndarray:
    tokenizer = model.text_tower.tokenizer
    if not (words := len(tokenizer.words(text))):
        raise UserError("The description holds no words.")
    if words > tokenizer.context - 2:
        warnings.warn(f"Only the first {tokenizer.context - 2} tokens of the text are read.", stacklevel=3)
    return model.embed_texts([text])


def _say_if_simulated(model: ReidModel) -> None:
    if model.spec.simulated:
        warnings.warn(SIMULATED, stacklevel=3)
