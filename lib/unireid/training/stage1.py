"""Stage 1, after ReText: learn identity, with captions as a side signal. A reconstruction."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.swa_utils import get_ema_multi_avg_fn

from unireid.data.augment import PAD
from unireid.data.catalog import Catalog
from unireid.data.loader import Batch, Make
from unireid.data.sampling import a_few_of_each
from unireid.losses import identity
from unireid.models.heads import PatchDecoder
from unireid.models.model import ReidModel, evaluating
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.models.towers import ImageTower
from unireid.training.arms import Stage1
from unireid.training.batches import CENTROIDS, Stage1Batches, in_batches, rng_for
from unireid.training.objective import Objective
from unireid.utils.devices import send
from unireid.utils.distributed import all_gather, world_size

PASS_BATCH = 128  # for each process, where pictures are only embedded


class Stage1Objective(Objective):
    """`online` learns by gradient. The model's own image tower is its moving average, and is what is kept."""

    arm: Stage1

    def __init__(
        self, arm: Stage1, table: pd.DataFrame, side: pd.DataFrame | None, online: ImageTower | None = None
    ) -> None:
        """`table` is the multi-camera data, `side` the captioned, and `online` a tower to carry on with."""
        super().__init__()
        self.arm, reads_text = arm, side is not None and arm.reads_captions
        side = side if reads_text or arm.weights.structure else None
        heads = HeadSpec(shared_dim=None if side is None else arm.shared_dim, token_dim=0)
        spec = ModelSpec(image=arm.image, text=arm.text if reads_text else None, heads=heads)
        self.model = model = ReidModel(spec, copy.deepcopy(online))
        model.train_last(arm.image_blocks, arm.text_blocks)
        self.online = online or copy.deepcopy(model.image)
        self.online.train_last(arm.image_blocks)
        self.online.token_dropout = arm.token_dropout
        model.image.requires_grad_(False)
        self.batches = Stage1Batches(arm, table, side, model.text.tokenizer if model.text else None)
        self.centroids = Centroids(self.batches.sampler.person, self.batches.sampler.camera, model.image.dim)
        if reads_text and arm.weights.reconstruction:
            shape = arm.reconstruction.width, arm.reconstruction.layers
            self.decoder = PatchDecoder(arm.image, model.image.dim, model.shared_dim, *shape)

    @classmethod
    def build(cls, arm: Stage1, catalog: Catalog, start: Any = None) -> Self:
        side = arm.captioned or arm.single_camera
        table = catalog.training(arm.multi_camera, arm.keep_shared)
        return cls(arm, table, catalog.training(side, arm.keep_shared) if side else None)

    def start_epoch(self, epoch: int) -> dict[str, float]:
        """Recomputes the centroids, in train mode and shuffled, like the batches that they will meet."""
        arm, centroid_of = self.arm, self.centroids.camera_row.cpu().numpy()
        if epoch == 0 or not arm.centroid_update:
            rows = a_few_of_each(centroid_of, arm.centroid_pictures, rng_for(arm.seed, CENTROIDS, epoch))
            self.centroids.clear()
            for block, embeddings in self.momentum_pass(
                rows, lambda batches, part: batches.images.clean(part)
            ):
                self.centroids.add(block, embeddings)
        return {}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        person = batch["person"]
        side = [(batch["side_pixels"], batch["side_person"])] if "side_pixels" in batch else []
        online, *side_online = self.embed(self.online, (batch["pixels"], person), *side)
        with torch.no_grad():
            (momentum,) = self.embed(self.model.image, (batch["clean"], person))
        self.latest = batch["rows"], momentum
        terms = self.identity_terms(online, momentum, person)
        return terms | self.caption_terms(side_online[0], batch) if side else terms

    def identity_terms(self, online: Tensor, momentum: Tensor, person: Tensor) -> dict[str, Tensor]:
        arm, tau, centroids = self.arm, self.arm.temperatures, self.centroids
        terms = {
            "instance": lambda: identity.instance(online, momentum, person, tau=tau.instance),
            "augmentation": lambda: identity.augmentation(online, momentum, person, tau=tau.augmentation),
            "centroid": lambda: identity.centroid(
                online, centroids.people, person, tau=tau.centroid, smoothing=arm.centroid_smoothing
            ),
            "camera": lambda: identity.camera_centroid(
                online, centroids.cameras, centroids.owner, person, tau=tau.camera, rivals=arm.camera_rivals
            ),
        }
        return {name: term().mean() for name, term in terms.items() if getattr(arm.weights, name)}

    def caption_terms(self, online: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The losses on the captioned part of a batch."""
        arm, image, person, terms = self.arm, self.model.projection(online), batch["side_person"], {}
        if self.model.text:
            with self.autocast():
                text = self.model.text(batch["captions"], pooled_only="visible" not in batch)
        if arm.weights.matching:
            terms["matching"] = arm.loss(image, all_gather(text.pooled, len(person)), person).mean()
        if arm.weights.structure:
            terms["structure"] = identity.structure(image, person, tau=arm.temperatures.structure).mean()
        if "visible" in batch:
            terms["reconstruction"] = all_gather(self.reconstruction(batch, text.tokens), len(person)).mean()
        return terms

    def reconstruction(self, batch: Batch, words: Tensor) -> Tensor:
        """Paint the hidden patches; be right in the pixels, and in the eyes of the momentum encoder."""
        judge, pixels, visible = self.model.image, send(batch["side_pixels"], words.device), batch["visible"]
        hidden = ~judge.pixel_mask(visible)
        with self.autocast():
            padding = send(batch["captions"][:, : words.shape[1]] == PAD, pixels.device)
            painted = self.decoder(self.online(pixels, visible).tokens, words, padding).float()
            painted = torch.where(hidden, painted * judge.std + judge.mean, pixels)
            with evaluating(judge, gradients=True):
                seen, original = judge(painted).pooled, judge(pixels).pooled
        squares = ((painted - pixels) / judge.std).square().mean(dim=1)
        pixel_error = squares.sum(dim=(1, 2)) / hidden.sum(dim=(1, 2, 3)).clamp(min=1)
        return pixel_error + 1 - torch.cosine_similarity(seen, original)

    def weight(self, term: str) -> float:
        is_triplet = term == "matching" and self.arm.loss.is_triplet
        factor = (self.arm.triplet_factor or self.arm.loss.scale) if is_triplet else 1
        return factor * getattr(self.arm.weights, term, 1.0)

    @torch.no_grad()
    def after_step(self) -> None:
        # Parameters only: the average keeps batch-norm statistics of its own, from clean pictures.
        pairs = zip(self.model.image.parameters(), self.online.parameters(), strict=True)
        averages, trained = zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True)
        get_ema_multi_avg_fn(self.arm.momentum)(averages, trained, None)
        if self.arm.centroid_update:
            self.centroids.move(*self.latest, self.arm.centroid_update)

    @torch.no_grad()
    def momentum_pass(self, rows: np.ndarray, make: Make) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of these rows, each with the momentum encoder's embeddings of its clean pictures."""
        for batch in self.load(in_batches(rows, PASS_BATCH * world_size()), make):
            yield batch["rows"], self.embed(self.model.image, (batch["clean"], batch["rows"]))[0]


class Centroids(nn.Module):
    """Each person's mean embedding, over all cameras and in each one."""

    people: Tensor  # [person, dim]
    cameras: Tensor  # [(person, camera), dim]
    owner: Tensor  # the person of each camera centroid
    camera_row: Tensor  # the camera centroid of each picture

    def __init__(self, person: np.ndarray, camera: np.ndarray, dim: int) -> None:
        super().__init__()
        cameras = camera.max() + 1
        pairs, camera_row = np.unique(person * cameras + camera, return_inverse=True)
        self.register_buffer("people", torch.zeros(person.max() + 1, dim))
        self.register_buffer("cameras", torch.zeros(len(pairs), dim))
        self.register_buffer("owner", torch.tensor(pairs // cameras), persistent=False)
        self.register_buffer("camera_row", torch.tensor(camera_row), persistent=False)

    def clear(self) -> None:
        self.people.zero_()
        self.cameras.zero_()

    def add(self, rows: Tensor, embeddings: Tensor) -> None:
        """Sum pictures into their centroids. The losses use cosines, so a sum serves as a mean."""
        for table, index in self._places(rows):
            table.index_add_(0, index, normalize(embeddings, dim=1))

    def move(self, rows: Tensor, embeddings: Tensor, share: float) -> None:
        """Move the centroids of these pictures part of the way to their mean."""
        for table, index in self._places(rows):
            means = normalize((index[:, None] == index).to(embeddings) @ normalize(embeddings, dim=1), dim=1)
            table[index] = normalize(table[index], dim=1).lerp(means, share)

    def _places(self, rows: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(self.people, self.owner[self.camera_row[rows]]), (self.cameras, self.camera_row[rows])]
