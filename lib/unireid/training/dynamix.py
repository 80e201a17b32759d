"""DynaMix (reconstructed): stage 1 with noisy single-camera tracks as its side signal, and no text.

The functions at the end are its three modules for such labels: see docs/method.md.
"""

from collections import deque
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from torch import Tensor, nn
from torch.nn.functional import normalize

from unireid import losses
from unireid.data.loader import Batch
from unireid.data.sampling import PersonSampler, a_few_of_each
from unireid.models.model import evaluating
from unireid.training.arms import Stage1
from unireid.training.batches import IDENTITY, TRACKS, Images, Stage1Batches, rng_for
from unireid.training.objective import Terms
from unireid.training.recipes import DynaMix
from unireid.training.stage1 import Stage1Objective
from unireid.utils.distributed import broadcast

DROPPED = -1  # the label of an image that is left out


class MixedBatches(Stage1Batches):
    """Its side part is the single-camera rows and labels that were planned for this epoch.

    They come clean too, so both towers see the mix. A target under other batch-norm statistics could never be
    matched.
    """

    plan: np.ndarray  # [step, rows or labels, image]

    def side_clean(self, rows: np.ndarray) -> Batch:
        return self.side_images.clean(rows)

    def side_part(self, rng: Generator, step: int) -> Batch:
        rows, labels = self.plan[step]
        side = self.side_images.augmented(rows, self.arm.image_augmentation, rng)
        return {
            "side_clean": side["clean"],
            "side_pixels": side["pixels"],
            "side_person": torch.tensor(labels),
        }


class DynaMixObjective(Stage1Objective):
    batches_kind = MixedBatches

    def __init__(self, arm: Stage1, table: pd.DataFrame, side: pd.DataFrame) -> None:
        super().__init__(arm, table, None)
        self.batches.side_images = Images(side["path"], arm)
        self.batches.plan = np.zeros((arm.steps, 2, arm.captioned_batch.size), "int64")
        self.tracks = tracks = PersonSampler(side, arm.captioned_batch)
        # Where the video is unknown, an identity stands alone: its images may be dropped, but not moved.
        firsts = side[["video", "person"]].iloc[tracks.by_person[tracks.starts[:-1]]]
        self.video = pd.factorize(firsts["video"].fillna(firsts["person"]))[0]
        self.track_centroids: Tensor = nn.Buffer(torch.zeros(tracks.people, self.online.dim))
        # The identities that still have images after this epoch's relabelling.
        self.alive: Tensor = nn.Buffer(torch.arange(tracks.people), persistent=False)

    def get_extra_state(self) -> dict:
        return {"plan": torch.tensor(self.batches.plan), "alive": self.alive.cpu()}

    def set_extra_state(self, state: dict) -> None:
        self.batches.plan[:] = state["plan"].numpy()
        self.alive = state["alive"].to(self.model.device)

    def start_epoch(self, epoch: int) -> dict:
        super().start_epoch(epoch)
        settings = self.arm.dynamix
        rng = rng_for(self.arm.seed, TRACKS, epoch)
        rows = np.sort(a_few_of_each(self.tracks.person, settings.pictures, rng))
        given = labels = self.tracks.person[rows]
        embeddings = self.embedded(rows)
        centroids = moved_centroids(
            self.track_centroids, embeddings, torch.tensor(given), settings.centroid_keep
        )
        self.track_centroids = centroids
        if epoch >= settings.relabel_from:
            labels = relabelled(embeddings, given, centroids.cpu(), self.video, settings)
            if len(set(labels) - {DROPPED}) < self.arm.captioned_batch.people:
                labels = given  # An encoder that leaves too few for a batch is not to be trusted yet.
        is_kept = labels != DROPPED
        self._plan(epoch, rows[is_kept], labels[is_kept], rng)
        dropped = float(np.mean(~is_kept))
        return {"dropped_share": dropped, "relabelled_share": float(np.mean(labels != given)) - dropped}

    def embedded(self, rows: np.ndarray) -> Tensor:
        """On the host and in half precision, because there may be millions."""
        embeddings = torch.empty(len(rows), self.online.dim, dtype=torch.half)
        done = 0
        with evaluating(self.model.image):
            for _, block in self.momentum_pass(rows, MixedBatches.side_clean):
                embeddings[done : done + len(block)] = block
                done += len(block)
        return embeddings

    def side_terms(self, batch: Batch, online: Tensor, momentum: Any = None) -> Terms:
        """The identity losses again, less the camera one. Negatives come from this kind of data only."""
        person = batch["side_person"]
        arm = self.arm
        terms = {
            "instance": losses.instance(online, momentum, person, tau=arm.dynamix.instance_tau),
            "augmentation": losses.augmentation(online, momentum, person, tau=arm.temperatures.augmentation),
            "centroid": losses.centroid(
                online,
                self.track_centroids[self.alive],
                torch.searchsorted(self.alive, person),
                tau=arm.dynamix.centroid_tau,
                smoothing=arm.centroid_smoothing,
            ),
        }
        return {f"single_{name}": terms[name].mean() for name in terms if getattr(arm.weights, name)}

    def weight(self, term: str) -> float:
        arm = self.arm
        usual = super().weight(term.removeprefix("single_"))
        if term.startswith("single_"):
            return arm.dynamix.weight * arm.captioned_batch.size / arm.batch.size * usual
        return usual

    def _plan(self, epoch: int, rows: np.ndarray, labels: np.ndarray, rng: Generator) -> None:
        arm = self.arm
        shape = arm.captioned_batch
        usable = np.unique(labels)
        people = [
            np.resize(self.batches.sampler.people_for(rng_for(arm.seed, IDENTITY, epoch, step)), shape.people)
            for step in range(arm.steps)
        ]
        anchors = normalize(self.centroids.people[np.stack(people)], dim=-1)
        partners = plan_partners(anchors, self.track_centroids, usable, arm.dynamix, rng)
        members = _members(labels)
        chosen = [
            np.resize(rng.permutation(rows[members[label]]), shape.per_person) for label in partners.flat
        ]
        plan = np.stack([np.reshape(chosen, (arm.steps, -1)), partners.repeat(shape.per_person, 1)], 1)
        # Rounding may differ between machines, and all must load the same batches.
        self.set_extra_state(broadcast({"plan": torch.tensor(plan), "alive": torch.tensor(usable)}))


