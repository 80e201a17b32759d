"""A profile's data sets in their roles, and the rule for who may be trained on."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import pandas as pd
from pydantic import Field, PositiveInt, model_validator

from unireid.data import own
from unireid.data.audit import counts, overlaps, tried
from unireid.data.benchmarks import Benchmark, caption_queries, photo_tables
from unireid.data.manifests import Edition, Manifest, manifest, manifests
from unireid.data.own import OwnName, OwnSet
from unireid.data.readers import read_folder
from unireid.data.simulation import World
from unireid.data.spreadsheet import SPLITS, read_spreadsheet
from unireid.data.table import fingerprint, indexed, remembered, sampled, where
from unireid.utils.digests import digest
from unireid.utils.errors import UserError
from unireid.utils.settings import Settings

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


NO_CAPTIONS = "no T2I benchmark of this profile has captions."
NO_VALIDATION = "choosing among arms needs people of a `val` split, for each task."
TEXT_ROLES = ("captioned", "t2i")  # A user's set without captions is left out of these.


class Dataset(NamedTuple):
    table: pd.DataFrame  # `read_dataset`'s columns, and: dataset, person, video, file (relative), stamp
    marks: tuple[str, ...]
    distractors: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()  # sets that hold some of the same people, with no way to say which


class Catalog:
    def __init__(self, roles: Roles, root: Path | None, world: World | None, folder: Path) -> None:
        """`folder` is for simulated pictures, and for the indexes of large sets."""
        self.roles, self.root, self.world, self.folder = roles, root, world, folder
        self._facts: dict[Any, tuple[str, int]] = {}
        self._datasets = {name: self._own(name) for name in roles.own}
        mute = {name for name in roles.own if not own.has_captions(self._datasets[name].table)}
        kept = {role: tuple(name for name in getattr(roles, role) if name not in mute) for role in TEXT_ROLES}
        self.roles = roles.model_copy(update=kept)

    def refresh(self) -> None:
        """Forgets whatever has changed on the disk since it was read."""

    def is_simulated(self, name: str) -> bool:
        return self.world is not None and name in self.world.sets

    @property
    def is_all_simulated(self) -> bool:
        return all(map(self.is_simulated, self.roles.names))

    def missing(self, names: Iterable[str]) -> dict[str, str]:
        """For each of these data sets that is not there, where to get it and how to lay it out."""
        real = [manifest(name) for name in names if not (self.is_simulated(name) or name in self._datasets)]
        return {
            known.name: known.missing(self.root)
            for known in real
            if not (self.root and known.locate(self.root))
        }

    def holds(self, name: str) -> bool:
        is_known = self.is_simulated(name) or name in self._datasets or name in manifests()
        return is_known and not self.missing([name])

    def present(self, names: Iterable[str]) -> list[str]:
        return list(filter(self.holds, dict.fromkeys(names)))

    def dataset(self, name: str) -> Dataset:
        if name not in self._datasets:
            if self.world and self.is_simulated(name):
                table = _simulated(self.world.labels(name, self.folder), name, self.roles.at_most.get(name))
                self._datasets[name] = Dataset(table.copy(deep=False), ("simulated",))
            else:
                self._datasets[name] = self._real(name)
        return self._datasets[name]

    def fingerprint(self, name: str) -> str:
        """Changes with any picture, label or split of the set."""
        table = self.dataset(name).table
        return digest([fingerprint(table[table["split"] == split]) for split in SPLITS])

    def rows(self, name: str, split: str) -> pd.DataFrame:
        table = self.dataset(name).table
        return where(table, table["split"].isin([split, "query", "gallery"] if split == "test" else [split]))

    def people(self, names: Iterable[str], *splits: str) -> set[str]:
        return {
            person
            for name in names
            for split in splits
            for person in self.rows(name, split)["person"].tolist()
        }

    @cached_property
    def held_out(self) -> set[str]:
        """The test and validation people of every benchmark."""
        benchmarks = self.roles.i2i + self.roles.t2i
        if self.roles.own:
            public = [name for name in benchmarks if name not in self.roles.own]
            _require_linked({name: self.dataset(name).table for name in [*public, *self.roles.own]})
        return self.people(benchmarks, "test", "val")

    def training(self, names: Iterable[str], keep_shared: Collection[str] = ()) -> pd.DataFrame:
        """The training pictures of these sets, without anyone who is held out."""
        tables = []
        for name in names:
            if (table := self.rows(name, "train")).empty:
                raise UserError(
                    f"{name} has no training split here. Add it, or leave {name} out of the profile."
                )
            tables.append(
                table if name in keep_shared else where(table, ~table["person"].isin(self.held_out))
            )
        return pd.concat(tables, ignore_index=True)

    def training_facts(self, names: tuple[str, ...], keep_shared: tuple[str, ...]) -> tuple[str, int]:
        """The fingerprint of what `training` gives, and its number of captions."""
        if (names, keep_shared) not in self._facts:
            table = self.training(dict.fromkeys(names), keep_shared)
            self._facts[names, keep_shared] = fingerprint(table), int(table["captions"].list.len().sum())
        return self._facts[names, keep_shared]

    @cached_property
    def benchmarks(self) -> dict[str, list[Benchmark]]:
        """By split. Validation has the val people who are no benchmark's test people."""
        tested = self.people(self.roles.i2i + self.roles.t2i, "test")
        validating = self.held_out - tested
        test, val = [], []
        for name in self.roles.i2i:
            marks, table = self.dataset(name).marks, self.dataset(name).table
            marks += ("no camera rule",) * bool(self.rows(name, "test")["camera"].isna().any())
            test.append(Benchmark(name, "i2i", "test", *photo_tables(table), marks))
            pictures = table[table["person"].isin(validating)]
            val.append(Benchmark(name, "i2i", "val", pictures, pictures, marks))
        for name in self.roles.t2i:
            marks, pictures = self.dataset(name).marks, self.rows(name, "test")
            test.append(Benchmark(name, "t2i", "test", caption_queries(pictures), pictures, marks))
            pictures = self.rows(name, "val")[lambda rows: rows["person"].isin(validating)]
            val.append(Benchmark(name, "t2i", "val", caption_queries(pictures), pictures, marks))
        return {"test": test, "val": [benchmark for benchmark in val if benchmark.is_scorable]}

    def benchmark(self, task: Literal["i2i", "t2i"], name: str | None = None) -> Benchmark:
        """A test benchmark; by default the first of its task."""
        for benchmark in self.benchmarks["test"]:
            if benchmark.task == task and name in (None, benchmark.name):
                return benchmark
        known = ", ".join(f"{each.name} (task {each.task!r})" for each in self.benchmarks["test"])
        raise UserError(
            f"There is no benchmark {name or 'at all'} of the task {task!r}. Choose from: {known}."
        )

    def overlap_marks(self, benchmark: Benchmark, trained_on: pd.DataFrame) -> list[str]:
        """What to say beside a score, given the `dataset` and `person` of all who were trained on."""
        shared = len(set(benchmark.query["person"].tolist()) & set(trained_on["person"].tolist()))
        marks = [f"overlap: {shared} people"] if shared else []
        for name in trained_on["dataset"].unique():
            if (
                name in self.dataset(benchmark.name).unmatched
                or benchmark.name in self.dataset(name).unmatched
            ):
                marks.append(f"overlap: declared with {name}")
        return marks

    def summary(self) -> pd.DataFrame:
        rows = {
            (name, split): {**found, "marks": "; ".join(dataset.marks)}
            for name in self.present(self.roles.names)
            for dataset in [self.dataset(name)]
            for split, found in counts(dataset.table, dataset.distractors).items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["dataset", "split"])

    def overlaps(self) -> pd.DataFrame:
        found = overlaps({name: self.dataset(name).table for name in self.present(self.roles.names)})
        return pd.DataFrame(found, columns=["a", "b", "people"])

    def removed(self) -> pd.DataFrame:
        """What the rule takes from each training split."""
        rows, whole = {}, self.roles.t2i if self.roles.official_stage2 else ()
        for name in self.present(
            self.roles.multi_camera + self.roles.captioned + self.roles.single_camera + self.roles.t2i
        ):
            before, after = self.rows(name, "train"), self.training([name], whole)
            rows[name] = {
                "people removed": before["person"].nunique() - after["person"].nunique(),
                "pictures removed": len(before) - len(after),
                "people kept": after["person"].nunique(),
                "pictures kept": len(after),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("training split of")

    def remarks(self) -> list[str]:
        """How each of the user's own sets is used, and what is left out for lack of something."""
        found = [
            f"{name}: {line}" for name in self.roles.own for line in own.remarks(self.dataset(name).table)
        ]
        return found + [f"Stage 2 and text queries are left out: {NO_CAPTIONS}"] * (not self.roles.t2i)

    def own_split(self) -> pd.DataFrame:
        """The split of each person in the user's own sets."""
        columns = ["dataset", "identity", "split"]
        return pd.concat(self.dataset(name).table[columns].drop_duplicates() for name in self.roles.own)

    def _own(self, name: str) -> Dataset:
        spec, roles = self.roles.own[name], self.roles
        table = sampled(spec.table(name, name in roles.i2i + roles.t2i), roles.at_most.get(name))
        _require_files(name, table)
        return Dataset(indexed(table, name, spec.root), ("drawn split",) * bool(table["is_drawn"].any()))

    def _real(self, name: str) -> Dataset:
        known = manifest(name)
        if not (self.root and (found := known.locate(self.root))):
            raise UserError(known.missing(self.root))
        root, (folder, edition) = self.root, found
        most = self.roles.at_most.get(name)
        table = remembered(
            lambda: indexed(self._read(known, folder, edition), name, root),
            source=folder,
            recipe=[str(root), known.model_dump(), self.roles.subset, most],
            cache=self.folder,
            is_sample=bool(most),
        )
        sizes = table["split"].value_counts()
        is_whole = all(
            sizes.get(split, 0) >= official["pictures"] for split, official in edition.official.items()
        )
        # MSMT17's val list holds more pictures of its training people, and so can validate nothing.
        if "val" in sizes:
            trained = table.loc[table["split"] == "train", "identity"].unique()
            table.loc[(table["split"] == "val") & table["identity"].isin(trained), "split"] = "train"
        marks = tuple(filter(None, [edition.name, "" if is_whole else "subset"]))
        return Dataset(table, marks, known.distractors, edition.unmatched)

    def _read(self, known: Manifest, folder: Path, edition: Edition) -> pd.DataFrame:
        table = read_folder(known, folder, edition)
        if self.roles.subset in known.subsets:
            table = table[table["person"].isin(known.subset_people(self.roles.subset))]
        table = sampled(table, self.roles.at_most.get(known.name))
        _require_files(known.name, table)
        return table


@lru_cache(32)
def _simulated(labels: Path, name: str, most: int | None) -> pd.DataFrame:
    """Its folder is named for what it holds, so every notebook of a process can share one reading."""
    table = read_spreadsheet(labels)
    table = sampled(table.assign(person=table["identity"], video=table["camera"]), most)
    return indexed(table, name, labels.parents[1])


def _require_files(name: str, table: pd.DataFrame) -> None:
    if absent := [path for path in tried(table)["path"] if not Path(path).is_file()]:
        raise UserError(
            f"{name} lacks at least {len(absent)} of its pictures, such as {absent[0]}. "
            "`unireid audit` lists them."
        )


def _require_linked(tables: dict[str, pd.DataFrame]) -> None:
    """If two sets called one picture's person by two names, a test person could be trained on."""
    for first, second in combinations(tables, 2):
        both = tables[first][["path", "person"]].merge(tables[second][["path", "person"]], on="path")
        if len(paths := both["path"][both["person_x"] != both["person_y"]]):
            raise UserError(
                f"{first} and {second} both list {paths.iloc[0]}, as different people. Give it the same "
                f"identity in both, and give {second} the setting `people: {first}`."
            )
