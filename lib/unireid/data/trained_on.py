"""Whom a saved model was trained on, so that it is never tested on them.

The record has a row per image: its set (`source`), `identity`, `split`, the `person` by which all public
sets know them, and hashes of its `content` and its `pixels`. It says whether the model has `seen` that
person, and whether its image encoder has (`by_encoder`), which a frozen stage 2 spares. It holds no image.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data.audit import with_copies
from unireid.data.catalog import Catalog
from unireid.data.manifests import manifests
from unireid.utils.digests import digest
from unireid.utils.errors import UserError
from unireid.utils.files import atomic_write, read_csv

FILE = "trained_on.parquet"
TYPES = dict.fromkeys(["source", "identity", "person", "split"], "str")
TYPES |= {"content": "uint64", "pixels": "uint64", "seen": "bool", "by_encoder": "bool"}
# Models of format 1 name their people only in these files: by identity, or by one image's path.
SPLIT = "split.csv"
EXAMPLES = "trained_on.csv"


def record_of(
    catalog: Catalog, name: str, seen: Collection[str], by_encoder: Collection[str]
) -> pd.DataFrame:
    """The rows for one data set. The two collections hold values of `person`."""
    table = catalog.table(name)
    own = catalog.roles.own.get(name)
    return table.assign(
        source=source_of(own.path) if own else name,
        seen=table["person"].isin(seen),
        by_encoder=table["person"].isin(by_encoder),
    )[list(TYPES)]


def source_of(path: Path) -> str:
    return digest(str(path.expanduser().resolve()))


def recognised(record: pd.DataFrame, rows: pd.Series, table: pd.DataFrame, path: Path) -> set[str]:
    """Those of the record's `rows` who are in `table`, under whatever name. That was read from `path`."""
    known = record[rows]
    # "7" is the same person only in the same set: at the same place, or with a labelled image in common.
    same_sets = {source_of(path), *record.merge(table[["identity", "pixels"]])["source"], SPLIT}
    by_identity = table["identity"].isin(known["identity"][known["source"].isin(same_sets)])
    is_public = table["person"].str.startswith(tuple(f"{name}/" for name in manifests()))
    by_person = is_public & table["person"].isin(known["person"])
    by_image = table["content"].isin(known["content"]) | table["pixels"].isin(known["pixels"])
    examples = {Path(path).parts[-2:] for path in known["identity"][known["source"] == EXAMPLES]}
    paths = (Path(path).parts for path in table["path"])
    by_example = np.array([parts[-1:] in examples or parts[-2:] in examples for parts in paths])
    return with_copies(set(table["person"][by_identity | by_person | by_image | by_example]), [table])


def write_record(parts: list[pd.DataFrame], model: Path) -> None:
    with atomic_write(model / FILE) as draft:
        draft.write_bytes(pd.concat(parts or [_table([])]).drop_duplicates().to_parquet(index=False))


def read_record(model: str | Path) -> pd.DataFrame:
    """It is empty for a pretrained model's name or someone else's checkpoint, which keep none."""
    if isinstance(model, str) or model.is_file():
        return _table([])
    if (model / FILE).exists():
        try:
            with (model / FILE).open("rb") as opened:
                return pd.read_parquet(opened, columns=list(TYPES))
        except (OSError, ValueError) as error:
            raise UserError(f"{model / FILE} is damaged. Copy the model again. {error}") from None
    rows: list[tuple] = []
    if (model / SPLIT).is_file():
        for row in read_csv(model / SPLIT, ["identity", "split"]).itertuples():
            rows.append((SPLIT, row.identity, None, row.split))
    # A model that is still in its run's folder has the list beside it.
    for file in filter(Path.is_file, [model / EXAMPLES, model.parent / EXAMPLES]):
        for row in read_csv(file, ["dataset", "example"]).itertuples():
            rows.append((EXAMPLES, row.example, _person_in(row.dataset, row.example), "train"))
    return _table([(*row, 0, 0, row[-1] == "train", row[-1] == "train") for row in rows])


def _person_in(name: str, path: str) -> str | None:
    """Who is in a public set's training image, as far as its path alone tells."""
    known = manifests().get(name)
    if not known or known.annotations:
        return known.borrowed(path) if known else None
    *_, folder, file = f"/{path}".split("/")
    fields = known.fields_in(file) or known.fields_in(f"{folder}/{file}")
    return f"{name}/{known.identity_in(fields, 'train')}" if fields else None


def _table(rows: list[tuple]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(TYPES)).astype(TYPES)
