"""What is in some data, what is wrong with it, and who is in two data sets."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.data.faults import described, faults_of, official_split
from unireid.data.index import MANY
from unireid.data.manifests import Manifest, manifests
from unireid.data.own import OwnSet, has_captions, remarks
from unireid.data.readers import picture_names, read_dataset, read_folder
from unireid.data.spreadsheet import read_spreadsheet, spreadsheets_in
from unireid.errors import UserError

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
    holds_pictures = not holds_public_sets and any(picture_names(root))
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
