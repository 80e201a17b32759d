"""The conflict on a circle. Pictures and words are angles, and the study's own losses move them."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from unireid.losses import instance
from unireid.training.recipes import Matching
from unireid.utils.errors import UserError

PEOPLE, EACH = 3, 3
PERSON = torch.arange(PEOPLE).repeat_interleave(EACH)
UMBRELLA = torch.arange(PEOPLE * EACH) % EACH == 0  # in one picture of each person
STEPS, RATE = 150, 0.15

# A circle has little room, so these temperatures are milder than those of real training.
TAU = 0.3
LOSSES = {
    "IAM": Matching(name="iam", scale=1 / TAU),
    "TAL": Matching(name="tal", tau=TAU, margin=1.0),
    "pair-only": Matching(name="tal", tau=TAU, margin=1.0, pair_only=True),
}


def on_circle(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


@dataclass
class Toy:
    loss: Literal["IAM", "TAL", "pair-only"] = "IAM"
    identity_weight: float = 1.0
    caption_weight: float = 1.0
    detail: float = 0.8  # how much of an umbrella picture's caption is about the umbrella, from 0 to 1
    frozen: bool = False  # only the words learn
    steps: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise UserError(f"There is no loss {self.loss!r}. Choose from: {', '.join(LOSSES)}.")
        if not (0 <= self.detail <= 1 and self.identity_weight >= 0 and self.caption_weight >= 0):
            raise UserError("`detail` lies between 0 and 1, and no weight is negative.")
        self.reset()

    def reset(self) -> None:
        """As after a short stage 1: each person's pictures are near each other, and near their word."""
        homes = math.pi / 2 + 2 * math.pi * torch.arange(PEOPLE) / PEOPLE
        self.pictures = homes[PERSON] + torch.tensor([0.35, -0.4, 0.05]).repeat(PEOPLE)
        self.words = torch.cat([homes, torch.tensor([-math.pi / 2])])  # one per person, then "umbrella"
        self.steps = 0

    def captions(self, words: Tensor | None = None) -> Tensor:
        """A caption names its person, and the umbrella if there is one. It is the blend of those words."""
        vectors, share = on_circle(self.words if words is None else words), self.detail * UMBRELLA[:, None]
        return torch.nn.functional.normalize((1 - share) * vectors[PERSON] + share * vectors[-1], dim=1)

    def losses(self, pictures: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Identity, then caption, unweighted. As in stage 1, pictures are compared with fixed copies."""
        seen = on_circle(pictures)
        identity = instance(seen, seen.detach(), PERSON, tau=TAU).mean()
        return identity, LOSSES[self.loss](seen, self.captions(words), PERSON).mean()

    def pulls(self) -> tuple[Tensor, Tensor, Tensor]:
        """Downhill, as weighted: of identity on pictures, and of captions on pictures and on words."""
        pictures, words = (angles.clone().requires_grad_() for angles in (self.pictures, self.words))
        identity, caption = self.losses(pictures, words)
        (by_identity,) = torch.autograd.grad(-self.identity_weight * identity, pictures, retain_graph=True)
        by_caption, on_words = torch.autograd.grad(-self.caption_weight * caption, [pictures, words])
        return by_identity, by_caption, on_words

    def train(self, steps: int = STEPS) -> "Toy":
        # Only the weights' ratio counts, as under Adam, so that large weights do not overshoot.
        rate = 2 * RATE / max(self.identity_weight + self.caption_weight, 1e-6)
        for _ in range(steps):
            by_identity, by_caption, on_words = self.pulls()
            self.pictures = self.pictures + (not self.frozen) * rate * (by_identity + by_caption)
            self.words = self.words + rate * on_words
        self.steps += steps
        return self

    def readings(self) -> dict[str, float]:
        by_identity, by_caption, _ = self.pulls()
        identity, caption = self.losses(self.pictures, self.words)
        return {
            "cosine of the pulls": float(torch.cosine_similarity(by_identity, by_caption, dim=0, eps=1e-12)),
            "identity loss": float(identity),
            "caption loss": float(caption),
        }
