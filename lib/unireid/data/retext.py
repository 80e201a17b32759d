"""The machine-written captions that ReText's authors released for some multi-camera sets."""

import json
from pathlib import Path

import pandas as pd

from unireid.data.manifests import Manifest, child, places_in
from unireid.data.table import CAPTIONS
from unireid.utils.errors import UserError, require_caption, require_size

FOLDER = "texts_for_multi_camera"
SOURCE = "https://github.com/timmzak/ReText"


def locate(known: Manifest, root: Path | None) -> Path | None:
    names = [f"{FOLDER}/{known.retext}", known.retext] if known.retext and root else []
    return next(filter(None, (child(place, name) for name in names for place in places_in(root))), None)


def with_captions(table: pd.DataFrame, file: Path) -> pd.DataFrame:
    """Test pictures get none. Paths are matched by their ends, since folders get renamed."""
    require_size(file, "annotation file")
    by_end: dict[str, set[str]] = {}
    try:
        for path, caption in json.loads(file.read_bytes()).items():
            for end in _ends(path):
                by_end.setdefault(end, set()).add(require_caption(caption.strip()))
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} must map each path to one caption. Get it from {SOURCE}. {error}") from None

    def captions(path: str, split: str) -> list[str]:
        found = next((by_end[end] for end in _ends(path) if end in by_end), set())
        return list(filter(None, found)) if split in ("train", "val") and len(found) == 1 else []

    column = list(map(captions, table["path"], table["split"]))
    if not any(column):
        raise UserError(f"{file} names no training picture of its set. Move it away, or rename the pictures.")
    return table.assign(captions=pd.array(column, CAPTIONS))


def _ends(path: str) -> list[str]:
    """The longest first."""
    parts = path.replace("\\", "/").lower().split("/")
    return ["/".join(parts[-count:]) for count in (3, 2, 1)]
