"""What is in some data, what is wrong with it, and who is in two data sets."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from unireid.data.benchmarks import photo_tables, unanswerable
from unireid.data.images import read_image
from unireid.data.manifests import Manifest, manifests
from unireid.data.own import OwnSet, has_captions, remarks
from unireid.data.readers import image_names, read_dataset, read_folder
from unireid.data.spreadsheet import read_spreadsheet, spreadsheets_in
from unireid.data.table import MANY
from unireid.utils.errors import UserError, printable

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
            read_image(path, (1, 1))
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


Tables = dict[str, pd.DataFrame]


def counts(table: pd.DataFrame, distractors: tuple[str, ...] = ()) -> dict[str, dict[str, int]]:
    return {
        str(split): {
            "people": len(set(rows["identity"].unique()) - set(distractors)),
            "pictures": len(rows),
            "captions": int(rows["captions"].list.len().sum()),
        }
        for split, rows in table[["identity", "captions"]].groupby(table["split"], sort=False)
    }


def overlaps(tables: Tables) -> list[dict[str, Any]]:
    """People shared by two splits, found by source identity: names and hashes would miss them."""
    # Captioned sets come first, so that `a` is the set that borrowed from `b`.
    names = sorted(tables, key=lambda name: not has_captions(tables[name]))
    people = {
        f"{name}/{split}": set(rows.unique().tolist())
        for name in names
        for split, rows in tables[name]["person"].groupby(official_split(tables[name]), sort=False)
    }
    shared = ((a, b, len(people[a] & people[b])) for a, b in combinations(people, 2))
    return [{"a": a, "b": b, "people": count} for a, b, count in shared if count]


def audit(root: Path) -> dict[str, Any]:
    """`root` holds public data sets or CSV files, or is itself a user's CSV or folder of people."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    tables: Tables = {}
    datasets = [_public(manifest, root, tables) for manifest in manifests().values()]
    own = _own_sets(root, any(entry["found"] for entry in datasets))
    if own and not any(entry["found"] for entry in datasets):
        datasets = []  # Whoever audits their own data needs no list of what else there is.
    datasets += [_own(name, spec, tables) for name, spec in own.items()]
    declared = [
        {"a": entry["name"], "b": other}
        for entry in datasets
        for other in entry.get("unmatched", ())
        if other in tables
    ]
    return {
        "data_root": str(root),
        "datasets": datasets,
        "overlaps": overlaps(tables),
        "declared_overlaps": declared,
        "passed": not any(
            entry.get("own") and (entry.get("faults") or entry.get("problem")) for entry in datasets
        ),
    }


def _own_sets(root: Path, holds_public_sets: bool) -> Mapping[str, OwnSet]:
    if root.is_file():
        return {root.name: OwnSet(path=root)}
    if files := spreadsheets_in(root):
        return {file.name: OwnSet(path=file) for file in files}
    holds_pictures = not holds_public_sets and any(image_names(root))
    return {root.absolute().name: OwnSet(path=root)} if holds_pictures else {}


def _own(name: str, spec: OwnSet, tables: Tables) -> dict[str, Any]:
    entry, rows = {"name": name, "found": True, "own": True, "folder": str(spec.path)}, list[str]()
    try:
        table = (
            read_spreadsheet(spec.path.absolute(), rows) if spec.path.is_file() else read_dataset(spec.path)
        )
    except UserError as error:
        return entry | {"problem": str(error)}
    table = tables[name] = spec.completed(table, name, is_benchmark=True)
    faults = ({"rows": rows} if rows else {}) | faults_of(table, name)
    return entry | {"counts": counts(table), "official": {}, "remarks": remarks(table), "faults": faults}


def _public(manifest: Manifest, root: Path, tables: Tables) -> dict[str, Any]:
    entry = {"name": manifest.name, "found": False, "unchecked": manifest.unchecked}
    if not (found := manifest.locate(root)):
        return entry | {"problem": manifest.missing(root)}
    folder, edition = found
    entry |= {"found": True, "folder": str(folder), "edition": edition.name, "unmatched": edition.unmatched}
    try:
        table = tables[manifest.name] = read_folder(manifest, folder, edition)
    except UserError as error:
        return entry | {"problem": str(error)}
    faults = faults_of(table, manifest.name, is_own=False)
    return entry | {
        "counts": counts(table, manifest.distractors),
        "official": edition.official,
        "faults": faults,
    }


def as_text(report: dict[str, Any]) -> str:
    parts = []
    for entry in sorted(report["datasets"], key=lambda entry: not entry["found"]):
        lines = [f"{entry['name']}: {entry.get('folder', 'not found')} {entry.get('edition', '')}".strip()]
        if "counts" in entry:
            lines += [_beside_official(entry["counts"], entry["official"]), entry.get("unchecked")]
            lines += [*entry.get("remarks", ()), *(described(entry["faults"]) or ["No faults found."])]
            if sum(split["pictures"] for split in entry["counts"].values()) > MANY:
                lines.append("Of so large a set, only about a thousand files were opened.")
        parts.append("\n".join(filter(None, [*lines, entry.get("problem")])))
    shared = pd.DataFrame(report["overlaps"]).to_string(index=False) if report["overlaps"] else "none"
    if any("counts" in entry for entry in report["datasets"]):
        parts.append(f"People in two splits (test includes query and gallery):\n{shared}")
    parts += [
        f"{pair['a']} and {pair['b']} share people who cannot be matched."
        for pair in report["declared_overlaps"]
    ]
    return "\n\n".join(parts)


def _beside_official(found: dict[str, dict[str, int]], official: dict[str, dict[str, int]]) -> str:
    def cell(split: str, kind: str) -> str:
        count, expected = found.get(split, {}).get(kind, 0), official.get(split, {}).get(kind)
        return f"{count:,}" if expected is None else f"{count:,} (official {expected:,})"

    kinds = ("people", "pictures", "captions")
    return pd.DataFrame(
        {kind: {split: cell(split, kind) for split in official | found} for kind in kinds}
    ).to_string()
