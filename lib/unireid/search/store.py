"""An index as files: `index.json`, the vectors that it names, and those of an indexing that was cut short."""

import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from unireid.utils.errors import UserError, require
from unireid.utils.files import atomic_write, discard_drafts, flush, read_json, write_json
from unireid.utils.settings import Settings

ANY_ID = "[0-9a-f]" * 32
Vectors = dict[Any, np.ndarray]  # by task, a row for each image
Part = tuple[list[str], Vectors]  # with the digest of each image's file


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


def read_index(folder: Path) -> tuple[Listing, Vectors]:
    file = folder / "index.json"
    require(
        file.is_file(), f"{folder} holds no index. Make one with: unireid index MODEL IMAGE_DIR --out INDEX"
    )
    listing = Listing.parse(read_json(file, "index"), str(file))
    try:
        vectors = safetensors.numpy.load(file.with_name(listing.vectors).read_bytes())
        sizes = {*map(len, vectors.values()), len(listing.digests or listing.files)}
        if not vectors or sizes != {len(listing.files)}:
            raise ValueError("Its files and vectors differ.")
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"The index in {folder} is damaged; make it again. {error}") from None
    return listing, vectors


def write_index(out: Path, listing: dict, vectors: Vectors) -> None:
    """Until `index.json` is replaced, which comes last, the earlier index stands."""
    file = out / f"vectors-{uuid.uuid4().hex}.safetensors"
    with FileLock(out / ".unireid-index.lock"):
        earlier = vectors_in_use(out)
        discard_drafts(out)
        try:
            _save(file, vectors)
            write_json(out / "index.json", "index", listing | {"vectors": file.name})
        finally:
            for unused in {*earlier, file} - vectors_in_use(out):
                unused.unlink(missing_ok=True)
        for part in out.glob(f".unfinished-*-{ANY_ID}"):
            part.unlink()


def vectors_in_use(out: Path) -> set[Path]:
    """The file that an index in `out` wrote. Someone else's `index.json` is refused, not replaced."""
    file = out / "index.json"
    ours = set(out.glob(f"vectors-{ANY_ID}.safetensors"))
    # One that was cut short beside our vectors is ours.
    if not file.exists() or (ours and not file.read_bytes().rstrip().endswith(b"}")):
        return set()
    name = read_json(file, "index").get("vectors")
    return {each for each in ours if each.name == name}


def keep_part(out: Path, model_digest: str, part: Part) -> None:
    """So that an interruption does not lose it."""
    digests, vectors = part
    as_bytes = np.frombuffer(bytes.fromhex("".join(digests)), np.uint8).reshape(len(digests), -1)
    with FileLock(out / ".unireid-index.lock"):
        _save(out / f".unfinished-{model_digest}-{uuid.uuid4().hex}", vectors | {"digests": as_bytes})


def known_parts(out: Path, model_digest: str) -> list[Part]:
    """What this model has embedded for `out` before. What is damaged is embedded again."""
    parts = []
    with suppress(UserError):
        listing, vectors = read_index(out)
        if listing.model_digest == model_digest and listing.digests:
            parts.append((listing.digests, vectors))
    for file in out.glob(f".unfinished-{model_digest}-{ANY_ID}"):
        with suppress(OSError, safetensors.SafetensorError):
            vectors = safetensors.numpy.load(file.read_bytes())
            parts.append(([row.tobytes().hex() for row in vectors.pop("digests")], vectors))
    return parts


def _save(file: Path, arrays: dict) -> None:
    with atomic_write(file) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays))  # `save_file` hides a full disk.
        flush(draft)
