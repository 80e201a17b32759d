"""Which data set plays which of the paper's parts."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from unireid.data.manifests import manifests
from unireid.data.own import OwnName, OwnSet
from unireid.settings import Settings

Names = Annotated[tuple[str, ...], Field(min_length=1)]


class Roles(Settings):
    own: dict[OwnName, OwnSet] = {}  # a user's data sets, by the names that the roles call them
    multi_camera: Names
    captioned: tuple[str, ...] = ()  # the large set; without one, stage 1 takes the targets' captions
    single_camera: tuple[str, ...] = ()  # DynaMix's; without one, it takes the captioned pictures
    i2i: Names
    t2i: tuple[str, ...]
    subset: str | None = None  # use only the people that a manifest lists under this name
    at_most: dict[str, PositiveInt | None] = {}  # by set: train on a fixed sample of so many pictures
    official_stage2: bool = False  # stage 2 keeps other benchmarks' test people, as published scores do

    @model_validator(mode="after")
    def _own_names_are_free_and_used(self) -> Self:
        for name in self.own:
            if name in manifests() or name.startswith("sim_"):
                raise ValueError(f"{name} is the name of a public or simulated set; call your own otherwise")
            if name not in self.names:
                raise ValueError(f"{name} has no role; list it under multi_camera, i2i, t2i or another")
        return self

    @property
    def names(self) -> list[str]:
        return list(
            dict.fromkeys([*self.multi_camera, *self.captioned, *self.single_camera, *self.i2i, *self.t2i])
        )
