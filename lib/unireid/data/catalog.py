"""A profile's data sets in their roles, and the rule for who may be trained on."""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd

from unireid.data import own, retext
from unireid.data.audit import counts, overlaps
from unireid.data.benchmarks import Benchmark, benchmark_of
from unireid.data.copies import linked, links_of
from unireid.data.datasets import STAND_IN, open_own, open_public, open_simulated
from unireid.data.manifests import manifest, manifests
from unireid.data.reading import Reading, absolute
from unireid.data.roles import ROLES, Roles
from unireid.data.simulation import World
from unireid.data.table import TESTED, fingerprint, has_captions, where
from unireid.utils.errors import UserError

NO_CAPTIONS = "no T2I benchmark of this profile has captions."
NO_VALIDATION = (
    "choosing among arms needs people of a `val` split, for each task. A public set gets one with "
    "--set data.val_people.NAME=100."
)


class Catalog:
    """`given` has the roles that were asked for, and `roles` those that the sets can fill."""

    def __init__(self, roles: Roles, root: Path | None, world: World | None, folder: Path) -> None:
        """`folder` is for simulated images, and for what was read of each set."""
        self.root = root and absolute(root)
        self.world = world
        self.folder = absolute(folder)
        self._datasets: dict[str, Reading] = {}
        self._known: dict = {}  # what has been worked out from them
        self.given = roles
        self.given = roles.each_role(self._first_present)
        self.roles = self.given.each_role(self._usable)
        if not self.roles.benchmarks:
            raise UserError(
                "There is no benchmark. List a set under `i2i`, or one with captions under `t2i`."
            )

    def _first_present(self, role: str, entry: str) -> str:
        names = entry.split("|")
        return next((name for name in self.present(names) if not self._lacks_retext(role, name)), names[0])

    def _lacks_retext(self, role: str, name: str) -> bool:
        known = manifests().get(name)
        if role == "captioned" and known and known.retext and not known.tracks_of:
            return not retext.locate(known, self.root)
        return False

    def _usable(self, role: str, name: str) -> str | None:
        given = self.given
        if name in given.own:
            table = self.table(name)
            if role in ("captioned", "t2i") and not has_captions(table):
                return None
            if role == "i2i" and name in given.t2i and own.is_for_text_only(table):
                return None
        if name in given.optional and self.missing([name]) and self.present(given.multi_camera):
            return None
        return None if self._lacks_retext(role, name) else name

    def refresh(self) -> None:
        """Forgets whatever has changed on the disk since it was read."""
        for name, dataset in list(self._datasets.items()):
            if not dataset.is_current():
                del self._datasets[name]
                self._known.clear()
                for cached in ("held_out", "benchmarks"):
                    vars(self).pop(cached, None)

    def is_simulated(self, name: str) -> bool:
        return self.world is not None and name in self.world.sets

    @property
    def is_all_simulated(self) -> bool:
        return all(map(self.is_simulated, self.roles.names))

    def missing(self, names: Iterable[str]) -> dict[str, str]:
        """For each of these data sets that is not there, where to get it and how to lay it out."""
        return {name: manifest(name).missing(self.root) for name in names if not self.holds(name)}

    def holds(self, name: str) -> bool:
        if name in manifests():
            return bool(manifest(name).locate(self.root))
        return self.is_simulated(name) or name in self.given.own

    def present(self, names: Iterable[str]) -> list[str]:
        return list(filter(self.holds, dict.fromkeys(names)))

    def dataset(self, name: str) -> Reading:
        if name not in self._datasets:
            if name in self.given.own:
                dataset = open_own(name, self.given, self.folder)
            elif self.world and name in self.world.sets:
                dataset = open_simulated(name, self.world, self.given, self.folder)
            else:
                dataset = open_public(name, self.root, self.given, self.folder)
            self._datasets[name] = dataset
        return self._datasets[name]

    def table(self, name: str) -> pd.DataFrame:
        return self.dataset(name).table

    def rows(self, name: str, split: str) -> pd.DataFrame:
        table = self.table(name)
        return where(table, table["split"].isin(TESTED if split == "test" else [split]))

    def people(self, names: Iterable[str], *splits: str) -> set[str]:
        return {
            person
            for name in names
            for split in splits
            for person in self.rows(name, split)["person"].unique()
        }

    @cached_property
    def held_out(self) -> set[str]:
        """The test and validation people of every benchmark, under each name that they go by."""
        return self._linked(self.people(self.roles.benchmarks, "test", "val"))

    def _linked(self, people: set[str], names: Iterable[str] = ()) -> set[str]:
        """These people, under each name that they have in a benchmark, a user's set or these sets."""
        every = frozenset([*self.roles.benchmarks, *self.roles.own, *names])
        if every not in self._known:
            self._known[every] = links_of(map(self.table, sorted(every)))
        return linked(people, self._known[every])

    def training(self, names: Iterable[str], keep_shared: Collection[str] = ()) -> pd.DataFrame:
        """The training images of these sets, without anyone who is held out."""
        tables = []
        for name in names:
            table = self.rows(name, "train")
            if table.empty:
                raise UserError(f"{name} has no training split. Add it, or leave {name} out of the profile.")
            if name not in keep_shared:
                if name not in self._known:
                    self._known[name] = self._linked(self.held_out, [name])
                table = where(table, ~table["person"].isin(self._known[name]))
            tables.append(table)
        return pd.concat(tables or [self.table(self.roles.benchmarks[0])[:0]], ignore_index=True)

    def training_facts(self, names: tuple[str, ...], keep_shared: tuple[str, ...]) -> tuple[str, int]:
        """The fingerprint of what `training` gives, and its number of captions."""
        key = names, keep_shared
        if key not in self._known:
            table = self.training(dict.fromkeys(names), keep_shared)
            self._known[key] = fingerprint(table), int(table["captions"].list.len().sum())
        return self._known[key]

    @cached_property
    def benchmarks(self) -> dict[str, list[Benchmark]]:
        """By split. Validation has the val people who are neither tested nor trained on."""
        roles = self.roles
        taken = self.people(roles.benchmarks, "test")
        if roles.official_stage2:
            taken |= self.people(roles.t2i, "train")
        validating = self.held_out - self._linked(taken)
        test = []
        val = []
        for task in ("i2i", "t2i"):
            for name in getattr(roles, task):
                marks = self.dataset(name).marks
                test.append(benchmark_of(self.rows(name, "test"), name, task, marks))
                if task == "i2i" and name in roles.aside:
                    continue
                rows = self.table(name) if task == "i2i" else self.rows(name, "val")
                val.append(benchmark_of(rows[rows["person"].isin(validating)], name, task, marks, "val"))
        return {"test": test, "val": [benchmark for benchmark in val if benchmark.is_scorable]}

    def benchmark(self, task: str, name: str | None = None) -> Benchmark:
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
        names = trained_on["dataset"].unique()
        shared = self._linked(set(trained_on["person"]), names).intersection(benchmark.query["person"])
        marks = [f"overlap: {len(shared)} people"] if shared else []
        for name in names:
            if name in self.dataset(benchmark.name).unmatched:
                marks.append(f"overlap: declared with {name}")
        return marks

    def summary(self) -> pd.DataFrame:
        rows = {}
        for name in self.present(self.roles.names):
            dataset = self.dataset(name)
            for split, found in counts(dataset).items():
                rows[name, split] = found | {"marks": "; ".join(dataset.marks)}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["dataset", "split"])

    def overlaps(self) -> pd.DataFrame:
        found = overlaps({name: self.table(name) for name in self.present(self.roles.names)})
        return pd.DataFrame(found, columns=["a", "b", "people"])

    def removed(self) -> pd.DataFrame:
        """What the rule takes from each training split."""
        roles = self.roles
        rows = {}
        for name in self.present(roles.multi_camera + roles.captioned + roles.single_camera + roles.t2i):
            before = self.rows(name, "train")["person"]
            after = self.training([name], roles.t2i if roles.official_stage2 else ())["person"]
            rows[name] = {
                "people removed": before.nunique() - after.nunique(),
                "pictures removed": len(before) - len(after),
                "people kept": after.nunique(),
                "pictures kept": len(after),
            }
        return pd.DataFrame(rows).T.rename_axis("training split of")

    def remarks(self) -> list[str]:
        """How each of the user's own sets is used, and what is left out for lack of something."""
        found = [f"{name}: {line}" for name in self.roles.own for line in own.remarks(self.table(name))]
        unsaid = [name for name, spec in self.roles.own.items() if not spec.people]
        if len(unsaid) > 1:
            found.append(
                f"An identity that one of {' and '.join(unsaid)} holds out is trained on in none. If they "
                "show different people, give each its own value of `people`."
            )
        for name in self.present(self.roles.multi_camera):
            if name in manifests() and STAND_IN in self.dataset(name).marks:
                found.append(f"{name}: Its training split is not public, so its query and gallery stand in.")
        for role, gain in ROLES.items():
            for name in getattr(self.given, role):
                if self._lacks_retext(role, name):
                    found.append(f"ReText's captions would add {gain}. Put {retext.WHAT} in the data root.")
                elif name in manifests() and name not in getattr(self.roles, role):
                    found.append(f"{name} would add {gain}. {manifest(name).missing(self.root)}")
        if not self.roles.t2i:
            found.append(f"Stage 2 and text queries are left out: {NO_CAPTIONS}")
        return found

    def own_split(self) -> pd.DataFrame:
        """The split of each person in the user's own sets."""
        return pd.concat(map(self.table, self.roles.own))[["dataset", "identity", "split"]].drop_duplicates()
