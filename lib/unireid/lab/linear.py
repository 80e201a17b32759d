"""A world of vectors, in which both encoders are one matrix. It is quick enough to map when freezing pays.

Each seed is a world of its own. Many train at once: the first axis of every tensor is the seed, repeated for
each gap and arm in stage 2.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import cos, pi, sin
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor, vmap
from torch.nn.functional import normalize, one_hot

from unireid.losses import instance, tal

SIZE, DIM = 48, 24  # numbers in a picture, and in an embedding
TRAITS, VALUES = (
    7,
    torch.tensor([0.55, 0.25, 0.13, 0.07]),
)  # what captions can name, and how common each value is
CUES, THINGS, CAMERA = 8, 3, 8  # cues that no word names, things that come and go, a camera's numbers
WORDS = TRAITS * len(VALUES) + THINGS
PRESENT, MENTIONED, NOISE = 0.4, 0.7, 0.6
PEOPLE, TESTED, EACH, BATCH = 400, 60, 4, 32  # EACH is pictures of a person
GRID = ["unnamed", "passing", "gap"]
STAGE1_STEPS, STAGE2_STEPS, RATE, MOMENTS = 200, 100, 0.02, 5


@dataclass(frozen=True)
class Sample:
    pictures: Tensor  # [seed, person, picture, SIZE]
    captions: Tensor  # [seed, person, picture, WORDS], a bag of words


def sweep(
    unnamed: Sequence[float], passing: Sequence[float], gap: Sequence[float], seeds: int
) -> pd.DataFrame:
    """For each cell of the grid, each arm's curves through stage 2: a row for each seed and moment.

    `unnamed` is the share of identity that captions cannot name, `passing` the strength of the things that
    come and go, and `gap` how far the target's cameras are turned from stage 1's. Besides each task's mAP,
    a row has `home`, stage 1's I2I mAP on its own cameras, and `cosine`, that of the two losses' gradients.
    """
    tables = []
    with torch.random.fork_rng(devices=[]):
        for share, strength in product(unnamed, passing):
            torch.manual_seed(0)
            world = World(share, strength, seeds)
            encoder = stage1(world.draw(PEOPLE, 0))
            home = scores(world.draw(TESTED, 0), encoder)["i2i"]
            arms = pd.DataFrame(product(gap, (True, False), range(seeds)), columns=["gap", "frozen", "seed"])
            arms = arms.assign(unnamed=share, passing=strength, home=home.numpy()[arms["seed"]])
            train, test = (world.draw(people, *np.repeat(gap, 2)) for people in (PEOPLE, TESTED))
            start, frozen = encoder.repeat(2 * len(gap), 1, 1), torch.tensor(arms["frozen"].tolist())
            tables += [arms.assign(**row) for row in stage2(train, test, start, frozen, seeds)]
    return pd.concat(tables, ignore_index=True)


class World:
    """A picture is a sum of random directions: one for each trait, cue and thing, and some for its camera."""

    def __init__(self, unnamed: float, passing: float, seeds: int) -> None:
        def directions(count: int) -> Tensor:
            return torch.randn(seeds, count, SIZE)

        spread = TRAITS * (1 - VALUES.square().sum())  # so that identity has a variance of 1 in all
        self.named = directions(WORDS - THINGS) * ((1 - unnamed) / spread) ** 0.5
        self.cues, self.things = directions(CUES) * (unnamed / CUES) ** 0.5, directions(THINGS) * passing
        self.home, self.away = (directions(CAMERA) / CAMERA**0.5 for _ in range(2))
        self.seeds, self.has_things = seeds, passing > 0

    def draw(self, people: int, *gaps: float) -> Sample:
        """The same people and noise for each gap in turn."""
        shape = (self.seeds, people, EACH)
        traits = one_hot(torch.multinomial(VALUES, self.seeds * people * TRAITS, True), len(VALUES))
        traits = traits.view(self.seeds, people, 1, -1).expand(*shape, -1).float()
        cues = torch.randn(self.seeds, people, 1, CUES).expand(*shape, -1)
        things = (torch.rand(*shape, THINGS) < PRESENT).float() * self.has_things
        person = (traits - VALUES.repeat(TRAITS)) @ self.named[:, None] + cues @ self.cues[:, None]
        rest = person + (things - PRESENT) @ self.things[:, None] + NOISE * torch.randn_like(person)
        cameras = [cos(gap * pi / 2) * self.home + sin(gap * pi / 2) * self.away for gap in gaps]
        amounts, mentioned = torch.randn(*shape, CAMERA), torch.rand(*shape, WORDS) < MENTIONED
        captions = (torch.cat([traits, things], -1) * mentioned).repeat(len(gaps), 1, 1, 1)
        return Sample(torch.cat([rest + amounts @ camera[:, None] for camera in cameras]), captions)


def stage1(train: Sample) -> Tensor:
    encoder = (torch.randn(len(train.pictures), SIZE, DIM) / SIZE**0.5).requires_grad_()
    for _ in _steps([encoder], lambda: identity_loss(train, encoder), STAGE1_STEPS):
        pass
    return encoder.detach()


def stage2(
    train: Sample, test: Sample, start: Tensor, frozen: Tensor, seeds: int
) -> Iterator[dict[str, Any]]:
    """`frozen` says which of the encoders get no gradient. Every arm has the same batches and text start."""
    encoder = start.clone().requires_grad_()
    encoder.register_hook(lambda gradient: gradient * ~frozen[:, None, None])
    reader = (torch.randn(seeds, WORDS, DIM) / WORDS**0.5).repeat(len(start) // seeds, 1, 1).requires_grad_()
    for step in _steps([reader, encoder], lambda: caption_loss(train, encoder, reader), STAGE2_STEPS):
        if step % (STAGE2_STEPS // MOMENTS) == 0:
            found = scores(test, encoder, reader) | {"cosine": gradient_cosine(train, encoder, reader)}
            yield {"step": step} | {name: values.numpy() for name, values in found.items()}


def identity_loss(train: Sample, encoder: Tensor) -> Tensor:
    people = torch.randperm(PEOPLE)[: BATCH // EACH]
    features, person = train.pictures[:, people].flatten(1, 2) @ encoder, people.repeat_interleave(EACH)
    return vmap(instance, (0, 0, None))(features, features.detach(), person).mean(dim=1).sum()


def caption_loss(train: Sample, encoder: Tensor, reader: Tensor) -> Tensor:
    person, picture = torch.randint(PEOPLE, (BATCH,)), torch.randint(EACH, (BATCH,))
    image, text = train.pictures[:, person, picture] @ encoder, train.captions[:, person, picture] @ reader
    return vmap(tal, (0, 0, None))(image, text, person, tau=0.05, margin=0.2).mean(dim=1).sum()


def gradient_cosine(train: Sample, encoder: Tensor, reader: Tensor) -> Tensor:
    """The obvious test for a conflict, on one batch of each task."""
    with torch.random.fork_rng(devices=[]):
        weights = encoder.detach().requires_grad_()
        losses = identity_loss(train, weights), caption_loss(train, weights, reader.detach())
    first, second = (torch.autograd.grad(loss, weights)[0].flatten(1) for loss in losses)
    return torch.cosine_similarity(first, second)


@torch.no_grad()
def scores(test: Sample, encoder: Tensor, reader: Tensor | None = None) -> dict[str, Tensor]:
    """Each person's first picture, or its caption, looks for their other pictures."""
    features = test.pictures @ encoder[:, None]
    queries = {"i2i": features[:, :, 0]} | (
        {} if reader is None else {"t2i": test.captions[:, :, 0] @ reader}
    )
    return {task: mean_ap(rows, features[:, :, 1:]) for task, rows in queries.items()}


