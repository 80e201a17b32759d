"""Opens one data set as a profile asks for it: the user's own, a simulated one, or a public one."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data import market_attributes, retext
from unireid.data.audit import damage, require_readable, require_sound
from unireid.data.cache import cached
from unireid.data.manifests import Manifest, manifest, manifests
from unireid.data.own import ANYONE, aliases, shuffled
from unireid.data.public import read_public
from unireid.data.readers import read
from unireid.data.reading import Reading, absolute, warn_of
from unireid.data.roles import Roles
from unireid.data.simulation import World
from unireid.data.table import TESTED, where
from unireid.utils.errors import UserError

STAND_IN = "trained on its query and gallery"


def open_own(name: str, roles: Roles, cache: Path) -> Reading:
    spec = roles.own[name]
    is_benchmark = name in roles.benchmarks
    recipe = [absolute(spec.path), spec, is_benchmark]
    reading = _opened(name, lambda: spec.read(name, is_benchmark), recipe, roles, cache)
    require_readable(reading.table, name)
    require_sound(reading.table, str(spec.path))
    return reading


def open_simulated(name: str, world: World, roles: Roles, cache: Path) -> Reading:
    labels = world.labels(name, cache)

    def reader() -> Reading:
        reading = read(labels)
        reading.root = cache
        reading.marks = ["simulated"]
        table = reading.table
        table[["person", "video"]] = table[["identity", "camera"]]
        table["alias"] = aliases(table, ANYONE)
        return reading

    with suppress(UserError):
        reading = _opened(name, reader, [labels], roles, cache)
        if reading.table["content"].all():
            return reading
    world.labels(name, cache, again=True)  # It is damaged.
    return _opened(name, reader, [labels], roles, cache)


def open_public(name: str, root: Path | None, roles: Roles, cache: Path) -> Reading:
    known = manifest(name)
    found = known.locate(root)
    if not (root and found):
        raise UserError(known.missing(root))
    folder, edition = found
    captions = _caption_file(known, root) if name in roles.captioned else None
    captioner = market_attributes if captions == root / market_attributes.FILE else retext

    def reader() -> Reading:
        reading = read_public(manifest(known.tracks_of or name), folder, edition)
        table = reading.table
        if known.tracks_of:
            table = _longest_tracks(table[~table["identity"].isin(reading.distractors)])
        if captions:
            table = captioner.with_captions(table, reading.watch(captions))
        if roles.subset in known.subsets:
            table = table[table["person"].isin(known.subset_people(roles.subset))]
        reading.table = table
        reading.root = root
        return reading

    reading = _opened(name, reader, [root, folder, known, roles.subset, captions], roles, cache)
    table = reading.table
    sizes = table["split"].value_counts()
    if any(sizes.get(split, 0) < each["pictures"] for split, each in edition.official.items()):
        reading.marks.append("subset")
    if captioner is market_attributes:
        reading.marks.append(market_attributes.TEMPLATED)
    if known.test_stands_in and "train" not in sizes and name not in roles.i2i:
        table = table.assign(split="train")
        reading.marks.append(STAND_IN)
    table = _with_validation(table, roles.val_people.get(name, 0))
    if most := roles.per_camera.get(name):
        table = _thinned(table, most, ["train", "val"])
    if people := roles.test_people.get(name):
        table = _with_fewer_tested(table, people, _captioned_people(roles))
        reading.marks.append(f"{people} test people")
    # Training can do without a damaged image. A score without one would not be the official score.
    is_spared = (table["content"] == 0) & (table["state"] != 0) & (table["split"] == "train")
    warn_of(damage(table[is_spared])["unreadable"])
    for path in table["path"][is_spared]:
        reading.watch(path)  # in case it is mended
    reading.table = where(table, ~is_spared)
    require_readable(reading.table, name, "Unpack or download them again.")
    return reading


def _opened(name: str, reader: Callable[[], Reading], recipe: list, roles: Roles, cache: Path) -> Reading:
    most = roles.at_most.get(name)

    def sampled() -> Reading:
        """Whole people, and the same ones for every seed."""
        reading = reader().checked()
        table = reading.table
        if most:
            is_train = table["split"] == "train"
            sizes = table["person"][is_train].value_counts().sort_index()
            total = sizes.iloc[np.random.default_rng(0).permutation(len(sizes))].cumsum()
            reading.table = table[~(is_train & (table["person"].map(total) > most))]
        return reading

    reading = cached(name, sampled, [*recipe, most], cache)
    warn_of(reading.left_out)
    return reading


def _caption_file(known: Manifest, root: Path) -> Path | None:
    """ReText's captions if they are there. Tracks can make do with Market-1501's attributes."""
    file = retext.locate(known, root)
    if file or not known.tracks_of:
        return file
    if not (root / market_attributes.FILE).is_file():
        raise UserError(
            f"{known.name} needs captions. Put {market_attributes.FILE} of {market_attributes.SOURCE} in "
            f"{root}, or {retext.WHAT}."
        )
    return root / market_attributes.FILE


def _longest_tracks(table: pd.DataFrame) -> pd.DataFrame:
    """Each test person as one camera saw them, for training. Another track would pass for a second person."""
    rows = table[table["split"].isin(["query", "gallery"])]
    longest = rows.groupby(["person", "camera"]).size().groupby(level="person").idxmax()
    return rows[rows.set_index(["person", "camera"]).index.isin(longest)].assign(split="train")


def _with_validation(table: pd.DataFrame, people: int) -> pd.DataFrame:
    """Its val split holds only people who are not trained on, and so many more from the training split."""
    identity = table["identity"]
    split = table["split"]
    trained = identity[split == "train"].unique()
    # MSMT17's val list holds more images of its training people.
    split = split.mask(identity.isin(trained) & (split == "val"), "train")
    chosen = shuffled(trained, 0)[: min(people, len(trained) // 3)]
    return table.assign(split=split.mask(identity.isin(chosen) & (split == "train"), "val"))


def _captioned_people(roles: Roles) -> set[str]:
    """Those whom the profile's subset of a text benchmark holds, in any split."""
    return {
        person
        for name, known in manifests().items()
        if name in roles.t2i and roles.subset in known.subsets
        for person in known.subset_people(roles.subset)
    }


def _with_fewer_tested(table: pd.DataFrame, people: int, captioned: set[str]) -> pd.DataFrame:
    """Each image that is left is both a query and in the gallery. The other test people may be trained on."""
    queries = table[table["split"].isin(["query", "test"])]
    queries = queries[~queries["person"].isin(captioned)]
    chosen = queries[queries["identity"].isin(shuffled(queries["identity"], 0)[:people])]
    tested = _thinned(chosen.assign(split="test"), 1, ["test"])
    return pd.concat([table[~table["split"].isin(TESTED)], tested]).sort_index()


def _thinned(table: pd.DataFrame, most: int, splits: list[str]) -> pd.DataFrame:
    """In these splits, at most so many images of a person in each camera, chosen by a hash of their names."""
    order = table["path"].map(lambda path: hashlib.sha256(os.fsencode(Path(path).name)).hexdigest()).argsort()
    places = table.iloc[order].groupby(["person", "camera", "split"], dropna=False).cumcount()
    return table[(places.sort_index() < most) | ~table["split"].isin(splits)]
