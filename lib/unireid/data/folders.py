"""Folders with no listing: [SPLIT/]PERSON/image, or [SPLIT/]image with names such as Market-1501's."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from unireid.data.manifests import traced
from unireid.data.reading import SPLIT_NAMES, Reading, Row, label
from unireid.data.table import as_unicode
from unireid.utils.errors import UserError

MARKET_NAME = re.compile(r"(?i)(?P<identity>-1|\d+)_c(?P<camera>\d{1,9})[_s.]")
# A word in the name of a folder that sorts images by where or when they were taken, or by their kind.
NO_PERSON = re.compile(
    r"(?i)(?<![a-z])(cam(?=[ _-]?\d)|cam([ _-][a-z]|(?-i:[A-Z]))|(mon|tues|wednes|thurs|fri|satur|sun)?day"
    r"|camera|week|session|batch|part|video|clip|scene|seq|sequence|site|floor|channel|folder|output|result"
    r"|figure|crop|image|img|photo|picture|thumb|thumbnail|copy|(train|val|test|query|gallery)(?![ _-]?\d))"
    r"s?(?![a-z])|\(\d+\)"
    r"|(?<!\d)(20\d\d(?P<mark>[._-]?)[01]\d(?P=mark)[0-3]\d|\d\d[._-]\d\d[._-]20\d\d)(?!\d)"
)
# How a folder's name can say that it is one.
PERSON = re.compile(r"(?i)(p|id|pid)?[ _-]?\d+$|person|subject")
SPARE_FOLDERS = ("gt_bbox", "combine")  # In Market-1501 and CUHK-SYSU, these repeat every split's people.
LAYOUTS = "Lay it out as PERSON/image or SPLIT/PERSON/image, or list the images in a CSV."


class File(NamedTuple):
    path: Path
    split: str | None
    folders: list[str]  # below the split's
    fields: Any  # of its name, if that is like Market-1501's


def read_folders(reading: Reading) -> Reading:
    """What most files are like decides, so that a stray one changes nothing."""
    files = list(_files(reading))
    splits = {file.split for file in files} - {None}
    named = [file for file in files if file.fields]
    nested = [file for file in files if file.folders]
    has_names = len(named) > len(files) / 2
    has_folders = len(nested) > len(files) / 2 and len({file.folders[0] for file in nested}) > 1
    if not (has_names or has_folders):
        raise UserError(
            f"{reading.root} has no folder for each of two or more people. {reading.cause()}{LAYOUTS}"
        )

    usable = []
    for file in files:
        if (has_names and not file.fields) or (has_folders and not file.folders):
            reading.leave_out(file.path, "its name or folder does not show a person as the others' do")
        elif has_folders and not has_names and NO_PERSON.search(file.folders[0]):
            reading.leave_out(file.path, f"a folder such as {file.folders[0]} holds no one person")
        else:
            usable.append(file)
    if len(usable) <= len(files) / 2:
        raise UserError(f"The folders in {reading.root} are not people. {reading.cause()}{LAYOUTS}")
    if lost := splits - {file.split for file in usable}:
        raise UserError(f"In {reading.root}, the {lost.pop()} images are in no person's folder. {LAYOUTS}")

    level = "SPLIT/" if splits else ""
    return reading.fill(
        _by_folder(usable, has_names) if has_folders else map(_by_name, usable),
        name=level + ("PERSON/image" if has_folders else "PERSON_cCAMERA_image"),
        people="the folders' names" if has_folders else "the number that starts each name",
        cameras="the number after _c in each name",
        splits="the top folders",
    )


def _by_name(file: File) -> Row:
    return Row(str(file.path), str(int(file.fields["identity"])), file.fields["camera"], file.split)


def _by_folder(files: list[File], has_names: bool) -> Iterator[Row]:
    example = max(files, key=lambda file: len(file.folders)).path
    levels = [(file.folders[0], file.folders[-1]) for file in files if file.folders[1:]]
    if len(levels) >= len(files) / 2 and not _same_groups(levels):
        raise UserError(f"It is not clear which folder of {example} is the person. {LAYOUTS}")
    people = {file.folders[0] for file in files}
    is_few_and_large = len(files) / len(people) > (10 if len(people) < 5 else 50)
    if is_few_and_large and not (has_names or files[0].split or all(map(PERSON.match, people))):
        raise UserError(
            f"Folders with so many images, such as that of {example}, may be places or days. If each "
            "is one person, start its name with `person`. Otherwise list the images in a CSV."
        )
    if not has_names and sum(bool(traced(str(file.path))) for file in files) > len(files) / 2:
        raise UserError(
            f"Names such as {example} are a public set's, which needs its own lists or annotation file. "
            "`unireid audit --data-root DIR` on an empty folder shows each set's layout."
        )
    if has_names and not _same_groups((file.folders[0], _by_name(file).identity) for file in files):
        raise UserError(
            f"The folders give other people than names such as {example} do. Take the images out of the "
            "folders if the names are right, or else list them in a CSV."
        )
    for file in files:
        camera = file.fields["camera"] if has_names else None
        yield Row(str(file.path), label(as_unicode(file.folders[0])), camera, file.split)


def _files(reading: Reading) -> Iterator[File]:
    names = list(reading.images_in(reading.root))
    tops = Counter(name.split("/")[0] for name in names)
    splits = {top for top in tops if top.lower() in SPLIT_NAMES}
    if sum(tops[top] for top in {*splits, *SPARE_FOLDERS}) <= len(names) / 2:
        splits.clear()
    for name in names:
        path = reading.root / name
        *folders, _ = name.split("/")
        fields = MARKET_NAME.match(path.name)
        if not splits:
            yield File(path, None, folders, fields)
        elif folders and folders[0] in splits:
            yield File(path, SPLIT_NAMES[folders[0].lower()], folders[1:], fields)
        elif not (folders and folders[0] in SPARE_FOLDERS):
            reading.leave_out(path, "it is in no split's folder")


def _same_groups(labels: Iterable[tuple]) -> bool:
    """Whether two ways to label the images put the same ones together."""
    pairs = set(labels)
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
