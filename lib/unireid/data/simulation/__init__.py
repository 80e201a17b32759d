"""The simulated world: sites with their own cameras and people, and data sets drawn from them.

Two sets that draw on one site share people under different file names, as the real ones do.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import pandas as pd
from filelock import FileLock
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from tqdm import tqdm

from unireid.data.simulation.drawing import Camera, invent_camera, photograph
from unireid.data.simulation.people import describe, in_shadows, invent_look, invent_person, traits
from unireid.utils.digests import digest
from unireid.utils.files import atomic_write
from unireid.utils.settings import Settings, Share

DRAWING = 2  # Raise it when the same settings come to give other images or captions. A test holds them.
SimulatedName = Annotated[str, Field(pattern=r"^sim_\w+$")]  # never a real data set's name


class Site(Settings):
    """A domain."""

    cameras: PositiveInt
    harshness: Share


class SimulatedSet(Settings):
    people: dict[Annotated[str, Field(pattern=r"^\w+$")], PositiveInt]  # how many from each site
    first: NonNegativeInt = 0  # the number of its first person at each site
    pictures: PositiveInt  # of each person
    cameras: PositiveInt = 1  # that see each person, at most
    captions: NonNegativeInt = 0  # of each image
    detail: Share = 0.6
    noise: Share = 0.0  # a tracker's faults: the share of people split in two, twice that of stray images
    change: Share | None = None  # in place of the world's
    val: NonNegativeInt = 0  # people
    test: NonNegativeInt = 0  # people; without captions their images form a query and a gallery

    def split(self, place: int, image: int) -> str:
        """Of that image of the person who stands at this place in a shuffled order."""
        if place >= self.test:
            return "val" if place < self.test + self.val else "train"
        if self.captions:
            return "test"
        return "query" if image < 2 else "gallery"


class World(Settings):
    seed: NonNegativeInt = 0  # its own, so that training seeds share one test set
    change: Share = 0.7  # how freely bags, umbrellas and open jackets vary between a person's images
    shadows: NonNegativeFloat = 0  # how far each colour strays between images, in levels out of 255
    sites: dict[str, Site]
    sets: dict[SimulatedName, SimulatedSet]

    @model_validator(mode="after")
    def _known_sites(self) -> Self:
        if unknown := {site for spec in self.sets.values() for site in spec.people} - set(self.sites):
            raise ValueError(f"there is no site {', '.join(sorted(unknown))}")
        return self

    def folder(self, name: str, parent: Path) -> Path:
        sites = {site: self.sites[site].model_dump() for site in self.sets[name].people}
        recipe = [self.seed, self.change, self.shadows, sites, self.sets[name].model_dump(), DRAWING]
        return parent / f"{name}-{digest(recipe)}"

    def labels(self, name: str, parent: Path, again: bool = False) -> Path:
        """Draws the set under `parent` on first use: images, and a CSV like any user's, with traits too."""
        folder = self.folder(name, parent)
        with FileLock(parent / f".{name}.lock"):
            if again or not folder.exists():
                with atomic_write(folder) as draft:
                    draft.mkdir()
                    pd.DataFrame(self._draw(name, draft)).to_csv(draft / "labels.csv", index=False)
        return folder / "labels.csv"

    def _draw(self, name: str, folder: Path) -> Iterator[dict]:
        spec = self.sets[name]
        people = [(site, spec.first + n) for site in sorted(spec.people) for n in range(spec.people[site])]
        cameras = {site: self._cameras(site) for site in spec.people}
        last_seen: dict[tuple, tuple] = {}
        change = self.change if spec.change is None else spec.change
        places = self._rng(name, "split").permutation(len(people))
        progress = tqdm(people, f"drawing {name}", unit="person", mininterval=2)
        for (site, number), place in zip(progress, places, strict=True):
            rng = self._rng(name, site, number)
            seen_by = rng.permutation(len(cameras[site]))[: spec.cameras]
            broken_from = spec.pictures // 2 if rng.random() < spec.noise else spec.pictures
            resident = self._rng(site, number)  # A person and their habits are the same in every set.
            own = invent_person(resident), resident.random(3)
            for image in range(spec.pictures):
                camera = seen_by[image % len(seen_by)]
                person, habit = own
                if rng.random() < spec.noise / 2:  # The tracker jumps to the one who passed before.
                    person, habit = last_seen.get((site, camera), own)
                look = invent_look(person, habit, change, rng)
                row = {
                    "path": f"{place:05d}_{image:02d}.jpg",
                    "identity": f"{site}/{number}" if image < broken_from else f"{site}/{number}b",
                    "camera": f"{site}/{camera}",
                    "split": spec.split(place, image),
                    **traits(person, look),
                }
                photo = photograph(in_shadows(person, self.shadows, rng), look, cameras[site][camera], rng)
                photo.save(folder / row["path"], quality=92)
                for _ in range(spec.captions or 1):
                    yield row | {"caption": describe(person, look, spec.detail, rng) if spec.captions else ""}
            last_seen[site, seen_by[0]] = own

    def _cameras(self, site: str) -> list[Camera]:
        rng = self._rng(site, "cameras")
        return [invent_camera(self.sites[site].harshness, rng) for _ in range(self.sites[site].cameras)]

    def _rng(self, *place: str | int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *(zlib.crc32(str(part).encode()) for part in place)])
