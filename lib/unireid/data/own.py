"""A user's own data set, as a profile or a command names it: read, and split by person if it has no split."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import Field, NonNegativeInt, model_validator

from unireid.data.manifests import traced
from unireid.data.readers import read
from unireid.data.reading import Reading, folded, label
from unireid.data.table import TESTED, TEXT, has_captions
from unireid.utils.errors import UserError
from unireid.utils.settings import Settings, Share

ANYONE = "own"  # in the aliases of every set that does not say whose `people` it has
PADDING = r"(?<![\d,.'])0+(?=\d)|(?<=\d)[,.'](?=\d{3}\b)"  # leading zeros, and marks between thousands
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

    def read(self, name: str, is_benchmark: bool = True) -> Reading:
        """Its table has `person`, the `alias` by which other sets may know them, and `is_drawn`."""
        reading = read(self.path)
        table = reading.table
        identity = table["identity"]
        table["camera"] = table["camera"].astype("string").astype(TEXT)
        has_split = table["split"].notna().any()
        if identity.nunique() < 2 and not reading.faults:
            raise UserError(
                f"{self.path} has one person, who could not be mistaken for anyone. {reading.cause()}"
            )
        if self.people or table["person"].hasnans:  # A public set's people have their names already.
            table["person"] = f"{self.people or name}/" + identity
            table["alias"] = aliases(table, self.people or ANYONE)
            if not self.people:
                table["alias"] = table["path"].map(traced).astype(TEXT).fillna(table["alias"])
        table["is_drawn"] = is_benchmark and not has_split
        if not has_split:
            table["split"] = identity.map(self.drawn(identity)) if is_benchmark else "train"
        if table["is_drawn"].any():
            reading.marks.append("drawn split")
        return reading

    def drawn(self, identities: Iterable[str]) -> dict[str, str]:
        people = shuffled(identities, self.seed)
        # One stranger could not be mistaken for anyone, so a split has two people or none.
        test = max(round(self.test * len(people)), 2) if self.test else 0
        val = round(self.val * len(people))
        if val < 2:
            val = 0
        return dict(zip(people, ["test"] * test + ["val"] * val + ["train"] * len(people), strict=False))


def aliases(table: pd.DataFrame, people: str) -> pd.Series:
    """However an identity is spelt: a spreadsheet turns 007 into 7. Within one split, those are two."""
    identity = table["identity"]
    plain = identity.map(lambda who: re.sub(PADDING, "", folded(label(who)))).astype(TEXT)
    is_meant = identity.groupby([plain, table["split"]], dropna=False).transform("nunique") > 1
    return f"{people}/" + plain.mask(is_meant, identity)


def shuffled(identities: Iterable[str], seed: int) -> list[str]:
    """By a hash of each identity, so that neither the order of the rows nor the machine counts."""
    return sorted(set(identities), key=lambda who: hashlib.sha256(ascii((seed, who)).encode()).digest())


def is_for_text_only(table: pd.DataFrame) -> bool:
    """With captions, and one image of each test person, a photo query has nothing to find."""
    tested = table[table["split"].isin(TESTED)]
    return has_captions(table) and tested.groupby("person")["image"].nunique().max() == 1


def remarks(table: pd.DataFrame) -> list[str]:
    """What a user should know about how this set is used."""
    found = []
    people = table.groupby("split")["identity"].nunique()
    if table["is_drawn"].any():
        sizes = ", ".join(f"{people.get(split, 0):,} {split}" for split in ("train", "val", "test"))
        found.append(f"It has no split, so its people were drawn: {sizes}.")
    if people.get("train", 0) < 2:
        found.append("Fewer than two people are for training, so it can only be a benchmark.")
    if is_for_text_only(table):
        found.append("Each test person has one image, so it cannot serve photo queries.")
    elif unknown := table["camera"].isna().sum():
        found.append(
            f"It names no cameras for {unknown:,} of its {len(table):,} images, so the camera rule is left "
            "out there: any other image of a person is a match, which flatters I2I scores. The camera loss "
            "takes them as one camera."
        )
    if not has_captions(table):
        found.append(
            "It has no captions (no `caption` column, or an empty one), so it cannot serve text queries."
        )
    return found
