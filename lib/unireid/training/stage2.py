"""Stage 2, RDE: align a text tower to the image tower, which is frozen or trained."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from unireid.errors import UserError
from unireid.losses.similarity import masked_mean
from unireid.models.model import ReidModel, evaluating
from unireid.models.specs import ModelSpec
from unireid.models.towers import ImageTower
from unireid.training.arms import Matching, Stage2, can_store
from unireid.training.batches import DIVISION, PairBatches, chance, in_batches
from unireid.training.division import clean_pairs
from unireid.training.loader import Batch
from unireid.training.objective import Objective
from unireid.training.store import FeatureStore


class Stage2Objective(Objective):
    arm: Stage2
    clean: Tensor  # the pairs that are trusted in this epoch

    def __init__(
        self, arm: Stage2, table: pd.DataFrame, start: ReidModel | ImageTower | None, device: torch.device
    ) -> None:
        """`start` is a stage-2 model to carry on with, or just an image tower."""
        super().__init__()
        self.arm = arm
        if not isinstance(start, ReidModel):
            start = ReidModel(ModelSpec(image=arm.image, text=arm.text, heads=arm.heads), start)
        self.model = model = start.to(device)
        self.batches = PairBatches(arm, table, model.text_tower.tokenizer)
        self.register_buffer("clean", torch.ones(len(self.batches.person), dtype=torch.bool, device=device))
        if arm.frozen:
            model.image.freeze()
        # Unfreezing must change gradients alone. New statistics would adapt the encoder to the target too.
        model.image.fixed_statistics = bool(arm.start or arm.frozen) and not arm.adapt_statistics

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.model.branch and self.arm.start:
            self.model.branch.train(self.model.image.training)
        if self.arm.fixed_head_norm and self.arm.heads.token_dim:
            self.model.image_head.eval()
            self.model.text_head.eval()
        return self

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.arm.optimiser.groups(self, neck_is_trained=self.arm.start is not None)

    def prepare(self, folder: Path) -> None:
        """Fills the store, unless the run can use none, or it is too large or is there."""
        arm, model, team = self.arm, self.model, self.team
        if not can_store(arm):
            return
        with torch.no_grad():
            one = model.see(torch.zeros(1, 3, *arm.image.size, device=model.device))
        store = FeatureStore(folder, (len(self.batches.photos), arm.views or 0, *one.shape[1:]))
        if store.gib > arm.store_gib:
            if team.leads and arm.store_gib:
                tqdm.write(
                    f"{store.gib:.0f} GiB of features are past store_gib: using the live encoder.", sys.stderr
                )
            return
        if not team.agreed(store.file.exists()):
            if obstacle := team.agreed(store.obstacle()):
                raise UserError(obstacle)
            blocks = self._embedded_views()
            if team.leads:
                store.fill(blocks)
            for _ in blocks:  # The others only help to embed.
                pass
        self.batches.store = team.agreed(store)
        self.loader.close()  # New workers will know of the store.

    def start_epoch(self, epoch: int) -> dict[str, float]:
        if self.arm.divide_from is not None and epoch >= self.arm.divide_from:
            self._divide(epoch)
        return {"clean_share": self.clean.float().mean().item(), **self.batches.second_positives(epoch)}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        clean = self.clean[batch["pairs"]]
        return {
            head: batch_loss(self.arm.loss, losses, clean) for head, losses in self.pair_losses(batch).items()
        }

    def see(self, batch: Batch) -> Tensor:
        """What the image heads read. It is in the batch already if it comes from the store."""
        with self.autocast():
            return batch["seen"].float() if "seen" in batch else self.model.see(batch["pixels"])

    def pair_loss(self, image: Tensor, text: Tensor, person: Tensor) -> Tensor:
        return self.arm.loss(image, text, person)

    def pair_losses(self, batch: Batch) -> dict[str, Tensor]:
        model, team, person = self.model, self.team, batch["person"]
        with self.autocast():
            image = model.image_heads(self.see(batch))
            text = model.text_heads(team.mine(batch["captions"]), self.arm.length_groups)
        whole = partial(team.gathered, count=len(person))
        return {head: self.pair_loss(whole(image[head]), whole(text[head]), person) for head in image}

    def _divide(self, epoch: int) -> None:
        """The noise pass: every pair's loss, in a shuffle that no training epoch uses."""
        arm = self.arm
        losses = {head: torch.zeros_like(self.clean, dtype=torch.float) for head in self.model.head_columns()}
        with evaluating(self):
            for batch in self.load((arm.epochs + epoch, step) for step in range(len(self.batches))):
                for head, values in self.pair_losses(batch).items():
                    losses[head][batch["pairs"]] = values
        by_head = [values.cpu().double().numpy() for values in losses.values()]
        clean = clean_pairs(by_head, chance(arm.seed, DIVISION, epoch), arm.target in arm.precise_mixture_on)
        self.clean.copy_(torch.from_numpy(self.team.agreed(clean)))

    @torch.no_grad()
    def _embedded_views(self) -> Iterator[Tensor]:
        blocks = in_batches(np.arange(len(self.batches.photos)), self.arm.batch)
        shown = tqdm(blocks, "storing features", mininterval=2, delay=10, disable=not self.team.leads)
        for views, rows in zip(self.load(blocks, "views"), shown, strict=True):
            with self.autocast():
                seen = torch.stack([self.model.see(pixels) for pixels in views.values()], dim=1)
            yield self.team.gathered(seen, len(rows))


def batch_loss(loss: Matching, per_pair: Tensor, clean: Tensor) -> Tensor:
    """RDE sums its triplet losses and averages the others. A noisy pair loses only its own terms."""
    return (per_pair * clean).sum() if loss.is_triplet else masked_mean(per_pair, clean)
