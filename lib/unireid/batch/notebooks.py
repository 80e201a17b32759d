"""The numbered notebooks: those that ship with the package, or a user's edited copies."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from unireid.utils.errors import UserError
from unireid.utils.files import require_folder, shipped

NUMBERED = "[0-9][0-9]_*.ipynb"
MARKER = ".unireid"  # Some other project's folder `notebooks` must not be run.


def copy_notebooks(folder: Path) -> dict[str, bool]:
    """By name, whether it was copied. A notebook that is there already is never replaced."""
    require_folder(folder)
    copied = {}
    for file in sorted(shipped("notebooks").glob(NUMBERED)):
        copied[file.name] = not (folder / file.name).exists()
        if copied[file.name]:
            shutil.copyfile(file, folder / file.name)
    (folder / MARKER).write_bytes(b"`unireid study` runs these notebooks in place of its own.\n")
    return copied


def usual_folder() -> Path:
    here = Path.cwd()
    copies = (folder for folder in (here / "notebooks", here) if (folder / MARKER).is_file())
    return next(copies, shipped("notebooks"))


def chosen_notebooks(only: Sequence[str], folder: Path | None = None) -> list[Path]:
    known: dict[str, Path] = {}
    folder = folder or usual_folder()
    for file in sorted(folder.glob(NUMBERED)):
        if known.setdefault(file.name[:2], file) != file:
            raise UserError(f"{known[file.name[:2]]} and {file.name} have one number. Rename one of them.")
    if not known:
        raise UserError(f"{folder} holds no notebook named like 00_name.ipynb. Try: unireid notebooks")
    wanted = {number.zfill(2) for number in only} or set(known)
    if unknown := sorted(wanted - set(known)):
        raise UserError(f"There is no notebook {', '.join(unknown)}. Choose from: {' '.join(known)}.")
    return [known[number] for number in sorted(wanted)]
