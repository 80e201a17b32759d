"""Stage 1, after ReText: learn identity, with captions as a side signal. A reconstruction."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from unireid import losses
from unireid.data.augment import PAD
from unireid.data.catalog import Catalog
from unireid.data.loader import Batch
from unireid.data.sampling import a_few_of_each
from unireid.models.heads import PatchDecoder
from unireid.models.model import ReidModel, evaluating
from unireid.models.shortcuts import QuickImageTower
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.training.arms import Stage1
from unireid.training.batches import CENTROIDS, Stage1Batches, in_batches, rng_for
from unireid.training.objective import Objective, Terms
from unireid.utils.devices import send
from unireid.utils.distributed import all_gather


class Stage1Objective(Objective):
    """`online` learns by gradient. The model's own image tower is its moving average, and is what is kept."""

    arm: Stage1
    batches_kind = Stage1Batches

    def __init__(
        self,
        arm: Stage1,
        table: pd.DataFrame,
        side: pd.DataFrame | None,
        online: QuickImageTower | None = None,
    ) -> None:
        """`table` is the multi-camera data, `side` the captioned, and `online` a tower to carry on with."""
        super().__init__()
        self.arm = arm
        text = arm.text if side is not None and arm.reads_captions else None
        if not (text or arm.weights.structure):
            side = None
        heads = HeadSpec(shared_dim=None if side is None else arm.shared_dim, token_dim=0)
        has_average = arm.momentum is not None
        spec = ModelSpec(image=arm.image, text=text, heads=heads)
        self.model = model = ReidModel(spec, copy.deepcopy(online) if has_average else online)
        model.train_last(arm.image_blocks, arm.text_blocks)
        self.online = model.image
        if has_average:
            self.online = online or copy.deepcopy(model.image)
            self.online.train_last(arm.image_blocks)
            model.image.requires_grad_(False)
        self.online.token_dropout = arm.token_dropout
        self.online.patch_dropout.p = model.image.patch_dropout.p = arm.patch_dropout
        self.batches = batches = self.batches_kind(arm, table, side, model.text and model.text.tokenizer)
        self.centroids = Centroids(batches.sampler.person, batches.sampler.camera, model.image.dim)
        if text and arm.weights.reconstruction:
            shape = arm.reconstruction.width, arm.reconstruction.layers
            self.decoder = PatchDecoder(arm.image, model.image.dim, model.shared_dim, *shape)

    @classmethod
    def build(cls, arm: Stage1, catalog: Catalog, start: None = None) -> Self:
        side = arm.captioned or arm.single_camera
        table = catalog.training(arm.multi_camera, arm.keep_shared)
        return cls(arm, table, catalog.training(side, arm.keep_shared) if side else None)

    def start_epoch(self, epoch: int) -> dict:
        """Recomputes the centroids, in train mode and shuffled, like the batches that they will meet."""
        arm = self.arm
        if epoch == 0 or not arm.centroid_update:
            centroid_of = self.centroids.camera_row.numpy(force=True)
            rows = a_few_of_each(centroid_of, arm.centroid_pictures, rng_for(arm.seed, CENTROIDS, epoch))
            self.centroids.clear()
            for block, embeddings in self.momentum_pass(rows, Stage1Batches.clean):
                self.centroids.add(block, embeddings)
        return {}

    def forward(self, batch: Batch) -> Terms:
        online, *side_online = self.embed(self.online, batch, "pixels")
        if self.arm.momentum is None:
            momentum, *side_momentum = (part.detach() for part in (online, *side_online))
        else:
            with torch.no_grad():
                momentum, *side_momentum = self.embed(self.model.image, batch, "clean")
        self.latest = batch["rows"], momentum
        terms = self.identity_terms(online, momentum, batch["person"])
        if side_online:
            terms |= self.side_terms(batch, *side_online, *side_momentum)
        return terms

    def see(self, batch: Batch) -> Tensor:
        """As in stage 2, for a subclass: the multi-camera images' pooled features, as their only tokens."""
        return next(self.embed(self.online, batch, "pixels"))[:, None]

    @property
    def people(self) -> int:
        return len(self.centroids.people)

    def embed(self, tower: QuickImageTower, batch: Batch, kind: str) -> Iterator[Tensor]:
        """Each part's features of that kind of image. All go in one pass, so batch norm sees the mix."""
        parts = [batch[name] for name in (kind, f"side_{kind}") if name in batch]
        with self.autocast():
            pooled = tower(torch.cat(parts), pooled_only=True).pooled
        counts = len(batch["rows"]), len(batch.get("side_person", ()))
        return map(all_gather, pooled.split(list(map(len, parts))), counts)

    def identity_terms(self, online: Tensor, momentum: Tensor, person: Tensor) -> Terms:
        """The losses on the multi-camera part of a batch."""
        arm = self.arm
        tau = arm.temperatures
        centroids = self.centroids
        terms = {}
        if arm.weights.instance:
            terms["instance"] = losses.instance(online, momentum, person, tau=tau.instance).mean()
        if arm.weights.augmentation:
            terms["augmentation"] = losses.augmentation(online, momentum, person, tau=tau.augmentation).mean()
        if arm.weights.centroid:
            terms["centroid"] = losses.centroid(
                online, centroids.people, person, tau=tau.centroid, smoothing=arm.centroid_smoothing
            ).mean()
        if arm.weights.camera:
            terms["camera"] = losses.camera_centroid(
                online,
                centroids.cameras,
                centroids.owner,
                person,
                tau=tau.camera,
                hard_negatives=arm.camera_rivals,
            ).mean()
        return terms

    def side_terms(self, batch: Batch, online: Tensor, momentum: Any = None) -> Terms:
        """The losses on the captioned part of a batch."""
        arm = self.arm
        person = batch["side_person"]
        image = self.model.projection(online)
        if self.model.text:
            with self.autocast():
                text = self.model.text(batch["captions"], pooled_only="visible" not in batch)
        terms = {}
        if arm.weights.matching:
            terms["matching"] = arm.loss(image, all_gather(text.pooled, len(person)), person).mean()
        if arm.weights.structure:
            terms["structure"] = losses.structure(image, person, tau=arm.temperatures.structure).mean()
        if "visible" in batch:
            terms["reconstruction"] = all_gather(self.reconstruction(batch, text.tokens), len(person)).mean()
        return terms

    def reconstruction(self, batch: Batch, words: Tensor) -> Tensor:
        """Paint the hidden patches; be right in the pixels, and in the eyes of the momentum encoder."""
        judge = self.model.image
        pixels = send(batch["side_pixels"], words.device)
        padding = send(batch["captions"][:, : words.shape[1]] == PAD, words.device)
        hidden = ~judge.pixel_mask(batch["visible"])
        with self.autocast():
            painted = self.decoder(self.online(pixels, batch["visible"]).tokens, words, padding).float()
            painted = torch.where(hidden, painted * judge.std + judge.mean, pixels)
            with evaluating(judge, gradients=True):
                likeness = torch.cosine_similarity(judge(painted).pooled, judge(pixels).pooled)
        squares = ((painted - pixels) / judge.std).square().mean(dim=1)
        pixel_error = squares.sum(dim=(1, 2)) / hidden.sum(dim=(1, 2, 3)).clamp(min=1)
        return pixel_error + 1 - likeness

    def weight(self, term: str) -> float:
        arm = self.arm
        if term == "matching" and arm.loss.is_triplet:
            return (arm.triplet_factor or arm.loss.scale) * arm.weights.matching
        return getattr(arm.weights, term, 1.0)

    def after_step(self) -> None:
        if self.arm.momentum is not None:
            # Parameters only: the average keeps batch-norm statistics of its own, from clean images.
            pairs = zip(self.model.image.parameters(), self.online.parameters(), strict=True)
            averages, trained = zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True)
            get_ema_multi_avg_fn(self.arm.momentum)(averages, trained, None)
        if self.arm.centroid_update:
            self.centroids.move(*self.latest, self.arm.centroid_update)

    @torch.no_grad()
    def momentum_pass(self, rows: np.ndarray, make: Callable) -> Iterator[tuple]:
        """Blocks of these rows, each with the momentum encoder's embeddings of its clean images."""
        for batch in self.load(in_batches(rows), make):
            yield batch["rows"], *self.embed(self.model.image, batch, "clean")