def moved_centroids(centroids: Tensor, embeddings: Tensor, labels: Tensor, keep: float) -> Tensor:
    """Efficient centroids: blend in the mean of the few images that this epoch embedded."""
    moved = keep * centroids
    shares = (1 - keep) / labels.bincount()
    for rows, owners in zip(embeddings.split(2**14), labels.split(2**14), strict=True):
        parts = normalize(rows.float()) * shares[owners, None]
        moved.index_add_(0, owners.to(moved.device), parts.to(moved))
    return normalize(moved)


def relabelled(
    embeddings: Tensor, labels: np.ndarray, centroids: Tensor, video: np.ndarray, settings: DynaMix
) -> np.ndarray:
    """Drop, move and merge, always within one video. `video` has one entry per identity."""
    result = labels.copy()
    identities_in = _members(video)
    for which, rows in _members(video[labels]).items():
        identities = identities_in[which]
        local = centroids[identities]
        best, nearest = (normalize(embeddings[rows].float()) @ local.T).max(dim=1)
        place = np.where(best > settings.move_above, nearest, identities.searchsorted(labels[rows]))
        _, group = connected_components((local @ local.T > settings.merge_above).numpy())
        first_of_group = identities[np.unique(group, return_index=True)[1]]
        result[rows] = np.where(best < settings.drop_below, DROPPED, first_of_group[group[place]])
    return result


def medium_partners(similarity: np.ndarray) -> np.ndarray:
    """A distinct column for each row, near that row's median: neither trivial nor a likely twin."""
    # The mean of two middle values would tie them, and leave the choice to rounding.
    median = np.quantile(similarity, 0.5, axis=1, keepdims=True, method="lower")
    return linear_sum_assignment(abs(similarity - median))[1]


def plan_partners(
    anchors: Tensor, centroids: Tensor, usable: np.ndarray, settings: DynaMix, rng: Generator
) -> np.ndarray:
    """A `usable` identity for each of anchors [step, person, dim]. Those used lately rest, if they can."""
    people = anchors.shape[1]
    resting = deque[int](maxlen=min(settings.rest * people, (len(usable) - people) // 2))
    plan = []
    for step in anchors:
        count = min(max(settings.candidates, people) + len(resting), len(usable))
        drawn = rng.choice(usable, count, replace=False)
        candidates = drawn[~np.isin(drawn, resting)]
        similarity = step @ centroids[candidates].T
        plan.append(candidates[medium_partners(similarity.numpy(force=True))])
        resting.extend(plan[-1])
    return np.stack(plan)


def _members(labels: np.ndarray) -> dict:
    """By label, its rows."""
    return pd.Series(labels).groupby(labels).indices
