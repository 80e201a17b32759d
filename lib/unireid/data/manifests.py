"""What is known about each public data set: one YAML file in `data_manifests/`."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import yaml

from unireid.utils.errors import UserError
from unireid.utils.files import shipped
from unireid.utils.settings import Settings


class Edition(Settings):
    name: str = ""  # stands beside each score
    folders: tuple[str, ...]  # its usual names under the data root
    splits: dict[str, str] = {}  # the folder of each split
    lists: dict[str, str] = {}  # the text file that names each split's images, if folders do not
    unmatched: tuple[str, ...] = ()  # sets that hold some of the same people, with no way to say which
    official: dict[str, dict[str, int]] = {}  # by split: people, pictures, captions


class Manifest(Settings):
    name: str
    title: str
    source: str
    terms: str
    layout: str
    unchecked: str = ""  # what has not been checked on the real files
    editions: tuple[Edition, ...]  # the first one found is used
    names: tuple[re.Pattern, ...] = ()  # of a path in its split's folder; none: read as a user's folders
    group_sizes: tuple[int, ...] = ()  # where a name's identity counts from the start of its group
    restarts: bool = False  # identities are numbered afresh in the test folder
    cameras: dict[str, str] = {}  # by a name's `camera`, or else by split, where that is no camera's number
    annotations: tuple[str, ...] = ()  # spellings of the JSON file that lists captioned images
    retext: str = ""  # the file of captions that ReText's authors released for it
    test_stands_in: bool = False  # its training split is not public, so query and gallery are trained on
    trains_on: tuple[str, ...] = ()  # a set and its subset, whose people are this one's training split
    tracks_of: str = ""  # It is no download of its own, but single-camera tracks of that set's test people.
    borrows: dict[str, re.Pattern] = {}  # by source set: what finds its person in a path
    subsets: dict[str, dict[str, str]] = {}  # by name and source set, people's numbers as "1-4 7"

    def locate(self, root: Path | None) -> tuple[Path, Edition] | None:
        """The data set's folder under `root`, or one level further down."""
        for edition in self.editions:
            for folder in find(root, edition.folders):
                if self.lies_in(folder, edition):
                    return folder, edition
        return None

    def lies_in(self, folder: Path, edition: Edition) -> bool:
        has_lists = all(child(folder, name) for name in edition.lists.values())
        return has_lists and any(child(folder, name) for name in self.annotations or edition.splits.values())

    def fields_in(self, name: str) -> dict[str, str]:
        for pattern in self.names:
            if match := pattern.match(name):
                return match.groupdict()
        return {}

    def identity_in(self, fields: dict[str, str], split: str) -> str:
        before = sum(self.group_sizes[: int(fields.get("group", 1)) - 1])
        identity = fields.get("label") or str(before + int(fields["identity"]))
        if not self.restarts:
            return identity
        return f"train/{identity}" if split in ("train", "val") else f"test/{identity}"

    def borrowed(self, path: str) -> str | None:
        """The person in the set that this image was taken from."""
        for source, pattern in self.borrows.items():
            if match := pattern.search(path.replace("\\", "/")):
                *scope, number = match.groups()
                return "/".join([source, *scope, str(int(number))]).lower()
        return None

    def missing(self, root: Path | None) -> str:
        place = f"is not in {root}" if root else "needs a data root (--data-root, or data_root in a notebook)"
        return (
            f"{self.title} {place}.\n  Source: {self.source}\n  Terms: {self.terms}\n"
            f"  Expected layout: DATA_ROOT/{self.layout}"
        )

    def subset_people(self, subset: str) -> set[str]:
        return {
            f"{source}/{number}"
            for source, spans in self.subsets[subset].items()
            for first, last in re.findall(r"(\d+)-?(\d*)", spans)
            for number in range(int(first), int(last or first) + 1)
        }


def find(root: Path | None, names: Sequence[str]) -> Iterator[Path]:
    """What has one of these names in `root`, or one level further down."""
    if root and root.is_dir():
        for place in [root, *sorted(root.glob("*/"))]:
            yield from filter(None, (child(place, name) for name in names))


def child(folder: Path, relative: str) -> Path | None:
    """`folder / relative` in whatever letter case it has on disk, if it is there."""
    try:
        if (folder / relative).exists():
            return folder / relative
        for part in Path(relative).parts:
            folder = next(path for path in folder.iterdir() if path.name.lower() == part.lower())
    except (StopIteration, OSError):  # A folder that we may not read, such as lost+found, holds nothing.
        return None
    return folder


@cache
def manifests() -> dict[str, Manifest]:
    files = sorted(shipped("data_manifests").glob("*.yaml"))
    return {file.stem: Manifest.parse(yaml.safe_load(file.read_bytes()), str(file)) for file in files}


def traced(path: str) -> str | None:
    """The person of a public set whom this path names, wherever the file lies and whatever lists it."""
    return next(filter(None, (known.borrowed(path) for known in manifests().values() if known.borrows)), None)


def downloads() -> list[Manifest]:
    return [known for known in manifests().values() if not known.tracks_of]


def manifest(name: str) -> Manifest:
    if name not in manifests():
        raise UserError(
            f"There is no data set {name!r}. Known: {', '.join(manifests())}. A set of your own needs a name "
            "first, under `data`: `own: {shop: labels.csv}`."
        )
    return manifests()[name]
