"""What is in some data, what is wrong with it, and who is in two data sets."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from pathlib import Path

import pandas as pd

from unireid.data.benchmarks import photo_tables, unanswerable
from unireid.data.copies import linked, links_of
from unireid.data.images import read_image
from unireid.data.listings import listings_in
from unireid.data.manifests import downloads
from unireid.data.own import OwnSet, is_for_text_only, remarks
from unireid.data.public import read_public
from unireid.data.reading import Reading, absolute, listed
from unireid.data.table import as_unicode, has_captions
from unireid.utils.errors import UserError, printable

TITLES = {
    "rows": "Rows that cannot be used",
    "left_out": "Images that are left out",
    "missing": "Missing files",
    "unreadable": "Unreadable files",
    "duplicates": "Images with copies in two splits, whose people are left out of training",
    "copies": "Test or val images with copies, which are no match for one another",
    "train_and_test": "People in both train and test, who are left out of training",
    "train_and_val": "People in both train and val, who are left out of training",
    "unmatched_queries": "Queries with no possible match",
}
LAYOUT = "Layout: {name}\n  People: {people}\n  Cameras: {cameras}\n  Splits: {splits}"
Faults = dict[str, list[str]]  # by the keys of TITLES


def official_split(table: pd.DataFrame) -> pd.Series:
    """Each row's split, with query and gallery both as `test`."""
    return table["split"].replace(["query", "gallery"], "test")


def damage(table: pd.DataFrame) -> Faults:
    faults: Faults = {"missing": [], "unreadable": []}
    for row in table[table["content"] == 0].itertuples():
        try:
            read_image(row.path, (1, 1))
        except UserError as error:
            faults["unreadable" if row.state else "missing"].append(str(error))
    return faults


def flaws(table: pd.DataFrame, is_own: bool = True) -> Faults:
    """What would have bent a score, had the rules not seen to it."""
    faults: Faults = {"duplicates": [], "copies": []}
    split = official_split(table)
    repeated = table.assign(split=split)[table.duplicated("image", keep=False)]
    for _, same in repeated.groupby("image", sort=False):
        case = " = ".join(f"{row.path} ({row.split})" for row in same.itertuples())
        held_out = same[same["split"] != "train"]
        # Two frames of one track can look alike, and the camera rule sees to them.
        is_track = (
            same["pixels"].is_unique and len(same[["identity", "camera"]].dropna().drop_duplicates()) == 1
        )
        if same["split"].nunique() > 1:
            faults["duplicates"].append(case)
        if not (held_out["split"].is_unique or is_track):
            faults["copies"].append(case)
    is_trained = table["alias"].isin(table["alias"][split == "train"].unique())
    for name in ("test", "val") if is_own else ("test",):  # MSMT17's val list holds training people.
        faults[f"train_and_{name}"] = sorted(set(table["identity"][is_trained & (split == name)]))
    query, gallery = photo_tables(table)
    if "query" in set(query["split"]) or (is_own and not is_for_text_only(table)):
        faults["unmatched_queries"] = query["path"][unanswerable(query, gallery)].tolist()
    return faults


def described(faults: Faults) -> list[str]:
    return [listed(TITLES[kind], cases) for kind, cases in faults.items() if cases]


def require_readable(table: pd.DataFrame, name: str, cure: str = "Mend them, or leave them out.") -> None:
    if faults := described(damage(table)):
        raise UserError("\n".join([f"Some images of {name} cannot be used. {cure}", *faults]))


def require_sound(table: pd.DataFrame, name: str) -> None:
    """Tells whoever is about to train which of their people and images the rules set aside."""
    for kind, cases in flaws(table).items():
        if cases:
            said = f"{name} has {TITLES[kind].lower()}: {len(cases):,}, such as {cases[0]}."
            warnings.warn(printable(said), stacklevel=2)


def counts(reading: Reading) -> dict:
    return {
        split: {
            "people": len(set(rows["identity"].unique()).difference(reading.distractors)),
            "pictures": len(rows),
            "captions": int(rows["captions"].list.len().sum()),
        }
        for split, rows in reading.table[["split", "identity", "captions"]].groupby("split", sort=False)
    }


