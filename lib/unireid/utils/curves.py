"""A run's curves as it trains: `history.csv` for tables, and event files for TensorBoard."""

import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.utils.files import atomic_write

HISTORY = "history.csv"


class Curves:
    def __init__(self, folder: Path, name: str, before: Mapping[str, float]) -> None:
        """TensorBoard shows `name` after the folder's. `before` holds the scores of step 0."""
        self.file, self.columns, self.before = folder / HISTORY, list[str](), before
        # A run that resumes keeps the name that it had.
        place = next((file.parent for file in folder.glob("*/events.out.tfevents.*")), folder / name)
        self.events = place / f"events.out.tfevents.{time.time_ns()}.{socket.gethostname()}"

    def start(self, history: Sequence[Mapping[str, float]]) -> None:
        """Whatever was logged after the checkpoint that `history` comes from is withdrawn."""
        self.events.parent.mkdir(parents=True, exist_ok=True)
        restart = {"step": len(history) + bool(history), "session_log": {"status": "START"}}
        self._send([{"file_version": "brain.Event:2"}, restart, *[_scalars(0, self.before)] * (not history)])

    def add(self, history: Sequence[Mapping[str, float]], new: int, seconds: float) -> None:
        """The last `new` rows of `history` have just been trained, in so many seconds."""
        rows = history[-new:]
        if {name for row in rows for name in row} <= set(self.columns):
            pd.DataFrame(rows, columns=self.columns).to_csv(self.file, mode="a", header=False, index=False)
        else:
            with atomic_write(self.file) as draft:
                (table := pd.DataFrame(history)).to_csv(draft, index=False)
            self.columns = list(table)
        throughput = {"images_per_second": sum(row["pictures"] for row in rows) / seconds}
        self._send([*(_scalars(row["step"], row) for row in rows), _scalars(len(history), throughput)])

    def _send(self, events: list[dict[str, Any]]) -> None:
        # Unlike SummaryWriter, these parts take any path, and keep no thread or file open.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self.events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


def _scalars(step: float, row: Mapping[str, float]) -> dict[str, Any]:
    """`loss_instance` becomes `loss/instance`, which TensorBoard groups with the other losses."""
    names = [name for name in row if name not in ("step", "epoch", "pictures")]
    tags = (name.replace("_", "/", name.startswith(("loss_", "val_"))) for name in names)
    values = [{"tag": tag, "simple_value": row[name]} for tag, name in zip(tags, names, strict=True)]
    return {"step": int(step), "summary": {"value": values}}
