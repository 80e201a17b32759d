"""Search a folder of person crops by description or by photo."""

import os
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from unireid.data.images import ImageSource, read_image
from unireid.data.loader import read_ahead
from unireid.data.readers import IMAGE_SUFFIXES, image_names
from unireid.models.model import ReidModel, Task
from unireid.models.storage import load, locate, model_digest
from unireid.utils.digests import file_digest
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write, discard_drafts, flush, read_json, require_folder, write_json
from unireid.utils.settings import Settings

SIMULATED = "This model was trained on simulated people, so its rankings of real photos mean little."
VECTORS = f"vectors-{'[0-9a-f]' * 32}.safetensors"
ROUNDING = 1e-4  # A picture's score may differ by so much between two batches or two devices.


class Listing(Settings):
    """`index.json`. Paths are `Any`, since pydantic's `str` would refuse one that is not Unicode."""

    model: Any
    model_digest: str
    folder: Any
    files: list[Any]  # below `folder`
    digests: list[str] = []  # of each of `files`; format 1 has none
    skipped: list[Any]  # a message for each picture that could not be read
    vectors: str  # a file beside this one, with a row for each of `files` under each task's name


@dataclass(frozen=True, eq=False)
class Index:
    folder: Path
    files: list[str] = field(repr=False)
    digests: list[str] = field(repr=False)
    skipped: list[str] = field(repr=False)
    model: ReidModel = field(repr=False)
    vectors: dict[str, Tensor] = field(repr=False)

    def search(
        self, text: str | None = None, image: ImageSource | None = None, top: int = 10, min_score: float = -1
    ) -> pd.DataFrame:
        """The best matches first: `rank`, `score` (a cosine), `file` (below the folder) and `path`.

        If `image` is a folder, each picture below it is a query, and is named in a first column, `query`.
        """
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        if not -1 <= min_score <= 1:
            raise UserError(f"The least score is a cosine, from -1 to 1, and not {min_score}.")
        if (text is None) == (image is None):
            raise UserError("Give either a text or an image to search by.")
        if not self.folder.is_dir():
            raise UserError(f"The pictures of this index were in {self.folder}, which is gone. Index again.")
        if text is not None:
            found = self._ranked(embed_description(self.model, text)[0], "t2i", top)
        elif isinstance(image, str | os.PathLike) and (folder := Path(image).expanduser()).is_dir():
            files, vectors, _ = _embed_folder(self.model, folder, _pictures_in(folder), "searching", delay=5)
            found = pd.concat(
                [self._ranked(query, "i2i", top) for query in vectors["i2i"].numpy()], keys=range(len(files))
            )
            queries = [files[number] for number, _ in found.index]
            found.insert(0, "query", pd.Series(queries, found.index, dtype=object))
        else:
            found = self._ranked(self.model.embed_images([image])[0], "i2i", top)  # type: ignore[list-item]
        say_if_simulated(self.model)
        return found[found["score"].clip(-1, 1) >= min_score].reset_index(drop=True)

    def _ranked(self, query: np.ndarray, task: Task, top: int) -> pd.DataFrame:
        hits = self._hits(query, task, top)
        best = sorted(hits, key=hits.__getitem__, reverse=True)[:top]
        files = pd.Series(best, dtype=object)
        paths = pd.Series([str(self.folder / file) for file in best], dtype=object)
        scores = np.array([hits[file] for file in best])
        return pd.DataFrame({"rank": files.index + 1, "score": scores, "file": files, "path": paths})

    def _hits(self, query: np.ndarray, task: Task, top: int) -> dict[str, float]:
        """Scores by file, as the files are now. It goes down the stored ranking until `top` have held."""
        stored, hits, held = self.vectors[task].numpy() @ query, {}, 0
        changed, gone = [], []
        for row in np.argsort(-stored, kind="stable"):
            file, score = self.files[row], stored[row]
            try:
                if not self.digests or file_digest(self.folder / file) != self.digests[row]:
                    score = self.model.embed_images(self.folder / file, task)[0] @ query
            except (OSError, UserError):
                gone.append(file)
                continue
            hits[file] = float(score)
            if abs(score - stored[row]) > ROUNDING:
                changed.append(file)
            if (held := held + (score > stored[row] - ROUNDING)) == top:
                break
        outdated = {"changed and embedded again": changed, "gone or unreadable, and left out": gone}
        for fate, files in outdated.items():
            if files:
                message = f"Pictures {fate}: {len(files):,}, such as {files[0]}."
                warnings.warn(f"{message} Make the index again to bring it up to date.", stacklevel=3)
        return hits


def build_index(model: str | Path, folder: str | Path, out: str | Path, *, device: str = "auto") -> Index:
    """Embed every picture below `folder` with `model`, and keep the result in the folder `out`."""
    model, (folder, out) = locate(model), (Path(path).expanduser().resolve() for path in (folder, out))
    files = _pictures_in(folder)
    require_folder(out, to_write=False)
    _vectors_in_use(out)
    loaded, identity = load(model, device), model_digest(model)
    say_if_simulated(loaded)
    require_folder(out)
    # Hashed first, so that a file which changes in the meantime counts as changed.
    hashed = {
        file: _digest_if_readable(folder / file) for file in tqdm(files, "hashing", unit="picture", delay=5)
    }
    files, vectors, skipped = _embed_folder(loaded, folder, files, "indexing")
    digests = [hashed[file] for file in files]
    listing = {"model": str(model), "model_digest": identity, "folder": str(folder)}
    _write(out, listing | {"files": files, "digests": digests, "skipped": skipped}, vectors)
    return Index(folder, files, digests, skipped, loaded, vectors)


