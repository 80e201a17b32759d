"""What every reader fills in: a row for each image, how the layout was understood, and what was wrong."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from unireid.data.images import file_state
from unireid.data.table import CAPTIONS, TEXT, compact, inspected, states, where
from unireid.utils.errors import UserError, printable

SPLITS = ("train", "val", "test", "query", "gallery")
SPLIT_NAMES = {split: split for split in SPLITS} | {
    "training": "train",
    "bounding_box_train": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
    "probe": "query",
    "bounding_box_test": "gallery",
}
PHONE_SUFFIXES = (".heic", ".heif", ".hif", ".avif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", *PHONE_SUFFIXES)
# Images too, which must not vanish without a word.
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
UNREAD_SUFFIXES = (".jp2", ".j2k", ".jxl", ".ppm", ".pgm", ".pnm", ".tga", ".psd", ".exr", *RAW_SUFFIXES)
# What systems keep beside a user's files: hidden ones, a NAS's thumbnails and bins, and the like.
SYSTEM = re.compile(
    r"(?i)[.$]|[@#~](eadir|recycle|snapshot|tmp|recently|sharebin|syno|_)|__macosx|lost\+found|recycler$"
    r"|system volume information|network trash folder|found\.\d+$"
)
JUNK = "(00)?[-\N{MINUS SIGN}][0-9]+"  # the identity of a crop that shows nobody; MARS writes 00-1
# What programs and people write in a cell that has no value.
BLANK = r"(?i:none|null|undefined|unknown|n/a)|[?-]+|nan|NaN|#N/A|#[A-Z/0]+[!?]|<NA>"
NOBODY = BLANK + (
    r"|(?i:(.*[ _-])?(un(known|identified|labell?ed|sorted|assigned|matched)|no(t.a|n)?.?(id|person)|junk"
    r"|distractor|background|noise|other|misc|ignored?|trash|discard(ed)?|outlier|false.?positive)"
    r"s?([ _\d-].*)?)"
)
# How Market-1501 and MARS name the crops of nobody that stay in their galleries.
DISTRACTOR = r"[/\\]0000(?:_c\ds|C\dT)\d[^/]*$"


class Row(NamedTuple):
    path: str
    identity: str
    camera: str | None
    split: str | None
    captions: list[str] = []
    person: str | None = None  # in a public set: the identity in the set that the image first came from
    video: str | None = None


class Reading:
    table: pd.DataFrame  # the columns of `Row`, and later `alias` and those that `inspect` adds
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
        """The paths below `folder` of the images whose type can be read, in order."""

        def pass_over(error: OSError) -> None:
            self.leave_out(error.filename, f"this folder cannot be listed ({error.strerror})")

        for top, subfolders, files in os.walk(folder, onerror=pass_over, followlinks=True):
            place = self.watch(Path(top))
            is_loop = place.is_symlink() and any(map(place.samefile, place.parents))
            is_study = "data" in subfolders and place != folder and any(place.glob("data/index-*.parquet"))
            subfolders[:] = sorted(filterfalse(SYSTEM.match, subfolders))
            if is_loop or is_study:
                subfolders.clear()
                continue
            below = "".join(f"{part}/" for part in place.relative_to(folder).parts)
            for name in sorted(filterfalse(SYSTEM.match, files)):
                if name.lower().endswith(IMAGE_SUFFIXES):
                    yield below + name
                elif name.lower().endswith(UNREAD_SUFFIXES):
                    self.leave_out(place / name, "this type of image cannot be read; save it as JPEG")

    def fill(self, rows: Iterable[Row], camera_type: str = "Int64", **layout: str) -> Self:
        """Makes the table, under the rules that every layout shares."""
        types = dict.fromkeys(Row._fields, TEXT) | {"captions": CAPTIONS}
        table = compact(rows, types).astype({"camera": camera_type})
        if (table["split"] == "query").any():  # It is searched for among the test images.
            table["split"] = table["split"].replace("test", "gallery")
        self.table = table = self._of_people(table)
        if table.empty:
            self.checked()
            raise UserError(f"{self.root} has no images of people. {self.cause()}Layout: {layout['name']}.")
        self.layout = layout
        for column in ("camera", "split"):
            if table[column].isna().all():
                layout[f"{column}s"] = "none"
        for column in ("identity", "camera"):
            self.faults += _misspelt(table[column].dropna().unique(), column, self.root)
        return self

    def _of_people(self, table: pd.DataFrame) -> pd.DataFrame:
        identity = table["identity"]
        is_nobody = identity.str.fullmatch(NOBODY)
        is_distractor = table["path"].str.contains(DISTRACTOR)
        if not table["split"][is_distractor].isin(["train", "query"]).any():  # or else 0 is someone's number
            self.distractors = identity[is_distractor].unique().tolist()
            is_nobody |= is_distractor & (table["split"] != "gallery")
        for row in table[is_nobody].itertuples():
            self.leave_out(row.path, f"{row.identity} is no one person")
        return where(table, ~is_nobody & ~identity.str.fullmatch(JUNK))

    def summary(self) -> str:
        """No rule can tell the name of a place from that of a person, so the user is shown some."""
        names = self.table["identity"].unique()
        return f"It has {len(names):,} people by {self.layout['people']}, such as {', '.join(names[:3])}."

    def cause(self) -> str:
        return f"Left out {self.left_out[0]}. " if self.left_out else ""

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
        return is_same and np.array_equal(states(self.table), self.table["state"])


def label(text: str) -> str:
    """One spelling of accents, spaces and whole numbers: pandas writes 7.0 in a column with a gap."""
    text = unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())
    return re.sub(r"^(-?\d+)[.,](00?|0{4,})$", r"\1", text)


def folded(text: str) -> str:
    """Without case, spaces and invisible characters."""
    letters = unicodedata.normalize("NFKC", text).casefold().replace(" ", "")
    return "".join(filter(str.isprintable, letters))


def listed(title: str, cases: list[str]) -> str:
    """The number of cases, and the first ten."""
    return "\n  ".join([f"{title}: {len(cases):,}", *map(printable, cases[:10])])


def warn_of(left_out: list[str]) -> None:
    if left_out:
        warnings.warn(f"Left out {len(left_out):,} images, such as {left_out[0]}.", stacklevel=3)


def absolute(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def _misspelt(labels: Iterable, column: str, root: Path) -> Iterator[str]:
    """Labels that differ only in case, spaces or invisible characters may mean one thing or two."""
    firsts: dict[str, str] = {}
    for text in map(str, labels):
        plain = folded(text).lstrip("0") if column == "camera" else folded(text)
        first = firsts.setdefault(plain, text)
        if first != text:
            yield f"{root}: the {column} {first!r} is also spelt {text!r}. Spell them alike, or rename one."
