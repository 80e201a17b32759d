"""What frozen layers make of each image or caption: computed once, and kept on disk for every run."""

import hashlib
import json
import random
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError
from unireid.utils.precision import Precision, embedding, embedding_dtype, is_large

CODE = source_digest("models/*.py", "utils/kernels.py")
# Inputs that are computed together. Fewer take other kernels, so that their last bits, and then a run's
# weights, would depend on what the cache happened to hold.
FEWEST = 4
WAIT_SECONDS = 600  # for another process that is writing
# A row that fails its checksum is not found, and so is computed again and replaced.
TABLE = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, shape BLOB, value BLOB, checksum INT)"
READ = """SELECT key, shape, value FROM features
    WHERE key = ? AND checksum = crc32(value, crc32(shape, crc32(key, 0)))"""
WRITE = """INSERT OR REPLACE INTO features SELECT *, crc32(value, crc32(shape, crc32(key, 0)))
    FROM (SELECT ? AS key, ? AS shape, ? AS value)"""


@dataclass
class FeatureCache:
    """An SQLite file that is named after the layers' weights, with a row for each input's hash.

    So runs that share those weights share it, and an interruption loses one batch at most. A change to a
    weight gives another file, unless it is hidden from torch by going through `.data`.
    """

    folder: Path
    weights: list[Tensor]
    settings: Any  # whatever else decides the features
    dtype: str
    precision: Precision  # in which features are computed
    gib: float  # Past this size, new features are no longer kept.
    at_once: int = 0  # inputs that are computed together; 0 is all that are asked for
    steady: bool = False  # whether bf16 will do
    _edits: Any = None  # those of the weights when the file was named

    @property
    def applies(self) -> bool:
        """Not once someone has unfrozen the layers, since no gradient could reach them."""
        return not any(weight.requires_grad for weight in self.weights)

    @property
    def file(self) -> Path:
        edits = [weight._version for weight in self.weights]  # torch counts each tensor's changes
        if edits != self._edits:
            dtypes = self.dtype, str(embedding_dtype(*self._arithmetic))
            self._name = digest([list(map(_hash, self.weights)), self.settings, dtypes, CODE])
            self._edits = edits
        return self.folder / f"features-{self._name}.sqlite"

    @property
    def _arithmetic(self) -> tuple:
        return self.weights[0].device, self.precision, is_large(self.weights), self.steady

    @property
    def size(self) -> int:
        with suppress(OSError):
            return self.file.stat().st_size
        return 0

    def evict_others(self, room: float) -> None:
        """Deletes the folder's other caches until they fit in `room` bytes, the longest unused first."""
        with suppress(FileNotFoundError):  # Another process is doing the same.
            others = set(self.folder.glob("features-*.sqlite")) - {self.file}
            for file in sorted(others, key=lambda file: -file.stat().st_mtime):
                room -= file.stat().st_size
                if room < 0:
                    file.unlink()

    def __call__(self, inputs: Iterable[Tensor], encode: Callable, part: str = "") -> list[Tensor]:
        """Each input's features, on the host. `encode` is given the places of those that are not yet kept."""
        keys = [f"{_hash(each)}{part}".encode() for each in inputs]
        places = {key: place for place, key in enumerate(keys)}
        found = self._execute(READ, zip(places))
        absent = [key for key in places if key not in found]
        size = self.at_once or len(keys)
        groups = [absent[start : start + size] for start in range(0, len(absent), size)]
        # Runs side by side ask for the same batch. Each in an order of its own, they share the work.
        random.SystemRandom().shuffle(groups)
        for group in groups:
            found |= self._execute(READ, zip(group))
            wanted = [key for key in group if key not in found]
            if not wanted:
                continue
            if not self.at_once:  # Early blocks cost too much to repeat, and half precision hides most of it.
                wanted += wanted[:1] * (FEWEST - len(wanted))
            with torch.no_grad(), embedding(*self._arithmetic):
                for key, features in zip(wanted, encode([places[key] for key in wanted]), strict=True):
                    found[key] = self._packed(key, features.float().numpy())
            if self.size < self.gib * 2**30:
                self._execute(WRITE, map(found.get, wanted))
        return [self._unpacked(*found[key]) for key in keys]

    def _packed(self, key: bytes, values: np.ndarray) -> tuple:
        if abs(values).max() > np.finfo(self.dtype).max:
            raise UserError("This encoder's features are too large for the feature cache. Set store_gib=0.")
        return key, json.dumps(values.shape).encode(), values.astype(self.dtype).tobytes()

    def _unpacked(self, key: bytes, shape: bytes, value: bytes) -> Tensor:
        """In fp32, since a CPU's bf16 autocast refuses to stack fp16."""
        return torch.from_numpy(np.frombuffer(bytearray(value), self.dtype)).view(json.loads(shape)).float()

    def _execute(self, statement: str, rows: Iterable) -> dict[bytes, tuple]:
        """The rows that it finds, by key. A file that fails only costs the time to compute them again."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.file.touch()  # That marks it as used, and SQLite would not follow the umask.
            with closing(sqlite3.connect(self.file, timeout=WAIT_SECONDS)) as database, database:
                database.create_function("crc32", 2, zlib.crc32)
                database.execute(TABLE)
                return {found[0]: found for row in rows for found in database.execute(statement, row)}
        except (OSError, ValueError, sqlite3.Error) as error:  # A damaged table's name may not even decode.
            warnings.warn(f"The feature cache {self.file} failed, and starts anew: {error}", stacklevel=1)
            with suppress(OSError):
                self.file.unlink()
            return {}


def _hash(values: Tensor) -> str:
    return hashlib.sha256(values.contiguous().numpy(force=True).data).hexdigest()
