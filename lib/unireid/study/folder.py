"""A study's folder. It knows which files a study wrote there, and destroys no other."""

import fnmatch
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from filelock import FileLock

from unireid.utils.digests import digest, file_digest
from unireid.utils.files import files_in, read_json, write_csv, write_json

LISTING = ".written.json"  # by file: its hash, and the context in which it was written
EARLIER_RESULTS = [
    *("results.csv", "runs.csv", "provenance.csv", "split.csv", "report.html", "[0-9][0-9]_*.ipynb"),
    *("person_ap", "tables", "figures", "stale", LISTING, "results.json"),
]


class StudyFolder:
    def __init__(self, path: Path, context: Callable[[], Any]) -> None:
        self.path = path
        self.context = context
        self.lock = FileLock(path / ".lock")

    @contextmanager
    def writing(self, name: str, *, is_view: bool = True, keep_old: bool = False) -> Iterator[Path]:
        """Yields a path at which to write a file or a folder. If the block ends well, that takes this name.

        A view lasts only as long as its context. `keep_old` moves what it replaces to `kept/`.
        """
        with self.lock, TemporaryDirectory(prefix=".draft.", dir=self.path) as scratch:
            self.upgrade()
            draft = Path(scratch, Path(name).name)
            yield draft
            drafts = {Path(name, file.relative_to(draft)).as_posix(): file for file in files_in(draft)}
            hashes = {each: file_digest(file) for each, file in drafts.items()}
            replaced = {*drafts, *(each for each in self.listing() if each.startswith(f"{name}/"))}
            if hashes != self._hashes(replaced):
                self.remove(replaced, keep_old)
                for each, file in drafts.items():
                    _move(file, self.path / each)
            context = self.context() if is_view else None
            self._save(self.listing() | {each: [hashes[each], context] for each in hashes})

    def write_csv(self, name: str, table: pd.DataFrame) -> None:
        with self.writing(name) as draft:
            write_csv(table, draft)

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    def remove(self, names: Iterable[str], keep: bool = False) -> None:
        """If one of these files is not as a study left it, they move to `kept/` together."""
        listing = self.listing()
        found = self._hashes(names)
        if keep or any(found[name] not in listing.get(name, ()) for name in found):
            self._keep(found, digest(found))
        for name in names:
            (self.path / name).unlink(missing_ok=True)
            listing.pop(name, None)
        self._save(listing)

    def remove_each(self, *patterns: str) -> None:
        """Of the files that a study wrote, those that fit a pattern such as `tables/03_*`."""
        with self.lock:
            for pattern in patterns:
                for name in fnmatch.filter(self.listing(), pattern):
                    self.remove([name])

    def listing(self) -> dict[str, list[Any]]:
        """If it is lost or damaged, every file counts as the user's."""
        try:
            return read_json(self.path / LISTING, "results")
        except ValueError:
            return {}

    def upgrade(self) -> None:
        """Results of formats 1 and 2 are plain tables of other code's scores. They are kept as they are."""
        stamp = self.path / "results.json"
        if not (stamp.exists() and stamp.stat().st_size):
            write_json(stamp, "results", {})
        if "files" in read_json(stamp, "results"):  # That refuses a later format.
            names = [file.name for pattern in EARLIER_RESULTS for file in self.path.glob(pattern)]
            self._keep(names, f"earlier-{digest(self._hashes(names))}")
            write_json(stamp, "results", {})

    def _hashes(self, names: Iterable[str]) -> dict[str, str]:
        return {name: file_digest(self.path / name) for name in names if (self.path / name).is_file()}

    def _keep(self, names: Iterable[str], label: str) -> None:
        place = self.path / "kept" / label
        for name in names:
            _move(self.path / name, place / name)
        if names:
            warnings.warn(f"{', '.join(names)} would have been lost, and went to {place}.", stacklevel=2)

    def _save(self, listing: dict[str, list[Any]]) -> None:
        if listing != self.listing():
            write_json(self.path / LISTING, "results", dict(sorted(listing.items())))


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
