"""Stored files: written whole or not at all, and stamped with their format's version."""

import ast
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unireid.errors import UserError
from unireid.limits import require_size

PACKAGE = Path(__file__).parent
FORMATS = {"model": 1, "run": 1, "checkpoint": 1, "scores": 1, "results": 1, "index": 1, "points": 1}
CURES = {
    "run": "Delete its folder, and the run is trained again.",
    "scores": "Delete it, and it is computed again.",
    "index": "Make the index again.",
}


def shipped(folder: str) -> Path:
    """`notebooks` or `data_manifests`: inside the package in a wheel, at the top of a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parents[1] / folder


def printable(name: str) -> str:
    """A file's name may hold line breaks, a terminal's control codes, or bytes that are not Unicode."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@cache
def revision() -> str:
    """The commit of a checkout, or the version of an installed package."""
    if (PACKAGE.parents[1] / ".git").exists() and shutil.which("git"):
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty"], cwd=PACKAGE, capture_output=True, text=True
        )
        if described.returncode == 0:
            return described.stdout.strip()
    return version("unireid")


@cache
def source_digest(*patterns: str, without: tuple[str, ...] = ()) -> str:
    """Changes with the code in these files of the package, but not with its layout or comments."""
    files = [file for pattern in patterns for file in sorted(PACKAGE.glob(pattern))]
    files = [file for file in files if file.relative_to(PACKAGE).as_posix() not in without]
    return digest([ast.unparse(ast.parse(file.read_bytes())) for file in files])


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path for a file or a folder, which takes `target`'s place only if the block ends well."""
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    scratch.mkdir(parents=True)
    try:
        yield scratch / target.name
        if target.is_dir():
            if not (scratch / target.name).is_dir():
                raise UserError(f"{target} is a folder. Give the name of a file.")
            target.rename(scratch / ".replaced")
        (scratch / target.name).replace(target)
    finally:
        shutil.rmtree(scratch)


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
    for file in (file for path in paths for file in [path, *path.rglob("*")] if file.is_file()):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())


def discard_drafts(folder: Path) -> None:
    """Remove what `replacing` left when its process was killed. The caller must hold the folder's lock."""
    for scratch in folder.glob(f".*.{'[0-9a-f]' * 32}"):
        shutil.rmtree(scratch)


def stamped(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": kind, "version": FORMATS[kind], **content}


def unstamped(kind: str, content: Any, path: Path) -> dict[str, Any]:
    if not (
        isinstance(content, dict) and content.get("format") == kind and type(content.get("version")) is int
    ):
        raise UserError(f"{path} is not a unireid {kind} file.")
    if content["version"] > FORMATS[kind]:
        raise UserError(
            f"{path} has {kind} format {content['version']}, newer than this unireid. Upgrade it."
        )
    return {key: value for key, value in content.items() if key not in ("format", "version")}


def write_json(path: Path, kind: str, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(stamped(kind, content), indent=1), encoding="utf-8")
        flush(draft)


def read_json(path: Path, kind: str, keys: Iterable[str] = ()) -> dict[str, Any]:
    try:
        require_size(path, "stored file")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"Cannot read the {kind} file {path}: {error}. {CURES.get(kind, '')}".strip()
        ) from None
    content = unstamped(kind, content, path)
    if absent := [key for key in keys if key not in content]:
        raise UserError(f"The {kind} file {path} lacks `{absent[0]}`. {CURES.get(kind, '')}".strip())
    return content
