"""Stored files: written whole or not at all, never over a user's, and stamped with their format's version."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.utils.errors import UserError, require_size

PACKAGE = Path(__file__).parents[1]
FORMATS = {
    "model": 2,
    "run": 1,
    "checkpoint": 1,
    "scores": 2,
    "results": 3,
    "index": 2,
    "points": 1,
    "export": 1,
}
FORMULA = r"[=+\-@\t\r']"  # what starts one in a spreadsheet, and the apostrophe that disarms it
NUMBER = r"[+-]?\d+(\.\d+)?$"


def shipped(folder: str) -> Path:
    """`notebooks`, `data_manifests` or `outputs`: inside the package in a wheel, at the top of a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parents[1] / folder


@contextmanager
def atomic_write(target: Path, is_own: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yields a path for a file or a folder, which takes `target`'s place only if the block ends well.

    A folder that is there already keeps every file that the new one lacks. For `is_own`, see below.
    """
    draft = target.with_name(f".draft.{uuid.uuid4().hex}") / target.name
    draft.parent.mkdir(parents=True)
    try:
        yield draft
        if is_own:  # A file may have appeared meanwhile.
            require_own(target, is_own)
        if target.is_dir() and not draft.is_dir():
            raise UserError(f"{target} is a folder. Give the name of a file.")
        for part in files_in(draft) if target.is_dir() else [draft]:
            (place := target / part.relative_to(draft)).parent.mkdir(parents=True, exist_ok=True)
            part.replace(place)
    finally:
        shutil.rmtree(draft.parent)


def require_own(file: Path, is_own: Callable[[Path], bool]) -> None:
    """Refuses a name that the user chose, unless it is free or `is_own` finds our mark in its file."""
    require_folder(file.parent, to_write=False)
    if file.is_dir():
        raise UserError(f"{file} is a folder. Give the name of a file.")
    with suppress(OSError, ValueError):  # What cannot be read is not ours.
        if not os.path.lexists(file) or (file.is_file() and is_own(file)):
            return
    raise UserError(f"{file} was not written by unireid, and would be lost. Move it, or choose another name.")


def require_new(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is there already, and would be lost. Give a new folder.")


def discard_drafts(folder: Path) -> None:
    """Remove what `atomic_write` left when its process was killed. The caller must hold the folder's lock."""
    for draft in folder.glob(f".draft.{'[0-9a-f]' * 32}"):
        shutil.rmtree(draft)


def files_in(path: Path) -> list[Path]:
    """The file itself, or every file below a folder."""
    return [file for file in [path, *sorted(path.rglob("*"))] if file.is_file()]


def require_folder(folder: Path, to_write: bool = True) -> None:
    """Makes it, unless `to_write` is off."""
    if file := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise UserError(f"{file} is a file, where a folder is needed. Choose another place.")
    try:
        if to_write:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another place.") from None


def flush(*paths: Path) -> None:
    """Have these files and folders written to the disk, so that they outlast a power cut."""
    for file in (file for path in paths for file in files_in(path)):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


def stamped(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": kind, "version": FORMATS[kind], **content}


def unstamped(kind: str, content: Any, path: Path) -> dict[str, Any]:
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is not int or content.get("format") != kind:
        raise UserError(f"{path} is not a unireid {kind} file.")
    if version > FORMATS[kind]:
        raise UserError(f"{path} has {kind} format {version}, newer than this unireid. Upgrade it.")
    return {key: value for key, value in content.items() if key not in ("format", "version")}


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    with atomic_write(path) as draft:
        draft.write_text(json.dumps(stamped(kind, content), indent=1), encoding="utf-8")
        flush(draft)


def read_json(path: Path, kind: str, keys: Iterable[str] = ()) -> dict[str, Any]:
    try:
        require_size(path, "stored file")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the {kind} file {path}: {error}.") from None
    content = unstamped(kind, content, path)
    if absent := [key for key in keys if key not in content]:
        raise UserError(f"The {kind} file {path} lacks `{absent[0]}`.")
    return content


def write_csv(table: pd.DataFrame, file: Path) -> None:
    """Text stays text when a spreadsheet opens it."""

    def disarmed(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(f"(?!{NUMBER}){FORMULA}", cell) else cell

    with atomic_write(file) as draft:
        table.map(disarmed).rename(columns=disarmed).to_csv(draft, index=False, errors="backslashreplace")


def read_csv(
    file: Path, columns: Sequence[str], numbers: Mapping[str, type] = {}, as_text: bool = True
) -> pd.DataFrame:
    """What `write_csv` wrote. It must have these columns."""
    try:
        rows = pd.read_csv(file, dtype=str, keep_default_na=False) if as_text else pd.read_csv(file)
        if absent := [name for name in columns if name not in rows]:
            raise ValueError(f"it has no column {absent[0]}")
        return rows.replace("^'", "", regex=True).astype(numbers)
    except (OSError, ValueError) as error:
        raise UserError(f"{file} is not as unireid left it: {error}") from None
