"""Files that list pictures: a CSV with a row for each caption, or JSON with a record for each picture.

Both become the same records, which pass the same checks.
"""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from unireid.utils.errors import CAPTION_LETTERS, UserError, printable, require_caption, require_size

SPLITS = ("train", "val", "test", "query", "gallery")
SPLIT_NAMES = {split: split for split in SPLITS} | {
    "training": "train",
    "bounding_box_train": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "bounding_box_test": "gallery",
}
REQUIRED, OPTIONAL = ("path", "identity"), ("camera", "split", "caption")
# A JSON record may call its fields as a CSV does, or as the captioned public sets do.
PUBLIC_KEYS = {"file_path": "path", "img_path": "path", "id": "identity", "captions": "caption"}
JSON_FIELDS = {name: name for name in REQUIRED + OPTIONAL} | PUBLIC_KEYS
HEADER_WITHIN = 100  # lines
Records = Iterator[tuple[str, dict[str, Any]]]  # each after its place in the file, such as "line 3"


class Picture(NamedTuple):
    path: str
    identity: str
    camera: str | int | None
    split: str | None
    captions: list[str]


def listings_in(folder: Path) -> list[Path]:
    """The CSV and JSON files here whose beginning speaks of paths and identities."""

    def lists_pictures(file: Path) -> bool:
        with file.open("rb") as content:
            start = content.read(100_000).lower().replace(b"\0", b"")  # UTF-16 too, to be refused by name
        if is_json(file):
            return {JSON_FIELDS[key] for key in JSON_FIELDS if f'"{key}"'.encode() in start} >= {*REQUIRED}
        return all(name.encode() in start for name in REQUIRED)

    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() in (".csv", ".tsv", ".json"))
    return [
        file for file in files if file.is_file() and not file.name.startswith(".") and lists_pictures(file)
    ]


def is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def read_listing(file: Path, faults: list[str], *, merge: bool = True) -> list[Picture]:
    """Records that cannot be used are described in `faults`. Those of one path are merged into one picture.

    Every cell is text, so `007` and `7` are two people and `None` is a caption.
    """
    pictures, unsplit = dict[str, tuple[str, Picture]](), []
    for place, record in _json_records(file) if is_json(file) else _csv_records(file, faults):
        try:
            picture = _picture(record)
            first, known = pictures.setdefault(picture.path if merge else place, (place, picture))
            if known is not picture:
                for name in ("identity", "camera", "split"):
                    if getattr(picture, name) != getattr(known, name):
                        raise UserError(f"{printable(picture.path)} has another {name} in {first}. Keep one")
                known.captions.extend(picture.captions)
            elif not picture.split:
                unsplit.append(place)
        except UserError as error:
            faults.append(f"{file}, {place}: {error}.")
    if len(unsplit) < len(pictures):
        faults += [f"{file}, {place}: the split is empty. Give one for all, or none." for place in unsplit]
    if not (pictures or faults):
        raise UserError(f"{file} lists no pictures.")
    return _located([picture for _, picture in pictures.values()], file.parent)


def _located(pictures: list[Picture], folder: Path) -> list[Picture]:
    """Paths start from the listing's folder, or from `imgs` in it, as in the captioned public sets."""
    if not any(os.path.exists(folder / picture.path) for picture in pictures[:1000]):  # noqa: PTH110
        folder = next((path for path in folder.iterdir() if path.name.lower() == "imgs"), folder)
    for row, picture in enumerate(pictures):
        pictures[row] = picture._replace(path=os.path.normpath(os.path.join(folder, picture.path)))  # noqa: PTH118
    return pictures


