"""Search a folder of person crops by description or by photo."""

import os
import uuid
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from filelock import FileLock
from tqdm import tqdm

from unireid.data.images import FilePath, ImageSource, read_image
from unireid.data.loader import read_ahead
from unireid.data.reading import IMAGE_SUFFIXES, Reading
from unireid.models.model import ReidModel, Task
from unireid.models.storage import load, locate, model_digest
from unireid.utils.digests import file_digest
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write, discard_drafts, flush, read_json, require_folder, write_json
from unireid.utils.settings import Settings

SIMULATED = "This model was trained on simulated people, so its rankings of real photos mean little."
VECTORS = f"vectors-{'[0-9a-f]' * 32}.safetensors"
COLUMNS = ["rank", "score", "file", "path"]
ROUNDING = 1e-4  # An image's score may differ by so much between two batches or two devices.


class Listing(Settings):
    """`index.json`. Paths are `Any`, since pydantic's `str` would refuse one that is not Unicode."""

    model: Any
    model_digest: str
    folder: Any
    place: Any = None  # where this file was written
    files: list[Any]  # below `folder`
    digests: list[str] = []  # of each of `files`; format 1 has none
    skipped: list[Any]  # a message for each image that could not be read
    vectors: str  # a file beside this one, with a row for each of `files` under each task's name


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    folder: Path
    files: list[str]  # below `folder`
    digests: list[str]
    skipped: list[str]
    model: ReidModel
    vectors: dict  # by task, a row for each file

    def search(
        self, text: str | None = None, image: ImageSource | None = None, top: int = 10, min_score: float = -1
    ) -> pd.DataFrame:
        """The best matches first: `rank`, `score` (a cosine), `file` (below the folder) and `path`.

        If `image` is a folder, each image below it is a query, and is named in a first column, `query`.
        """
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        if not -1 <= min_score <= 1:
            raise UserError(f"The least score is a cosine, from -1 to 1, and not {min_score}.")
        if (text is None) == (image is None):
            raise UserError("Give either a text or an image to search by.")
        if not self.folder.is_dir():
            raise UserError(f"The images of this index were in {self.folder}, which is gone. Index again.")
        if text is not None:
            found = self._ranked(embed_description(self.model, text)[0], "t2i", top)
        elif isinstance(image, FilePath) and Path(image).expanduser().is_dir():
            queries = _embed_folder(self.model, Path(image).expanduser(), "searching", delay=5)
            found = [
                {"query": file} | hit
                for file, vector in zip(queries.files, queries.vectors["i2i"], strict=True)
                for hit in self._ranked(vector, "i2i", top)
            ]
        else:
            found = self._ranked(self.model.embed_images([image])[0], "i2i", top)  # type: ignore[list-item]
        say_if_simulated(self.model)
        # As objects, since a path need not be Unicode.
        table = pd.DataFrame(found, columns=None if found else COLUMNS, dtype=object)
        table = table.astype({"rank": int, "score": float})
        return table[table["score"].clip(-1, 1) >= min_score].reset_index(drop=True)

    def _ranked(self, query: np.ndarray, task: Task, top: int) -> list[dict]:
        """As the files are now. It goes down the stored ranking until `top` files have held their score."""
        stored = self.vectors[task] @ query
        hits = {}
        held = 0
        changed = []
        gone = []
        for row in np.argsort(-stored, stable=True):
            file = self.files[row]
            score = stored[row]
            if not self.digests or _digest(self.folder / file) != self.digests[row]:
                try:
                    score = self.model.embed_images(self.folder / file, task)[0] @ query
                except UserError:
                    gone.append(file)
                    continue
            hits[file] = score
            if abs(score - stored[row]) > ROUNDING:
                changed.append(file)
            held += score > stored[row] - ROUNDING
            if held == top:
                break
        for fate, files in (
            ("changed and embedded again", changed),
            ("gone or unreadable, and left out", gone),
        ):
            if files:
                warnings.warn(
                    f"Images {fate}: {len(files):,}, such as {files[0]}. Make the index again.",
                    stacklevel=3,
                )
        return [
            {"rank": rank, "score": score, "file": file, "path": str(self.folder / file)}
            for rank, (file, score) in enumerate(Counter(hits).most_common(top), 1)
        ]


def build_index(model: str | Path, folder: str | Path, out: str | Path, *, device: str = "auto") -> Index:
    """Embed every image below `folder` with `model`, and keep the result in the folder `out`."""
    model = locate(model)
    folder = Path(folder).expanduser().resolve()
    out = Path(out).expanduser().resolve()
    require_folder(out, to_write=False)
    _vectors_in_use(out)
    loaded = load(model, device)
    require_folder(out)
    listing = {
        "model": str(model),
        "model_digest": model_digest(model),
        "folder": str(folder),
        "place": str(out),
    }
    index = _embed_folder(loaded, folder, "indexing")
    say_if_simulated(loaded)
    _write(out, listing, index)
    return index


