"""A CSV file with `path` and `identity`, and perhaps `camera`, `split` and `caption`: a row per caption."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

import pandas as pd

from unireid.utils.errors import CAPTION_LETTERS, UserError, require_caption, require_size

SPLITS = ("train", "val", "test", "query", "gallery")
REQUIRED, OPTIONAL = ("path", "identity"), ("camera", "split", "caption")
HEADER_WITHIN = 100  # lines
FAULTS_SHOWN = 20


def read_spreadsheet(file: Path, faults: list[str] | None = None) -> pd.DataFrame:
    """Every cell is text, so `007` and `7` are two people and `None` is a caption.

    Faulty rows are refused together, or else left out and described in `faults`.
    """
    pictures, lines, found = dict[str, dict[str, Any]](), dict[str, int](), list[str]()
    for line, row in _rows(file, found):
        try:
            labels = _labels(row, file.parent)
            picture = pictures.setdefault(labels["path"], {**labels, "captions": []})
            first = lines.setdefault(labels["path"], line)
            if differing := [name for name in labels if labels[name] != picture[name]]:
                raise UserError(f"{row['path']} has another {differing[0]} on line {first}. Keep one")
            picture["captions"] += [require_caption(row["caption"])] if row.get("caption") else []
        except UserError as error:
            found.append(f"{file}, line {line}: {error}.")
    if any(picture["split"] for picture in pictures.values()):
        unsplit = (lines[path] for path, picture in pictures.items() if not picture["split"])
        found += [
            f"{file}, line {line}: the split is empty. Fill it in, or delete the column." for line in unsplit
        ]
    if found and (faults is None or not pictures):
        more = [f"And {len(found) - FAULTS_SHOWN:,} more."] * (len(found) > FAULTS_SHOWN)
        raise UserError("\n".join(found[:FAULTS_SHOWN] + more))
    if not pictures:
        raise UserError(f"{file} has a header but lists no pictures.")
    if faults is not None:
        faults += found
    return pd.DataFrame(pictures.values())


def spreadsheets_in(folder: Path) -> list[Path]:
    """The CSV files here whose first lines speak of paths and identities."""

    def lists_pictures(file: Path) -> bool:
        with file.open("rb") as content:
            start = content.read(10_000).lower().replace(b"\0", b"")  # UTF-16 too, to be refused by name
        return all(name.encode() in start for name in REQUIRED)

    files = (file for file in sorted(folder.iterdir()) if file.suffix.lower() in (".csv", ".tsv"))
    return [
        file for file in files if file.is_file() and not file.name.startswith(".") and lists_pictures(file)
    ]


def _labels(row: dict[str, str], folder: Path) -> dict[str, Any]:
    path, identity, camera, split = (row.get(name) or None for name in (*REQUIRED, "camera", "split"))
    if not (path and identity):
        raise UserError("each row needs a path and an identity. Fill them in, or delete the row")
    if PureWindowsPath(path).drive and not Path(path).is_absolute():
        raise UserError(f"{path} is a place on a Windows machine. Give paths from the CSV's folder")
    if "\0" in path:
        raise UserError("the path holds a null character. Remove it")
    if split and (split := split.lower()) not in SPLITS:
        raise UserError(f"the split {split!r} is not one of {', '.join(SPLITS)}")
    path = os.path.normpath(folder / path.replace("\\", "/"))
    return {"path": path, "identity": identity, "camera": camera, "split": split}


def _rows(file: Path, faults: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The rows below the header, by line."""
    require_size(file, "CSV")
    try:
        text = io.StringIO(file.read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " "))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{file}, line {line}: this is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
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
                yield line + 1, dict(zip(header, cells, strict=False))
            line = above + reader.line_num
    except csv.Error as error:
        cure = (
            f"Close any quotation mark that is left open, and keep a cell to {CAPTION_LETTERS:,} characters"
        )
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
