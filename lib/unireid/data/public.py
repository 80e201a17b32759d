"""Public data sets, each read as its manifest says: by an annotation file, by lists, or by split folders."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from unireid.data.folders import read_folders
from unireid.data.listings import read_text, rows_in
from unireid.data.manifests import Edition, Manifest, child, downloads, manifests
from unireid.data.reading import SPLIT_NAMES, SPLITS, Reading, Row
from unireid.data.table import as_unicode

Paths = Iterator[tuple[str, Path, Iterable[str]]]  # each split, with its folder and the paths below that


def recognise(path: Path) -> tuple[Manifest, Path, Edition] | None:
    """The public set whose usual folder or annotation file this is."""
    for known in downloads():
        folder = path.parent if path.name in known.annotations else path
        for edition in known.editions:
            places = [_usual_place(folder, name.lower().split("/")) for name in edition.folders]
            # Renamed, MSMT17 would pass for SPLIT/PERSON/image, though its numbers restart in `test`.
            if known.restarts:
                places.append(folder)
            for place in filter(None, places):
                if known.lies_in(place, edition):
                    return known, place, edition
    return None


def _usual_place(path: Path, usual: list[str]) -> Path | None:
    """`cuhk03-np/detected`, if `path` ends in that or in `cuhk03-np`. Just `detected` could be anything."""
    for length in range(len(usual), 0, -1):
        if [part.lower() for part in path.parts[-length:]] == usual[:length]:
            return child(path, "/".join(usual[length:]))
    return None


def read_public(known: Manifest, folder: Path, edition: Edition) -> Reading:
    reading = Reading(folder)
    reading.watch(folder)
    reading.marks = [edition.name] if edition.name else []
    reading.unmatched = edition.unmatched
    if known.annotations or known.names:
        reader = _from_annotations if known.annotations else _from_names
        reading.fill(
            reader(reading, known, edition),
            name=f"that of {known.name}, {known.layout}",
            people="the key id" if known.annotations else "each path",
            cameras="each path",
            splits=", ".join((edition.lists or edition.splits).values()) or "the key split",
        )
    else:
        table = read_folders(reading).table
        table["person"] = f"{known.name}/" + table["identity"]
    reading.table["alias"] = reading.table["person"]
    if "." in edition.splits.values():
        reading.table["split"] = reading.table["split"].fillna("train")
        reading.layout["splits"] = "all is for training, unless it names a split"
    return reading


def _from_annotations(reading: Reading, known: Manifest, edition: Edition) -> Iterator[Row]:
    file = next(filter(None, (child(reading.root, name) for name in known.annotations)))
    for row in rows_in(file, reading, merge=False):  # ICFG-PEDES lists an image twice, and both count.
        camera = known.fields_in(row.path.rpartition(os.sep)[2]).get("camera")
        person = known.borrowed(row.path) or f"{known.name}/{row.identity}"
        yield row._replace(camera=camera, person=person)


def _from_names(reading: Reading, known: Manifest, edition: Edition) -> Iterator[Row]:
    trained = set()
    if known.trains_on:
        other, subset = known.trains_on
        trained = manifests()[other].subset_people(subset)
    paths_of = _listed_paths if edition.lists else _paths_by_folder
    for split, folder, names in paths_of(reading, edition):
        for name in names:
            path = os.path.normpath(f"{folder}/{name}")
            fields = known.fields_in(as_unicode(name))
            if not fields:
                reading.leave_out(path, "its name shows no person")
                continue
            identity = known.identity_in(fields, split)
            person = f"{known.name}/{identity}"
            camera = fields.get("camera")
            camera = known.cameras.get(camera or split, camera)
            role = "train" if person in trained else split
            yield Row(path, identity, camera, role, [], person, fields.get("video"))


def _listed_paths(reading: Reading, edition: Edition) -> Paths:
    root = reading.root
    for split, name in edition.lists.items():
        file = reading.watch(child(root, name) or root / name)
        lines = map(str.strip, read_text(file, "annotation file").split("\n"))
        paths = (re.sub(r"\s+\d+$", "", line) for line in lines if line)  # without the label after each
        yield split, child(root, edition.splits[split]) or root / edition.splits[split], paths


def _paths_by_folder(reading: Reading, edition: Edition) -> Paths:
    if "." in edition.splits.values():
        yield "train", reading.root, reading.images_in(reading.root)
        return
    splits = SPLIT_NAMES | {folder: split for split, folder in edition.splits.items()}
    for split in SPLITS:
        for top in sorted(reading.root.glob("*/")):
            if splits.get(top.name.lower()) == split:
                yield split, top, reading.images_in(top)