def open_index(index: str | Path, *, model: str | Path | None = None, device: str = "auto") -> Index:
    """`model` says where the index's model is now, if it has moved."""
    file = Path(index).expanduser() / "index.json"
    if not file.is_file():
        raise UserError(f"{index} holds no index. Make one with: unireid index MODEL IMAGE_DIR --out INDEX")
    listing = Listing.parse(read_json(file, "index"), str(file))

    def now(path: str) -> str:
        """If it has gone, it may have moved along with the index."""
        if listing.place and Path(path).is_absolute() and not Path(path).exists():
            moved = (file.parent / os.path.relpath(path, listing.place)).resolve()
            return str(moved) if moved.exists() else path
        return path

    place = locate(model or now(str(listing.model)))
    cure = "Give its place with --model, or index again."
    if isinstance(place, Path) and not place.exists():
        raise UserError(f"The model of this index is not at {place}. {cure}")
    loaded = load(place, device)
    if model_digest(place) != listing.model_digest:
        raise UserError(f"The model at {place} has changed: it is not the one that made this index. {cure}")
    files = list(map(str, listing.files))
    try:
        vectors = safetensors.numpy.load(file.with_name(listing.vectors).read_bytes())
        if not vectors or {*map(len, vectors.values()), len(listing.digests or files)} != {len(files)}:
            raise ValueError("Its files and vectors differ.")
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"The index in {index} is damaged; make it again. {error}") from None
    return Index(Path(now(str(listing.folder))), files, listing.digests, listing.skipped, loaded, vectors)


def embed_description(model: ReidModel, text: str) -> np.ndarray:
    tokenizer = model.text_tower.tokenizer
    words = len(tokenizer.words(text))
    if not words:
        raise UserError("The description holds no words.")
    if words > tokenizer.context - 2:
        warnings.warn(f"Only the first {tokenizer.context - 2} tokens of the text are read.", stacklevel=3)
    return model.embed_texts([text])


def _embed_folder(model: ReidModel, folder: Path, label: str, delay: float = 0) -> Index:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    reading = Reading(folder)
    files = list(reading.images_in(folder))
    skipped = reading.left_out
    if not (files or skipped):
        raise UserError(f"{folder} holds no images. These count: {' '.join(IMAGE_SUFFIXES)}.")
    digests = {}

    def read(file: str) -> np.ndarray | None:
        digest = _digest(folder / file)  # first, so that a file which changes meanwhile counts as changed
        try:
            image = read_image(folder / file, model.spec.image.size)
        except UserError as error:
            skipped.append(str(error))
            return None
        digests[file] = digest
        return image

    images = read_ahead(read, tqdm(files, label, unit="image", mininterval=1, delay=delay), model.device)
    vectors = model.embed_pixels((image for image in images if image is not None), model.tasks)
    if not digests:
        raise UserError(f"No image in {folder} can be used. {skipped[0]}")
    for message in skipped:
        warnings.warn(f"Skipped. {message}", stacklevel=3)
    files = [file for file in files if file in digests]
    return Index(folder, files, [digests[file] for file in files], skipped, model, vectors)


def _write(out: Path, listing: dict, index: Index) -> None:
    """Until `index.json` is replaced, which comes last, the earlier index stands."""
    file = out / f"vectors-{uuid.uuid4().hex}.safetensors"
    listing |= {
        "files": index.files,
        "digests": index.digests,
        "skipped": index.skipped,
        "vectors": file.name,
    }
    with FileLock(out / ".unireid-index.lock"):
        earlier = _vectors_in_use(out)
        discard_drafts(out)
        try:
            with atomic_write(file) as draft:
                draft.write_bytes(safetensors.numpy.save(index.vectors))  # `save_file` hides a full disk.
                flush(draft)
            write_json(out / "index.json", "index", listing)
        finally:
            for unused in {*earlier, file} - _vectors_in_use(out):
                unused.unlink(missing_ok=True)


def _vectors_in_use(out: Path) -> set[Path]:
    """The file that an index in `out` wrote. Someone else's `index.json` is refused, not replaced."""
    file = out / "index.json"
    ours = set(out.glob(VECTORS))
    # One that was cut short beside our vectors is ours.
    if not file.exists() or (ours and not file.read_bytes().rstrip().endswith(b"}")):
        return set()
    name = read_json(file, "index").get("vectors")
    return {each for each in ours if each.name == name}


def _digest(file: Path) -> str:
    try:
        return file_digest(file) if file.is_file() else ""
    except OSError:
        return ""


def say_if_simulated(model: ReidModel) -> None:
    if model.spec.simulated:
        warnings.warn(SIMULATED, stacklevel=3)
