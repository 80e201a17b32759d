"""Which data sets play which part in a study, as a profile says it."""

from collections.abc import Callable
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from unireid.data.manifests import manifests
from unireid.data.own import OwnName, OwnSet
from unireid.utils.settings import Settings

ROLES = {
    "multi_camera": "people for stage 1",
    "captioned": "a pretraining set of captioned images",
    "single_camera": "tracks for DynaMix",
    "i2i": "a benchmark for photo queries",
    "t2i": "a benchmark for text queries",
}
OWN_CAMERAS = "stage 1's cameras"
NEW_CAMERAS = "new cameras"


class Roles(Settings):
    """Of names that are joined by |, a role takes the first that is present."""

    own: dict[OwnName, OwnSet] = {}  # a user's data sets, by the names that the roles call them
    multi_camera: Annotated[tuple[str, ...], Field(min_length=1)]
    optional: tuple[str, ...] = ()  # sets that are left out, with a word, if they are absent
    captioned: tuple[str, ...] = ()  # the large set; without one, stage 1 takes the targets' captions
    single_camera: tuple[str, ...] = ()  # DynaMix's; without one, it takes the captioned images
    i2i: tuple[str, ...]
    t2i: tuple[str, ...]
    subset: str | None = None  # use only the people that a manifest lists under this name
    at_most: dict[str, PositiveInt | None] = {}  # by set: train on a fixed sample of so many images
    # By public set: train and validate on so many images of a person in each camera.
    per_camera: dict[str, PositiveInt | None] = {}
    # By public set: test so many people, none of them captioned, with one image from each camera.
    test_people: dict[str, PositiveInt | None] = {}
    aside: tuple[str, ...] = ()  # photo benchmarks that are scored, but enter no average, verdict or choice
    val_people: dict[str, NonNegativeInt] = {}  # by public set: training people to validate, a third at most
    official_stage2: bool = False  # stage 2 keeps other benchmarks' test people, as published scores do

    @model_validator(mode="after")
    def _own_names_are_free_and_used(self) -> Self:
        for name in self.own:
            if name in manifests() or name.startswith("sim_"):
                raise ValueError(f"{name} is the name of a public or simulated set; call your own otherwise")
            if name not in self.names:
                raise ValueError(f"{name} has no role; list it under multi_camera, i2i, t2i or another")
        if self.i2i and set(self.i2i) <= set(self.aside):
            raise ValueError("every photo benchmark is listed under `aside`; leave one out of it")
        return self

    def each_role(self, change: Callable[[str, str], str | None]) -> Self:
        """A copy with what `change` makes of each role and entry. None leaves the entry out."""
        changed = {
            role: tuple(filter(None, (change(role, name) for name in getattr(self, role)))) for role in ROLES
        }
        return self.model_copy(update=changed)

    @property
    def benchmarks(self) -> tuple[str, ...]:
        return self.i2i + self.t2i

    @property
    def cameras(self) -> dict[str, str]:
        """By photo benchmark, whose cameras it has. It is empty unless there are both kinds."""
        judged = [name for name in self.i2i if name not in self.aside]
        kinds = {name: OWN_CAMERAS if name in self.multi_camera else NEW_CAMERAS for name in judged}
        return kinds if len(set(kinds.values())) > 1 else {}

    @property
    def names(self) -> list[str]:
        entries = (entry for role in ROLES for entry in getattr(self, role))
        return list(dict.fromkeys(name for entry in entries for name in entry.split("|")))
