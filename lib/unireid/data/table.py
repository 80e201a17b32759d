"""Tables of millions of images: in Arrow's compact columns, and tied to the content of their files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from itertools import islice, starmap
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from joblib import Parallel, delayed
from tqdm import tqdm

from unireid.data.copies import LOOK, image_numbers, look_of
from unireid.data.images import file_state, read_image
from unireid.utils.errors import UserError

# Millions of paths fit in little memory, and a missing value is NaN. pandas 2.2 has another name for it.
TEXT = "str" if pd.__version__ >= "3" else "string[pyarrow_numpy]"
CAPTIONS = pd.ArrowDtype(pa.list_(pa.large_string()))
TESTED = ["test", "query", "gallery"]  # splits
CHUNK = 100_000  # rows that are Python objects at one time
MANY = 200_000  # images in a large set
COMPARED_AT = (128, 64)
HASHES = ["content", "pixels", *LOOK]  # of a file's bytes, and of what it shows; 0 if it cannot be read


def compact(rows: Iterable[tuple], types: dict) -> pd.DataFrame:
    stream = iter(rows)
    chunks = []
    while chunk := list(islice(stream, CHUNK)):
        columns = map(_column, zip(*chunk, strict=True), types.values())
        chunks.append(pd.concat(columns, axis=1, keys=types))
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame(columns=list(types), dtype=TEXT)


def _column(cells: tuple, kind: str) -> pd.Series:
    try:
        return pd.Series(cells, dtype=kind)
    except UnicodeEncodeError:  # Arrow holds only Unicode, and a path may be any bytes.
        return pd.Series(cells, dtype=object)


def as_unicode(name: str) -> str:
    """A file's name as a label: the Latin-1 byte of `é` becomes the four characters `\\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def where(table: pd.DataFrame, wanted: pd.Series | np.ndarray) -> pd.DataFrame:
    """Spares a copy if every row is wanted."""
    return table if wanted.all() else table[wanted]


def has_captions(table: pd.DataFrame) -> bool:
    return bool(caption_counts(table).any())


def caption_counts(table: pd.DataFrame) -> np.ndarray:
    return table["captions"].list.len().to_numpy("int64")


def fingerprint(table: pd.DataFrame) -> str:
    """Changes with any image or label, or with their order, and with no path."""
    return hashlib.sha256(table["stamp"].to_numpy("<u8").tobytes()).hexdigest()[:12]


def inspected(table: pd.DataFrame, root: Path, known: pd.DataFrame | None) -> pd.DataFrame:
    """Opens each image, unless `known` has it as it is now.

    Adds `file` (the path below `root`), its `state`, `HASHES`, the number of its `image`, which copies share,
    `viewpoint` for the camera rule, and `stamp`, which changes with the image or with any of its labels.
    """
    prefix = f"{root}{os.sep}"
    files = ((as_unicode(path.removeprefix(prefix)).replace(os.sep, "/"),) for path in table["path"])
    table = table.reset_index(drop=True)
    table["file"] = compact(files, {"file": TEXT})
    table["state"] = states(table)

    hashes = np.zeros((len(table), len(HASHES)), np.uint64)
    if known is not None:
        same = table[["file", "state"]].reset_index().merge(known[["file", "state", *HASHES]])
        hashes[same["index"]] = same[HASHES]
    is_new = hashes[:, 0] == 0
    paths = table["path"][is_new]
    cores = Parallel(-1 if len(paths) > MANY else 1, return_as="generator")
    opened = cores(map(delayed(_hashes), paths))
    progress = tqdm(opened, f"checking {root.name}", len(paths), unit="image", mininterval=2, delay=5)
    hashes[is_new] = np.fromiter(progress, (np.uint64, len(HASHES)))
    table[HASHES] = hashes
    table["image"] = image_numbers(table)

    facts = _cells(table, "content", "identity", "person", "camera", "video", "split", "captions")
    table["stamp"] = np.fromiter((_hash(ascii(row).encode()) for row in facts), np.uint64)
    table["viewpoint"] = _viewpoints(table)
    return table


def states(table: pd.DataFrame) -> np.ndarray:
    return np.fromiter(starmap(file_state, _cells(table, "path")), np.int64)


def _hashes(path: str) -> tuple:
    try:
        pixels = read_image(path, COMPARED_AT)
    except UserError:
        return (0,) * len(HASHES)
    return _hash(Path(path).read_bytes()), _hash(pixels.tobytes()), *look_of(pixels)


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _viewpoints(table: pd.DataFrame) -> np.ndarray:
    """A number for each camera. Copies share their query's, and an image without one stands alone."""
    queries_first = np.argsort(table["split"] != "query", stable=True)
    copies = table[["identity", "image", "camera"]].iloc[queries_first].groupby(["identity", "image"])
    camera, _ = pd.factorize(copies["camera"].transform("first").sort_index())
    return np.where(camera < 0, table["image"] + len(table), camera.astype(np.uint64))


def _cells(table: pd.DataFrame, *columns: str) -> Iterator[tuple]:
    for start in range(0, len(table), CHUNK):
        yield from zip(*(table[name][start : start + CHUNK].tolist() for name in columns), strict=True)
