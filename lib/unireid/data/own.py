"""A user's own data set, as a profile names it: read, and split by person if it has no split."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import Field, NonNegativeInt, model_validator

from unireid.data.readers import absolute
from unireid.data.table import has_captions
from unireid.utils.settings import Settings, Share

OwnName = Annotated[str, Field(pattern=r"^[^\W\d]\w*$")]


class OwnSet(Settings):
    path: Path  # a CSV or JSON file, or a folder
    people: OwnName | None = None  # Sets with the same value here mean the same person by the same identity.
    val: Share = 0.1  # shares of the people, where the set is a benchmark and has no split of its own
    test: Share = 0.2
    seed: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _a_path_will_do(cls, fields: Any) -> Any:
        return {"path": fields} if isinstance(fields, str | Path) else fields

    @model_validator(mode="after")
    def _someone_left(self) -> Self:
        if self.val + self.test > 1:
            raise ValueError("`val` and `test` are shares of the people, and add up to 1 at most")
        return self

    @property
    def root(self) -> Path:
        path = absolute(self.path)
        return path if path.is_dir() else path.parent

    def completed(self, table: pd.DataFrame, name: str, is_benchmark: bool) -> pd.DataFrame:
        """The table with `person` and `video`, and `is_drawn` where we chose the split."""
        table = table.astype({"split": "str"})
        table["camera"] = table["camera"].astype("string").astype("str")
        if is_drawn := bool(table["split"].isna().all()):
            table["split"] = (
                table["identity"].map(self._drawn(table["identity"])) if is_benchmark else "train"
            )
        is_traced = "person" in table and not self.people  # A public set's people have their names already.
        person = table["person"] if is_traced else f"{self.people or name}/" + table["identity"]
        return table.assign(person=person, video=None, is_drawn=is_drawn and is_benchmark).astype(
            {"video": "str"}
        )

    def _drawn(self, identity: pd.Series) -> dict[str, str]:
        people = shuffled(identity, self.seed)
        # One stranger could not be mistaken for anyone, so a split has two people or none.
        test = max(round(self.test * len(people)), 2) if self.test else 0
        val = count if (count := round(self.val * len(people))) > 1 else 0
        return dict(zip(people, ["test"] * test + ["val"] * val + ["train"] * len(people), strict=False))


def shuffled(identity: pd.Series, seed: int) -> list[str]:
    """By a hash of each identity, so that neither the order of the rows nor the machine counts."""
    return sorted(set(identity), key=lambda who: hashlib.sha256(ascii((seed, who)).encode()).digest())


def is_for_text_only(table: pd.DataFrame) -> bool:
    """With captions, and one picture of each test person, a photo query has nothing to find."""
    tested = table[table["split"].isin(["test", "query", "gallery"])]
    return has_captions(table) and tested.groupby("person")["pixels"].nunique().max() == 1


def remarks(table: pd.DataFrame) -> list[str]:
    """What a user should know about how this set is used."""
    found = []
    if table["is_drawn"].any():
        people = table.groupby("split")["identity"].nunique()
        sizes = ", ".join(f"{people.get(split, 0):,} {split}" for split in ("train", "val", "test"))
        found.append(f"It has no split, so its people were drawn: {sizes}.")
    if table["identity"][table["split"] == "train"].nunique() < 2:
        found.append("Fewer than two people are for training, so it can only be a benchmark.")
    if is_for_text_only(table):
        found.append("Each test person has one picture, so it cannot serve photo queries.")
    elif unknown := int(table["camera"].isna().sum()):
        which = "It names no cameras" if unknown == len(table) else f"{unknown:,} pictures have no camera"
        found.append(
            f"{which}, so the camera rule is left out there: any other picture of a person is a match, "
            "which flatters I2I scores. The camera loss takes them as one camera."
        )
    if not has_captions(table):
        found.append(
            "It has no captions (no `caption` column, or an empty one), so it cannot serve text queries."
        )
    return found
