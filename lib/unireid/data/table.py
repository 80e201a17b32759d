"""Tables of millions of pictures: in Arrow's compact columns, and read from the disk only once."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from filelock import FileLock
from pyarrow import parquet

from unireid.utils.digests import digest, source_digest
from unireid.utils.files import atomic_write

CAPTIONS = pd.ArrowDtype(pa.list_(pa.large_string()))
CHUNK = 100_000  # rows that are Python objects at one time
MANY = 200_000  # A larger set is indexed once, and its files are not looked at one by one.


def compact(rows: Iterable[tuple[Any, ...]], types: dict[str, Any]) -> pd.DataFrame:
    stream, chunks = iter(rows), []
    while chunk := list(islice(stream, CHUNK)):
        columns = zip(types, zip(*chunk, strict=True), strict=True)
        chunks.append(pd.DataFrame({name: pd.array(list(cells), types[name]) for name, cells in columns}))
    return pd.concat(chunks, ignore_index=True) if chunks else pd.DataFrame(columns=list(types))


def where(table: pd.DataFrame, wanted: pd.Series) -> pd.DataFrame:
    """Spares a copy if every row is wanted."""
    return table if wanted.all() else table[wanted]


def sampled(table: pd.DataFrame, pictures: int | None) -> pd.DataFrame:
    """At most so many training pictures: whole people, and the same ones for every seed."""
    if pictures is None:
        return table
    sizes = table.loc[table["split"] == "train", "person"].value_counts().sort_index()
    total = sizes.iloc[np.random.default_rng(0).permutation(len(sizes))].cumsum()
    return where(table, ~(table["person"].map(total) > pictures) | (table["split"] != "train"))


def indexed(table: pd.DataFrame, name: str, root: Path) -> pd.DataFrame:
    """Adds `dataset`, `file` (the path below `root`) and `stamp`, which changes with the row or its file."""
    files = table["path"].str.removeprefix(f"{root}{os.sep}").str.replace(os.sep, "/")
    table = table.assign(dataset=name, file=files).astype({"captions": CAPTIONS}).reset_index(drop=True)
    stamps = np.zeros(len(table), dtype=np.uint32)
    for start in range(0, len(table), CHUNK):
        rows = table[start : start + CHUNK]
        facts = [pa.array(rows[column]).to_pylist() for column in ("file", "person", "camera", "captions")]
        if len(table) <= MANY:
            facts.append([Path(path).stat().st_size for path in rows["path"]])
        stamps[start : start + CHUNK] = [zlib.crc32(ascii(row).encode()) for row in zip(*facts, strict=True)]
    return table.assign(stamp=stamps)


def content_hashes(paths: Iterable[str]) -> np.ndarray:
    """64 bits for each file, equal for copies under any name."""
    digests = (hashlib.sha256(Path(path).read_bytes()).digest()[:8] for path in paths)
    return np.frombuffer(b"".join(digests), "<u8")


def fingerprint(table: pd.DataFrame) -> str:
    """Changes with the rows, but not with the place of the data root."""
    return hashlib.sha256(table["stamp"].to_numpy("<u4").tobytes()).hexdigest()[:12]


def remembered(
    read: Callable[[], pd.DataFrame], source: Path, recipe: Any, cache: Path, is_sample: bool
) -> pd.DataFrame:
    """`read()`, kept in `cache` if large or a sample, until something at the top of `source` changes."""
    state = [(path.name, path.lstat().st_size, path.lstat().st_mtime_ns) for path in sorted(source.iterdir())]
    file = cache / f"index-{digest([str(source), state, recipe, source_digest('data/*.py')])}.parquet"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{source.name}.lock"):
        if not file.exists():
            if len(table := read()) > MANY or is_sample:
                with atomic_write(file) as draft:
                    table.to_parquet(draft)
            return table
    stored = parquet.read_table(file)
    types = {pa.int64(): pd.Int64Dtype(), stored["captions"].type: CAPTIONS}
    return stored.to_pandas(types_mapper=types.get, ignore_metadata=True)
