"""A data set on disk as a table with a row per picture."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, ValidationError

from unireid.data.manifests import Edition, Manifest, child, manifests
from unireid.data.spreadsheet import SPLITS, read_spreadsheet, spreadsheets_in
from unireid.data.table import CAPTIONS, compact, where
from unireid.utils.errors import UserError, require_caption, require_size

COLUMNS = ["path", "identity", "camera", "split", "captions"]
TYPES = dict.fromkeys([*COLUMNS, "person", "video"], "str") | {"camera": "Int64", "captions": CAPTIONS}
LABEL = re.compile(r"\s+\d+$")  # after a path in a list
RECORD_KEYS = ("id", "file_path", "img_path", "captions", "split")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif")


def read_dataset(path: str | Path) -> pd.DataFrame:
    """Read a CSV, a public data set or a folder per person: `path, identity, camera, split, captions`."""
    path = Path(os.path.normpath(Path(path).expanduser().absolute()))
    if path.is_file():
        return read_spreadsheet(path)[COLUMNS]
    if not path.is_dir():
        raise UserError(f"{path} does not exist.")
    if not (known := _recognise(path)):
        return _by_person(path)
    table = read_folder(*known)[COLUMNS]
    return table.assign(captions=table["captions"].tolist())


def read_folder(manifest: Manifest, folder: Path, edition: Edition) -> pd.DataFrame:
    """Also gives `video`, and `person`: the identity in the set that the picture first came from."""
    rows = _annotated(manifest, folder) if manifest.annotations else _named(manifest, folder, edition)
    table = compact(rows, TYPES)
    if table.empty:
        raise UserError(f"{folder} has no pictures of {manifest.title}. Expected layout: {manifest.layout}")
    return where(table, ~table["identity"].isin(manifest.junk)).reset_index(drop=True)


def image_names(folder: Path) -> Iterator[str]:
    """Paths below `folder`, in order, without hidden files and other strays."""
    for place, subfolders, files in os.walk(folder, followlinks=True):
        if Path(place).is_symlink() and any(map(Path(place).samefile, Path(place).parents)):
            subfolders.clear()  # A link back up would list everything again and again.
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        below = "".join(f"{part}/" for part in Path(place).relative_to(folder).parts)
        for name in sorted(files):
            if name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith("."):
                yield below + name


def _by_person(folder: Path) -> pd.DataFrame:
    """PERSON/picture, or SPLIT/PERSON/picture."""
    if listings := spreadsheets_in(folder):
        raise UserError(f"{folder} holds {listings[0].name}, which lists pictures. Give that file's path.")
    names = [name.split("/") for name in image_names(folder)]
    tops = {parts[0].lower() for parts in names if len(parts) > 1}
    depth = int(bool(tops) and tops <= set(SPLITS))
    rows: list[tuple[Any, ...]] = [
        (str(folder.joinpath(*parts)), parts[depth], None, parts[0].lower() if depth else None, [])
        for parts in names
        if len(parts) > depth + 1
    ]
    if len({row[1] for row in rows}) < 2:
        raise UserError(
            f"{folder} has no folder for each of two or more people, and is not laid out like a known data "
            f"set: {', '.join(manifests())}."
        )
    if not depth and (splits := sorted(tops & set(SPLITS))):
        raise UserError(
            f"In {folder}, is {splits[0]} a person or a split? Use only {', '.join(SPLITS)}, or none."
        )
    if loose := ["/".join(parts) for parts in names if len(parts) <= depth + 1]:
        message = (
            f"Left out {len(loose)} pictures in {folder} that are in no person's folder, such as {loose[0]}."
        )
        warnings.warn(message, stacklevel=3)
    return pd.DataFrame(rows, columns=COLUMNS)


def _named(manifest: Manifest, folder: Path, edition: Edition) -> Iterator[tuple[Any, ...]]:
    source = f"{manifest.name} {edition.name}" if edition.renumbered else manifest.name
    for split, subfolder in edition.splits.items():
        if not (place := child(folder, subfolder)):
            continue
        strays = []
        for name in _listed(folder, edition.lists[split]) if edition.lists else image_names(place):
            if not (fields := _name_fields(manifest, name)):
                strays.append(name)
                continue
            identity = fields.get("label") or str(
                int(fields["identity"]) + sum(manifest.group_sizes[: int(fields.get("group", 1)) - 1])
            )
            if manifest.restarts:
                identity = f"{'train' if split in ('train', 'val') else 'test'}/{identity}"
            camera = int(fields["camera"]) if "camera" in fields else None
            if manifest.split_cameras:
                camera = int(split == "query")
            yield (
                f"{place}{os.sep}{name}",
                identity,
                camera,
                split,
                [],
                f"{source}/{identity}",
                fields.get("video"),
            )
        if strays:
            message = (
                f"Left out {len(strays)} pictures in {place} whose names show no person, such as {strays[0]}."
            )
            warnings.warn(message, stacklevel=2)


def _listed(folder: Path, name: str) -> Iterator[str]:
    if not (file := child(folder, name)):
        raise UserError(f"{folder} lacks {name}.")
    require_size(file, "annotation file")
    try:
        with file.open(encoding="utf-8-sig") as lines:
            yield from (LABEL.sub("", line.strip()) for line in lines if line.strip())
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text.") from None


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def _name_fields(manifest: Manifest, name: str) -> dict[str, str] | None:
    for pattern in manifest.names:
        if match := _compiled(pattern).match(name):
            return match.groupdict()
    return None


def _annotated(manifest: Manifest, folder: Path) -> Iterator[tuple[Any, ...]]:
    file = next(filter(None, (child(folder, name) for name in manifest.annotations)))
    pictures = child(folder, manifest.pictures) or folder / manifest.pictures
    for record in _records(file):
        name, split = record.file_path.replace("\\", "/"), record.split.lower()
        camera = (_name_fields(manifest, name) or {}).get("camera")
        person = _borrowed(manifest, name) or f"{manifest.name}/{record.id}"
        split = split if split in ("train", "test") else "val"
        yield (
            f"{pictures}{os.sep}{name}",
            str(record.id),
            camera and int(camera),
            split,
            record.captions,
            person,
            None,
        )


class _Record(BaseModel):
    id: int | str
    file_path: str = Field(validation_alias=AliasChoices("file_path", "img_path"))
    captions: list[Annotated[str, AfterValidator(require_caption)]]
    split: str = "train"


def _records(file: Path) -> Iterator[_Record]:
    def slim(fields: dict[str, Any]) -> dict[str, Any]:  # The unused fields of SYNTH-PEDES take gigabytes.
        return {key: fields[key] for key in RECORD_KEYS if key in fields}

    require_size(file, "annotation file")
    try:
        records = json.loads(file.read_text(encoding="utf-8-sig"), object_hook=slim)
    except RecursionError:
        raise UserError(
            f"{file} is nested past the limit of the JSON reader. Records need 3 levels."
        ) from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(records, list):
        raise UserError(f"{file} must hold a list of records.")
    for number, record in enumerate(records, 1):
        try:
            yield _Record.model_validate(record)
        except ValidationError as error:
            fault = error.errors()[0]
            place = " ".join(map(str, [number, *fault["loc"][:1]]))
            raise UserError(
                f"{file}, record {place}: {fault['msg'].removeprefix('Value error, ')}."
            ) from None


def _borrowed(manifest: Manifest, name: str) -> str | None:
    for source, pattern in manifest.borrows.items():
        if match := _compiled(pattern).match(name):
            *scope, number = match.groups()
            return "/".join([source, *map(str.lower, scope), str(int(number))])
    return None


def _recognise(folder: Path) -> tuple[Manifest, Path, Edition] | None:
    """By the folder's name; failing that by its contents, since folders get renamed."""
    editions = [(manifest, edition) for manifest in manifests().values() for edition in manifest.editions]
    for manifest, edition in editions:
        for usual in (Path(name.lower()).parts for name in edition.folders):
            if folder.name.lower() in usual:
                place = child(folder, "/".join(usual[usual.index(folder.name.lower()) + 1 :]))
                if place and manifest.lies_in(place, edition):
                    return manifest, place, edition
    # Market's layout first, because others copy it. A folder per person says nothing by its contents.
    for manifest, edition in sorted(editions, key=lambda pair: not pair[0].junk):
        if (
            "." not in edition.splits.values()
            and manifest.lies_in(folder, edition)
            and _names_fit(manifest, folder, edition)
        ):
            return manifest, folder, edition
    return None


def _names_fit(manifest: Manifest, folder: Path, edition: Edition) -> bool:
    places = filter(None, (child(folder, subfolder) for subfolder in edition.splits.values()))
    names = (name for place in places for name in image_names(place))
    return bool(manifest.annotations) or any(_name_fields(manifest, name) for name in names)
