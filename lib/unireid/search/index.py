"""An index: a folder's images with their vectors, ready to be searched."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data.images import FilePath, ImageSource, file_state
from unireid.data.reading import Reading
from unireid.models.model import ReidModel, Task
from unireid.models.storage import load, locate, model_digest
from unireid.search.folders import digest_of, embed_folder
from unireid.search.store import Vectors, keep_part, known_parts, read_index, vectors_in_use, write_index
from unireid.utils.errors import UserError
from unireid.utils.files import require_folder
from unireid.utils.points import unicode, write_points

SIMULATED = "This model was trained on simulated people, so its rankings of real photos mean little."
COLUMNS = ["rank", "score", "file", "path"]
UNCHANGED = 0.999  # the least cosine of one image's embeddings, in any precision and on any device


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    folder: Path
    files: list[str]  # below `folder`
    digests: list[str]
    skipped: list[str]
    model: ReidModel
    model_place: str | Path  # as `load` takes it
    vectors: Vectors  # a row for each file
    embedded: int = 0  # how many files `build_index` had to embed
    _walked: dict[str, int] = field(default_factory=dict)  # the state of each folder when it was listed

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
        self._say_if_incomplete()
        if text is not None:
            found = self._ranked(embed_description(self.model, text)[0], "t2i", top)
        elif isinstance(image, FilePath) and Path(image).expanduser().is_dir():
            queries = embed_folder(self.model, Path(image).expanduser(), desc="searching", delay=5)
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

    def export(self, file: str | Path) -> None:
        """Parquet, with each image's `embedding` for photo queries, and its `t2i_embedding` for text ones."""
        paths = [unicode(str(self.folder / name)) for name in self.files]
        rows = pd.DataFrame({"file": list(map(unicode, self.files)), "path": paths})
        names = {"i2i": "embedding", "t2i": "t2i_embedding"}
        write_points(
            [(rows, {names[task]: self.vectors[task] for task in self.model.tasks})], Path(file).expanduser()
        )

    def _say_if_incomplete(self) -> None:
        if self._walked and all(file_state(place) == state for place, state in self._walked.items()):
            return
        reading = Reading(self.folder)
        skipped = "\n".join(self.skipped)
        unlisted = set(reading.images_in(self.folder)).difference(self.files)
        lacking = sorted(file for file in unlisted if f"{os.sep}{Path(file)}: " not in skipped)
        self._walked.clear()
        self._walked.update(reading.sources)
        if lacking:
            warnings.warn(
                f"Images that the index lacks, and so cannot find: {len(lacking):,}, such as {lacking[0]}. "
                "Index the folder again, which embeds only those.",
                stacklevel=3,
            )

    def _ranked(self, query: np.ndarray, task: Task, top: int) -> list[dict]:
        """As the files are now. It goes down the stored ranking until `top` files have held their score."""
        stored = self.vectors[task] @ query
        hits = {}
        held = 0
        changed = []
        gone = []
        for row in np.argsort(-stored, stable=True):
            file = self.files[row]
            vector = self.vectors[task][row]
            hits[file] = stored[row]
            if not self.digests or digest_of(self.folder / file) != self.digests[row]:
                try:
                    vector = self.model.embed_images(self.folder / file, task)[0]
                except UserError:
                    gone.append(file)
                    del hits[file]
                    continue
                hits[file] = vector @ query
            is_changed = vector @ self.vectors[task][row] < UNCHANGED
            if is_changed:
                changed.append(file)
            held += not is_changed or hits[file] >= stored[row]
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
    """Embed every image below `folder` with `model`, and keep the result in the folder `out`.

    What that model has embedded for `out` before is not embedded again.
    """
    model = locate(model)
    folder = Path(folder).expanduser().resolve()
    out = Path(out).expanduser().resolve()
    require_folder(out, to_write=False)
    vectors_in_use(out)
    loaded = load(model, device)
    require_folder(out)
    key = model_digest(model)
    found = embed_folder(loaded, folder, known_parts(out, key), partial(keep_part, out, key), desc="indexing")
    say_if_simulated(loaded)
    places = {"model": str(model), "model_digest": key, "folder": str(folder), "place": str(out)}
    files = {"files": found.files, "digests": found.digests, "skipped": found.skipped}
    write_index(out, places | files, found.vectors)
    return Index(folder, found.files, found.digests, found.skipped, loaded, model, found.vectors, found.new)


def open_index(index: str | Path, *, model: str | Path | None = None, device: str = "auto") -> Index:
    """`model` says where the index's model is now, if it has moved."""
    index = Path(index).expanduser()
    listing, vectors = read_index(index)

    def now(path: str) -> str:
        """If it has gone, it may have moved along with the index."""
        if listing.place and Path(path).is_absolute() and not Path(path).exists():
            moved = (index / os.path.relpath(path, listing.place)).resolve()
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
    return Index(
        Path(now(str(listing.folder))), files, listing.digests, listing.skipped, loaded, place, vectors
    )


def embed_description(model: ReidModel, text: str) -> np.ndarray:
    tokenizer = model.text_tower.tokenizer
    words = len(tokenizer.words(text))
    if not words:
        raise UserError("The description holds no words.")
    if words > tokenizer.context - 2:
        warnings.warn(f"Only the first {tokenizer.context - 2} tokens of the text are read.", stacklevel=3)
    return model.embed_texts([text])


def say_if_simulated(model: ReidModel) -> None:
    if model.spec.simulated:
        warnings.warn(SIMULATED, stacklevel=3)
