"""Stage 1, after ReText: learn identity, with captions as a side signal. A reconstruction."""

import copy

import pandas as pd
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from unireid.data.augment import PAD
from unireid.data.sampling import a_few_of_each
from unireid.hardware import send
from unireid.losses import identity
from unireid.models.decoder import PatchDecoder
from unireid.models.features import Features
from unireid.models.model import ReidModel, evaluating
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.models.towers import ImageTower
from unireid.training.arms import Stage1
from unireid.training.batches import CENTROIDS, Stage1Batches, chance, in_batches
from unireid.training.centroids import Centroids
from unireid.training.loader import Batch
from unireid.training.objective import Objective

PASS_BATCH = 128  # for each process, where pictures are only embedded


class Stage1Objective(Objective):
    """`online` learns by gradient. The model's own image tower is its moving average, and is what is kept."""

    arm: Stage1

    def __init__(
        self,
        arm: Stage1,
        multi_camera: pd.DataFrame,
        captioned: pd.DataFrame | None,
        online: ImageTower | None = None,
    ) -> None:
        """`online` is a tower to carry on with, in place of a new one."""
        super().__init__()
        self.arm, weights = arm, arm.weights
        reads_text = captioned is not None and bool(weights.matching or weights.reconstruction)
        if not (reads_text or weights.structure):
            captioned = None
        heads = HeadSpec(shared_dim=None if captioned is None else arm.shared_dim, token_dim=0)
        self.model = model = ReidModel(
            ModelSpec(image=arm.image, text=arm.text if reads_text else None, heads=heads),
            copy.deepcopy(online),
        )
        self.online = online or copy.deepcopy(model.image)
        model.image.requires_grad_(False)
        self.batches = Stage1Batches(
            arm, multi_camera, captioned, model.text.tokenizer if model.text else None
        )
        self.centroids = Centroids(self.batches.sampler.person, self.batches.sampler.camera, model.image.dim)
        if reads_text and weights.reconstruction:
            shape = arm.reconstruction
            self.decoder = PatchDecoder(
                arm.image, model.image.dim, model.shared_dim, shape.width, shape.layers
            )

    def start_epoch(self, epoch: int) -> dict[str, float]:
        if epoch == 0 or not self.arm.centroid_update:
            self._recompute_centroids(epoch)
        return {}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        size, person, gathered = len(batch["pixels"]), batch["person"], self.team.gathered
        with self.autocast():
            # One pass for both parts, so that batch norm sees the mix.
            online = self.online(
                torch.cat([batch[part] for part in ("pixels", "side_pixels") if part in batch])
            )
            with torch.no_grad():
                momentum = gathered(self.model.image(batch["clean"]).pooled, len(person))
        self._latest = batch["rows"], momentum
        terms = self._identity_terms(gathered(online.pooled[:size], len(person)), momentum, person)
        if "side_pixels" in batch:
            terms |= self.side_terms(gathered(online.pooled[size:], len(batch["side_person"])), batch)
        return terms

    def weight(self, term: str) -> float:
        is_triplet = term == "matching" and self.arm.loss.is_triplet
        factor = (self.arm.triplet_factor or self.arm.loss.scale) if is_triplet else 1
        return factor * getattr(self.arm.weights, term, 1.0)

    @torch.no_grad()
    def after_step(self) -> None:
        # Parameters only: the average keeps batch-norm statistics of its own, from clean pictures.
        follow = get_ema_multi_avg_fn(self.arm.momentum)
        follow(list(self.model.image.parameters()), list(self.online.parameters()), None)
        if self.arm.centroid_update:
            self.centroids.move(*self._latest, self.arm.centroid_update)

    def _identity_terms(self, online: Tensor, momentum: Tensor, person: Tensor) -> dict[str, Tensor]:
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

    def side_terms(self, online: Tensor, batch: Batch) -> dict[str, Tensor]:
        """The losses on the captioned part of a batch."""
        arm, image, person, terms = self.arm, self.model.projection(online), batch["side_person"], {}
        if self.model.text:
            with self.autocast():
                captions = self.team.mine(batch["captions"])
                text = self.model.text(captions, groups=2)
        if arm.weights.matching:
            terms["matching"] = arm.loss(image, self.team.gathered(text.pooled, len(person)), person).mean()
        if arm.weights.structure:
            terms["structure"] = identity.structure(image, person, tau=arm.temperatures.structure).mean()
        if "visible" in batch:
            errors = self._reconstruction(batch["side_pixels"], batch["visible"], text, captions)
            terms["reconstruction"] = self.team.gathered(errors, len(person)).mean()
        return terms

    def _reconstruction(self, pixels: Tensor, visible: Tensor, text: Features, captions: Tensor) -> Tensor:
        """Paint the hidden patches; be right in the pixels, and in the eyes of the momentum encoder."""
        judge = self.model.image
        hidden = ~judge.pixel_mask(visible)
        with self.autocast():
            padding = send(captions[:, : text.tokens.shape[1]] == PAD, pixels.device)
            painted = self.decoder(self.online(pixels, visible).tokens, text.tokens, padding).float()
            painted = torch.where(hidden, painted * judge.std + judge.mean, pixels)
            with evaluating(judge, gradients=True):
                seen, original = judge(painted).pooled, judge(pixels).pooled
        squares = ((painted - pixels) / judge.std).square().mean(dim=1)
        pixel_error = squares.sum(dim=(1, 2)) / hidden.sum(dim=(1, 2, 3)).clamp(min=1)
        return pixel_error + 1 - torch.cosine_similarity(seen, original)

    @torch.no_grad()
    def _recompute_centroids(self, epoch: int) -> None:
        """In train mode and shuffled, like the batches that the centroids will be compared with."""
        arm, centroid_of = self.arm, self.centroids.camera_row.cpu().numpy()
        rows = a_few_of_each(centroid_of, arm.centroid_pictures, chance(arm.seed, CENTROIDS, epoch))
        self.centroids.clear()
        for batch in self.load(in_batches(rows, PASS_BATCH * self.team.size), "photos.plain"):
            with self.autocast():
                embeddings = self.model.image(batch["clean"]).pooled
            self.centroids.add(batch["rows"], self.team.gathered(embeddings, len(batch["rows"])))