class Centroids(nn.Module):
    """Each person's mean embedding, over all cameras and in each one."""

    def __init__(self, person: np.ndarray, camera: np.ndarray, dim: int) -> None:
        super().__init__()
        cameras = camera.max() + 1
        pairs, camera_row = np.unique(person * cameras + camera, return_inverse=True)
        self.people = nn.Buffer(torch.zeros(person.max() + 1, dim))
        self.cameras = nn.Buffer(torch.zeros(len(pairs), dim))  # a row for each person in each camera
        self.owner = nn.Buffer(
            torch.tensor(pairs // cameras), persistent=False
        )  # the person of each of those
        self.camera_row = nn.Buffer(torch.tensor(camera_row), persistent=False)  # each image's row in them

    def clear(self) -> None:
        self.people.zero_()
        self.cameras.zero_()

    def add(self, rows: Tensor, embeddings: Tensor) -> None:
        """Sum images into their centroids. The losses use cosines, so a sum serves as a mean."""
        for table, index in self._places(rows):
            table.index_add_(0, index, normalize(embeddings))

    def move(self, rows: Tensor, embeddings: Tensor, share: float) -> None:
        """Move the centroids of these images part of the way to their mean."""
        for table, index in self._places(rows):
            sums = (index[:, None] == index).to(embeddings) @ normalize(embeddings)
            table[index] = normalize(table[index]).lerp(normalize(sums), share)

    def _places(self, rows: Tensor) -> list[tuple]:
        index = self.camera_row[rows]
        return [(self.people, self.owner[index]), (self.cameras, index)]
