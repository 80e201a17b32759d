"""Data parallelism. Each process encodes its shard of a batch; then all compute the loss of the whole.

In a single process, every function here leaves its input as it is.
"""

import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from unireid.utils.errors import require

BATCH_NORM = nn.BatchNorm1d | nn.BatchNorm2d
TIMEOUT = timedelta(hours=2)  # The others wait while the main process indexes data or scores a model.


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    """The main process alone writes files."""
    return rank() == 0


class Shard:
    """Takes this process's part of a batch. It knows its rank, which a loader worker could not ask for."""

    def __init__(self) -> None:
        self.rank = rank()
        self.parts = world_size()

    def __call__(self, rows: Any) -> Any:
        """Parts are of one size, so the last ones may start the batch again."""
        if self.parts == 1:
            return rows
        each = math.ceil(len(rows) / self.parts)
        return rows[(self.rank * each + np.arange(each)) % len(rows)]


def all_gather(shard: Tensor, count: int) -> Tensor:
    """The `count` rows of the whole batch. Gradients flow back into this process's shard."""
    if world_size() == 1:
        return shard
    value = shard.detach().float().contiguous()
    parts = [torch.empty_like(value) for _ in range(world_size())]
    distributed.all_gather(parts, value)
    # The same value with a larger gradient, since gradients are averaged and only we have this one.
    parts[rank()] = value + world_size() * (shard - value)
    return torch.cat(parts)[:count]


def average_gradients(module: nn.Module) -> None:
    if world_size() > 1:
        gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(world_size())
        distributed.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(mean.view(gradient.shape))


def broadcast(value: Any) -> Any:
    """The main process's value, once it gets here."""
    box = [value]
    if world_size() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


def sync_batch_norm(module: nn.Module, device: torch.device) -> None:
    if world_size() > 1 and device.type == "cuda":  # torch has no such layer for the CPU
        from timm.layers import convert_sync_batchnorm

        convert_sync_batchnorm(module)  # torch's own would drop the activations in timm's layers


def broadcast_statistics(module: nn.Module) -> None:
    """Where batch norm is not synchronised, the main process's running statistics hold for all."""
    if world_size() > 1:
        for part in module.modules():
            if isinstance(part, BATCH_NORM):
                for buffer in part.buffers():
                    distributed.broadcast(buffer, 0)


def is_launched() -> bool:
    """By torchrun, or by anything else that sets its variables."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ


def require_processes(device: torch.device, count: int) -> None:
    """That `count` processes of this machine can share a run."""
    if str(device) != "cpu":
        gpus = torch.cuda.device_count()
        require(
            str(device) == "cuda",
            "Several processes need --device cpu or cuda. Choose GPUs with CUDA_VISIBLE_DEVICES.",
        )
        require(count <= gpus, f"{count} processes need as many GPUs, and there are {gpus}.")
        require(
            distributed.is_nccl_available(),
            "Several GPUs need NCCL, which torch has only on Linux. Give --processes 1.",
        )


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Meet the other processes of a launch. On GPUs, each takes the one of its local rank."""
    if not is_launched():
        yield
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    require_processes(device, local_rank + 1)
    if device.type == "cuda":
        torch.cuda.set_device(local_rank)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the others, who are waiting for us. torchrun stops them.
    distributed.destroy_process_group()
