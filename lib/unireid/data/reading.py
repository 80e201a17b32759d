"""What every reader fills in: a row for each image, how the layout was understood, and what was wrong."""

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import pandas as pd

from unireid.data.images import file_state
from unireid.data.table import CAPTIONS, compact, inspected, states
from unireid.utils.errors import UserError, printable

SPLITS = ("train", "val", "test", "query", "gallery")
SPLIT_NAMES = {split: split for split in SPLITS} | {
    "training": "train",
    "bounding_box_train": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "bounding_box_test": "gallery",
}
PHONE_SUFFIXES = (".heic", ".heif", ".hif", ".avif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", *PHONE_SUFFIXES)
# Images too, which must not vanish without a word.
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
UNREAD_SUFFIXES = (".jp2", ".j2k", ".jxl", ".ppm", ".pgm", ".pnm", ".tga", ".psd", ".exr", *RAW_SUFFIXES)
JUNK = "-1"  # the identity of a crop that shows nobody


class Row(NamedTuple):
    path: str
    identity: str
    camera: str | None
    split: str | None
    captions: list[str] = []
    person: str | None = None  # in a public set: the identity in the set that the image first came from
    video: str | None = None


class Reading:
    table: pd.DataFrame  # the columns of `Row`, and later those that `inspect` adds
    layout: dict[str, str]  # its name, and what gave people, cameras and splits
    code = ""  # the digest of the readers that made it, if it comes from the cache
    distractors: Sequence[str] = ()  # identities that stay in the gallery but are nobody
    unmatched: Sequence[str] = ()  # sets that hold some of the same people, with no way to say which

    def __init__(self, root: Path) -> None:
        self.root = root
        self.marks: list[str] = []  # what stands beside each score
        self.faults: list[str] = []  # rows that cannot be used
        self.left_out: list[str] = []  # images that have no row, each with the reason
        self.sources: dict[str, int] = {}  # the state of each listing and folder read

    def watch(self, path: Path) -> Path:
        self.sources[str(path)] = file_state(path)
        return path

    def leave_out(self, path: str | Path, reason: str) -> None:
        self.left_out.append(printable(f"{path}: {reason}"))

    def images_in(self, folder: Path) -> Iterator[str]:
        """The paths below `folder` of the images whose type can be read."""
        for name in image_names(folder, self.watch):
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield name
            else:
                self.leave_out(folder / name, "this type of image cannot be read; save it as JPEG")

    def fill(self, rows: Iterable[Row], camera_type: str = "Int64", **layout: str) -> Self:
        """Makes the table, and the checks that every layout shares."""
        types = dict.fromkeys(Row._fields, "str") | {"captions": CAPTIONS}
        self.table = table = compact(rows, types).astype({"camera": camera_type})
        if table.empty:
            self.checked()
        self.layout = layout
        for column in ("camera", "split"):
            if table[column].isna().all():
                layout[f"{column}s"] = "none"
        for column in ("identity", "camera"):
            self.faults += _misspelt(table[column].dropna().unique(), f"{self.root}: the {column}")
        return self

    def checked(self) -> Self:
        if self.faults:
            raise UserError(listed("Rows that cannot be used", self.faults))
        return self

    def inspect(self, name: str, known: pd.DataFrame | None = None) -> Self:
        self.table = inspected(self.table.assign(dataset=name), self.root, known)
        return self

    def is_current(self) -> bool:
        """An image can be overwritten without a trace in its folder, so each file is asked."""
        is_same = all(file_state(path) == state for path, state in self.sources.items())
        return is_same and all(states(self.table) == self.table["state"])


def label(text: str) -> str:
    """One spelling of each accent and space."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def listed(title: str, cases: list[str]) -> str:
    """The number of cases, and the first ten."""
    return "\n  ".join([f"{title}: {len(cases):,}", *map(printable, cases[:10])])


def warn_of(left_out: list[str]) -> None:
    if left_out:
        warnings.warn(f"Left out {len(left_out):,} images, such as {left_out[0]}.", stacklevel=3)


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def image_names(folder: Path, visit: Callable = id) -> Iterator[str]:
    """The paths below `folder` of images of any type, in order. `visit` is called with each folder."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list the folder {error.filename}: {error.strerror}.")

    for top, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        place = Path(top)
        if place.is_symlink() and any(map(place.samefile, place.parents)):
            subfolders.clear()  # A link back up would list everything again and again.
            continue
        visit(place)
        subfolders[:] = _visible(subfolders)
        below = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        for name in _visible(files):
            if name.lower().endswith(IMAGE_SUFFIXES + UNREAD_SUFFIXES):
                yield below + name


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith((".", "lost+found")))


def _misspelt(labels: Iterable, what: str) -> Iterator[str]:
    """Labels that differ only in case, spaces or invisible characters may mean one thing or two."""
    firsts: dict[str, str] = {}
    for text in map(str, labels):
        letters = unicodedata.normalize("NFKC", text).casefold().replace(" ", "")
        first = firsts.setdefault("".join(filter(str.isprintable, letters)), text)
        if first != text:
            yield f"{what} {first!r} is also spelt {text!r}. Spell them alike, or name one otherwise."
