"""The machine-written captions that ReText's authors released for some multi-camera sets."""

import json
from collections import defaultdict
from pathlib import Path

import pandas as pd

from unireid.data.listings import read_text
from unireid.data.manifests import Manifest, find
from unireid.data.table import CAPTIONS
from unireid.utils.errors import UserError, require_caption

WHAT = "the folder texts_for_multi_camera of https://github.com/timmzak/ReText"


def locate(known: Manifest, root: Path | None) -> Path | None:
    names = [f"texts_for_multi_camera/{known.retext}", known.retext] if known.retext else []
    return next(find(root, names), None)


def with_captions(table: pd.DataFrame, file: Path) -> pd.DataFrame:
    """Test images get none. Paths are matched by their ends, since folders get renamed."""
    by_end = defaultdict(set)
    try:
        for path, caption in json.loads(read_text(file, "annotation file")).items():
            for end in _ends(path):
                by_end[end].add(require_caption(caption.strip()))
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{file} must map each path to one caption, as in {WHAT}. {error}") from None

    def captions(path: str, split: str) -> list[str]:
        found = next(filter(None, map(by_end.get, _ends(path))), ())
        return list(filter(None, found)) if split in ("train", "val") and len(found) == 1 else []

    column = list(map(captions, table["path"], table["split"]))
    if not any(column):
        raise UserError(f"{file} names no training image of its set. Move it away, or rename the images.")
    return table.assign(captions=pd.array(column, CAPTIONS))


def _ends(path: str) -> list[str]:
    """The longest first."""
    parts = path.replace("\\", "/").lower().split("/")
    return ["/".join(parts[-count:]) for count in (3, 2, 1)]
