"""Files that list images: a CSV with a row for each caption, or JSON with a record for each image.

Both become the same records, which pass the same checks.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path, PureWindowsPath
from typing import Any

from unireid.data.manifests import child
from unireid.data.reading import BLANK, SPLIT_NAMES, SPLITS, Reading, Row, label
from unireid.data.table import TEXT
from unireid.utils.errors import CAPTION_LETTERS, UserError, require_caption, require_size

COLUMNS = ["path", "identity", "camera", "split", "caption"]
# A JSON record may call its fields as the captioned public sets do, or as a CSV does, which prevails.
JSON_FIELDS = {"file_path": "path", "img_path": "path", "id": "identity", "captions": "caption"}
JSON_FIELDS |= {name: name for name in COLUMNS}
HEADER_WITHIN = 100  # lines
Records = Iterator[tuple[str, dict]]  # each after its place in the file, such as "line 3"


def listings_in(folder: Path) -> list[Path]:
    """The CSV and JSON files here whose beginning speaks of paths and identities."""
    listings = []
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() in (".csv", ".tsv", ".json") and file.is_file():
            with file.open("rb") as content:
                start = content.read(100_000).lower().replace(b"\0", b"")  # UTF-16 too, to be refused by name
            if b"path" in start and (b"identity" in start or b'"id"' in start):
                listings.append(file)
    return listings


def read_listing(file: Path, reading: Reading) -> Reading:
    kind, part = ("JSON", "key") if _is_json(file) else ("CSV", "column")
    return reading.fill(
        rows_in(file, reading),
        camera_type=TEXT,
        name=f"the {kind} file {file.name}",
        people="the key id or identity" if _is_json(file) else "the column identity",
        cameras=f"the {part} camera",
        splits=f"the {part} split",
    )


def rows_in(file: Path, reading: Reading, merge: bool = True) -> Iterator[Row]:
    """Records of one path are merged into one row. Every cell is text, so `007` and `7` are two people."""
    reading.watch(file)
    rows: dict[str, tuple[str, Row]] = {}
    for place, record in _json_records(file) if _is_json(file) else _csv_records(file):
        try:
            row = _row(record)
            first_place, first = rows.setdefault(row.path if merge else place, (place, row))
            for name in ("identity", "camera", "split"):
                if getattr(row, name) != getattr(first, name):
                    raise UserError(f"{row.path} has another {name} in {first_place}. Keep one")
            if first is not row:
                first.captions.extend(row.captions)
        except UserError as error:
            reading.faults.append(f"{file}, {place}: {error}.")

    # Paths start from the listing's folder, or from `imgs` in it, as in the captioned public sets.
    folder = file.parent
    if not any(os.path.exists(folder / row.path) for _, row in islice(rows.values(), 1000)):  # noqa: PTH110
        folder = child(folder, "imgs") or folder
    has_splits = any(row.split for _, row in rows.values())
    for place, row in rows.values():
        if has_splits and not row.split:
            reading.faults.append(f"{file}, {place}: the split is empty. Give one for all, or none.")
        yield row._replace(path=os.path.normpath(os.path.join(folder, row.path)))  # noqa: PTH118


def unlabelled_paths(file: Path) -> list[str] | None:
    """The column `path` of a CSV that names nobody. None if it does name people."""
    if _is_json(file):
        return None
    records = [record for _, record in _csv_records(file, ["path"])]
    if any(record.get("identity") for record in records):
        return None
    return list(dict.fromkeys(_row(record | {"identity": "none"}).path for record in records))


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _row(record: dict) -> Row:
    if None in record:
        raise UserError("more cells than the header names. Put text that holds the separator in quotes")
    path = record.get("path")
    path = path.strip() if isinstance(path, str) else ""
    identity, camera, split = (_text(record.get(name), name) for name in ("identity", "camera", "split"))
    if re.fullmatch(f"-1|{BLANK}", camera):
        camera = ""
    if not (path and identity):
        raise UserError("it needs a path and an identity. Fill them in, or delete it")
    if (":" in path or "\\" in path) and PureWindowsPath(path).drive and not Path(path).is_absolute():
        raise UserError(f"{path} is a place on a Windows machine. Give paths from this file's folder")
    if split and split.lower() not in SPLIT_NAMES:
        raise UserError(f"the split {split!r} is not one of {', '.join(SPLITS)}")
    cells = record.get("caption")
    if not isinstance(cells, list):
        cells = [cells]
    captions = [require_caption(text) for cell in cells if (text := _text(cell, "caption"))]
    path = os.path.normpath(path.replace("\\", "/"))
    return Row(path, identity, camera or None, SPLIT_NAMES.get(split.lower()), captions)


def _text(value: Any, name: str) -> str:
    if value is None or value != value:  # or NaN
        return ""
    if type(value) not in (str, int, float):
        raise UserError(f"the {name} must be text or a number, not {value!a:.40}")
    try:
        return label(str(value).encode().decode())
    except UnicodeEncodeError:
        raise UserError(f"the {name} holds half a character. Remove it") from None


def read_text(file: Path, kind: str) -> str:
    require_size(file, kind)
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{file}, line {line}: this is not UTF-8 text. Save it so: in a spreadsheet, as 'CSV UTF-8'."
        ) from None


def _json_records(file: Path) -> Records:
    def known(fields: dict) -> dict:  # The other fields of SYNTH-PEDES take gigabytes.
        found = {key.strip().lower(): value for key, value in fields.items()}
        return {name: found[key] for key, name in JSON_FIELDS.items() if key in found}

    try:
        records = json.loads(read_text(file, "annotation file"), object_hook=known)
    except RecursionError:
        raise UserError(f"{file} is nested past the limit of the JSON reader.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from None
    if not (isinstance(records, list) and all(isinstance(record, dict) for record in records)):
        raise UserError(f'{file} must hold a list of records, such as [{{"id": 7, "file_path": "a.jpg"}}].')
    records.reverse()
    for number in range(len(records)):
        yield f"record {number + 1}", records.pop()  # which frees its memory


def _csv_records(file: Path, needed: list[str] = COLUMNS[:2]) -> Records:
    """Cells past the header's last name stand under the key None."""
    text = io.StringIO(read_text(file, "CSV"))
    header_line, separator, header = _header(file, text, needed)
    for name in COLUMNS:
        if header.count(name) > 1:
            raise UserError(f"{file}, line {header_line}: there is more than one column {name}. Keep one.")
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in map(_trimmed, reader):
            if cells and [cell.lower() for cell in cells] != header:
                yield f"line {line}", dict(zip_longest(header, cells))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line}: {error}. Close any open quotation mark, and keep a cell to "
            f"{CAPTION_LETTERS:,} characters."
        ) from None


def _header(file: Path, text: io.StringIO, needed: list[str]) -> tuple[int, str, list[str]]:
    """Its line, separator and names: the separator is the one that makes some line a header."""
    for number, line in enumerate(islice(text, HEADER_WITHIN), 1):
        for separator in ",;\t|":
            (cells,) = csv.reader([line[:10_000].lower()], delimiter=separator, skipinitialspace=True)
            header = _trimmed(cells)
            if set(needed) <= set(header):
                return number, separator, header
    raise UserError(
        f"{file} has no header row with the columns {' and '.join(needed)} in its first {HEADER_WITHIN} "
        "lines. Name the columns so, and save it as 'CSV UTF-8'."
    )


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
