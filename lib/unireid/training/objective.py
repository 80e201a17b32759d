"""What the loop trains. A subclass says what is learnt; precision and processes are dealt with here."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from unireid.data.catalog import Catalog
from unireid.data.loader import Batch, Loader, Make
from unireid.models.model import ReidModel
from unireid.models.towers import ImageTower
from unireid.training.arms import Stage1, Stage2
from unireid.utils.devices import autocast, training_dtype
from unireid.utils.distributed import all_gather


class Objective(nn.Module):
    """All that a run must remember from one step to the next belongs in its `state_dict`."""

    arm: Stage1 | Stage2  # gives the loop its epochs, optimiser and seed
    model: ReidModel  # what the run leaves behind
    batches: Any  # picklable; len() is the steps in an epoch, and [epoch, step] is always the same batch

    def setup(self, catalog: Catalog) -> None:
        """For a subclass to add its parts. Further arguments are the settings that `custom` was given."""

    def start_epoch(self, epoch: int) -> dict[str, float]:
        """Work that comes before an epoch. What it returns is logged."""
        return {}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The loss terms of the whole batch by name, unweighted."""
        raise NotImplementedError

    def weight(self, term: str) -> float:
        return 1.0

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.weight(name) * term for name, term in terms.items()]).sum()

    def backward(self, terms: dict[str, Tensor]) -> None:
        """Turn the terms into gradients."""
        self.total(terms).backward()

    def after_step(self) -> None:
        """Work that follows the optimiser's update."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.arm.optimiser.groups(self)

    def autocast(self) -> torch.autocast:
        """The context in which to call a tower."""
        return autocast(self.model.device, self.arm.precision)

    def gradient_scaler(self) -> GradScaler:
        """In fp16, small gradients would round to 0, so the terms are scaled up before `backward`.

        An override of that, or of `total`, may not expect this. So `auto` gives it fp32 in place of fp16.
        """
        device, parts = self.model.device, [part for part in self.modules() if isinstance(part, Objective)]
        is_plain = (type(self).backward, type(self).total) == (Objective.backward, Objective.total)
        for part in parts if not is_plain and training_dtype(device, "auto") == torch.half else ():
            part.arm = part.arm.but(precision="fp32") if part.arm.precision == "auto" else part.arm
        is_half = any(training_dtype(device, part.arm.precision) == torch.half for part in parts)
        return GradScaler(device.type, enabled=is_half)

    def encode(self, encoder: Callable[[Tensor], dict[str, Tensor]], shard: Tensor, count: int) -> Batch:
        """What `encoder` makes of the whole batch of `count` rows, of which this process has a shard."""
        with self.autocast():
            return {name: all_gather(rows, count) for name, rows in encoder(shard).items()}

    def embed(self, tower: ImageTower, *parts: tuple[Tensor, Tensor]) -> list[Tensor]:
        """The pooled features of each (pixels, labels). All go in one pass, so batch norm sees the mix."""
        with self.autocast():
            pooled = tower(torch.cat([pixels for pixels, _ in parts]), pooled_only=True).pooled
        shards = pooled.split([len(pixels) for pixels, _ in parts])
        return [all_gather(shard, len(labels)) for shard, (_, labels) in zip(shards, parts, strict=True)]

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.batches)

    @property
    def loaders(self) -> list[Loader]:
        return [part.loader for part in self.modules() if isinstance(part, Objective)]

    def load(self, keys: Iterable[Any], make: Make = getitem) -> Iterator[Batch]:
        """What `make` takes from `batches` for each key, on the model's device."""
        return self.loader(keys, self.model.device, make)