def mean_ap(queries: Tensor, gallery: Tensor) -> Tensor:
    """`metrics.evaluate` for all seeds at once, where query i matches gallery[:, i]."""
    cosines = torch.einsum("sqd,spkd->sqpk", queries, normalize(gallery, dim=-1))
    matches = cosines.diagonal(dim1=1, dim2=2).transpose(1, 2).sort(descending=True).values
    ranks = (cosines.flatten(2)[:, :, None] >= matches[..., None]).sum(dim=-1)
    return 100 * (torch.arange(1, gallery.shape[2] + 1) / ranks).mean(dim=(1, 2))


def _steps(weights: list[Tensor], loss: Callable[[], Tensor], steps: int) -> Iterator[int]:
    """Adam, with a rate that falls to 0. It yields how many steps are done, from 0 on."""
    optimiser = torch.optim.Adam(weights, RATE, fused=True)
    yield 0
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / steps)
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        yield step + 1


def cells(curves: pd.DataFrame) -> pd.DataFrame:
    """What `sweep` found in each cell: the mAP that freezing gains in each task, with its 95% margin.

    `transfer` is stage 1's I2I mAP at the target over that at home, which is known before stage 2.
    """
    ends = curves[curves["step"] == STAGE2_STEPS].set_index(["frozen", *GRID, "seed"])
    frozen, unfrozen = ends.loc[True], ends.loc[False]
    gains = (frozen - unfrozen)[["i2i", "t2i"]].groupby(GRID)
    return gains.mean().assign(
        margin=gains["i2i"].sem() * stdtrit(gains.size() - 1, 0.975),
        transfer=(frozen["i2i"] / frozen["home"]).groupby(GRID).mean(),
        cosine=curves[~curves["frozen"]].groupby(GRID)["cosine"].mean(),
    )


def rule(found: pd.DataFrame) -> tuple[float, float]:
    """The `transfer` above which freezing helped in every cell, and the share of the others where it hurt."""
    hurt = found["i2i"] < 0
    if not hurt.any():
        return 0.0, 0.0
    level = found.loc[hurt, "transfer"].max()
    return float(level), float(hurt[found["transfer"] <= level].mean())
