"""The one training loop. What is learnt is up to the objective."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from unireid.data.loader import Batch
from unireid.training.objective import Objective, Terms
from unireid.training.progress import LOSS, READ_EVERY, Progress
from unireid.training.speedups import sped_up
from unireid.utils import distributed
from unireid.utils.curves import Curves

__all__ = ["LOSS", "take_step", "train"]

NO_SCALING = torch.GradScaler(enabled=False)


def train(
    objective: Objective,
    checkpoint: Path,
    *,
    label: str = "training",
    save_after: float = 0.0,
    validate: Mapping[int, Callable] = {},
    curves: Curves | None = None,
    workers: int = 0,
    compiled: bool = False,
    recompute: bool = False,
) -> pd.DataFrame:
    """Train to the last step, carrying on from `checkpoint` if there is one. Returns a row per step.

    Checkpoints are at least `save_after` seconds apart.
    `validate` has a function for some numbers of steps. The scores that it returns join that step's row.
    """
    arm = objective.arm
    steps = len(objective.batches)
    optimiser = arm.optimiser.build(objective.parameter_groups())
    progress = Progress(checkpoint, objective, optimiser, label, save_after, curves)
    with progress, sped_up(objective, workers, compiled, recompute):
        while progress.done < arm.epochs * steps:
            epoch, first = divmod(progress.done, steps)  # A resumed run may start within an epoch.
            objective.train()
            if first == 0:
                _seed(arm.seed, epoch, steps)
                progress.start_epoch(epoch, objective.start_epoch(epoch))
            batches = objective.load((epoch, step) for step in range(first, steps))
            for step, batch in enumerate(batches, first):
                if step % READ_EVERY == 0:
                    _seed(arm.seed, epoch, step)
                lr_factor = arm.optimiser.lr_factor(epoch + step / steps, arm.epochs)
                terms = take_step(objective, optimiser, batch, lr_factor, progress.scaler)
                if step + 1 == steps and objective.model.text:
                    objective.model.text.steady_neck()
                progress.log(batch, terms)
                progress.pause_if_due(validate.get(progress.done))  # to validate, draw curves and save
    return pd.DataFrame(progress.history)


def take_step(
    objective: Objective,
    optimiser: torch.optim.Optimizer,
    batch: Batch,
    lr_factor: float = 1.0,
    scaler: torch.GradScaler = NO_SCALING,
) -> Terms:
    """One update. Nothing in it makes the host wait for the device."""
    for group in optimiser.param_groups:
        group["lr"] = group["peak_lr"] * lr_factor
    optimiser.zero_grad()
    terms = objective(batch)
    objective.backward({name: scaler.scale(terms[name]) for name in terms})
    distributed.average_gradients(objective)
    scaler.step(optimiser)
    scaler.update()
    objective.after_step()
    return {name: terms[name].detach() for name in terms}


def _seed(*place: int) -> None:
    """Seeding at every checkpoint spares it the random state of each process and GPU."""
    torch.manual_seed(np.random.default_rng([*place, distributed.rank()]).integers(2**32))
