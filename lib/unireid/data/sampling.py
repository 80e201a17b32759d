"""Batches of a few images each of several people."""

from itertools import cycle, islice
from typing import Self

import numpy as np
import pandas as pd
from pydantic import PositiveInt, model_validator

from unireid.data.loader import Shared
from unireid.utils.errors import UserError
from unireid.utils.settings import Settings


class BatchShape(Settings):
    size: PositiveInt
    per_person: PositiveInt

    @model_validator(mode="after")
    def _whole_people(self) -> Self:
        if self.size % self.per_person or self.people < 2:
            raise ValueError(
                f"a batch of {self.size} cannot hold {self.per_person} images each of two or more people; "
                f"make its size a multiple of {self.per_person}, at least {2 * self.per_person}"
            )
        return self

    @property
    def people(self) -> int:
        return self.size // self.per_person


class PersonSampler(Shared):
    """Distinct people, each as likely as any other, with their images spread over their cameras."""

    def __init__(self, table: pd.DataFrame, shape: BatchShape) -> None:
        self.shape = shape
        self.person = pd.factorize(table["person"])[0]
        self.camera = table.groupby(["dataset", "camera"], dropna=False, sort=False).ngroup().to_numpy()
        self.by_person = np.argsort(self.person, stable=True)
        self.starts = np.concatenate([[0], np.cumsum(np.bincount(self.person))])
        self.people = len(self.starts) - 1
        if self.people < shape.people:
            raise UserError(
                f"A batch needs {shape.people} different people, but only {self.people} may be trained on "
                f"in {', '.join(table['dataset'].unique()) or 'this data'}. Add people, or lower "
                "stage1.batch.size, or for captioned images stage1.captioned_batch.size."
            )

    def __call__(self, rng: np.random.Generator) -> np.ndarray:
        return np.array([row for person in self.people_for(rng) for row in self.images_of(person, rng)])

    def people_for(self, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(self.people, self.shape.people, replace=False)

    def images_of(self, person: int, rng: np.random.Generator) -> list[int]:
        """One from each camera comes first. Images repeat only if there are too few."""
        rows = self.by_person[self.starts[person] : self.starts[person + 1]].tolist()
        rng.shuffle(rows)
        first_in = {self.camera[row]: row for row in reversed(rows)}
        firsts = [first_in[camera] for camera in sorted(first_in)]
        rng.shuffle(firsts)
        others = [row for row in rows if row not in firsts]
        return list(islice(cycle(firsts + others), self.shape.per_person))


def a_few_of_each(group: np.ndarray, most: int | None, rng: np.random.Generator) -> np.ndarray:
    """Rows in a random order: at most so many of each group, or all."""
    rows = rng.permutation(len(group))
    if most is None:
        return rows
    return rows[pd.Series(rows).groupby(group[rows], sort=False).cumcount() < most]
