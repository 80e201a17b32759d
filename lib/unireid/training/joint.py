"""Both objectives at once on one encoder: what the two stages are meant to avoid."""

import math
from collections.abc import Iterable, Iterator
from operator import getitem
from typing import Any, Self

import pandas as pd

from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel
from unireid.training.arms import Joint, Stage1
from unireid.training.objective import Objective, Terms
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective, new_model
from unireid.utils.errors import UserError


class JointObjective(Objective):
    """In stage 2's epochs, each stage gets the batches it would have had alone, spread evenly over the run.

    A batch holds a batch for each stage that is due. As in stage 1, the encoder's moving average is kept.
    """

    def __init__(self, first: Stage1Objective, second: Stage2Objective, second_weight: float) -> None:
        """`second` must be built on `first.online`."""
        super().__init__()
        self.second_weight = second_weight
        self.arm = first.arm.but(epochs=second.arm.epochs)
        self.totals = {stage: stage.arm.epochs * len(stage.batches) for stage in (first, second)}
        self.batches = range(math.ceil(max(self.totals.values()) / self.arm.epochs))
        self.model = ReidModel(second.model.spec, first.model.image)
        for name, part in second.model.named_children():
            if name != "image":
                self.model.add_module(name, part)
        self.first = first  # after `model`, so that the stages have the last word on modes
        self.second = second

    @classmethod
    def build(cls, arm: Joint, catalog: Catalog, start: None) -> Self:
        first = Stage1Objective.build(arm.first, catalog)
        pairs = catalog.training(dict.fromkeys(arm.second.datasets), arm.second.keep_shared)
        second = Stage2Objective(arm.second, pairs, new_model(arm.second, first.online))
        return cls(first, second, arm.weight)

    def parameter_groups(self) -> list[dict]:
        """Every part keeps its own stage's rate, and the shared encoder takes stage 1's."""
        shared = set(self.first.online.parameters())
        own = self.second.parameter_groups()
        for group in own:
            group["params"] = [parameter for parameter in group["params"] if parameter not in shared]
        return self.first.parameter_groups() + [group for group in own if group["params"]]

    def load(self, keys: Iterable, make: Any = None) -> Iterator[dict]:
        schedule = [self._due(epoch * len(self.batches) + step) for epoch, step in keys]
        streams = {}
        for stage in self.totals:
            streams[stage] = stage.load([due[stage] for due in schedule if stage in due])
        for due in schedule:
            yield {stage: next(streams[stage]) for stage in due}

    def _due(self, step: int) -> dict:
        """The stages that take part in this step of the run, each with its own epoch and step."""
        steps = self.arm.epochs * len(self.batches)
        due = {}
        for stage, total in self.totals.items():
            if total == max(self.totals.values()):  # It is in every step, and so may get a few batches more.
                total = steps
            done = step * total // steps
            if done < (step + 1) * total // steps:
                due[stage] = divmod(done, len(stage.batches))
        return due

    def start_epoch(self, epoch: int) -> dict:
        return self.first.start_epoch(epoch) | self.second.start_epoch(epoch)

    def forward(self, batch: dict) -> Terms:
        self.active = list(batch)
        return {name: term for stage in batch for name, term in stage(batch[stage]).items()}

    def weight(self, term: str) -> float:
        return self.second_weight if term in self.model.head_columns() else self.first.weight(term)

    def after_step(self) -> None:
        for stage in self.active:
            stage.after_step()


class Rehearsal(Stage2Objective):
    """Joint training from a finished stage 1: stage 2 trains the encoder, and the identity loss goes on.

    Its terms are stage 2's, and `identity`. Each batch holds half a multi-camera batch of stage 1.
    """

    def setup(self, catalog: Catalog, weight: float = 1.0) -> None:
        first = self._first()
        self.rehearse(catalog.training(first.multi_camera, first.keep_shared), first.batch.size // 2, weight)

    def rehearse(self, table: pd.DataFrame, images: int, weight: float) -> None:
        """Has each step add the identity loss of about so many images of `table`."""
        first = self._first()
        per_person = first.batch.per_person
        people = min(max(images // per_person, 2), table["person"].nunique())
        first = first.but(
            batch={"size": people * per_person},
            image_blocks=self.arm.image_blocks,  # as stage 2 trains it
            precision=self.arm.precision,
            token_dropout=0,
            patch_dropout=self.arm.patch_dropout,
        )
        self.identity = Stage1Objective(first, table, None, self.model.image)
        self.identity_weight = weight

    def _first(self) -> Stage1:
        if self.arm.frozen or not isinstance(self.arm.start, Stage1):
            raise UserError("Rehearsal needs a stage 2 that starts from a stage 1, with frozen=False.")
        return self.arm.start

    def load(self, keys: Iterable, make: Any = getitem) -> Any:
        keys = list(keys)
        pairs = super().load(keys, make)
        if not self.training:  # the noise pass
            return pairs
        both = zip(pairs, self.identity.load(keys), strict=True)
        return (batch | {"identity": photos} for batch, photos in both)

    def start_epoch(self, epoch: int) -> dict:
        return self.identity.start_epoch(epoch) | super().start_epoch(epoch)

    def forward(self, batch: dict) -> Terms:
        identity = self.identity.total(self.identity(batch["identity"]))
        return {"identity": identity} | super().forward(batch)

    def weight(self, term: str) -> float:
        return self.identity_weight if term == "identity" else 1.0

    def after_step(self) -> None:
        self.identity.after_step()
