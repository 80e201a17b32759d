"""Data parallelism. Each process encodes its part of a batch; then all compute the loss of the whole."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed, nn

from unireid.errors import UserError

Value = TypeVar("Value")
PATIENCE = timedelta(hours=2)  # The others wait while the leader indexes data or scores a model.


class Team(NamedTuple):
    """This process's place among those that train one run. Alone, every method leaves its input as it is."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone writes files."""
        return self.rank == 0

    def mine(self, rows: Any) -> Any:
        """This process's part. Parts are of one size, so the last ones may start the batch again."""
        if self.size == 1:
            return rows
        each = -(-len(rows) // self.size)
        return rows[np.arange(self.rank * each, (self.rank + 1) * each) % len(rows)]

    def gathered(self, mine: Tensor, count: int) -> Tensor:
        """The `count` rows of the whole batch. Gradients flow back into this process's part."""
        if self.size == 1:
            return mine
        value = mine.detach().float().contiguous()
        parts = [torch.empty_like(value) for _ in range(self.size)]
        distributed.all_gather(parts, value)
        # The same value with a larger gradient, since gradients are averaged and only we have this one.
        parts[self.rank] = value + self.size * (mine - value)
        return torch.cat(parts)[:count]

    def average_gradients(self, module: nn.Module) -> None:
        if self.size > 1:
            gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
            flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(self.size)
            distributed.all_reduce(flat)
            for gradient, mean in zip(
                gradients, flat.split([each.numel() for each in gradients]), strict=True
            ):
                gradient.copy_(mean.view(gradient.shape))

    def agreed(self, value: Value) -> Value:
        """The leader's value, once it gets here."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def synchronise_batch_norm(self, module: nn.Module, device: torch.device) -> None:
        if self.size > 1 and device.type == "cuda":  # torch has no such layer for the CPU
            from timm.layers import convert_sync_batchnorm

            convert_sync_batchnorm(module)  # torch's own would drop the activations in timm's layers

    def share_statistics(self, module: nn.Module) -> None:
        """Where batch norm is not synchronised, the leader's running statistics hold for all."""
        for part in module.modules():
            if self.size > 1 and isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                for buffer in part.buffers():
                    distributed.broadcast(buffer, 0)


def current_team() -> Team:
    if distributed.is_available() and distributed.is_initialized():
        return Team(distributed.get_rank(), distributed.get_world_size())
    return Team()


def is_launched() -> bool:
    """By torchrun, or by anything else that sets its variables."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def require_shareable(device: torch.device) -> None:
    if str(device) not in ("cpu", "cuda"):
        raise UserError("Several processes need --device cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES.")


@contextmanager
def joining(device: torch.device) -> Iterator[Team]:
    """Meet the other processes of a launch. On GPUs, each takes the one of its local rank."""
    if not is_launched():
        yield Team()
        return
    require_shareable(device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield current_team()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the others, who are waiting for us. torchrun stops them.
    distributed.destroy_process_group()
