"""What changes a run's speed and memory, and not its result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from unireid.data.loader import spare_cores
from unireid.models.model import modules_of
from unireid.models.towers import ImageTower
from unireid.models.trunks import Transformer
from unireid.training.objective import Objective
from unireid.utils.distributed import BATCH_NORM, sync_batch_norm
from unireid.utils.precision import attention_for_any_length


@contextmanager
def sped_up(objective: Objective, workers: int, compiled: bool, recompute: bool) -> Iterator[None]:
    """With `recompute`, a transformer's blocks keep only their inputs, and run again going backward."""
    sync_batch_norm(objective, objective.model.device)
    for loader in objective.loaders:
        loader.workers = min(workers, spare_cores())
    if compiled:
        torch.compiler.reset()
        torch._dynamo.config.recompile_limit = 32  # Stage 1 calls a tower in many ways.
        for tower in modules_of(objective, ImageTower):  # Text is left out: its length changes at every step.
            for part in tower.trunk.blocks if isinstance(tower.trunk, Transformer) else [tower.trunk]:
                part.compile()
    if compiled or recompute:  # torch replays the blocks, and would not do so with our kernels.
        for part in modules_of(objective, Objective):
            part.own_kernels = False
    blocks = {
        block
        for stack in modules_of(objective, nn.ModuleList)
        if recompute and not modules_of(stack, BATCH_NORM)  # Batch norm would count each batch twice.
        for block in stack
        if "forward" not in vars(block)
    }
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    try:
        with attention_for_any_length():  # also going backward, where blocks may be run again
            yield
    finally:
        for block in blocks:
            del block.forward  # It refers to its own block, which would then never be freed.
        for loader in objective.loaders:
            loader.close()
