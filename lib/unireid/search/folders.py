"""A folder's images as vectors. A file is known by its content, so none is embedded twice."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from unireid.data.images import read_image
from unireid.data.loader import read_ahead
from unireid.data.reading import IMAGE_SUFFIXES, Reading
from unireid.models.model import ReidModel
from unireid.search.store import Part, Vectors
from unireid.utils.digests import file_digest
from unireid.utils.errors import UserError, require

PART = {"cpu": 128, "cuda": 16_384}  # images: some seconds of a large model's work


class Embedded(NamedTuple):
    files: list[str]  # below the folder
    digests: list[str]
    skipped: list[str]
    vectors: Vectors
    new: int  # how many were embedded now


def embed_folder(
    model: ReidModel,
    folder: Path,
    known: Sequence[Part] = (),
    keep: Callable[[Part], None] | None = None,
    **bar: object,
) -> Embedded:
    """`keep` is given each new part as it is done, and `bar` has the options of the progress bar."""
    require(folder.is_dir(), f"{folder} is not a folder.")
    reading = Reading(folder)
    digests = {file: digest_of(folder / file) for file in reading.images_in(folder)}
    skipped = reading.left_out
    require(digests or skipped, f"{folder} holds no images. These count: {' '.join(IMAGE_SUFFIXES)}.")
    have = {digest for part in known for digest in part[0]}
    wanted = [file for file in digests if digests[file] not in have]

    def read(file: str) -> np.ndarray | None:
        try:
            image = read_image(folder / file, model.spec.image.size)
            require(digest_of(folder / file) == digests[file], f"{folder / file} changed as it was read.")
        except UserError as error:
            skipped.append(str(error))
            return None
        return image

    parts = list(known)
    images = zip(wanted, read_ahead(read, wanted, model.device), strict=True)
    with tqdm(total=len(wanted), unit="image", mininterval=1, disable=not wanted, **bar) as progress:

        def readable(count: int, done: list[str]) -> Iterator[np.ndarray]:
            for file, image in islice(images, count):
                if image is None:
                    progress.update()
                else:
                    done.append(digests[file])
                    yield image

        size = PART.get(model.device.type, PART["cpu"])
        for _ in range(0, len(wanted), size):
            done: list[str] = []
            parts.append((done, model.embed_pixels(readable(size, done), model.tasks, progress.update)))
            if keep and done:
                keep(parts[-1])

    rows = {digest: row for row, digest in enumerate(digest for part in parts for digest in part[0])}
    files = [file for file in digests if digests[file] in rows]
    if not files:
        raise UserError(f"No image in {folder} can be used. {skipped[0]}")
    for message in skipped:
        warnings.warn(f"Skipped. {message}", stacklevel=3)
    order = [rows[digests[file]] for file in files]
    vectors: Vectors = {
        task: np.concatenate([part[1][task] for part in parts])[order] for task in model.tasks
    }
    new = len(set(files).intersection(wanted))
    return Embedded(files, [digests[file] for file in files], skipped, vectors, new)


def digest_of(file: Path) -> str:
    """Empty if it cannot be read."""
    with suppress(OSError):
        if file.is_file():
            return file_digest(file)
    return ""
