"""A run's curves as it trains: `history.csv` for tables, and event files if TensorBoard is installed."""

import re
import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.utils.files import atomic_write

HISTORY = "history.csv"


class Curves:
    def __init__(self, folder: Path, name: str, before: Mapping) -> None:
        """TensorBoard shows `name` after the folder's. `before` holds the scores of step 0."""
        self.file = folder / HISTORY
        self.columns: list = []
        self.before = before
        # A run that resumes keeps the name that it had.
        place = next((file.parent for file in folder.glob("*/events.out.tfevents.*")), folder / name)
        self.events = place / f"events.out.tfevents.{time.time_ns()}"

    def start(self, done: int) -> None:
        """Whatever was logged after so many steps is withdrawn."""
        self._send(file_version="brain.Event:2")
        self._send(step=done and done + 1, session_log={"status": "START"})
        if not done:
            self._scalars(0, self.before)

    def add(self, history: list[dict], rows: list[dict], seconds: float) -> None:
        """`rows`, the last of `history`, have just been trained in so many seconds."""
        if set().union(*rows).issubset(self.columns):
            pd.DataFrame(rows, columns=self.columns).to_csv(self.file, mode="a", header=False, index=False)
        else:
            table = pd.DataFrame(history)
            self.columns = list(table)
            with atomic_write(self.file) as draft:
                table.to_csv(draft, index=False)
        for row in rows:
            self._scalars(row["step"], row)
        self._scalars(len(history), {"images_per_second": sum(row["pictures"] for row in rows) / seconds})

    def _scalars(self, step: int, row: Mapping) -> None:
        """`loss_instance` becomes `loss/instance`, which TensorBoard groups with the other losses."""
        names = row.keys() - {"step", "epoch", "pictures"}
        values = [{"tag": re.sub("^(loss|val)_", r"\1/", name), "simple_value": row[name]} for name in names]
        self._send(step=step, summary={"value": values})

    def _send(self, **event: Any) -> None:
        if not find_spec("tensorboard"):
            return
        # Unlike SummaryWriter, these parts take any path, and keep no thread or file open.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.events.parent.mkdir(parents=True, exist_ok=True)
        with self.events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
