"""Both objectives at once on one encoder: what the two stages are meant to avoid."""

import math
from collections.abc import Iterable, Iterator
from operator import getitem
from typing import Any, Self

import pandas as pd
from torch import Tensor

from unireid.data.catalog import Catalog
from unireid.data.loader import Batch, Make
from unireid.models.model import ReidModel
from unireid.training.arms import Joint, Stage1
from unireid.training.batches import PairBatches, Stage1Batches
from unireid.training.objective import Objective
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective, new_model
from unireid.utils.errors import UserError


class JointBatches:
    """Stage 2's epochs. Each stage gets the batches it would have had alone, spread evenly over the run."""

    def __init__(self, first: Stage1Batches, second: PairBatches) -> None:
        self.first, self.second = first, second
        self.totals = [part.arm.epochs * len(part) for part in (first, second)]

    def __len__(self) -> int:
        return math.ceil(max(self.totals) / self.second.arm.epochs)

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        step, steps = key[0] * len(self) + key[1], self.second.arm.epochs * len(self)
        batch: Batch = {}
        sources: list[Any] = [self.first, self.second]
        for stage, source, total in zip("12", sources, self.totals, strict=True):
            # The longer stage is in every step. It makes up the last epoch with a few batches more.
            total = steps if total == max(self.totals) else total
            if (done := step * total // steps) < (step + 1) * total // steps:
                batch |= _prefixed(source[divmod(done, len(source))], stage)
        return batch


class JointObjective(Objective):
    """`second` must be built on `first.online`. As in stage 1, the encoder's moving average is kept."""

    def __init__(self, first: Stage1Objective, second: Stage2Objective, second_weight: float) -> None:
        super().__init__()
        self.second_weight = second_weight
        self.arm = first.arm.but(epochs=second.arm.epochs)
        self.batches = JointBatches(first.batches, second.batches)
        self.model = ReidModel(second.model.spec, first.model.image)
        for name, part in second.model.named_children():
            if name != "image":
                self.model.add_module(name, part)
        self.first, self.second = first, second  # after `model`, so that they have the last word on modes

    @classmethod
    def build(cls, arm: Joint, catalog: Catalog, start: Any = None) -> Self:
        first, second = Stage1Objective.build(arm.first, catalog), arm.second
        pairs = catalog.training(dict.fromkeys(second.datasets), second.keep_shared)
        return cls(first, Stage2Objective(second, pairs, new_model(second, first.online)), arm.weight)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Every part keeps its own stage's rate, and the shared encoder takes stage 1's."""
        shared, own = set(self.first.online.parameters()), self.second.parameter_groups()
        for group in own:
            group["params"] = [parameter for parameter in group["params"] if parameter not in shared]
        return self.first.parameter_groups() + [group for group in own if group["params"]]

    def start_epoch(self, epoch: int) -> dict[str, float]:
        return self.first.start_epoch(epoch) | self.second.start_epoch(epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        parts = {self.first: _part(batch, "1"), self.second: _part(batch, "2")}
        self._active = [objective for objective, part in parts.items() if part]
        return {name: term for each in self._active for name, term in each(parts[each]).items()}

    def weight(self, term: str) -> float:
        return self.second_weight if term in self.model.head_columns() else self.first.weight(term)

    def after_step(self) -> None:
        for objective in self._active:
            objective.after_step()


class Rehearsal(Stage2Objective):
    """Joint training from a finished stage 1: stage 2 trains the encoder, and the identity loss goes on.

    Its terms are stage 2's, and `identity`. Each step adds half of a multi-camera batch of stage 1.
    """

    def setup(self, catalog: Catalog, weight: float = 1.0) -> None:
        first = self._first()
        self.rehearse(catalog.training(first.multi_camera, first.keep_shared), first.batch.size // 2, weight)

    def rehearse(self, table: pd.DataFrame, pictures: int, weight: float) -> None:
        """Has each step add the identity loss of about so many pictures of `table`."""
        first = self._first()
        people = min(max(pictures // first.batch.per_person, 2), table["person"].nunique())
        first = first.but(image_blocks=self.arm.image_blocks, token_dropout=0)  # as stage 2 trains it
        first = first.but(batch={"size": people * first.batch.per_person})
        self.identity, self.identity_weight = Stage1Objective(first, table, None, self.model.image), weight

    def _first(self) -> Stage1:
        if self.arm.frozen or not isinstance(self.arm.start, Stage1):
            raise UserError("Rehearsal needs a stage 2 that starts from a stage 1, with frozen=False.")
        return self.arm.start

    def load(self, keys: Iterable[Any], make: Make = getitem) -> Iterator[Batch]:
        pairs = super().load(keys := list(keys), make)
        if not self.training:  # the noise pass
            return pairs
        both = zip(pairs, self.identity.load(keys), strict=True)
        return (pair | _prefixed(photos, "identity_") for pair, photos in both)

    def start_epoch(self, epoch: int) -> dict[str, float]:
        return self.identity.start_epoch(epoch) | super().start_epoch(epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        identity = self.identity.total(self.identity(_part(batch, "identity_")))
        return {"identity": identity} | super().forward(batch)

    def weight(self, term: str) -> float:
        return self.identity_weight if term == "identity" else 1.0

    def after_step(self) -> None:
        self.identity.after_step()


def _prefixed(batch: Batch, prefix: str) -> Batch:
    return {prefix + name: tensor for name, tensor in batch.items()}


def _part(batch: Batch, prefix: str) -> Batch:
    return {name.removeprefix(prefix): tensor for name, tensor in batch.items() if name.startswith(prefix)}