def _picture(record: dict[str, Any]) -> Picture:
    path, captions = record.get("path"), record.get("caption")
    identity, camera, split = (_text(record.get(name), name) for name in ("identity", "camera", "split"))
    if not (isinstance(path, str) and (path := path.strip()) and identity):
        raise UserError("it needs a path and an identity. Fill them in, or delete it")
    if (":" in path or "\\" in path) and PureWindowsPath(path).drive and not Path(path).is_absolute():
        raise UserError(f"{path} is a place on a Windows machine. Give paths from this file's folder")
    if "\0" in path:
        raise UserError("the path holds a null character. Remove it")
    if split and split.lower() not in SPLIT_NAMES:
        raise UserError(f"the split {split!r} is not one of {', '.join(SPLITS)}")
    texts = (_text(each, "caption") for each in (captions if isinstance(captions, list) else [captions]))
    captions = [require_caption(text) for text in texts if text]
    path = os.path.normpath(path.replace("\\", "/"))
    return Picture(path, identity, camera or None, SPLIT_NAMES.get(split.lower()), captions)


def _text(value: Any, name: str) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with a gap
        value = int(value)
    if type(value) not in (str, int, type(None)):
        raise UserError(f"the {name} must be text or a whole number, not {ascii(value)[:40]}")
    text = "" if value is None else str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the {name} holds half a character, {text[error.start]!a}. Remove it") from None
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def read_text(file: Path, kind: str) -> str:
    require_size(file, kind)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line, form = (
            error.object.count(b"\n", 0, error.start) + 1,
            "'CSV UTF-8'" if kind == "CSV" else "UTF-8",
        )
        raise UserError(f"{file}, line {line}: this is not UTF-8 text. Save it as {form}.") from None


def _json_records(file: Path) -> Records:
    def known(fields: dict[str, Any]) -> dict[str, Any]:  # The other fields of SYNTH-PEDES take gigabytes.
        found = {key.strip().lower(): value for key, value in fields.items()}
        return {JSON_FIELDS[key]: found[key] for key in reversed(JSON_FIELDS) if key in found}

    try:
        records = json.loads(read_text(file, "annotation file"), object_hook=known)
    except RecursionError:
        raise UserError(
            f"{file} is nested past the limit of the JSON reader. Records need 3 levels."
        ) from None
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        raise UserError(f'{file} must hold a list of records, such as [{{"id": 7, "file_path": "a.jpg"}}].')
    records.reverse()
    for number in range(1, len(records) + 1):
        yield f"record {number}", records.pop()  # which frees its memory


def _csv_records(file: Path, faults: list[str]) -> Records:
    text = io.StringIO(read_text(file, "CSV"))
    line, separator, header = _header(file, text)
    if repeated := [name for name in REQUIRED + OPTIONAL if header.count(name) > 1]:
        raise UserError(f"{file}, line {line}: there is more than one column {repeated[0]}. Keep one.")
    reader, above = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True), line
    width = max(place for place, name in enumerate(header, 1) if name)
    try:
        for cells in ([cell.strip() for cell in cells] for cells in reader):
            if any(cells[width:]):
                cure = f"Put text that holds {separator!r} in quotes, or name the column"
                faults.append(f"{file}, line {line + 1}: more cells than the header names. {cure}.")
            elif any(cells) and [cell.lower() for cell in cells[:width]] != header[:width]:
                yield f"line {line + 1}", dict(zip(header, cells, strict=False))
            line = above + reader.line_num
    except csv.Error as error:
        cure = f"Close any open quotation mark, and keep a cell to {CAPTION_LETTERS:,} characters"
        raise UserError(f"{file}, line {line + 1}: {error}. {cure}.") from None


def _header(file: Path, text: io.StringIO) -> tuple[int, str, list[str]]:
    """Its line, separator and names: the separator is the one that makes some line a header."""
    for number, line in enumerate(islice(text, HEADER_WITHIN), 1):
        for separator in ",;\t|":
            (cells,) = csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
            if set(REQUIRED) <= set(header := [cell.strip().lower() for cell in cells]):
                return number, separator, header
    raise UserError(
        f"{file} has no header row with the columns path and identity in its first {HEADER_WITHIN} lines. "
        "Name the columns so, and save it as 'CSV UTF-8'."
    )
