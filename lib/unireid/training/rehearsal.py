"""Joint training from a finished stage 1: stage 2 trains the encoder, and the identity loss goes on."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from unireid.data.catalog import Catalog
from unireid.errors import UserError
from unireid.training.arms import Stage1
from unireid.training.loader import Batch
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective

PREFIX = "identity_"


class Rehearsal(Stage2Objective):
    """Its terms are stage 2's, and `identity`. Each step adds half of a multi-camera batch of stage 1."""

    def setup(self, catalog: Catalog, weight: float = 1.0) -> None:
        first = self.arm.start
        if self.arm.frozen or not isinstance(first, Stage1):
            raise UserError("Rehearsal needs a stage 2 that starts from a stage 1, with frozen=False.")
        half = {"size": max(first.batch.people // 2, 2) * first.batch.per_person}
        table = catalog.training(first.multi_camera, first.keep_shared)
        self.identity = Stage1Objective(first.but(batch=half), table, None, self.model.image)
        self.identity_weight = weight

    def load(self, keys: Iterable[Any], method: str = "__getitem__") -> Iterator[Batch]:
        pairs = super().load(keys := list(keys), method)
        if not self.training:  # the noise pass
            return pairs
        both = zip(pairs, self.identity.load(keys), strict=True)
        return (pair | {PREFIX + name: part for name, part in photos.items()} for pair, photos in both)

    def start_epoch(self, epoch: int) -> dict[str, float]:
        return self.identity.start_epoch(epoch) | super().start_epoch(epoch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        photos = {name.removeprefix(PREFIX): part for name, part in batch.items() if name.startswith(PREFIX)}
        return {"identity": self.identity.total(self.identity(photos))} | super().forward(batch)

    def weight(self, term: str) -> float:
        return self.identity_weight if term == "identity" else 1.0

    def after_step(self) -> None:
        self.identity.after_step()
