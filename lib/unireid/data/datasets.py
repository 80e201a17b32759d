"""Opens one data set as a profile asks for it: the user's own, a simulated one, or a public one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from unireid.data import market_attributes, own, retext, tracks
from unireid.data.audit import damage, require_readable
from unireid.data.manifests import manifest
from unireid.data.readers import Reading, absolute, read, read_public, warn_of
from unireid.data.roles import Roles
from unireid.data.simulation import World
from unireid.data.table import Index, indexed, sampled, thinned, where
from unireid.utils.errors import UserError

STAND_IN = "trained on its query and gallery"


class Dataset(NamedTuple):
    table: pd.DataFrame  # `read_dataset`'s columns, `person`, `video`, and those that `inspected` adds
    origin: Index
    marks: tuple[str, ...]
    distractors: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()  # sets that hold some of the same people, with no way to say which


def open_own(name: str, roles: Roles, cache: Path) -> Dataset:
    spec, is_benchmark = roles.own[name], name in roles.i2i + roles.t2i
    index = _indexed(
        name,
        spec.root,
        lambda: read(spec.path),
        lambda table: spec.completed(table, name, is_benchmark),
        recipe=[str(absolute(spec.path)), spec.model_dump(exclude={"path"}), is_benchmark],
        roles=roles,
        cache=cache,
    )
    require_readable(index.table, name)
    return Dataset(index.table, index, ("drawn split",) * bool(index.table["is_drawn"].any()))


def open_simulated(name: str, world: World, roles: Roles, cache: Path) -> Dataset:
    labels = world.labels(name, cache)
    index = _indexed(
        name,
        labels.parents[1],
        lambda: read(labels),
        lambda table: table.assign(person=table["identity"], video=table["camera"]),
        recipe=str(labels),
        roles=roles,
        cache=cache,
    )
    require_readable(index.table, name, f"Delete {labels.parent}, and it is drawn again.")
    return Dataset(index.table, index, ("simulated",))


def open_public(name: str, root: Path | None, roles: Roles, cache: Path) -> Dataset:
    known, subset = manifest(name), roles.subset
    if not (root and (found := known.locate(absolute(root)))):
        raise UserError(known.missing(root))
    (folder, edition), root = found, absolute(root)
    source, find = (
        manifest(known.tracks_of or name),
        tracks.caption_file if known.tracks_of else retext.locate,
    )
    captions = find(known, root) if name in roles.captioned else None
    is_templated = captions == root / market_attributes.FILE

    def reader() -> Reading:
        reading = read_public(source, folder, edition)
        if known.tracks_of:
            reading.table = tracks.longest(reading.table, source.distractors)
        if captions:
            reading.table = (market_attributes if is_templated else retext).with_captions(
                reading.table, reading.watch(captions)
            )
        return reading

    def chosen(table: pd.DataFrame) -> pd.DataFrame:
        return table[table["person"].isin(known.subset_people(subset))] if subset in known.subsets else table

    recipe = [str(folder), known.model_dump(), subset, str(captions)]
    index = _indexed(name, root, reader, chosen, recipe, roles, cache)
    table, sizes = index.table, index.table["split"].value_counts()
    is_whole = all(sizes.get(split, 0) >= each["pictures"] for split, each in edition.official.items())
    marks = [edition.name, "" if is_whole else "subset", market_attributes.TEMPLATED * is_templated]
    if known.test_stands_in and "train" not in sizes and name not in roles.i2i:
        table = table.assign(split="train")
        marks.append(STAND_IN)
    table = _with_validation(table, roles.val_people.get(name, 0))
    if count := roles.per_camera.get(name):
        table = thinned(table, count)
    # Training can do without a damaged picture. A score without one would not be the official score.
    is_spared = (table["content"] == 0) & (table["state"] != 0) & (table["split"] == "train")
    warn_of(damage(table[is_spared])["unreadable"])
    table = where(table, ~is_spared)
    require_readable(table, name, "Unpack or download them again.")
    return Dataset(table, index, tuple(filter(None, marks)), known.distractors, edition.unmatched)


def _with_validation(table: pd.DataFrame, people: int) -> pd.DataFrame:
    """Its val split holds only people who are not trained on, and so many more from the training split."""
    identity, split = table["identity"], table["split"]
    trained = identity[split == "train"]
    # MSMT17's val list holds more pictures of its training people.
    split = split.mask(identity.isin(trained.unique()) & (split == "val"), "train")
    if people:
        order = own.shuffled(identity[split == "train"], 0)
        split = split.mask(identity.isin(order[: min(people, len(order) // 3)]) & (split == "train"), "val")
    return table.assign(split=split)


def _indexed(
    name: str,
    root: Path,
    reader: Callable[[], Reading],
    prepare: Callable[[pd.DataFrame], pd.DataFrame],
    recipe: Any,
    roles: Roles,
    cache: Path,
) -> Index:
    """The one way from the disk to a table. `recipe` is all that `reader` and `prepare` depend on."""
    most = roles.at_most.get(name)

    def listed() -> Index:
        index = reader().checked()
        return index._replace(table=sampled(prepare(index.table), most))

    index = indexed(listed, name, root, [recipe, most], cache)
    warn_of(index.left_out)
    return index
