"""A run as a value: a recipe from the profile, plus the data, the start and the seed.

Stage 2's defaults are RDE's published ones. Stage 1's are reconstructed.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from unireid import losses
from unireid.data.augment import ImageAugmentation, TextAugmentation
from unireid.data.sampling import BatchShape
from unireid.hardware import Precision
from unireid.models.specs import HeadSpec, ImageSpec, TextSpec
from unireid.settings import Settings, Share
from unireid.training.custom import Custom
from unireid.training.optimiser import Optimiser


class Matching(Settings):
    """An image-text loss with its settings. Calling it gives one loss per pair."""

    name: Literal["tal", "trl", "sdm", "info_nce", "iam"] = "tal"
    tau: PositiveFloat = 0.015  # tal, trl
    margin: NonNegativeFloat = 0.1  # tal, trl
    scale: PositiveFloat = 50.0  # sdm, info_nce, iam
    alpha: Share | None = 0.6  # iam
    reverse: bool = False  # iam
    pair_only: bool = False  # count other pictures of the same person as negatives

    @property
    def is_triplet(self) -> bool:
        return self.name in ("tal", "trl")

    def __call__(self, image: Tensor, text: Tensor, identity: Tensor) -> Tensor:
        if self.pair_only:
            identity = torch.arange(len(image), device=image.device)
        if self.name == "iam":
            return losses.iam(image, text, identity, scale=self.scale, alpha=self.alpha, reverse=self.reverse)
        options = {"tau": self.tau, "margin": self.margin} if self.is_triplet else {"scale": self.scale}
        return getattr(losses, self.name)(image, text, identity, **options)


class Recipe(Settings):
    epochs: PositiveInt
    text: TextSpec
    optimiser: Optimiser
    precision: Precision = "auto"


class Weights(Settings):
    """Stage 1's terms. One with weight 0 is not computed."""

    instance: NonNegativeFloat = 1.0
    augmentation: NonNegativeFloat = 1.0
    centroid: NonNegativeFloat = 1.0
    camera: NonNegativeFloat = 0.5
    matching: NonNegativeFloat = 1.0
    structure: NonNegativeFloat = 1.0
    reconstruction: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _something_to_learn(self) -> Self:
        if not any(dict(self).values()):
            raise ValueError("every weight is 0, so there is nothing to train")
        return self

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

    weight: PositiveFloat = 1.0  # of a single-camera picture, against a multi-camera one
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
    momentum: Share = 0.999
    centroid_update: Share = 0.0  # how far each batch moves its centroids; at 0 each epoch recomputes them
    centroid_pictures: PositiveInt | None = None  # of a person in a camera, to recompute from; None is all
    centroid_smoothing: Share = 0.1
    camera_rivals: PositiveInt = 50
    dynamix: DynaMix = DynaMix()


class Stage2Recipe(Recipe):
    epochs: PositiveInt = 60
    pairs: Annotated[int, Field(ge=2)] | None = None  # train on a seeded sample of at most this many
    optimiser: Optimiser = Optimiser(
        name="adam", new_rate=1e-3, decay=4e-5, eps=1e-3, bias_factor=2, warmup=5 / 60, stepwise=True
    )
    batch: Annotated[int, Field(ge=2)] = 64
    image_augmentation: ImageAugmentation = ImageAugmentation()
    text_augmentation: TextAugmentation = TextAugmentation()
    loss: Matching = Matching()
    heads: HeadSpec = HeadSpec()
    frozen: bool = True
    divide_from: NonNegativeInt | None = 0  # the first epoch with a consensus division; None for never
    precise_mixture_on: tuple[str, ...] = ("rstpreid",)  # the targets that get RDE's longer fit
    fixed_head_norm: bool = False  # the token heads' batch norm stays in eval mode, as in RDE's paper
    # Augmented versions of each picture, the same for frozen and trained encoders. A frozen run stores their
    # features. None augments afresh at every step, and stores nothing.
    views: PositiveInt | None = 4
    store_gib: NonNegativeFloat = 4.0  # past this, a frozen run uses the live encoder
    length_groups: PositiveInt = 4
    watches: NonNegativeInt = 4  # how often it is scored on the validation people as it trains

    def lengthened(self, factor: int) -> Self:
        return self.but(
            epochs=factor * self.epochs, divide_from=self.divide_from and factor * self.divide_from
        )


