"""What the loop trains. A subclass says what is learnt; precision and processes are dealt with here."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn

from unireid.data.catalog import Catalog
from unireid.data.loader import Batch, Loader
from unireid.models.heads import Branch
from unireid.models.model import ReidModel, modules_of
from unireid.models.towers import ImageTower, TextTower
from unireid.models.trunks import Top, Transformer
from unireid.training.arms import Stage1, Stage2
from unireid.utils.distributed import all_gather
from unireid.utils.precision import computing, training_dtype

Terms = dict[str, Tensor]  # losses by name


class Objective(nn.Module):
    """All that a run must remember from one step to the next belongs in its `state_dict`."""

    arm: Stage1 | Stage2  # gives the loop its epochs, optimiser and seed
    model: ReidModel  # what the run leaves behind
    batches: Any  # picklable; len() is the steps in an epoch, and [epoch, step] is always the same batch

    def setup(self, catalog: Catalog) -> None:
        """For a subclass to add its parts. Further arguments are the settings that `custom` was given."""

    def start_epoch(self, epoch: int) -> dict:
        """Work that comes before an epoch. The numbers that it returns are logged."""
        return {}

    def forward(self, batch: Batch) -> Terms:
        """The loss terms of the whole batch, unweighted."""
        raise NotImplementedError

    def weight(self, term: str) -> float:
        return 1.0

    def total(self, terms: Terms) -> Tensor:
        return torch.stack([self.weight(name) * terms[name] for name in terms]).sum()

    def backward(self, terms: Terms) -> None:
        """Turn the terms into gradients."""
        self.total(terms).backward()

    def after_step(self) -> None:
        """Work that follows the optimiser's update."""

    def merge_adapters(self, model: ReidModel) -> None:
        """For a subclass that has put adapters into its model: fold them into the weights of this copy."""

    def saved_model(self) -> ReidModel:
        """The model as it is saved."""
        if type(self).merge_adapters is Objective.merge_adapters:
            return self.model
        model = copy.deepcopy(self.model)
        self.merge_adapters(model)
        return model

    def parameter_groups(self) -> list[dict]:
        """Every parameter that is not frozen falls in exactly one group."""
        settings = self.arm.optimiser
        trunk_lrs: dict = {}
        for tower in modules_of(self, ImageTower | Branch):
            # A neck that an earlier run has trained is no new part.
            trained = tower if self.arm.start else tower.trunk
            depths = _depths(tower.trunk)
            for parameter in trained.parameters():
                trunk_lrs[parameter] = settings.image_rate * settings.layer_decay ** depths.get(parameter, 0)
        for tower in modules_of(self, TextTower):
            trunk_lrs |= dict.fromkeys(tower.trunk.parameters(), settings.text_rate)
        members = defaultdict(list)
        for name, parameter in self.named_parameters():
            lr = trunk_lrs.get(parameter, settings.new_rate)
            is_bias = "bias" in name
            if is_bias and parameter in trunk_lrs:
                lr *= settings.bias_factor
            if parameter.requires_grad:
                members[lr, 0.0 if is_bias else settings.decay].append(parameter)
        return [
            {"params": parameters, "lr": lr, "peak_lr": lr, "weight_decay": weight_decay}
            for (lr, weight_decay), parameters in members.items()
        ]

    def autocast(self) -> AbstractContextManager:
        """The context in which to call a tower."""
        device = self.model.device
        return computing(device, training_dtype(device, self.arm.precision), self.own_kernels)

    @cached_property
    def own_kernels(self) -> bool:
        return self.model.is_large

    def gradient_scaler(self) -> torch.GradScaler:
        """In fp16, small gradients would round to 0, so the terms are scaled up before `backward`."""
        device = self.model.device
        dtypes = {training_dtype(device, part.arm.precision) for part in modules_of(self, Objective)}
        return torch.GradScaler(device.type, enabled=torch.half in dtypes)

    def encode(self, encoder: Callable, shard: Tensor, count: int) -> Batch:
        """What `encoder` makes of the whole batch of `count` rows, of which this process has a shard."""
        with self.autocast():
            return {name: all_gather(rows, count) for name, rows in encoder(shard).items()}

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.batches)

    @property
    def loaders(self) -> list[Loader]:
        return [part.loader for part in modules_of(self, Objective)]

    def load(self, keys: Iterable, make: Callable = getitem) -> Iterator[Batch]:
        """What `make` takes from `batches` for each key, on the model's device."""
        return self.loader(keys, self.model.device, make)


def _depths(trunk: nn.Module) -> dict[Tensor, int]:
    """For the weights of CLIP or SigLIP, or of a branch of theirs, how many blocks come after them."""
    depths = {}
    if isinstance(trunk, Transformer):
        last = set(trunk.top(trunk.blocks).parameters())
        depths = {weight: len(trunk.blocks) for weight in trunk.parameters() if weight not in last}
    if isinstance(trunk, Transformer | Top):
        for depth, block in enumerate(reversed(trunk.blocks)):
            depths |= dict.fromkeys(block.parameters(), depth)
    return depths  # type: ignore[return-value]
