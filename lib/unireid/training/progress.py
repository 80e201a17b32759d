"""How far a run has come: its log, and the checkpoint from which it can carry on."""

import math
import pickle
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unireid.errors import DivergedError, UserError
from unireid.files import flush, replacing, stamped, unstamped
from unireid.training.objective import Objective

LOSS = "loss_"  # starts the name of each term's column in the history


class Progress:
    def __init__(self, checkpoint: Path, objective: Objective, optimiser: torch.optim.Optimizer) -> None:
        """Loads the checkpoint, if there is one."""
        self.checkpoint, self.objective, self.optimiser = checkpoint, objective, optimiser
        self.history: list[dict[str, float]] = []  # a row per step
        self.notes: dict[str, float] = {}  # of this epoch, for each of its rows
        # Of the latest steps: the terms, which are still on the device, and the number of pictures.
        self.unread: list[tuple[dict[str, Tensor], int]] = []
        if objective.team.agreed(checkpoint.exists()):
            self._restore()

    def read(self) -> None:
        values = iter(torch.stack([term for terms, _ in self.unread for term in terms.values()]).tolist())
        for terms, pictures in self.unread:
            losses = {name: next(values) for name in terms}
            if broken := [name for name in losses if not math.isfinite(losses[name])]:
                self._stop(len(self.history) + 1, ", ".join(broken))
            logged = {"pictures": pictures} | {LOSS + name: value for name, value in losses.items()}
            self.history.append({"step": len(self.history) + 1, **self.notes, **logged})
        self.unread.clear()

    def require_finite_weights(self) -> None:
        weights = filter(torch.is_tensor, self.objective.state_dict().values())
        if not torch.stack([weight.isfinite().all() for weight in weights]).all():
            self._stop(len(self.history), "a weight")

    def save(self) -> float:
        """The last checkpoint stays until the new one is whole. Returns the seconds that it took."""
        began = time.monotonic()
        self.require_finite_weights()
        if self.objective.team.leads:
            state: dict[str, Any] = {
                "objective": self.objective.state_dict(),
                "optimiser": self.optimiser.state_dict(),
            }
            state |= {"history": self.history, "notes": self.notes}
            with replacing(self.checkpoint) as draft:
                torch.save(stamped("checkpoint", state), draft)
                flush(draft)
        return time.monotonic() - began

    def _restore(self) -> None:
        path = self.checkpoint
        try:
            state = unstamped("checkpoint", torch.load(path, map_location="cpu", weights_only=True), path)
            self.objective.load_state_dict(state["objective"])
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise UserError(
                f"Cannot resume from {path}; delete it to start this run again. {error}"
            ) from None
        self.optimiser.load_state_dict(state["optimiser"])
        self.history, self.notes = state["history"], state["notes"]

    def _stop(self, step: int, what: str) -> None:
        kept = f"The last good checkpoint is {self.checkpoint}. " if self.checkpoint.exists() else ""
        raise DivergedError(f"Not finite at step {step}: {what}. {kept}Try lower learning rates.")
