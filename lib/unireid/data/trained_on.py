"""Whom a saved model was trained on, so that it is never tested on them.

The record has a row per image: its set (`source`), `identity`, `split`, `person`, `alias` and hashes. It says
whether the model has `seen` that person, and whether its image encoder has (`by_encoder`), which a frozen
stage 2 spares. It holds no image. A row without an alias comes from a record that was missing or incomplete.
"""

import os
import warnings
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data.catalog import Catalog
from unireid.data.copies import linked, links_of
from unireid.data.manifests import manifests
from unireid.data.own import ANYONE, aliases
from unireid.data.table import HASHES, TEXT
from unireid.utils.files import atomic_write, read_csv

FILE = "trained_on.parquet"
COLUMNS = ["source", "identity", "person", "alias", "split", "seen", "by_encoder", *HASHES]
# Models of format 1 name their people only in these files: by identity, or by one image's path.
SPLIT = "split.csv"
EXAMPLES = "trained_on.csv"
UNKNOWN = {"source": "unknown", "identity": ""}  # This row goes on into every model that is tuned from one.


def record_of(
    catalog: Catalog, name: str, seen: Collection[str], by_encoder: Collection[str]
) -> pd.DataFrame:
    """The rows for one data set. The two collections hold values of `person`."""
    table = catalog.table(name)
    person = table["person"]
    return table.assign(source=name, seen=person.isin(seen), by_encoder=person.isin(by_encoder))[COLUMNS]


def recognised(record: pd.DataFrame, rows: pd.Series, table: pd.DataFrame) -> set[str]:
    """Those of the record's `rows` who may be in `table`: by an image, or by a name."""
    known = record[rows]
    person = table["person"]
    examples = known["identity"][known["source"] == EXAMPLES]
    ends = tuple(os.path.join("/", *Path(path).parts[-2:]) for path in examples)  # noqa: PTH118
    is_known = table["pixels"].isin(known["pixels"]) | table["path"].map(lambda path: path.endswith(ends))
    links = links_of([table, known.assign(person="", alias="")])  # All whom it knows stand as one person.
    by_image = linked({"", *person[is_known]}, links)

    # Whatever a user's set was called then, its identities count, unless this one names other `people`.
    own = record[~sources(record).isin(manifests())]
    names = {*known["alias"].fillna(known["person"]), *aliases(own, ANYONE)[rows]}
    by_name = set(person[table["alias"].isin(names)]) - by_image
    if namesakes := by_name.intersection(person[person != table["alias"]]):  # A public set leaves no doubt.
        warnings.warn(
            f"{len(namesakes):,} people, such as {min(namesakes)}, are named like someone whom the model "
            "knows, and count as the same. If they are others, give --people a new name.",
            stacklevel=2,
        )
    return linked(by_image | by_name, links) - {""}


def sources(record: pd.DataFrame) -> pd.Series:
    """The set that each row's person first came from."""
    return record["alias"].fillna(record["person"]).str.replace("/.*", "", regex=True)


def write_record(parts: list[pd.DataFrame], model: Path, is_full: bool = True) -> None:
    if not is_full:
        parts = [*parts, _table([UNKNOWN])]
    with atomic_write(model / FILE) as draft:
        draft.write_bytes(pd.concat(parts or [_table([])]).drop_duplicates().to_parquet(index=False))


def read_record(model: str | Path) -> pd.DataFrame:
    """It is empty for a pretrained model's name."""
    if isinstance(model, str) or not model.exists():
        return _table([])
    try:
        record = _table(pd.read_parquet(BytesIO((model / FILE).read_bytes())))
    except Exception:  # However it is damaged, the model is still of use.
        record = _table(list(_from_lists(model)))
    if record["alias"].hasnans:
        warnings.warn(
            f"{model} has no full record of whom it was trained on: that is missing or damaged, or the model "
            "began elsewhere or in an earlier release. So nobody is left out who cannot be recognised.",
            stacklevel=2,
        )
    return record


def _from_lists(model: Path) -> Iterator[dict]:
    yield UNKNOWN
    if (model / SPLIT).is_file():
        yield from read_csv(model / SPLIT, ["identity", "split"]).assign(source=SPLIT).to_dict("records")
    # A model that is still in its run's folder has the list beside it.
    for file in filter(Path.is_file, [model / EXAMPLES, model.parent / EXAMPLES] if model.is_dir() else []):
        for row in read_csv(file, ["dataset", "example"]).itertuples():
            person = _person_in(row.dataset, row.example)
            yield {"source": EXAMPLES, "identity": row.example, "person": person, "split": "train"}


def _person_in(name: str, path: str) -> str | None:
    """Who is in a public set's training image, as far as its path alone tells."""
    known = manifests().get(name)
    if not known or known.annotations:
        return known.borrowed(f"/{path}") if known else None
    *_, folder, file = f"/{path}".split("/")
    fields = known.fields_in(file) or known.fields_in(f"{folder}/{file}")
    return f"{name}/{known.identity_in(fields, 'train')}" if fields else None


def _table(rows: pd.DataFrame | list[dict]) -> pd.DataFrame:
    """With the columns that an earlier format lacks."""
    table = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[:5], TEXT))
    for flag in ("seen", "by_encoder"):
        table[flag] = np.where(table[flag].isna(), table["split"] == "train", table[flag]).astype(bool)
    table[HASHES] = table[HASHES].fillna(0).astype("uint64")
    return table
