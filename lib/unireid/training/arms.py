"""A run as a value: a recipe from the profile, plus the data, the start and the seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat

from unireid.models.specs import ImageSpec
from unireid.training.recipes import Stage1Recipe, Stage2Recipe
from unireid.utils.errors import require
from unireid.utils.settings import Settings
from unireid.utils.user_code import Custom

Names = tuple[str, ...]  # of data sets
Meanings = Mapping[str, Names]  # those that a placeholder stands for


class _Stage(Settings):
    image: ImageSpec
    keep_shared: Names = ()  # sets that keep other benchmarks' test people; scores are then marked
    objective: Custom | None = None  # in place of the stage's own
    seed: NonNegativeInt = 0

    @property
    def parts(self) -> list:
        """The stages that this one run trains."""
        return [self]

    def _in_words(self, heading: str, *notes: Any) -> str:
        notes += self.objective, self.keep_shared and "shared people kept"
        said = ", ".join(str(note) for note in notes if note)
        return f"{heading} ({said})" if said else heading


class _Unstarted:
    """Only a stage 2 can build on another run, keep its encoder, or be someone else's."""

    start: ClassVar = None
    imported: ClassVar = None
    keeps_encoder: ClassVar = False
    snapshots: ClassVar = 0


class Stage1(_Stage, Stage1Recipe, _Unstarted):
    """ReText if it has `captioned` sets, DynaMix if it has `single_camera` ones."""

    stage: Literal[1] = 1
    multi_camera: Names = Field(min_length=1)
    captioned: Names = ()
    single_camera: Names = ()

    kind: ClassVar = "stage1"
    target: ClassVar = ""

    def check(self) -> None:
        require(
            not (self.captioned and self.single_camera),
            "give `captioned` sets (ReText) or `single_camera` sets (DynaMix), not both",
        )
        require(
            not self.token_dropout
            or (self.image_blocks and self.image.library in ("open_clip", "transformers")),
            "`token_dropout` needs a transformer with `image_blocks`; set it to 0",
        )
        require(
            self.momentum is not None or not (self.captioned and self.weights.reconstruction),
            "reconstruction is judged by the momentum encoder; give a `momentum`, or set its weight to 0",
        )
        _check_backbone(self)

    @property
    def method(self) -> str:
        return "DynaMix" if self.single_camera else "ReText"

    @property
    def datasets(self) -> Names:
        return self.multi_camera + self.captioned + self.single_camera

    @property
    def reads_captions(self) -> bool:
        return bool(self.captioned and (self.weights.matching or self.weights.reconstruction))

    def lends_text_to(self, second: Stage2Recipe) -> bool:
        is_aligned = bool(self.captioned and self.weights.matching)
        return is_aligned and self.text == second.text and self.shared_dim == second.heads.shared_dim

    def filled_in(self, meanings: Meanings, seed: int) -> Self:
        """With this seed, and with data sets in place of their placeholders."""
        roles = "multi_camera", "captioned", "single_camera", "keep_shared"
        return self.but(seed=seed, **{role: _names(getattr(self, role), meanings) for role in roles})

    def __str__(self) -> str:
        heading = f"{self.method} on {' + '.join(self.datasets)}"
        if not self.captioned:
            return self._in_words(heading)
        off = self.weights.switched_off
        return self._in_words(heading, self.weights.matching and self.loss, off and f"no {' or '.join(off)}")


class Imported(Settings):
    """A checkpoint of the official RDE or IRRA code, or without one the towers' pretrained weights."""

    file: Path = Field(Path(), exclude=True)  # A run is known by its content, not by its place.
    sha256: str = ""


