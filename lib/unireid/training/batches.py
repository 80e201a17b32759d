"""Each batch is a pure function of (seed, epoch, step), so workers and restarts cannot change a run.

With several processes, labels and captions are those of the whole batch, and pictures this process's part.
"""

import math

import numpy as np
import pandas as pd
import torch

from unireid.data.augment import ImageAugmentation, Vocabulary, draw
from unireid.data.index import MANY, where
from unireid.data.pictures import as_batch, pictures_of
from unireid.data.sampling import PersonSampler
from unireid.data.shared import Decoded, Shared
from unireid.errors import UserError
from unireid.models.tokenizer import Tokenizer
from unireid.training.arms import Stage1, Stage2
from unireid.training.loader import Batch
from unireid.training.store import FeatureStore
from unireid.training.team import current_team

# Separate streams of chance: arms that differ in one still draw the same from the others.
IDENTITY, SIDE, SAMPLE, ORDER, PAIR_TEXT, PAIR_PIXELS, VIEWS, DIVISION, TRACKS, CENTROIDS = range(10)
MOST_DRAWS = 2**16  # Past so many views in all, different pictures share their augmentations.


def chance(seed: int, stream: int, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


class Photos:
    """A set's pictures, of which this process decodes its own part."""

    def __init__(self, paths: pd.Series, size: tuple[int, int]) -> None:
        self.pictures, self.team = pictures_of(paths, size), current_team()

    def __len__(self) -> int:
        return len(self.pictures)

    def plain(self, rows: np.ndarray) -> Batch:
        return {"rows": torch.from_numpy(rows), "clean": as_batch(self.pictures[self.team.mine(rows)])}

    def changed(self, rows: np.ndarray, augmentation: ImageAugmentation, draws: np.ndarray) -> Batch:
        pictures = self.pictures[self.team.mine(rows)]
        return {"clean": as_batch(pictures), "pixels": augmentation(pictures, self.team.mine(draws))}


class Stage1Batches(Shared):
    """A multi-camera part, augmented and clean, and a captioned part with one caption per picture."""

    def __init__(
        self,
        arm: Stage1,
        multi_camera: pd.DataFrame,
        captioned: pd.DataFrame | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.arm = arm
        self.sampler = PersonSampler(multi_camera, arm.batch)
        self.photos = Photos(multi_camera["path"], arm.image.size)
        self.captioned_sampler, self.captions = None, None
        self.keeping_colour = arm.image_augmentation.but(grey=0)  # because captions name colours
        if captioned is not None:
            captioned = with_captions(captioned)
            self.captioned_sampler = PersonSampler(captioned, arm.captioned_batch)
            self.captioned_photos = Photos(captioned["path"], arm.image.size)
        if captioned is not None and tokenizer:
            self.captions, self.vocabulary = _captions(captioned["captions"].list.flatten(), tokenizer)
            self.first_caption = np.concatenate([[0], np.cumsum(_caption_counts(captioned))])

    def __len__(self) -> int:
        return self.arm.steps

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm, rng = self.arm, chance(self.arm.seed, IDENTITY, *key)
        rows = self.sampler(rng)
        batch = self.photos.changed(rows, arm.image_augmentation, draw(len(rows), rng))
        batch |= {"rows": torch.from_numpy(rows), "person": torch.from_numpy(self.sampler.person[rows])}
        if self.captioned_sampler:
            rng = chance(arm.seed, SIDE, *key)
            rows = self.captioned_sampler(rng)
            photos, draws = self.captioned_photos, draw(len(rows), rng)
            batch["side_pixels"] = photos.changed(rows, self.keeping_colour, draws)["pixels"]
            batch["side_person"] = torch.from_numpy(self.captioned_sampler.person[rows])
            if self.captions:
                ids = self.captions[rng.integers(self.first_caption[rows], self.first_caption[rows + 1])]
                batch["captions"] = arm.text_augmentation(ids, self.vocabulary, rng)
            if arm.weights.reconstruction and key[1] % arm.reconstruction.every == 0:
                patches = math.prod(arm.image.grid)
                shown = max(int(patches * (1 - arm.reconstruction.hidden)), 1)
                visible = rng.random((len(rows), patches)).argsort(axis=1)[:, :shown]
                batch["visible"] = torch.from_numpy(photos.team.mine(visible))
        return batch


class PairBatches(Shared):
    """A plain shuffle of (picture, caption) pairs. Once there is a store, features replace the pixels."""

    def __init__(self, arm: Stage2, table: pd.DataFrame, tokenizer: Tokenizer) -> None:
        self.arm, table = arm, with_captions(table)
        self.store: FeatureStore | None = None
        if table["person"].nunique() < 2:
            raise UserError(f"Stage 2 needs captions of at least two people, and {arm.target} has fewer.")
        captions, rows = (
            table["captions"].list.flatten(),
            np.arange(len(table)).repeat(_caption_counts(table)),
        )
        if arm.pairs and arm.pairs < len(rows):
            kept = np.sort(chance(arm.seed, SAMPLE).choice(len(rows), arm.pairs, replace=False))
            captions, rows = captions.iloc[kept], rows[kept]
        self.person = pd.factorize(table["person"])[0][rows]
        self.picture, used = pd.factorize(rows)
        self.photos = Photos(table["path"].iloc[used], arm.image.size)
        self.captions, self.vocabulary = _captions(captions, tokenizer)
        self.draws = draw(min(len(used) * (arm.views or 0), MOST_DRAWS), chance(arm.seed, VIEWS))
        self._shuffled: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return steps_per_epoch(self.arm, len(self.person))

    def pairs_at(self, shuffle: int, step: int) -> np.ndarray:
        if self._shuffled is None or self._shuffled[0] != shuffle:
            order = np.arange(len(self.person), dtype=np.int32)  # small, since each worker makes its own
            chance(self.arm.seed, ORDER, shuffle).shuffle(order)
            self._shuffled = shuffle, order
        return self._shuffled[1][step * self.arm.batch : (step + 1) * self.arm.batch].astype(np.int64)

    def second_positives(self, epoch: int) -> dict[str, float]:
        """How often a person is twice in a batch. Only then does it matter that a loss knows identities."""
        people = (self.person[self.pairs_at(epoch, step)] for step in range(len(self)))
        repeated = [pd.Index(batch).duplicated(keep=False) for batch in people]
        return {
            "batches_with_second_positive": float(np.mean([batch.any() for batch in repeated])),
            "pairs_with_second_positive": float(np.concatenate(repeated).mean()),
        }

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm, pairs = self.arm, self.pairs_at(*key)
        batch = {
            "pairs": torch.from_numpy(pairs),
            "person": torch.from_numpy(self.person[pairs]),
            "captions": arm.text_augmentation(
                self.captions[pairs], self.vocabulary, chance(arm.seed, PAIR_TEXT, *key)
            ),
        }
        rows, rng, mine = self.picture[pairs], chance(arm.seed, PAIR_PIXELS, *key), self.photos.team.mine
        if not arm.views:
            fresh = self.photos.changed(rows, arm.image_augmentation, draw(len(rows), rng))
            return batch | {"pixels": fresh["pixels"]}
        views = rng.integers(arm.views, size=len(rows))
        if self.store:
            return batch | {"seen": self.store[mine(rows), mine(views)]}
        return batch | {"pixels": self._viewed(rows, views)}

    def views(self, rows: np.ndarray) -> Batch:
        """What the store is filled from."""
        return {str(view): self._viewed(rows, view) for view in range(self.arm.views or 0)}

    def _viewed(self, rows: np.ndarray, views: np.ndarray | int) -> torch.Tensor:
        draws = self.draws[(rows * (self.arm.views or 0) + views) % len(self.draws)]
        return self.photos.changed(rows, self.arm.image_augmentation, draws)["pixels"]


def steps_per_epoch(arm: Stage2, pairs: int) -> int:
    """The last partial batch is kept, unless it is a lone pair, which batch norm cannot take."""
    return math.ceil((min(pairs, arm.pairs or pairs) - 1) / arm.batch)


def with_captions(table: pd.DataFrame) -> pd.DataFrame:
    return where(table, table["captions"].list.len() > 0)


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Of nearly equal sizes, so that none is a lone picture."""
    return np.array_split(rows, math.ceil(len(rows) / size))


def _caption_counts(table: pd.DataFrame) -> np.ndarray:
    return table["captions"].list.len().to_numpy(np.int64)


def _captions(texts: pd.Series, tokenizer: Tokenizer) -> tuple[Decoded, Vocabulary]:
    return Decoded(texts, tokenizer.ids, keep=len(texts) <= MANY), tokenizer.vocabulary