class Stage1(Stage1Recipe):
    """ReText if it has `captioned` sets, DynaMix if it has `single_camera` ones."""

    stage: Literal[1] = 1
    image: ImageSpec
    multi_camera: Annotated[tuple[str, ...], Field(min_length=1)]
    captioned: tuple[str, ...] = ()
    single_camera: tuple[str, ...] = ()
    keep_shared: tuple[str, ...] = ()  # sets that keep other benchmarks' test people; scores are then marked
    objective: Custom | None = None  # in place of the stage's own
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _one_side_signal(self) -> Self:
        if self.captioned and self.single_camera:
            raise ValueError("give `captioned` sets (ReText) or `single_camera` sets (DynaMix), not both")
        return self

    def lends_text_to(self, second: Stage2Recipe) -> bool:
        reads_text = bool(self.captioned and self.weights.matching)
        return reads_text and (self.text, self.shared_dim) == (second.text, second.heads.shared_dim)


class Imported(Settings):
    """A checkpoint of the official RDE or IRRA code. A run is known by its content, not by its place."""

    file: Path = Field(exclude=True)
    sha256: str


class Stage2(Stage2Recipe):
    stage: Literal[2] = 2
    imported: Imported | None = None  # Someone else trained it on `target`, so the recipe is not used.
    image: ImageSpec
    start: "Stage1 | Stage2 | None" = None  # None starts from the image tower's own weights: plain RDE
    # Let the batch norm of a start's encoder follow the target. With `frozen`, nothing else in it changes.
    adapt_statistics: bool = False
    keep_text: bool = False  # carry on with the text tower of a stage 1, in place of a new one
    target: str  # a captioned set, or several joined by "+"
    keep_shared: tuple[str, ...] = ()
    objective: Custom | None = None  # in place of the stage's own
    snapshots: NonNegativeInt = 0  # copies of the model to keep, from evenly spaced epochs before the last
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _fits_its_start(self) -> Self:
        if self.start and self.start.image != self.image:
            raise ValueError("`image` differs from that of the run that this one starts from")
        if self.keep_text and not (isinstance(self.start, Stage1) and self.start.lends_text_to(self)):
            raise ValueError("`keep_text` needs a stage 1 that trained this text tower for the same space")
        if isinstance(self.start, Stage2) and (self.start.text, self.start.heads) != (self.text, self.heads):
            raise ValueError("`text` and `heads` must be those of the stage-2 run that this one continues")
        return self


class Joint(Settings):
    """Both stages' objectives at once on one trained encoder, each with the batches it would have had."""

    stage: Literal["joint"] = "joint"
    first: Stage1
    second: Stage2
    weight: PositiveFloat = 1.0  # on the losses of `second`

    @model_validator(mode="after")
    def _shares_one_encoder(self) -> Self:
        if self.second.start or self.second.frozen or self.second.image != self.first.image:
            raise ValueError("`second` must train the image tower of `first`: not frozen, and with no start")
        if self.first.single_camera:
            raise ValueError("`first` must be ReText, not DynaMix")
        if self.first.objective or self.second.objective:
            raise ValueError("joint training takes the stages' own objectives")
        return self


Arm = Stage1 | Stage2 | Joint


def lineage(arm: Arm) -> list[Arm]:
    """The runs that `arm` builds on, first to last, and then `arm` itself."""
    return [*lineage(arm.start), arm] if isinstance(arm, Stage2) and arm.start else [arm]


def parts(arm: Arm) -> list[Stage1 | Stage2]:
    return [arm.first, arm.second] if isinstance(arm, Joint) else [arm]


def datasets_of(part: Stage1 | Stage2) -> tuple[str, ...]:
    if isinstance(part, Stage2):
        return tuple(part.target.split("+"))
    return part.multi_camera + part.captioned + part.single_camera


def is_frozen(arm: Arm) -> bool:
    """Whether photo embeddings stay as they were."""
    return isinstance(arm, Stage2) and arm.frozen and not arm.adapt_statistics


def can_store(arm: Arm) -> bool:
    """Whether the image features of each step can be computed ahead."""
    return isinstance(arm, Stage2) and is_frozen(arm) and bool(arm.views) and not arm.heads.branch


def imported_of(arm: Arm) -> Imported | None:
    return arm.imported if isinstance(arm, Stage2) else None


def target_of(arm: Arm) -> str | None:
    last = parts(arm)[-1]
    return last.target if isinstance(last, Stage2) else None


def seed_of(arm: Arm) -> int:
    return parts(arm)[0].seed


def reseeded(arm: Arm, seed: int) -> Arm:
    if imported_of(arm):
        return arm
    if isinstance(arm, Joint):
        return arm.but(first={"seed": seed}, second={"seed": seed})
    if isinstance(arm, Stage2) and arm.start:
        return arm.but(seed=seed, start=reseeded(arm.start, seed))
    return arm.but(seed=seed)
