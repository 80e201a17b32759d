"""Two controls for forgetting. Each is an unfrozen stage 2 with one possible cause taken away."""

import re

import pandas as pd
from torch import Tensor

from unireid.data.catalog import Catalog
from unireid.data.loader import Batch
from unireid.data.table import CAPTIONS
from unireid.training.batches import PairBatches
from unireid.training.joint import Rehearsal
from unireid.training.stage2 import Stage2Objective

# How a simulated caption speaks of an open jacket, and of a bag or an umbrella.
PASSING_WORDS = re.compile(r" (open over|worn open with) a \w+ shirt| (She|He) (carries|has|is carrying) .*")


class LastingTraits(Stage2Objective):
    """The same images in the same order, with captions that name only what lasts. For simulated sets."""

    def setup(self, catalog: Catalog) -> None:
        table = catalog.training(self.arm.datasets, self.arm.keep_shared)
        captions = [[PASSING_WORDS.sub("", caption) for caption in own] for own in table["captions"]]
        table = table.assign(captions=pd.array(captions, CAPTIONS))
        self.batches = PairBatches(self.arm, table, self.model.text_tower.tokenizer)


class IdentityOnly(Rehearsal):
    """The encoder learns from the target's images, but by the identity loss. Captions teach the rest."""

    def setup(self, catalog: Catalog, weight: float = 1.0) -> None:
        self.rehearse(catalog.training(self.arm.datasets, self.arm.keep_shared), self.arm.batch, weight)

    def see(self, batch: Batch) -> Tensor:
        return super().see(batch).detach()
