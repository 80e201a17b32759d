"""A profile's data sets, and the rule for who may be trained on."""

from collections.abc import Collection, Iterable
from functools import cached_property, lru_cache
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from unireid.data import own
from unireid.data.audit import counts, overlaps
from unireid.data.benchmarks import Benchmark, caption_queries, photo_tables
from unireid.data.faults import tried
from unireid.data.index import indexed, remembered, sampled, where
from unireid.data.manifests import Edition, Manifest, manifest
from unireid.data.readers import read_folder
from unireid.data.roles import Roles
from unireid.data.simulation.world import World
from unireid.data.spreadsheet import read_spreadsheet
from unireid.errors import UserError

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
        self._datasets = {name: self._own(name) for name in roles.own}
        mute = {name for name in roles.own if not own.has_captions(self._datasets[name].table)}
        kept = {role: tuple(name for name in getattr(roles, role) if name not in mute) for role in TEXT_ROLES}
        self.roles = roles.model_copy(update=kept)

    @property
    def dial(self) -> dict[str, float]:
        return self.world.dial if self.world else {}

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

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if not self.missing([name])]

    def dataset(self, name: str) -> Dataset:
        if name not in self._datasets:
            if self.world and self.is_simulated(name):
                table = _simulated(self.world.labels(name, self.folder), name, self.roles.at_most.get(name))
                self._datasets[name] = Dataset(table.copy(deep=False), ("simulated",))
            else:
                self._datasets[name] = self._real(name)
        return self._datasets[name]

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
