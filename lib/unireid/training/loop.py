"""The one training loop. What is learnt is up to the objective."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from unireid.models.towers import ImageTower
from unireid.training.loader import Batch
from unireid.training.objective import Objective
from unireid.training.progress import Progress

# Losses are read, and a checkpoint may be written, only after so many steps: reading stalls a GPU.
STRETCH = 20


def train(
    objective: Objective,
    checkpoint: Path,
    *,
    label: str = "training",
    save_after: float = 0.0,
    watch: Callable[[int], dict[str, float]] | None = None,
    workers: int = 0,
    compiled: bool = False,
) -> pd.DataFrame:
    """Train to the last step, carrying on from `checkpoint` if there is one. Returns a row per step.

    Checkpoints are at least `save_after` seconds apart.
    `watch` is called after each epoch with its number, and what it returns joins that epoch's last row.
    """
    arm, team, steps = objective.arm, objective.team, len(objective.batches)
    _set_up(objective, workers, compiled)
    optimiser = arm.optimiser.build(objective.parameter_groups())
    progress = Progress(checkpoint, objective, optimiser)
    objective.prepare(checkpoint.parent)
    done, next_save = len(progress.history), time.monotonic() + save_after
    shown = {"desc": label, "unit": "step", "mininterval": 2, "disable": not team.leads}
    with tqdm(total=arm.epochs * steps, initial=done, **shown) as bar:
        for epoch in range(done // steps, arm.epochs):
            objective.train()
            if not (first := len(progress.history) % steps):
                _seed(arm.seed, epoch, steps, team.rank)
                progress.notes = {"epoch": epoch + 1, **objective.start_epoch(epoch)}
            for step, batch in enumerate(objective.load((epoch, i) for i in range(first, steps)), first):
                if step % STRETCH == 0:
                    _seed(arm.seed, epoch, step, team.rank)
                factor = arm.optimiser.rate_factor(epoch + step / steps, arm.epochs)
                pictures = sum(len(labels) for name, labels in batch.items() if name.endswith("person"))
                progress.unread.append((take_step(objective, optimiser, batch, factor), pictures))
                bar.update()
                if (step + 1) % STRETCH and step + 1 < steps:
                    continue
                progress.read()
                team.share_statistics(objective)
                if step + 1 == steps:
                    progress.require_finite_weights()
                    if objective.model.text:
                        objective.model.text.steady_neck()
                    progress.history[-1] |= watch(epoch + 1) if watch else {}
                if team.agreed(time.monotonic() >= next_save):
                    seconds = progress.save()
                    # A large model saves less often, so that saving takes a twentieth of the time at most.
                    next_save = time.monotonic() + (save_after and max(save_after, 20 * seconds))
    for loader in objective.loaders:
        loader.close()
    return pd.DataFrame(progress.history)


def take_step(
    objective: Objective, optimiser: torch.optim.Optimizer, batch: Batch, rate_factor: float = 1.0
) -> dict[str, Tensor]:
    """One update. Nothing in it makes the host wait for the device."""
    for group in optimiser.param_groups:
        group["lr"] = group["peak_lr"] * rate_factor
    optimiser.zero_grad()
    terms = objective(batch)
    objective.backward(terms)
    objective.team.average_gradients(objective)
    optimiser.step()
    objective.after_step()
    return {name: term.detach() for name, term in terms.items()}


def _set_up(objective: Objective, workers: int, compiled: bool) -> None:
    objective.team.synchronise_batch_norm(objective, objective.model.device)
    objective.train()
    for loader in objective.loaders:
        loader.workers = workers
    if compiled:
        torch.compiler.reset()
        torch.compiler.config.recompile_limit = 32  # Stage 1 calls a tower in many ways.
        for tower in objective.modules():
            if isinstance(tower, ImageTower):  # Text is left out: its length changes at every step.
                tower.trunk.compile()


def _seed(*place: int) -> None:
    """Seeding wherever a run can resume spares the checkpoint any random state."""
    torch.manual_seed(int(np.random.default_rng(place).integers(2**32)))
