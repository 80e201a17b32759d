"""What frozen layers make of each image or caption: computed once, and kept on disk for every run."""

import hashlib
import json
import random
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unireid.utils.devices import full_precision
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError

CODE = source_digest("models/*.py")
TABLE = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, shape TEXT, value BLOB)"
WAIT_SECONDS = 600  # for another process that is writing
Rows = dict[bytes, tuple[str, bytes]]  # by key, the features' shape and values


class FeatureCache:
    """An SQLite file that is named after the layers' weights, with a row for each input's hash.

    So runs that share those weights share it, and an interruption loses one batch at most. A change to a
    weight gives another file, unless it is hidden from torch by going through `.data`.
    """

    def __init__(
        self, folder: Path, weights: Iterable[Tensor], settings: Any, dtype: str, gib: float, at_once: int = 0
    ) -> None:
        """`settings` are whatever else decides the features. Past `gib`, new ones are no longer kept."""
        self.folder, self.weights, self.settings = folder, list(weights), settings
        self.dtype, self.most_bytes = np.dtype(dtype), gib * 2**30
        self.at_once = at_once  # inputs that are computed together; 0 is all that are asked for
        self._named: tuple[list[int], Path] | None = None

    @property
    def applies(self) -> bool:
        """Not once someone has unfrozen the layers, since no gradient could reach them."""
        return not any(weight.requires_grad for weight in self.weights)

    @property
    def file(self) -> Path:
        edits = [weight._version for weight in self.weights]  # torch counts each tensor's changes
        if not self._named or self._named[0] != edits:
            hashes = [_hash(weight.numpy(force=True)).hex() for weight in self.weights]
            name = digest([hashes, self.settings, self.dtype.name, CODE])
            self._named = edits, self.folder / f"features-{name}.sqlite"
        return self._named[1]

    @property
    def size(self) -> int:
        return self.file.stat().st_size if self.file.exists() else 0

    def evict_others(self, room: float) -> None:
        """Deletes the folder's other caches until they fit in `room` bytes, the longest unused first."""
        with suppress(FileNotFoundError):  # Another process is doing the same.
            others = {
                file: file.stat() for file in self.folder.glob("features-*.sqlite") if file != self.file
            }
            for file in sorted(others, key=lambda file: -others[file].st_mtime):
                if (room := room - others[file].st_size) < 0:
                    file.unlink()

    def __call__(
        self,
        inputs: Sequence[np.ndarray],
        encode: Callable[[list[int]], Iterable[Tensor]],
        part: str = "",
    ) -> list[Tensor]:
        """Each input's features, on the host. `encode` is given the places of those that are not yet kept."""
        keys = [_hash(each) + part.encode() for each in inputs]
        places = {key: place for place, key in enumerate(keys)}
        with self._opened() as database:
            found = _stored(database, places)
            absent, size = [key for key in places if key not in found], self.at_once or len(keys)
            groups = [absent[start : start + size] for start in range(0, len(absent), size)]
            # Runs side by side ask for the same batch. Each in an order of its own, they share the work.
            for group in random.SystemRandom().sample(groups, len(groups)):
                found |= _stored(database, group) if len(groups) > 1 else {}
                if group := [key for key in group if key not in found]:
                    found |= self._added(database, group, partial(encode, [places[key] for key in group]))
        return [self._unpacked(*found[key]) for key in keys]

    def _added(self, database: Connection, keys: list[bytes], encode: Callable[[], Iterable[Tensor]]) -> Rows:
        # Whichever run comes first computes them, so its precision must not matter.
        with torch.no_grad(), full_precision(self.weights[0].device):
            rows = dict(zip(keys, map(self._packed, encode()), strict=True))
        with database:
            values = [(key, *row) for key, row in rows.items()] if self.size < self.most_bytes else []
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", values)
        return rows

    def _packed(self, features: Tensor) -> tuple[str, bytes]:
        values = features.numpy(force=True)
        if np.abs(values).max() > np.finfo(self.dtype).max:
            raise UserError("This encoder's features are too large for the feature cache. Set store_gib=0.")
        return json.dumps(values.shape), values.astype(self.dtype).tobytes()

    def _unpacked(self, shape: str, value: bytes) -> Tensor:
        """In fp32, since a CPU's bf16 autocast refuses to stack fp16."""
        return torch.from_numpy(np.frombuffer(bytearray(value), self.dtype)).view(json.loads(shape)).float()

    @contextmanager
    def _opened(self) -> Iterator[Connection]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.file.touch()  # That marks it as used, and SQLite would not follow the umask.
            with closing(sqlite3.connect(self.file, timeout=WAIT_SECONDS)) as database:
                database.execute(TABLE)
                yield database
        except (OSError, sqlite3.OperationalError) as error:
            raise UserError(f"Cannot use the feature cache {self.file}: {error}.") from None
        except sqlite3.DatabaseError as error:
            raise UserError(f"{self.file} is damaged; delete it, and it is made again. {error}") from None


def _stored(database: Connection, keys: Iterable[bytes]) -> Rows:
    query = "SELECT shape, value FROM features WHERE key = ?"
    return {key: row for key in keys for row in database.execute(query, [key]).fetchall()}


def _hash(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()
