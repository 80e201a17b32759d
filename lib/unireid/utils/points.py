"""Embeddings as a Parquet file, for other tools."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from unireid.utils.files import FORMATS, atomic_write, require_own


def write_points(parts: Iterable[tuple[pd.DataFrame, Mapping[str, np.ndarray]]], file: Path) -> None:
    """Each part is a table with a `path`, and matrices that become further columns. They are stacked."""
    require_own(file, _is_ours)
    tables = []
    for rows, matrices in parts:
        table = pa.Table.from_pandas(rows.assign(path=rows["path"].map(unicode)), preserve_index=False)
        for name, matrix in matrices.items():
            lists = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
            table = table.append_column(name, lists.cast(pa.large_list(pa.float32())))
        tables.append(table)
    stamp = {"format": "points", "version": str(FORMATS["points"])}
    with atomic_write(file, _is_ours) as draft, draft.open("wb") as opened:
        parquet.write_table(pa.concat_tables(tables).replace_schema_metadata(stamp), opened)


def unicode(text: str) -> str:
    """A path may hold bytes that are not Unicode, which neither Parquet nor a browser takes."""
    return text.encode(errors="backslashreplace").decode()


def _is_ours(file: Path) -> bool:
    with file.open("rb") as opened:  # pyarrow refuses a name that is not Unicode.
        return (parquet.read_schema(opened).metadata or {}).get(b"format") == b"points"