def open_index(index: str | Path, *, model: str | Path | None = None, device: str = "auto") -> Index:
    """`model` says where the index's model is now, if it has moved."""
    index = Path(index).expanduser().resolve()
    if not (index / "index.json").is_file():
        raise UserError(f"{index} holds no index. Make one with: unireid index MODEL IMAGE_DIR --out INDEX")
    listing = Listing.parse(read_json(index / "index.json", "index"), str(index / "index.json"))
    place = locate(model or str(listing.model))
    cure = "Give its place with --model, or index again."
    if isinstance(place, Path) and not place.exists():
        raise UserError(f"The model of this index is not at {place}. {cure}")
    loaded = load(place, device)
    if model_digest(place) != listing.model_digest:
        raise UserError(f"The model at {place} has changed: it is not the one that made this index. {cure}")
    try:
        vectors = safetensors.torch.load((index / Path(listing.vectors).name).read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"The index in {index} is damaged; make it again. {error}") from None
    files, skipped = (list(map(str, names)) for names in (listing.files, listing.skipped))
    if {*map(len, vectors.values()), len(listing.digests or files)} != {len(files)} or not vectors:
        raise UserError(f"The index in {index} is damaged; make it again. Its files and vectors differ.")
    return Index(Path(str(listing.folder)), files, listing.digests, skipped, loaded, vectors)


def embed_pictures(
    model: ReidModel, paths: Sequence[str | Path], label: str, delay: float = 0
) -> tuple[dict[str, Tensor], dict[int, str]]:
    """By task, a row for each picture that can be read; and by position, what is wrong with the others."""
    broken: dict[int, str] = {}

    def read(row: int) -> np.ndarray | None:
        try:
            return read_image(paths[row], model.spec.image.size)
        except UserError as error:
            broken[row] = str(error)
            return None

    images = read_ahead(read, range(len(paths)), model.device)
    shown = tqdm(images, label, len(paths), unit="picture", mininterval=1, delay=delay)
    vectors = model.embed_pixels((image for image in shown if image is not None), model.tasks)
    return {task: torch.from_numpy(rows) for task, rows in vectors.items()}, dict(sorted(broken.items()))


def embed_description(model: ReidModel, text: str) -> np.ndarray:
    tokenizer = model.text_tower.tokenizer
    if not (words := len(tokenizer.words(text))):
        raise UserError("The description holds no words.")
    if words > tokenizer.context - 2:
        warnings.warn(f"Only the first {tokenizer.context - 2} tokens of the text are read.", stacklevel=3)
    return model.embed_texts([text])


def _pictures_in(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder.")
    if not (files := list(image_names(folder))):
        raise UserError(f"{folder} holds no pictures. These count: {' '.join(IMAGE_SUFFIXES)}.")
    return files


def _embed_folder(
    model: ReidModel, folder: Path, files: list[str], label: str, delay: float = 0
) -> tuple[list[str], dict[str, Tensor], list[str]]:
    """The files that can be read, their vectors, and what is wrong with each of the others."""
    vectors, broken = embed_pictures(model, [folder / file for file in files], label, delay)
    if len(broken) == len(files):
        raise UserError(f"No picture in {folder} can be read. {broken[0]}")
    for message in broken.values():
        warnings.warn(f"Skipped. {message}", stacklevel=3)
    return [file for row, file in enumerate(files) if row not in broken], vectors, list(broken.values())


def _write(out: Path, listing: dict[str, Any], vectors: dict[str, Tensor]) -> None:
    """Until `index.json` is replaced, which comes last, the earlier index stands."""
    file = out / f"vectors-{uuid.uuid4().hex}.safetensors"
    with FileLock(out / ".unireid-index.lock"):
        earlier = _vectors_in_use(out)
        discard_drafts(out)
        try:
            with atomic_write(file) as draft:
                draft.write_bytes(safetensors.torch.save(vectors))  # `save_file` hides a full disk's OSError.
                flush(draft)
            write_json(out / "index.json", "index", listing | {"vectors": file.name})
        finally:
            for unused in {*earlier, file} - _vectors_in_use(out):
                unused.unlink(missing_ok=True)


def _vectors_in_use(out: Path) -> set[Path]:
    """The file that an index in `out` wrote. Someone else's `index.json` is refused, not replaced."""
    if not (out / "index.json").exists():
        return set()
    name = read_json(out / "index.json", "index").get("vectors")
    return {file for file in out.glob(VECTORS) if file.name == name}


def _digest_if_readable(file: Path) -> str:
    return file_digest(file) if file.is_file() and os.access(file, os.R_OK) else ""


def say_if_simulated(model: ReidModel) -> None:
    if model.spec.simulated:
        warnings.warn(SIMULATED, stacklevel=3)
