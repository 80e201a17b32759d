"""Short hashes of values, files and code, by which a stored result is tied to what made it."""

import ast
import hashlib
import json
import shutil
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from unireid.utils.files import PACKAGE, files_in


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@cache
def revision() -> str:
    """The commit of a checkout, or the version of an installed package."""
    if (PACKAGE.parents[1] / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty"]
        if not (described := subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True)).returncode:
            return described.stdout.strip()
    return next((each.version for each in distributions(name="unireid")), "not installed")


@cache
def source_digest(*patterns: str) -> str:
    """Changes with these files of the package, but not with the layout, comments or docstrings of code."""
    # A name that matches nothing fails, so that a renamed file cannot drop out of a key.
    files = (file for pattern in patterns for file in sorted(PACKAGE.glob(pattern)) or [PACKAGE / pattern])
    return digest([_bare(file.read_bytes()) if file.suffix == ".py" else file_digest(file) for file in files])


def _bare(source: bytes) -> str:
    def is_docstring(line: ast.AST) -> bool:
        return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)

    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = (line for line in body if not is_docstring(line))
    return ast.unparse(tree)


def path_digest(path: Path) -> str:
    """Of a file, or of all in a folder. A file is read again only once it has been touched."""
    states = ((file, file.stat()) for file in files_in(path))
    return digest([_unless_touched(file, state.st_size, state.st_ctime_ns) for file, state in states])


@cache
def _unless_touched(file: Path, *state: int) -> str:
    return file_digest(file)
