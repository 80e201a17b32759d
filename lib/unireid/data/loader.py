"""Batches on their way to the device: made ahead by workers, which share their arrays, and then pinned."""

import math
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from joblib.externals import loky
from torch.utils.data import DataLoader, Dataset

from unireid.data.images import Size, stacked
from unireid.utils.devices import send

Batch = dict[str, torch.Tensor]
Make = Callable[[Any, Any], Batch]  # from a source and a key
MEMORY_BUDGET = 2**30  # bytes of decoded images that one training set may keep
DECODERS = 8  # threads
AHEAD = 256  # images that they may keep ready

# Unlike `spawn`, loky starts a process without running the main script again, so a script needs no guard.
WORKERS = loky.backend.get_context("loky")
# It must send tensors as torch does, through shared memory.
loky.backend.reduction.register(
    torch.Tensor, lambda tensor: (pickle.loads, (bytes(ForkingPickler.dumps(tensor)),))
)


@dataclass
class _Batches(Dataset):
    source: Any

    def __getitem__(self, task: tuple[Make, Any]) -> Batch:
        make, key = task
        return make(self.source, key)

    def __reduce__(self) -> tuple:
        """Through shared memory. Down a pipe it would hold up the next worker until this one has started."""
        pickled = bytearray(loky.backend.reduction.dumps(self.source))
        self.sent = torch.frombuffer(pickled, dtype=torch.uint8).clone()  # It must outlast this call.
        return _unpickled, (self.sent,)


def _unpickled(source: torch.Tensor) -> _Batches:
    return _Batches(pickle.loads(source.numpy().data))


def spare_cores() -> int:
    """For the loader workers of one of this machine's training processes."""
    return max(loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1, 0)


class Loader:
    """Gives `source[key]` for each key. Its workers last until `close`, and serve every pass."""

    # The ends of the names of parts that stay. Captions' lengths decide shapes, which would stall a GPU.
    on_the_host: tuple[str, ...] = ("captions",)
    workers = 0
    waited = 0.0
    _loader: DataLoader | None = None

    def __init__(self, source: Any) -> None:
        self.source = source
        self._tasks: list[Any] = []

    def __call__(self, keys: Iterable[Any], device: torch.device, make: Make = getitem) -> Iterator[Batch]:
        """For another kind of batch, `make` is another method of the source's class."""
        self._tasks[:] = [(make, key) for key in keys]
        if self._loader is None:
            self._loader = DataLoader(
                _Batches(self.source),
                batch_size=None,
                sampler=self._tasks,
                num_workers=self.workers,
                persistent_workers=self.workers > 0,
                multiprocessing_context=WORKERS if self.workers else None,
                pin_memory=device.type == "cuda",
                generator=torch.Generator(),  # It would otherwise draw on the run's own random numbers.
            )
        asked = time.monotonic()
        for batch in self._loader:
            self.waited += time.monotonic() - asked
            yield {
                name: part if name.endswith(self.on_the_host) else send(part, device)
                for name, part in batch.items()
            }
            asked = time.monotonic()

    def close(self) -> None:
        self._loader = None


def read_ahead(read: Callable, sources: Iterable, device: torch.device) -> Iterator:
    """`map`, but while a GPU embeds, threads decode what comes next. On a CPU the model needs every core."""
    if device.type == "cpu":
        yield from map(read, sources)
        return
    with ThreadPoolExecutor(min(loky.cpu_count(), DECODERS)) as pool:
        pending = deque[Future]()
        for source in sources:
            pending.append(pool.submit(read, source))
            if len(pending) > AHEAD:
                yield pending.popleft().result()
        yield from map(Future.result, pending)


class Shared:
    """When a worker starts, this object's arrays move to shared memory. Later writes reach the workers."""

    def __getstate__(self) -> dict:
        state = dict(vars(self))
        for name, value in state.items():
            if isinstance(value, np.ndarray):
                is_moved = torch.is_tensor(value.base) and value.base.is_shared()
                state[name] = value.base if is_moved else torch.tensor(value).share_memory_()
                setattr(self, name, state[name].numpy())
        return state

    def __setstate__(self, state: dict) -> None:
        for name, value in state.items():
            setattr(self, name, value.numpy() if torch.is_tensor(value) else value)


class Decoded(Shared):
    """Paths or captions by row, as pixels or ids. With `keep`, and no workers, each is decoded only once."""

    kept: np.ndarray | None = None

    def __init__(self, texts: pd.Series, decode: Callable[[Sequence[str]], np.ndarray], keep: bool) -> None:
        if texts.dtype == object:  # It may hold a path that is not Unicode, which Arrow takes only as bytes.
            texts = texts.str.encode("utf-8", "surrogatepass")
        # Two flat arrays: millions of Python strings could not be shared.
        packed = pa.concat_arrays(pa.table({"text": texts})["text"].cast(pa.large_binary()).chunks)
        _, ends, letters = packed.buffers()
        self.ends = np.frombuffer(ends, np.int64, len(texts) + 1)
        self.letters = np.frombuffer(letters, np.uint8)
        self.decode = decode
        self.keep = keep

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if not self.keep:
            return self.afresh(rows)
        if self.kept is None:
            self.kept = self.afresh(np.arange(len(self)))
        return self.kept[rows]

    def afresh(self, rows: np.ndarray) -> np.ndarray:
        texts = (self.letters[self.ends[row] : self.ends[row + 1]] for row in rows)
        return self.decode([str(text.data, "utf-8", "surrogatepass") for text in texts])

    def __getstate__(self) -> dict:
        self.keep = False
        self.kept = None
        return super().__getstate__()


def images_of(paths: pd.Series, size: Size) -> Decoded:
    """A training set's images by row."""
    fits = len(paths) * math.prod(size) * 3 <= MEMORY_BUDGET
    return Decoded(paths, partial(stacked, size=size), keep=fits)
