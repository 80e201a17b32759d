"""What would spoil training or scores in one data set, found in a single pass over its files."""

import hashlib
import warnings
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
    "train_and_test": "people in both train and test, who are left out of training",
    "train_and_val": "people in both train and val, who are left out of training",
    "unmatched_queries": "queries with no possible match",
}
SHOWN = 10
Faults = dict[str, list[str]]  # by the keys of TITLES


def official_split(table: pd.DataFrame) -> pd.Series:
    """Each row's split, with query and gallery both as `test`."""
    return table["split"].replace({"query": "test", "gallery": "test"})


def tried(table: pd.DataFrame) -> pd.DataFrame:
    """Of a very large set, only a thousand or so files are looked at."""
    return table if len(table) <= MANY else table[:: len(table) // 1000 + 1]


def faults_of(table: pd.DataFrame, name: str, *, is_own: bool = True) -> Faults:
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
    people = table["identity"].groupby(official_split(table)).unique().map(set)
    for split in (
        ("test", "val") if is_own else ("test",)
    ):  # MSMT17's val list is meant to hold training people.
        faults[f"train_and_{split}"] = sorted(people.get("train", set()) & people.get(split, set()))
    if is_own or (table["split"] == "query").any():
        query, gallery = photo_tables(table)
        faults["unmatched_queries"] = query["path"][unanswerable(query, gallery)].tolist()
    return {kind: faults[kind] for kind in TITLES if faults[kind]}


def require_sound(table: pd.DataFrame, name: str) -> None:
    """Refuses files that training would stumble on, and warns of what only bends a score."""
    faults = faults_of(table, name)
    if "missing" in faults or "unreadable" in faults:
        raise UserError("\n".join([f"Mend these files of {name}, or leave them out.", *described(faults)]))
    for kind, cases in faults.items():
        warnings.warn(f"{name} has {TITLES[kind]}: {len(cases):,}, such as {cases[0]}.", stacklevel=2)


def described(faults: Faults) -> list[str]:
    lines = []
    for kind, cases in faults.items():
        lines.append(f"{TITLES[kind].capitalize()}: {len(cases):,}")
        lines += [f"  {printable(case)}" for case in cases[:SHOWN]] + ["  ..."] * (len(cases) > SHOWN)
    return lines