def overlaps(tables: dict[str, pd.DataFrame]) -> list[dict]:
    """People shared by two splits: by their identity in the source set, or by a copy of an image."""
    people = {}
    # Captioned sets come first, so that `a` is the set that borrowed from `b`.
    for name, table in sorted(tables.items(), key=lambda item: not has_captions(item[1])):
        for split, rows in table["person"].groupby(official_split(table), sort=False):
            people[f"{name}/{split}"] = set(rows.unique())
    links = links_of(tables.values()) if tables else None
    found = []
    for a, b in combinations(people, 2):
        if shared := people[a] & linked(people[b], links):
            found.append({"a": a, "b": b, "people": len(shared)})
    return found


def audit(root: Path) -> dict:
    """`root` holds public data sets or listings, or is itself a user's listing or folder of people."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    root = absolute(root)
    tables: dict[str, pd.DataFrame] = {}

    def examined(name: str, reader: Callable[[], Reading], is_own: bool) -> dict:
        try:
            reading = reader()
        except UserError as error:
            return {"problem": str(error)}
        tables[name] = table = reading.inspect(name).table
        faults = {"rows": reading.faults, "left_out": reading.left_out} | damage(table) | flaws(table, is_own)
        unlisted = set(map(as_unicode, Reading(root).images_in(reading.root))).difference(table["file"])
        return {
            "counts": counts(reading),
            "remarks": remarks(table) if is_own else [],
            "layout": reading.layout,
            "unlisted": Counter(file.split("/")[0] if "/" in file else "." for file in sorted(unlisted)),
            "faults": {kind: cases for kind, cases in faults.items() if cases},
        }

    entries = []
    for known in downloads():
        place = known.locate(root)
        entry: dict = {"name": known.name, "found": bool(place), "unchecked": known.unchecked}
        if place:
            folder, edition = place
            entry |= {"folder": str(folder), "edition": edition.name}
            entry |= edition.model_dump(include={"unmatched", "official"})
            entry |= examined(known.name, partial(read_public, known, *place), False)
        else:
            entry["problem"] = known.missing(root)
        entries.append(entry)

    own = [root] if root.is_file() else listings_in(root)
    if not any(entry["found"] for entry in entries) and (own or _holds_images(root)):
        own = own or [root]
        entries.clear()  # Whoever audits their own data needs no list of what else there is.
    has_passed = True
    for path in own:
        name = as_unicode(path.name)
        found = examined(name, partial(OwnSet(path=path).read, name), True)
        has_passed &= found.get("faults") == {}
        entries.append(
            {"name": name, "found": True, "own": True, "folder": str(path), "official": {}} | found
        )
    return {
        "data_root": str(root),
        "datasets": entries,
        "overlaps": overlaps(tables),
        "declared_overlaps": [
            {"a": entry["name"], "b": other}
            for entry in entries
            for other in entry.get("unmatched", ())
            if other in tables and other < entry["name"]
        ],
        "passed": has_passed,
    }


def _holds_images(folder: Path) -> bool:
    reading = Reading(folder)
    return any(reading.images_in(folder)) or bool(reading.left_out)


def as_text(report: dict) -> str:
    entries = sorted(report["datasets"], key=lambda entry: not entry["found"])
    parts = ["\n".join(filter(None, _lines(entry))) for entry in entries]
    if any("counts" in entry for entry in entries):
        shared = pd.DataFrame(report["overlaps"]).to_string(index=False) if report["overlaps"] else "none"
        parts.append(f"People in two splits (test includes query and gallery):\n{shared}")
    parts += map("{a} and {b} share people who cannot be matched.".format_map, report["declared_overlaps"])
    return as_unicode("\n\n".join(parts))


def _lines(entry: dict) -> Iterable[str | None]:
    yield f"{entry['name']}: {entry.get('folder', 'not found')} {entry.get('edition', '')}".strip()
    if "problem" in entry:
        yield entry["problem"]
        return
    yield LAYOUT.format_map(entry["layout"])
    splits = list(entry["official"] | entry["counts"])
    cells = pd.DataFrame(entry["counts"], columns=splits, dtype=float).T.fillna(0).map("{:,.0f}".format)
    for split, official in entry["official"].items():
        for kind, count in official.items():
            cells.loc[split, kind] += f" (official {count:,})"
    yield cells.rename(columns={"pictures": "images"}).to_string()
    yield entry.get("unchecked")
    if unlisted := [f"{count:,} in {folder}" for folder, count in entry["unlisted"].items()]:
        yield listed("Folders with other images, which are not read", unlisted)
    yield from entry["remarks"]
    absent = [f"It lacks the split {split}." for split in splits if split not in entry["counts"]]
    yield from absent + described(entry["faults"]) or ["No faults found."]
