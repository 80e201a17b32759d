"""DynaMix (reconstructed): stage 1 with noisy single-camera tracks as its side signal, and no text.

The functions at the end are its three modules for such labels: see docs/method.md.
"""

from collections import deque

import numpy as np
import pandas as pd
import torch
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from unireid.data.loader import Batch, Shared
from unireid.data.sampling import PersonSampler, a_few_of_each
from unireid.losses import identity
from unireid.models.model import evaluating
from unireid.training.arms import DynaMix, Stage1
from unireid.training.batches import IDENTITY, SIDE, TRACKS, Images, Stage1Batches, rng_for
from unireid.training.stage1 import Stage1Objective
from unireid.utils.distributed import broadcast

DROPPED = -1  # the label of a picture that is left out


class MixedBatches(Shared):
    """Multi-camera batches, with the single-camera rows and labels that were planned for this epoch."""

    def __init__(self, multi_camera: Stage1Batches, side_images: Images) -> None:
        self.multi_camera, self.side_images, arm = multi_camera, side_images, multi_camera.arm
        self.images, self.sampler = multi_camera.images, multi_camera.sampler
        self.plan = np.zeros((arm.steps, 2, arm.captioned_batch.size), dtype=np.int64)  # rows, then labels

    def __len__(self) -> int:
        return len(self.multi_camera)

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm, (rows, labels) = self.multi_camera.arm, self.plan[key[1]]
        side = self.side_images.augmented(rows, arm.image_augmentation, rng_for(arm.seed, SIDE, *key))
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
        self.batches = MixedBatches(self.batches, Images(single_camera["path"], arm))
        self.register_buffer("track_centroids", torch.zeros(self.tracks.people, self.model.image.dim))
        self.register_buffer("alive", torch.arange(self.tracks.people), persistent=False)

    def get_extra_state(self) -> dict[str, Tensor]:
        return {"plan": torch.tensor(self.batches.plan), "alive": self.alive.cpu()}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.batches.plan[:], self.alive = state["plan"].numpy(), state["alive"].to(self.model.device)

    def start_epoch(self, epoch: int) -> dict[str, float]:
        super().start_epoch(epoch)
        settings, rng = self.arm.dynamix, rng_for(self.arm.seed, TRACKS, epoch)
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
        embeddings, done = torch.empty(len(rows), self.model.image.dim, dtype=torch.half), 0
        with evaluating(self.model.image):
            for _, block in self.momentum_pass(rows, lambda batches, part: batches.side_images.clean(part)):
                embeddings[done : done + len(block)] = block
                done += len(block)
        return embeddings

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Both towers see the mix. A target under other batch-norm statistics could never be matched."""
        person, track = batch["person"], batch["side_person"]
        online = self.embed(self.online, (batch["pixels"], person), (batch["side_pixels"], track))
        with torch.no_grad():
            momentum = self.embed(self.model.image, (batch["clean"], person), (batch["side_clean"], track))
        self.latest = batch["rows"], momentum[0]
        terms = self.identity_terms(online[0], momentum[0], person)
        return terms | self._single_terms(online[1], momentum[1], track)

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
        arm, is_single = self.arm, term.startswith("single_")
        share = arm.dynamix.weight * arm.captioned_batch.size / arm.batch.size if is_single else 1
        return share * super().weight(term.removeprefix("single_"))

    def _plan(self, epoch: int, rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
        arm, shape, sampler = self.arm, self.arm.captioned_batch, self.batches.sampler
        usable = np.unique(labels)
        people = [sampler.people_for(rng_for(arm.seed, IDENTITY, epoch, step)) for step in range(arm.steps)]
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
        self.set_extra_state(broadcast({"plan": torch.tensor(plan), "alive": torch.tensor(usable)}))


def moved_centroids(centroids: Tensor, embeddings: Tensor, labels: Tensor, keep: float) -> Tensor:
    """Efficient centroids: blend in the mean of the few pictures that this epoch embedded."""
    moved, shares = keep * centroids, (1 - keep) / labels.bincount()
    for rows, owners in zip(embeddings.split(2**14), labels.split(2**14), strict=True):
        parts = normalize(rows.float(), dim=1) * shares[owners, None]
        moved.index_add_(0, owners.to(moved.device), parts.to(moved))
    return normalize(moved, dim=1)


def relabelled(
    embeddings: Tensor, labels: np.ndarray, centroids: Tensor, video: np.ndarray, settings: DynaMix
) -> np.ndarray:
    """Drop, move and merge, always within one video. `video` has one entry per identity."""
    result = labels.copy()
    identities_in = pd.Series(video).groupby(video).indices
    for which, rows in pd.Series(labels).groupby(video[labels]).indices.items():
        identities = identities_in[which]
        local = centroids[identities]
        cosines = (normalize(embeddings[rows].float(), dim=1) @ local.T).numpy()
        best, nearest = cosines.max(axis=1), cosines.argmax(axis=1)
        place = np.where(best > settings.move_above, nearest, np.searchsorted(identities, labels[rows]))
        _, group = connected_components((local @ local.T > settings.merge_above).numpy())
        first_of_group = identities[np.unique(group, return_index=True)[1]]
        result[rows] = np.where(best < settings.drop_below, DROPPED, first_of_group[group[place]])
    return result


def medium_partners(similarity: np.ndarray) -> np.ndarray:
    """A distinct column for each row, near that row's median: neither trivial nor a likely twin."""
    # The mean of two middle values would tie them, and leave the choice to rounding.
    median = np.quantile(similarity, 0.5, axis=1, keepdims=True, method="lower")
    return linear_sum_assignment(np.abs(similarity - median))[1]


def plan_partners(
    anchors: Tensor, centroids: Tensor, usable: np.ndarray, settings: DynaMix, rng: np.random.Generator
) -> np.ndarray:
    """A `usable` identity for each of anchors [step, person, dim]. Those used lately rest, if they can."""
    people = anchors.shape[1]
    resting: deque[int] = deque(maxlen=min(settings.rest * people, (len(usable) - people) // 2))
    plan = []
    for step in anchors:
        drawn = rng.choice(
            usable, min(max(settings.candidates, people) + len(resting), len(usable)), replace=False
        )
        candidates = drawn[~np.isin(drawn, resting)]
        plan.append(candidates[medium_partners((step @ centroids[candidates].T).cpu().numpy())])
        resting.extend(plan[-1])
    return np.stack(plan)
