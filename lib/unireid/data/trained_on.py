"""Whom a saved model was trained on, so that no later fine-tuning tests it on them.

The record has a row per picture: its set (`source`), `identity`, hashes of its `content` and its `pixels`,
and whether the model has `seen` that person. It holds no picture.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data.audit import with_copies
from unireid.data.catalog import Catalog
from unireid.utils.digests import digest
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write, read_csv

FILE = "trained_on.parquet"
COLUMNS = ["source", "identity", "content", "pixels", "seen"]
# Models of format 1 name their people only in these files: by identity, or by one picture's path.
SPLIT, EXAMPLES = "split.csv", "trained_on.csv"


def record_of(catalog: Catalog, name: str, seen: Collection[str]) -> pd.DataFrame:
    """The rows for one data set. `seen` are values of `person`."""
    table, own = catalog.dataset(name).table, catalog.roles.own.get(name)
    source = digest(str(own.path.expanduser().resolve())) if own else name
    return table.assign(source=source, seen=table["person"].isin(seen))[COLUMNS]


def seen_people(record: pd.DataFrame, catalog: Catalog, name: str) -> set[str]:
    """The people of a data set whom the record's model has seen, under whatever name."""
    table, new, seen = catalog.dataset(name).table, record_of(catalog, name, ()), record[record["seen"]]
    # "7" is the same person only in the same set: at the same place, or with a labelled picture in common.
    same_sets = {*new["source"], *record.merge(new[["identity", "pixels"]])["source"], SPLIT}
    by_identity = new["identity"].isin(seen["identity"][seen["source"].isin(same_sets)])
    by_picture = new["content"].isin(seen["content"]) | new["pixels"].isin(seen["pixels"])
    examples = {Path(path).parts[-2:] for path in seen["identity"][seen["source"] == EXAMPLES]}
    paths = (Path(path).parts for path in table["path"])
    by_example = np.array([parts[-1:] in examples or parts[-2:] in examples for parts in paths])
    return with_copies(set(table["person"][by_identity | by_picture | by_example]), [table])


def write_record(parts: list[pd.DataFrame], model: Path) -> None:
    with atomic_write(model / FILE) as draft:
        draft.write_bytes(pd.concat(parts).drop_duplicates().to_parquet(index=False))


def read_record(model: Path) -> pd.DataFrame:
    if (model / FILE).exists():
        try:
            with (model / FILE).open("rb") as opened:
                return pd.read_parquet(opened, columns=COLUMNS)
        except (OSError, ValueError) as error:
            raise UserError(f"{model / FILE} is damaged. Copy the model again. {error}") from None
    rows = []
    if (model / SPLIT).is_file():
        people = read_csv(model / SPLIT, ["identity", "split"])
        rows += [(SPLIT, who, 0, 0, True) for who in people["identity"][people["split"] == "train"]]
    # A model that is still in its run's folder has the list beside it.
    for file in filter(Path.is_file, [model / EXAMPLES, model.parent / EXAMPLES]):
        rows += [(EXAMPLES, path, 0, 0, True) for path in read_csv(file, ["example"])["example"]]
    types = {"identity": "str", "content": "uint64", "pixels": "uint64", "seen": bool}
    return pd.DataFrame(rows, columns=COLUMNS).astype(types)
