"""Each batch is a pure function of (seed, epoch, step), so workers and restarts cannot change a run.

With several processes, labels are those of the whole batch, and inputs this process's shard.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.random import Generator

from unireid.data.augment import ImageAugmentation, draw
from unireid.data.images import as_batch
from unireid.data.loader import Batch, Decoded, Shared, images_of
from unireid.data.sampling import PersonSampler
from unireid.data.table import MANY, caption_counts, where
from unireid.models.tokenizer import Tokenizer
from unireid.training.arms import Stage1, Stage2
from unireid.utils.distributed import Shard, world_size
from unireid.utils.errors import require

# Separate random streams: arms that differ in one still draw the same from the others.
IDENTITY, SIDE, SAMPLE, ORDER, PAIR_TEXT, PAIR_PIXELS, VIEWS, CONSENSUS, TRACKS, CENTROIDS = range(10)
MOST_DRAWS = 2**16  # Past so many views in all, different images share their augmentations.
PASS_BATCH = 128  # for each process, where images are only embedded


def rng_for(seed: int, *stream: int) -> Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


class Images(Shared):
    """A set's images, of which this process decodes its own shard."""

    def __init__(self, paths: pd.Series, arm: Stage1 | Stage2) -> None:
        self.decoded = images_of(paths, arm.image.size)
        self.shard = Shard()
        self.views = arm.views or 0
        self.draws = draw(min(len(paths) * self.views, MOST_DRAWS), rng_for(arm.seed, VIEWS))

    def __len__(self) -> int:
        return len(self.decoded)

    def clean(self, rows: np.ndarray) -> Batch:
        return {"rows": torch.tensor(rows), "clean": as_batch(self.decoded[self.shard(rows)])}

    def augmented(self, rows: np.ndarray, augmentation: ImageAugmentation, rng: Generator) -> Batch:
        """Each image clean, and in one of its views, or with no views augmented afresh."""
        if self.views:
            views = rows * self.views + rng.integers(self.views, size=len(rows))
            draws = self.draws[views % len(self.draws)]
        else:
            draws = draw(len(rows), rng)
        images = self.decoded[self.shard(rows)]
        return {"clean": as_batch(images), "pixels": augmentation(images, self.shard(draws))}


class Stage1Batches(Shared):
    """A multi-camera part, augmented and clean, and a captioned part with one caption per image."""

    side_sampler: PersonSampler | None = None
    captions: Decoded | None = None

    def __init__(self, arm: Stage1, table: pd.DataFrame, side: pd.DataFrame | None, tokenizer: Any) -> None:
        self.arm = arm
        self.sampler = PersonSampler(table, arm.batch)
        self.images = Images(table["path"], arm)
        if side is None:
            return
        side = with_captions(side)
        self.side_sampler = PersonSampler(side, arm.captioned_batch)
        self.side_images = Images(side["path"], arm)
        self.keeping_colour = arm.image_augmentation.but(grey=0)  # because captions name colours
        if tokenizer:
            self.captions = _tokenized(side["captions"].list.flatten(), tokenizer)
            self.vocabulary = tokenizer.vocabulary
            self.first_caption = np.cumsum(np.append(0, caption_counts(side)))

    def __len__(self) -> int:
        return self.arm.steps

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm = self.arm
        rng = rng_for(arm.seed, IDENTITY, *key)
        rows = self.sampler(rng)
        batch = self.images.augmented(rows, arm.image_augmentation, rng)
        batch["rows"] = torch.tensor(rows)
        batch["person"] = torch.tensor(self.sampler.person[rows])
        return batch | self.side_part(rng_for(arm.seed, SIDE, *key), key[1])

    def clean(self, rows: np.ndarray) -> Batch:
        return self.images.clean(rows)

    def side_part(self, rng: Generator, step: int) -> Batch:
        if not self.side_sampler:
            return {}
        arm = self.arm
        shard = self.images.shard
        rows = self.side_sampler(rng)
        batch = {
            "side_pixels": self.side_images.augmented(rows, self.keeping_colour, rng)["pixels"],
            "side_person": torch.tensor(self.side_sampler.person[rows]),
        }
        if self.captions:
            ids = self.captions[rng.integers(self.first_caption[rows], self.first_caption[rows + 1])]
            batch["captions"] = shard(arm.text_augmentation(ids, self.vocabulary, rng))
        if arm.weights.reconstruction and step % arm.reconstruction.every == 0:
            patches = math.prod(arm.image.grid)
            shown = max(int(patches * (1 - arm.reconstruction.hidden)), 1)
            batch["visible"] = torch.tensor(shard(rng.random((len(rows), patches)).argsort()[:, :shown]))
        return batch


