"""DynaMix (reconstructed): stage 1 with noisy single-camera pictures as its side signal, and no text."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from unireid.data.augment import draw
from unireid.data.sampling import PersonSampler, a_few_of_each
from unireid.data.shared import Shared
from unireid.losses import identity
from unireid.models.model import evaluating
from unireid.models.towers import ImageTower
from unireid.training.arms import Stage1
from unireid.training.batches import IDENTITY, SIDE, TRACKS, Photos, Stage1Batches, chance, in_batches
from unireid.training.loader import Batch
from unireid.training.stage1 import PASS_BATCH, Stage1Objective
from unireid.training.tracks import DROPPED, moved_centroids, plan_partners, relabelled


class MixedBatches(Shared):
    """Multi-camera batches, with the single-camera rows and labels that were planned for this epoch."""

    def __init__(self, multi_camera: Stage1Batches, side_photos: Photos) -> None:
        self.multi_camera, self.side_photos, arm = multi_camera, side_photos, multi_camera.arm
        self.photos, self.sampler = multi_camera.photos, multi_camera.sampler
        self.plan = np.zeros((arm.steps, 2, arm.captioned_batch.size), dtype=np.int64)  # rows, then labels

    def __len__(self) -> int:
        return len(self.multi_camera)

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm, (rows, labels) = self.multi_camera.arm, self.plan[key[1]]
        draws = draw(len(rows), chance(arm.seed, SIDE, *key))
        side = self.side_photos.changed(rows, arm.image_augmentation, draws)
        side["person"] = torch.tensor(labels)
        return self.multi_camera[key] | {f"side_{name}": part for name, part in side.items()}


class DynaMixObjective(Stage1Objective):
    track_centroids: Tensor  # one per identity as the tracker gave it
    alive: Tensor  # the identities that still have pictures after this epoch's relabelling

    def __init__(self, arm: Stage1, multi_camera: pd.DataFrame, single_camera: pd.DataFrame) -> None:
        super().__init__(arm, multi_camera, None)
        self.tracks = PersonSampler(single_camera, arm.captioned_batch)
        # Where the video is unknown, an identity stands alone: its pictures may be dropped, but not moved.
        firsts = single_camera[["video", "person"]].iloc[self.tracks.by_person[self.tracks.starts[:-1]]]
        self.video = pd.factorize(firsts["video"].fillna(firsts["person"]))[0]
        self.batches = MixedBatches(self.batches, Photos(single_camera["path"], arm.image.size))
        self.register_buffer("track_centroids", torch.zeros(self.tracks.people, self.model.image.dim))
        self.register_buffer("alive", torch.arange(self.tracks.people), persistent=False)

    def get_extra_state(self) -> dict[str, Tensor]:
        return {"plan": torch.tensor(self.batches.plan), "alive": self.alive.cpu()}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.batches.plan[:], self.alive = state["plan"].numpy(), state["alive"].to(self.model.device)

    def start_epoch(self, epoch: int) -> dict[str, float]:
        super().start_epoch(epoch)
        settings, rng = self.arm.dynamix, chance(self.arm.seed, TRACKS, epoch)
        rows = np.sort(a_few_of_each(self.tracks.person, settings.pictures, rng))
        given = labels = self.tracks.person[rows]
        embeddings = self.embedded(rows)
        self.track_centroids = moved_centroids(
            self.track_centroids, embeddings, torch.from_numpy(given), settings.centroid_keep
        )
        if epoch >= settings.relabel_from:
            labels = relabelled(embeddings, given, self.track_centroids.cpu(), self.video, settings)
            if len(set(labels) - {DROPPED}) < self.arm.captioned_batch.people:
                labels = given  # An encoder that leaves too few for a batch is not to be trusted yet.
        self._plan(epoch, rows[labels != DROPPED], labels[labels != DROPPED], rng)
        dropped = float(np.mean(labels == DROPPED))
        return {"dropped_share": dropped, "relabelled_share": float(np.mean(labels != given)) - dropped}

    def embedded(self, rows: np.ndarray) -> Tensor:
        """On the host and in half precision, because there may be millions."""
        embeddings = torch.empty(len(rows), self.model.image.dim, dtype=torch.half)
        blocks = in_batches(rows, PASS_BATCH * self.team.size)
        places = embeddings.split([len(block) for block in blocks])
        for batch, place in zip(self.load(blocks, "side_photos.plain"), places, strict=True):
            with evaluating(self.model.image), self.autocast():
                place.copy_(self.team.gathered(self.model.image(batch["clean"]).pooled, len(place)))
        return embeddings

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Both towers see the mix. A target under other batch-norm statistics could never be matched."""
        person, side_person = batch["person"], batch["side_person"]

        def parts(tower: ImageTower, view: str) -> tuple[Tensor, Tensor]:
            size, gathered = len(batch[view]), self.team.gathered
            with self.autocast():
                pooled = tower(torch.cat([batch[view], batch[f"side_{view}"]])).pooled
            return gathered(pooled[:size], len(person)), gathered(pooled[size:], len(side_person))

        online, side_online = parts(self.online, "pixels")
        with torch.no_grad():
            momentum, side_momentum = parts(self.model.image, "clean")
        self._latest = batch["rows"], momentum
        terms = self._identity_terms(online, momentum, person)
        return terms | self._single_terms(side_online, side_momentum, side_person)

    def _single_terms(self, online: Tensor, momentum: Tensor, person: Tensor) -> dict[str, Tensor]:
        """The identity losses again, less the camera one. Negatives come from this kind of data only."""
        arm = self.arm
        terms = {
            "instance": identity.instance(online, momentum, person, tau=arm.dynamix.instance_tau),
            "augmentation": identity.augmentation(
                online, momentum, person, tau=arm.temperatures.augmentation
            ),
            "centroid": identity.centroid(
                online,
                self.track_centroids[self.alive],
                torch.searchsorted(self.alive, person),
                tau=arm.dynamix.centroid_tau,
                smoothing=arm.centroid_smoothing,
            ),
        }
        return {f"single_{name}": term.mean() for name, term in terms.items() if getattr(arm.weights, name)}

    def weight(self, term: str) -> float:
        arm = self.arm
        share = (
            arm.dynamix.weight * arm.captioned_batch.size / arm.batch.size
            if term.startswith("single_")
            else 1
        )
        return share * super().weight(term.removeprefix("single_"))

    def _plan(self, epoch: int, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
        arm, shape, sampler = self.arm, self.arm.captioned_batch, self.batches.sampler
        usable = np.unique(labels)
        people = [sampler.people_for(chance(arm.seed, IDENTITY, epoch, step)) for step in range(arm.steps)]
        anchors = self.centroids.people[np.stack([np.resize(step, shape.people) for step in people])]
        partners = plan_partners(normalize(anchors, dim=-1), self.track_centroids, usable, arm.dynamix, rng)
        members = pd.Series(labels).groupby(labels).indices
        chosen = [
            np.resize(rng.permutation(rows[members[label]]), shape.per_person) for label in partners.flat
        ]
        plan = np.stack(
            [np.reshape(chosen, (arm.steps, -1)), partners.repeat(shape.per_person, axis=1)], axis=1
        )
        # Rounding may differ between machines, and all must load the same batches.
        self.set_extra_state(self.team.agreed({"plan": torch.tensor(plan), "alive": torch.tensor(usable)}))
