"""A profile's data sets in their roles, and the rule for who may be trained on."""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from unireid.data import own, retext
from unireid.data.audit import counts, overlaps, with_copies
from unireid.data.benchmarks import Benchmark, caption_queries, photo_tables
from unireid.data.datasets import STAND_IN, Dataset, open_own, open_public, open_simulated
from unireid.data.listings import SPLITS
from unireid.data.manifests import manifest, manifests
from unireid.data.roles import ROLES, Roles
from unireid.data.simulation import World
from unireid.data.table import fingerprint, has_captions, where
from unireid.utils.digests import digest
from unireid.utils.errors import UserError, printable

NO_CAPTIONS = "no T2I benchmark of this profile has captions."
NO_VALIDATION = (
    "choosing among arms needs people of a `val` split, for each task. A public set gets one with "
    "--set data.val_people.NAME=100."
)


class Catalog:
    def __init__(self, roles: Roles, root: Path | None, world: World | None, folder: Path) -> None:
        """`folder` is for simulated pictures, and for the indexes of the sets."""
        self.given, self.root, self.world, self.folder = roles, root, world, folder
        self._datasets: dict[str, Dataset] = {}
        self._facts: dict[Any, tuple[str, int]] = {}
        chosen = {role: tuple(self._first(entry, role) for entry in getattr(roles, role)) for role in ROLES}
        self.given = roles.model_copy(update=chosen)
        self.roles = self._usable_roles()

    def _first(self, entry: str, role: str) -> str:
        names = entry.split("|")
        usable = (name for name in self.present(names) if role != "captioned" or not self._lacks_retext(name))
        return next(usable, names[0]) if len(names) > 1 else entry

    def _lacks_retext(self, name: str) -> bool:
        known = manifests().get(name)
        return bool(known and known.retext and not known.tracks_of and not retext.locate(known, self.root))

    def _usable_roles(self) -> Roles:
        """Each set keeps the roles that it can fill. `remarks` says what is left out."""
        roles = self.given
        mute = {name for name in roles.own if not has_captions(self.dataset(name).table)}
        unpaired = {
            name for name in roles.own if name in roles.t2i and own.is_for_text_only(self.dataset(name).table)
        }
        absent = set(self.missing(roles.optional) if self.present(roles.multi_camera) else ())
        uncaptioned = set(filter(self._lacks_retext, roles.captioned))
        unfit = {"captioned": mute | uncaptioned, "t2i": mute, "i2i": unpaired}
        kept = {
            role: tuple(name for name in getattr(roles, role) if name not in absent | unfit.get(role, set()))
            for role in ROLES
        }
        if not (kept["i2i"] or kept["t2i"]):
            raise UserError(
                "There is no benchmark. List a set under `i2i`, or one with captions under `t2i`."
            )
        return roles.model_copy(update=kept)

    def refresh(self) -> None:
        """Forgets whatever has changed on the disk since it was read."""
        for name in [name for name, dataset in self._datasets.items() if not dataset.origin.is_current()]:
            del self._datasets[name]
            self._facts.clear()
            for cached in ("held_out", "benchmarks"):
                vars(self).pop(cached, None)

    def is_simulated(self, name: str) -> bool:
        return self.world is not None and name in self.world.sets

    @property
    def is_all_simulated(self) -> bool:
        return all(map(self.is_simulated, self.roles.names))

    def missing(self, names: Iterable[str]) -> dict[str, str]:
        """For each of these data sets that is not there, where to get it and how to lay it out."""
        real = [manifest(name) for name in names if not (self.is_simulated(name) or name in self.given.own)]
        return {
            known.name: known.missing(self.root)
            for known in real
            if not (self.root and known.locate(self.root))
        }

    def holds(self, name: str) -> bool:
        is_known = self.is_simulated(name) or name in self.given.own or name in manifests()
        return is_known and not self.missing([name])

    def present(self, names: Iterable[str]) -> list[str]:
        return list(filter(self.holds, dict.fromkeys(names)))

    def dataset(self, name: str) -> Dataset:
        if name not in self._datasets:
            if name in self.given.own:
                self._datasets[name] = open_own(name, self.given, self.folder)
            elif self.world and self.is_simulated(name):
                self._datasets[name] = open_simulated(name, self.world, self.given, self.folder)
            else:
                self._datasets[name] = open_public(name, self.root, self.given, self.folder)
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
        """The test and validation people of every benchmark, under each name that they go by."""
        benchmarks = self.roles.i2i + self.roles.t2i
        if self.roles.own:
            public = [name for name in benchmarks if name not in self.roles.own]
            _require_linked({name: self.dataset(name).table for name in [*public, *self.roles.own]})
        return self._with_copies(self.people(benchmarks, "test", "val"))

    def _with_copies(self, people: set[str], names: Iterable[str] = ()) -> set[str]:
        """These people, and all who share a picture with them in a benchmark, a user's set or these sets."""
        every = dict.fromkeys([*self.roles.i2i, *self.roles.t2i, *self.roles.own, *names])
        return with_copies(people, [self.dataset(name).table for name in every])

    def training(self, names: Iterable[str], keep_shared: Collection[str] = ()) -> pd.DataFrame:
        """The training pictures of these sets, without anyone who is held out."""
        tables = []
        for name in names:
            if (table := self.rows(name, "train")).empty:
                raise UserError(f"{name} has no training split. Add it, or leave {name} out of the profile.")
            if name not in keep_shared:
                table = where(table, ~table["person"].isin(self._with_copies(self.held_out, [name])))
            tables.append(table)
        return pd.concat(tables or [self.benchmarks["test"][0].gallery[:0]], ignore_index=True)

    def training_facts(self, names: tuple[str, ...], keep_shared: tuple[str, ...]) -> tuple[str, int]:
        """The fingerprint of what `training` gives, and its number of captions."""
        if (names, keep_shared) not in self._facts:
            table = self.training(dict.fromkeys(names), keep_shared)
            self._facts[names, keep_shared] = fingerprint(table), int(table["captions"].list.len().sum())
        return self._facts[names, keep_shared]

    @cached_property
    def benchmarks(self) -> dict[str, list[Benchmark]]:
        """By split. Validation has the val people who are neither tested nor trained on."""
        tested = self.people(self.roles.i2i + self.roles.t2i, "test")
        kept = self.people(self.roles.t2i, "train") if self.roles.official_stage2 else set()  # by stage 2
        validating = self.held_out - self._with_copies(tested | kept)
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
        names = trained_on["dataset"].unique().tolist()
        trained = self._with_copies(set(trained_on["person"].tolist()), names)
        shared = len(trained.intersection(benchmark.query["person"].tolist()))
        marks = [f"overlap: {shared} people"] if shared else []
        for name in names:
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
        for name in self.given.multi_camera:
            if name not in self.roles.multi_camera:
                found.append(f"The multi-camera mix goes without {name}. {manifest(name).missing(self.root)}")
            elif name in manifests() and self.holds(name) and STAND_IN in self.dataset(name).marks:
                found.append(f"{name}: Its training split is not public, so its query and gallery stand in.")
        for role in list(ROLES)[1:]:
            for name in (name for name in getattr(self.given, role) if name not in getattr(self.roles, role)):
                if role == "captioned" and self._lacks_retext(name):
                    found.append(
                        f"ReText's captions would add {ROLES[role]}. Put the folder {retext.FOLDER} of "
                        f"{retext.SOURCE} in the data root."
                    )
                elif name in manifests():
                    found.append(f"{name} would add {ROLES[role]}. {manifest(name).missing(self.root)}")
        return found + [f"Stage 2 and text queries are left out: {NO_CAPTIONS}"] * (not self.roles.t2i)

    def own_split(self) -> pd.DataFrame:
        """The split of each person in the user's own sets."""
        columns = ["dataset", "identity", "split"]
        return pd.concat(self.dataset(name).table[columns].drop_duplicates() for name in self.roles.own)


def _require_linked(tables: dict[str, pd.DataFrame]) -> None:
    """If two sets called one picture's person by two names, a test person could be trained on."""
    for first, second in combinations(tables, 2):
        both = tables[first][["path", "person"]].merge(tables[second][["path", "person"]], on="path")
        for path, person, _ in both[both["person_x"] != both["person_y"]].to_numpy()[:1]:
            people, _, identity = person.partition("/")
            raise UserError(
                f"{first} and {second} both list {printable(path)}, as different people. In {second}, give "
                f"it the identity {identity}, and give {second} the setting `people: {people}`."
            )
