"""Stage 2, RDE: align a text tower to the image tower, which is frozen or trained."""

import warnings
from collections.abc import Iterable
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from torch import Tensor, nn

from unireid.data.catalog import Catalog
from unireid.data.loader import Batch
from unireid.losses import masked_mean
from unireid.models.model import ReidModel, evaluating
from unireid.models.shortcuts import QuickImageTower
from unireid.models.specs import ModelSpec
from unireid.training.arms import Stage2
from unireid.training.batches import CONSENSUS, PairBatches, rng_for
from unireid.training.objective import Objective, Terms
from unireid.training.recipes import Matching
from unireid.utils.distributed import broadcast


class Stage2Objective(Objective):
    arm: Stage2

    def __init__(self, arm: Stage2, table: pd.DataFrame, model: ReidModel) -> None:
        super().__init__()
        self.arm = arm
        self.model = model
        self.batches = PairBatches(arm, table, model.text_tower.tokenizer)
        self.clean = nn.Buffer(torch.ones(len(self.batches.person)).bool())  # the pairs that are trusted now
        model.text_tower.length_groups = arm.length_groups
        model.train_last(arm.image_blocks, arm.text_blocks)
        model.image.patch_dropout.p = 0 if arm.frozen else arm.patch_dropout
        if arm.frozen:
            model.image.freeze()
        # Unfreezing must change gradients alone. New statistics would adapt the encoder to the target too.
        model.image.fixed_statistics = bool(arm.start or arm.frozen) and not arm.adapt_statistics

    @classmethod
    def build(cls, arm: Stage2, catalog: Catalog, start: ReidModel | None) -> Self:
        model = start if start and arm.continued else new_model(arm, start.image if start else None)
        if start and arm.keep_text:
            model.text = start.text
            model.projection = start.projection
        return cls(arm, catalog.training(dict.fromkeys(arm.datasets), arm.keep_shared), model)

    def forward(self, batch: Batch) -> Terms:
        clean = self.clean[batch["pairs"]]
        by_head = self.pair_losses(batch)
        return {head: batch_loss(self.arm.loss, by_head[head], clean) for head in by_head}

    def pair_losses(self, batch: Batch) -> Terms:
        """By head, a loss for each pair."""
        person = batch["person"]
        image = self.encode(self.model.image_heads, self.see(batch), len(person))
        text = self.encode(self.model.text_heads, batch["captions"], len(person))
        return {head: self.pair_loss(image[head], text[head], person) for head in image}

    def pair_loss(self, image: Tensor, text: Tensor, person: Tensor) -> Tensor:
        return self.arm.loss(image, text, person)

    def see(self, batch: Batch) -> Tensor:
        """The batch's image tokens, the pooled feature first. A subclass may have put them in it already."""
        if "seen" in batch:
            return batch["seen"].float()
        with self.autocast():
            return self.model.image_tokens(batch["pixels"])

    @property
    def people(self) -> int:
        return int(self.batches.person.max()) + 1

    def start_epoch(self, epoch: int) -> dict:
        if self.arm.divide_from is not None and epoch >= self.arm.divide_from:
            self.clean.copy_(torch.tensor(broadcast(self._noise_pass(epoch))))
        return {"clean_share": self.clean.float().mean().item()} | self.batches.second_positives(epoch)

    def _noise_pass(self, epoch: int) -> np.ndarray:
        """Which pairs to trust, by every pair's loss in a shuffle that no training epoch uses."""
        arm = self.arm
        losses = {head: torch.zeros_like(self.clean).float() for head in self.model.head_columns()}
        with evaluating(self):
            for batch in self.load((arm.epochs + epoch, step) for step in range(len(self.batches))):
                for head, values in self.pair_losses(batch).items():
                    losses[head][batch["pairs"]] = values
        by_head = [values.cpu().double().numpy() for values in losses.values()]
        return clean_pairs(by_head, rng_for(arm.seed, CONSENSUS, epoch), arm.target in arm.precise_mixture_on)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        model = self.model
        if model.branch and self.arm.start:
            model.branch.train(model.image.training)
        if self.arm.fixed_head_norm and model.token_dim:
            model.image_head.eval()
            model.text_head.eval()
        return self


def new_model(arm: Stage2, image: QuickImageTower | None = None) -> ReidModel:
    return ReidModel(ModelSpec(image=arm.image, text=arm.text, heads=arm.heads), image)


def batch_loss(loss: Matching, per_pair: Tensor, clean: Tensor) -> Tensor:
    """RDE sums its triplet losses and averages the others. A noisy pair loses only its own terms."""
    return (per_pair * clean).sum() if loss.is_triplet else masked_mean(per_pair, clean)


def clean_pairs(by_head: Iterable[np.ndarray], rng: Generator, precise: bool = False) -> np.ndarray:
    """RDE's consensus division (CCD). Each head votes by its losses; where they disagree, a coin decides."""
    votes = np.mean([_vote(losses, rng, precise) for losses in by_head], axis=0)
    return rng.random(len(votes)) < votes


def _vote(losses: np.ndarray, rng: Generator, precise: bool) -> np.ndarray:
    from sklearn.mixture import GaussianMixture  # slow to import

    if not np.ptp(losses) > 0:  # Equal losses tell nothing, and the loop reports NaN by its term's name.
        return np.ones(len(losses), bool)
    scaled = (losses[:, None] - losses.min()) / np.ptp(losses)
    mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=rng.integers(2**32))
    if precise:
        mixture.set_params(max_iter=100, tol=1e-4, reg_covar=1e-6)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # RDE stops early on purpose.
        chances = mixture.fit(scaled).predict_proba(scaled)[:, mixture.means_.argmin()]
    if chances.min() > 0.5:  # Then RDE drops the least likely hundredth.
        return chances > np.sort(chances)[len(chances) // 100]
    return chances > 0.5