class PairBatches(Shared):
    """A plain shuffle of (image, caption) pairs."""

    shuffle = -1  # the one that `order` holds

    def __init__(self, arm: Stage2, table: pd.DataFrame, tokenizer: Tokenizer) -> None:
        self.arm = arm
        table = with_captions(table)
        require(
            table["person"].nunique() > 1,
            f"Stage 2 needs captions of at least two people, and {arm.target} has fewer.",
        )
        captions = table["captions"].list.flatten()
        rows = np.arange(len(table)).repeat(caption_counts(table))
        if arm.pairs and arm.pairs < len(rows):
            kept = np.sort(rng_for(arm.seed, SAMPLE).choice(len(rows), arm.pairs, replace=False))
            captions = captions.iloc[kept]
            rows = rows[kept]
        self.person = pd.factorize(table["person"])[0][rows]
        self.image, used = pd.factorize(rows)
        self.images = Images(table["path"].iloc[used], arm)
        self.captions = _tokenized(captions, tokenizer)
        self.vocabulary = tokenizer.vocabulary

    def __len__(self) -> int:
        return steps_per_epoch(self.arm, len(self.person))

    def pairs_at(self, shuffle: int, step: int) -> np.ndarray:
        if shuffle != self.shuffle:
            self.order = np.arange(len(self.person), dtype="int32")  # small, since each worker makes its own
            rng_for(self.arm.seed, ORDER, shuffle).shuffle(self.order)
            self.shuffle = shuffle
        return self.order[step * self.arm.batch :][: self.arm.batch].astype("int64")

    def second_positives(self, epoch: int) -> dict:
        """How often a person is twice in a batch. Only then does it matter that a loss knows identities."""
        people = (self.person[self.pairs_at(epoch, step)] for step in range(len(self)))
        repeated = [pd.Index(batch).duplicated(keep=False) for batch in people]
        return {
            "batches_with_second_positive": float(np.mean(list(map(any, repeated)))),
            "pairs_with_second_positive": float(np.concatenate(repeated).mean()),
        }

    def __getitem__(self, key: tuple[int, int]) -> Batch:
        arm = self.arm
        pairs = self.pairs_at(*key)
        ids = arm.text_augmentation(self.captions[pairs], self.vocabulary, rng_for(arm.seed, PAIR_TEXT, *key))
        rng = rng_for(arm.seed, PAIR_PIXELS, *key)
        return {
            "pairs": torch.tensor(pairs),
            "person": torch.tensor(self.person[pairs]),
            "captions": self.images.shard(ids),
            "pixels": self.images.augmented(self.image[pairs], arm.image_augmentation, rng)["pixels"],
        }


def steps_per_epoch(arm: Stage2, pairs: int) -> int:
    """The last partial batch is kept, unless it is a lone pair, which batch norm cannot take."""
    return math.ceil((min(pairs, arm.pairs or pairs) - 1) / arm.batch)


def with_captions(table: pd.DataFrame) -> pd.DataFrame:
    return where(table, caption_counts(table) > 0)


def in_batches(rows: np.ndarray) -> list:
    """For a pass that only embeds. They are of nearly equal sizes, so that none is a lone image."""
    return np.array_split(rows, math.ceil(len(rows) / (PASS_BATCH * world_size())))


def _tokenized(texts: pd.Series, tokenizer: Tokenizer) -> Decoded:
    return Decoded(texts, tokenizer.ids, keep=len(texts) <= MANY)