class Stage2(_Stage, Stage2Recipe):
    stage: Literal[2] = 2
    imported: Imported | None = None  # Someone else trained it, on any `target`, so the recipe is not used.
    start: "Stage1 | Stage2 | None" = None  # None starts from the image tower's own weights: plain RDE
    # Let the batch norm of a start's encoder follow the target. With `frozen`, nothing else in it changes.
    adapt_statistics: bool = False
    keep_text: bool = False  # take the start's text tower, and give it new heads
    target: str  # a captioned set, or several joined by "+"
    snapshots: NonNegativeInt = 0  # copies of the model to keep, evenly spaced from its start on

    kind: ClassVar = "stage2"
    method: ClassVar = "RDE"
    reads_captions: ClassVar = True

    def check(self) -> None:
        _check_backbone(self)
        start = self.start
        require(
            not start or start.image == self.image,
            "`image` differs from that of the run that this one starts from",
        )
        require(
            not self.keep_text or (start and start.lends_text_to(self)),
            "`keep_text` needs a start that trained this text tower for the same space",
        )
        if continued := self.continued:
            require(
                continued.text == self.text and continued.heads == self.heads,
                "`text` and `heads` must be those of the stage-2 run that this one continues",
            )

    @property
    def datasets(self) -> Names:
        return tuple(filter(None, self.target.split("+")))

    @property
    def continued(self) -> "Stage2 | None":
        """The start, if this run goes on with all of its model. Of any other it takes only the towers."""
        return self.start if isinstance(self.start, Stage2) and not self.keep_text else None

    def lends_text_to(self, second: Stage2Recipe) -> bool:
        return self.text == second.text and self.heads.shared_dim == second.heads.shared_dim

    @property
    def keeps_encoder(self) -> bool:
        """Whether photo embeddings stay as they were."""
        return self.frozen and not self.adapt_statistics

    @property
    def can_cache(self) -> bool:
        """Whether all that the heads read of an image can be cached."""
        return self.keeps_encoder and bool(self.views and self.store_gib) and not self.heads.branch

    def filled_in(self, meanings: Meanings, seed: int) -> Self:
        return self.but(
            seed=self.seed if self.imported else seed,
            start=self.start and self.start.filled_in(meanings, seed),
            target="+".join(_names(self.datasets, meanings)),
            keep_shared=_names(self.keep_shared, meanings),
        )

    def __str__(self) -> str:
        if self.imported and self.target:
            return f"{self.imported.file.name}, trained elsewhere on {self.target}"
        if self.imported:
            return f"{self.image.name} as it was pretrained, with no training here"
        return self._in_words(
            f"{self.start}, then RDE on {self.target}" if self.start else f"RDE on {self.target}",
            self.loss,
            "encoder frozen" if self.frozen else "encoder trained",
            self.adapt_statistics and "its batch-norm statistics adapt",
            self.keep_text and "its start's text tower",
            self.heads.branch and f"a branch of {self.heads.branch} block(s)",
        )


class Joint(Settings, _Unstarted):
    """Both stages' objectives at once on one trained encoder, each with the batches it would have had."""

    stage: Literal["joint"] = "joint"
    first: Stage1
    second: Stage2
    weight: PositiveFloat = 1.0  # on the losses of `second`

    kind: ClassVar = "joint"
    method: ClassVar = "joint"
    objective: ClassVar = None

    def check(self) -> None:
        first, second = self.parts
        require(
            second.image == first.image and not (second.start or second.frozen),
            "`second` must train the image tower of `first`: not frozen, and with no start",
        )
        require(
            (first.image_blocks, first.patch_dropout) == (second.image_blocks, second.patch_dropout),
            "`first` and `second` share an encoder, and so need the same `image_blocks` and `patch_dropout`",
        )
        require(not first.single_camera, "`first` must be ReText, not DynaMix")
        require(not (first.objective or second.objective), "joint training takes the stages' own objectives")

    @property
    def seed(self) -> int:
        return self.first.seed

    @property
    def watches(self) -> int:
        return self.first.watches

    @property
    def target(self) -> str:
        return self.second.target

    @property
    def parts(self) -> list:
        return [self.first, self.second]

    def filled_in(self, meanings: Meanings, seed: int) -> Self:
        return self.but(
            first=self.first.filled_in(meanings, seed), second=self.second.filled_in(meanings, seed)
        )

    def __str__(self) -> str:
        return f"at once: {self.first} and {self.second}"


Arm = Stage1 | Stage2 | Joint


def stages(arm: Arm) -> list[Stage1 | Stage2]:
    """Every stage behind an arm's weights, first to last."""
    return stages(arm.start) + arm.parts if arm.start else arm.parts


def _check_backbone(stage: Stage1 | Stage2) -> None:
    is_clip = stage.image.is_clip_like and stage.image.library != "unireid"
    require(
        (is_clip and not stage.image_blocks) or not stage.patch_dropout,
        "`patch_dropout` needs CLIP or SigLIP with no `image_blocks`; set it to 0",
    )
    require(is_clip or stage.optimiser.layer_decay == 1, "`layer_decay` needs CLIP or SigLIP; set it to 1")


def _names(given: Names, meanings: Meanings) -> Names:
    return tuple(name for one in given for name in meanings.get(one, [one]))
