"""Keeps what was read of a data set, since opening millions of images takes hours."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pyarrow as pa
from filelock import FileLock
from pandas.api.types import pandas_dtype
from pyarrow import parquet

from unireid.data.reading import Reading
from unireid.data.table import CAPTIONS, TEXT, states
from unireid.utils.digests import digest, source_digest
from unireid.utils.files import atomic_write

CODE = source_digest("data/*.py")
HASHING_CODE = source_digest("data/images.py", "data/copies.py")


def cached(name: str, reader: Callable[[], Reading], recipe: list, folder: Path) -> Reading:
    """`reader()`, which depends on `recipe` and on files, with its images inspected.

    Machines that share `folder` may each have a copy of the data at one path, so each copy has its file.
    """
    stem = f"index-{name}-{digest(ascii([recipe, HASHING_CODE]))}"
    known = None
    with FileLock(folder / f".{name}.lock"):
        for file in folder.glob(f"{stem}-*"):
            try:
                stored = _load(file)
            except Exception:  # Whatever the damage is, the set can be read again.
                file.unlink()
                continue
            if stored.code == CODE and stored.is_current():
                return stored
            if any(states(stored.table) == stored.table["state"]):  # It is of this copy.
                known = stored.table
                outdated = file
        reading = reader().inspect(name, known)
        _save(reading, folder / f"{stem}-{uuid4().hex}.parquet" if known is None else outdated)
        return reading


def _save(reading: Reading, file: Path) -> None:
    notes: dict = dict(vars(reading), root=None, code=CODE)
    table = notes.pop("table")
    if table["path"].dtype == object:  # Some are not Unicode.
        table = table.assign(path=table["path"].map(os.fsencode))
    with atomic_write(file) as draft, draft.open("wb") as content:
        parquet.write_table(pa.table(table).replace_schema_metadata({"notes": json.dumps(notes)}), content)


def _load(file: Path) -> Reading:
    with file.open("rb") as content:
        stored = parquet.read_table(content)
    types = {
        pa.int64(): pd.Int64Dtype(),
        pa.large_string(): pandas_dtype(TEXT),
        stored["captions"].type: CAPTIONS,
    }
    table = stored.to_pandas(types_mapper=types.get).astype({"state": "int64"})
    if table["path"].dtype == object:
        table["path"] = pd.Series(map(os.fsdecode, table["path"]), dtype=object)
    reading = Reading(file)
    vars(reading).update(json.loads(stored.schema.metadata[b"notes"]), table=table)
    return reading
