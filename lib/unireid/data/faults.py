"""What would spoil training or scores in one data set, found in a single pass over its files."""

import hashlib
from collections import defaultdict
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from unireid.data.benchmarks import photo_tables, unanswerable
from unireid.data.index import MANY
from unireid.data.pictures import read_picture
from unireid.errors import UserError
from unireid.files import printable

TITLES = {
    "rows": "rows that cannot be used",
    "missing": "missing files",
    "unreadable": "unreadable files",
    "duplicates": "pictures with the same bytes in two splits",
    "train_and_test": "people in both train and test",
    "unmatched_queries": "queries with no possible match",
}
FATAL = ("rows", "missing", "unreadable")  # The others bend a score, but let training run.
SHOWN = 10
Faults = dict[str, list[str]]  # by the keys of TITLES


def official_split(table: pd.DataFrame) -> pd.Series:
    """Each row's split, with query and gallery both as `test`."""
    return table["split"].replace({"query": "test", "gallery": "test"})


def tried(table: pd.DataFrame) -> pd.DataFrame:
    """Of a very large set, only a thousand or so files are looked at."""
    return table if len(table) <= MANY else table[:: len(table) // 1000 + 1]


def faults_of(table: pd.DataFrame, name: str, *, for_photos: bool = True) -> Faults:
    faults, copies = defaultdict[str, list[str]](list), defaultdict[bytes, dict[str, str]](dict)
    rows = tried(table)
    files = zip(rows["path"], official_split(rows), strict=True)
    for path, split in tqdm(files, f"checking {name}", len(rows), unit="picture", mininterval=2, delay=5):
        try:
            read_picture(path, (1, 1))
            copies[hashlib.sha256(Path(path).read_bytes()).digest()].setdefault(split, path)
        except UserError as error:
            is_there = Path(path).exists()
            faults["unreadable" if is_there else "missing"].append(str(error) if is_there else path)
    faults["duplicates"] = [
        " = ".join(f"{path} ({split})" for split, path in own.items())
        for own in copies.values()
        if len(own) > 1
    ]
    trained, tested = (
        set(table["identity"][official_split(table) == split].unique()) for split in ("train", "test")
    )
    faults["train_and_test"] = sorted(trained & tested)
    if for_photos:
        query, gallery = photo_tables(table)
        faults["unmatched_queries"] = query["path"][unanswerable(query, gallery)].tolist()
    return {kind: faults[kind] for kind in TITLES if faults[kind]}


def described(faults: Faults) -> list[str]:
    lines = []
    for kind, cases in faults.items():
        lines.append(f"{TITLES[kind].capitalize()}: {len(cases):,}")
        lines += [f"  {printable(case)}" for case in cases[:SHOWN]] + ["  ..."] * (len(cases) > SHOWN)
    return lines
