"""How far a run has come: its log, its curves, and the checkpoint from which it can carry on."""

import io
import math
import pickle
import signal
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from signal import SIGTERM
from time import monotonic
from typing import Any, Self

import torch
from tqdm import tqdm

from unireid.models.model import modules_of
from unireid.models.shortcuts import LastBlocks
from unireid.training.objective import Objective, Terms
from unireid.utils.curves import Curves
from unireid.utils.distributed import broadcast, broadcast_statistics, is_main, world_size
from unireid.utils.errors import DivergedError, UserError
from unireid.utils.files import atomic_write, flush, stamped, unstamped

# Losses are read, and a checkpoint may be written, only after so many steps: reading stalls a GPU.
READ_EVERY = 20
SAVED_BYTES_A_SECOND = 4e6  # on average, so a checkpoint of 2.9 GB is written every 12 minutes
LOSS = "loss_"  # starts the name of each term's column in the history


@dataclass
class Progress:
    checkpoint: Path
    objective: Objective
    optimiser: torch.optim.Optimizer
    label: str = ""
    save_after: float = 0.0
    curves: Curves | None = None
    handler: Any = None  # the usual one of SIGTERM
    is_stopping = False

    def __post_init__(self) -> None:
        """Loads the checkpoint, if there is one."""
        objective = self.objective
        self.scaler = objective.gradient_scaler()
        self.history: list[dict] = []  # a row per step; the terms of the latest are still on the device
        self.notes: dict = {}  # of this epoch, for each of its rows
        if broadcast(self.checkpoint.exists()):
            self._restore()
        if self.curves:
            self.curves.start(self.done)
        self.read = self.done  # the rows whose terms are numbers
        self.steps = len(objective.batches)
        total = objective.arm.epochs * self.steps
        self.bar = tqdm(
            None, self.label, total, initial=self.done, unit="step", mininterval=2, disable=not is_main()
        )
        if self.save_after:  # A weight is saved with the optimiser's two moments.
            size = sum(weight.nbytes * (1 + 2 * weight.requires_grad) for weight in self._weights())
            self.save_after = max(self.save_after, size / SAVED_BYTES_A_SECOND)
        self.began = monotonic()
        self.next_save = self.began + self.save_after

    def __enter__(self) -> Self:
        """Holds SIGTERM back until there is a checkpoint. A scheduler sends it before it kills a job."""
        if threading.current_thread() is threading.main_thread():
            self.handler = signal.signal(SIGTERM, self._on_sigterm)
        return self

    def _on_sigterm(self, *_: Any) -> None:
        self.is_stopping = True
        signal.signal(SIGTERM, self.handler)  # A second one is obeyed at once.

    def __exit__(self, *_: Any) -> None:
        self.bar.close()
        if self.handler is not None:
            signal.signal(SIGTERM, self.handler)
        if self.is_stopping:
            signal.raise_signal(SIGTERM)

    @property
    def done(self) -> int:
        return len(self.history)

    def start_epoch(self, epoch: int, notes: dict) -> None:
        self.notes = {"epoch": epoch + 1} | notes
        self.began = monotonic()

    def log(self, batch: Mapping, terms: Terms) -> None:
        facts = {"pictures": _images(batch), "rate": self.optimiser.param_groups[0]["lr"]}
        losses = {LOSS + name: terms[name] for name in terms}
        self.history.append({"step": self.done + 1} | self.notes | facts | losses)
        self.bar.update()

    def pause_if_due(self, validate: Callable | None) -> None:
        """Every few steps: read the losses, validate, draw the curves, and save if it is time."""
        is_resumable = self.done % self.steps % READ_EVERY == 0
        is_resumable |= self.is_stopping and world_size() == 1  # Several processes would have to agree.
        if not (is_resumable or validate):
            return
        rows = self.history[self.read :]
        self._read(rows)
        seconds = monotonic() - self.began
        broadcast_statistics(self.objective)
        if self.done % self.steps == 0:
            self._require_finite_weights()
        if validate and is_main():
            rows[-1] |= validate()
        if self.curves:
            self.curves.add(self.history, rows, seconds)
        if is_resumable:
            stops, is_due = broadcast((self.is_stopping, monotonic() >= self.next_save))
            if stops or is_due:
                self._save()
            if stops:
                raise SystemExit(128 + SIGTERM)
        self.began = monotonic()

    def _read(self, rows: list[dict]) -> None:
        places = [(row, name) for row in rows for name in row if name.startswith(LOSS)]
        values = torch.stack([row[name] for row, name in places]).tolist()
        for (row, name), value in zip(places, values, strict=True):
            row[name] = value
            if not math.isfinite(value):
                self._stop(row["step"], name.removeprefix(LOSS))
        self.read = self.done

    def _require_finite_weights(self) -> None:
        if not torch.stack([weight.isfinite().all() for weight in self._weights()]).all():
            self._stop(self.done, "a weight")

    def _stop(self, step: int, what: str) -> None:
        kept = f"The last good checkpoint is {self.checkpoint}. " if self.checkpoint.exists() else ""
        raise DivergedError(f"Not finite at step {step}: {what}. {kept}Try lower learning rates.")

    def _weights(self) -> list[torch.Tensor]:
        return list(filter(torch.is_tensor, self._state().values()))

    def _state(self) -> dict:
        """Without the towers' early blocks, which are frozen and need no saving."""
        frozen = {
            id(weight) for tower in modules_of(self.objective, LastBlocks) for weight in tower.early_weights()
        }
        state = self.objective.state_dict(keep_vars=True)
        return {name: state[name] for name in state if id(state[name]) not in frozen}

    def _save(self) -> None:
        """The last checkpoint stays until the new one is whole."""
        self._require_finite_weights()
        if is_main():
            state = {
                "objective": self._state(),
                "optimiser": self.optimiser.state_dict(),
                "scaler": self.scaler.state_dict(),
                "history": self.history,
                "notes": self.notes,
                "random": torch.get_rng_state(),  # for a run that stops between two seedings
            }
            content = io.BytesIO()  # torch would not say that the disk is full.
            torch.save(stamped("checkpoint", state), content)
            with atomic_write(self.checkpoint) as draft:
                draft.write_bytes(content.getbuffer())
                flush(draft)
        self.next_save = monotonic() + self.save_after

    def _restore(self) -> None:
        path = self.checkpoint
        try:
            state = unstamped("checkpoint", torch.load(path, "cpu", weights_only=True), path)
            self.objective.load_state_dict(self.objective.state_dict() | state["objective"])
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise UserError(
                f"Cannot resume from {path}; delete it to start this run again. {error}"
            ) from None
        self.optimiser.load_state_dict(state["optimiser"])
        if state.get("scaler"):  # Only fp16 has one.
            self.scaler.load_state_dict(state["scaler"])
        self.history = state["history"]
        self.notes = state["notes"]
        torch.set_rng_state(state.get("random", torch.get_rng_state()))


def _images(batch: Mapping) -> int:
    """How many a batch holds, with those of the batches inside it."""
    own = len(batch.get("person", ())) + len(batch.get("side_person", ()))
    return own + sum(_images(part) for part in batch.values() if isinstance(part, dict))
