"""How each stage trains: the settings that a profile gives, with their full-scale defaults.

Stage 2's defaults are RDE's published ones. Stage 1's are reconstructed.
"""

import math
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from unireid import losses
from unireid.data.augment import ImageAugmentation, TextAugmentation
from unireid.data.sampling import BatchShape
from unireid.models.specs import HeadSpec, TextSpec
from unireid.utils.errors import require
from unireid.utils.precision import Precision
from unireid.utils.settings import Settings, Share

BelowOne = Annotated[float, Field(ge=0, lt=1)]
TwoOrMore = Annotated[int, Field(ge=2)]


class Optimiser(Settings):
    name: Literal["adam", "adamw"] = "adamw"
    image_rate: PositiveFloat = 1e-5  # the image trunk, or its branch
    # On the image rate, once more for each block further from the output. It keeps what early blocks know.
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    text_rate: PositiveFloat = 1e-5  # the text trunk
    new_rate: PositiveFloat = 1e-4  # heads, new necks, projections and the decoder
    decay: NonNegativeFloat = 0.02  # never on biases
    eps: PositiveFloat = 1e-8
    bias_factor: PositiveFloat = 1.0  # on the rate of the trunks' biases
    warmup: BelowOne = 0.1  # as a share of the run
    stepwise: bool = False  # change the rates between epochs only

    def build(self, groups: list[dict]) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, eps=self.eps, decoupled_weight_decay=self.name == "adamw", fused=True)

    def lr_factor(self, epoch: float, epochs: int) -> float:
        """A linear rise from 0.1, then half a cosine wave down to 0."""
        done = (int(epoch) if self.stepwise else epoch) / epochs
        if done < self.warmup:
            return 0.1 + 0.9 * done / self.warmup
        return (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2


class Matching(Settings):
    """An image-text loss with its settings. Calling it gives one loss per pair."""

    name: Literal["tal", "trl", "sdm", "info_nce", "iam"] = "tal"
    tau: PositiveFloat = 0.015  # tal, trl
    margin: NonNegativeFloat = 0.1  # tal, trl
    scale: PositiveFloat = 50.0  # sdm, info_nce, iam
    alpha: Share | None = 0.6  # iam
    reverse: bool = False  # iam
    pair_only: bool = False  # count other images of the same person as negatives

    @property
    def is_triplet(self) -> bool:
        return self.name in ("tal", "trl")

    def __call__(self, image: Tensor, text: Tensor, identity: Tensor) -> Tensor:
        if self.pair_only:
            identity = torch.arange(len(image), device=image.device)
        options = {"scale"}
        if self.is_triplet:
            options = {"tau", "margin"}
        if self.name == "iam":
            options |= {"alpha", "reverse"}
        return getattr(losses, self.name)(image, text, identity, **self.model_dump(include=options))

    def __str__(self) -> str:
        return self.name.upper() + (" pair-only" if self.pair_only else "")


class Recipe(Settings):
    epochs: PositiveInt
    text: TextSpec
    optimiser: Optimiser
    precision: Precision = "auto"
    watches: NonNegativeInt = 4  # how often it is scored on the validation people as it trains
    image_blocks: PositiveInt | None = None  # train only so many last blocks of the image tower; None is all
    text_blocks: PositiveInt | None = None  # likewise
    patch_dropout: BelowOne = 0.0  # the share of patches that a trained CLIP or SigLIP encoder never sees
    # Augmented versions of each image. They come again, so what frozen layers make of them can be cached.
    # None augments afresh at every step.
    views: PositiveInt | None = None
    store_gib: NonNegativeFloat = 4.0  # of a tower's cached features; past this, it runs at every step


class Weights(Settings):
    """Stage 1's terms. One with weight 0 is not computed."""

    instance: NonNegativeFloat = 1.0
    augmentation: NonNegativeFloat = 1.0
    centroid: NonNegativeFloat = 1.0
    camera: NonNegativeFloat = 0.5
    matching: NonNegativeFloat = 1.0
    structure: NonNegativeFloat = 1.0
    reconstruction: NonNegativeFloat = 1.0

    def check(self) -> None:
        require(any(dict(self).values()), "every weight is 0, so there is nothing to train")

    @property
    def switched_off(self) -> list[str]:
        return [name for name, weight in self if not weight]


class Temperatures(Settings):
    instance: PositiveFloat = 0.1
    augmentation: PositiveFloat = 0.1
    centroid: PositiveFloat = 0.05
    camera: PositiveFloat = 0.07
    structure: PositiveFloat = 0.1


class Reconstruction(Settings):
    hidden: Annotated[float, Field(gt=0, lt=1)] = 0.75  # the share of patches
    width: Annotated[int, Field(gt=0, multiple_of=4)] = 512
    layers: PositiveInt = 4
    every: PositiveInt = 1  # steps; it costs more than all the other terms


class DynaMix(Settings):
    """How noisy single-camera labels are used. The cosines depend on the encoder."""

    weight: PositiveFloat = 1.0  # of a single-camera image, against a multi-camera one
    pictures: PositiveInt = 4  # embedded per identity and epoch
    centroid_keep: Share = 0.3  # the old centroid's share in the new one
    relabel_from: NonNegativeInt = 1  # the first epoch that trusts the encoder
    drop_below: float = 0.5
    move_above: float = 0.6
    merge_above: float = 0.5
    candidates: PositiveInt = 1024  # identities that a batch chooses among
    rest: NonNegativeInt = 20  # steps before an identity may return
    instance_tau: PositiveFloat = 0.2
    centroid_tau: PositiveFloat = 0.06


class Stage1Recipe(Recipe):
    epochs: PositiveInt = 100
    steps: PositiveInt = 400  # in an epoch
    optimiser: Optimiser = Optimiser()
    batch: BatchShape = BatchShape(size=32, per_person=4)
    captioned_batch: BatchShape = BatchShape(size=64, per_person=2)  # DynaMix's single-camera part too
    image_augmentation: ImageAugmentation = ImageAugmentation(erase=0, blur=0.5, grey=0.1)
    text_augmentation: TextAugmentation = TextAugmentation(mask=0, replace=0, delete=0)
    weights: Weights = Weights()
    temperatures: Temperatures = Temperatures()
    loss: Matching = Matching(name="iam")
    # On the weight of TAL or TRL, whose gradients lack IAM's factor `loss.scale`. None is that factor.
    triplet_factor: PositiveFloat | None = None
    reconstruction: Reconstruction = Reconstruction()
    shared_dim: PositiveInt | None = 512  # None matches captions in the photo space itself
    momentum: Share | None = 0.999  # None has no momentum encoder: a batch is its own target
    centroid_update: Share = 0.0  # how far each batch moves its centroids; at 0 each epoch recomputes them
    centroid_pictures: PositiveInt | None = None  # of a person in a camera, to recompute from; None is all
    centroid_smoothing: Share = 0.1
    camera_rivals: PositiveInt = 50
    token_dropout: BelowOne = 0.0  # the share of patches that skip `image_blocks`
    dynamix: DynaMix = DynaMix()


class Stage2Recipe(Recipe):
    epochs: PositiveInt = 60
    pairs: TwoOrMore | None = None  # train on a seeded sample of at most this many
    optimiser: Optimiser = Optimiser(
        name="adam", new_rate=1e-3, decay=4e-5, eps=1e-3, bias_factor=2, warmup=5 / 60, stepwise=True
    )
    batch: TwoOrMore = 64
    image_augmentation: ImageAugmentation = ImageAugmentation()
    text_augmentation: TextAugmentation = TextAugmentation()
    loss: Matching = Matching()
    heads: HeadSpec = HeadSpec()
    frozen: bool = True
    divide_from: NonNegativeInt | None = 0  # the first epoch with a consensus division; None for never
    precise_mixture_on: tuple[str, ...] = ("rstpreid",)  # the targets that get RDE's longer fit
    fixed_head_norm: bool = False  # the token heads' batch norm stays in eval mode, as in RDE's paper
    views: PositiveInt | None = 4  # the same for frozen and trained encoders
    length_groups: PositiveInt = 4

    def lengthened(self, factor: int) -> Self:
        """So many times the epochs, with the consensus division starting at the same share of them."""
        divide_from = self.divide_from and factor * self.divide_from
        return self.but(epochs=factor * self.epochs, divide_from=divide_from)
