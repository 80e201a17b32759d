"""What a notebook asked, and the tables that follow from the scores that it names."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from unireid.metrics import METRICS
from unireid.study.scores import Score
from unireid.study.statistics import Claim, Difference
from unireid.utils.errors import UserError
from unireid.utils.files import read_json
from unireid.utils.settings import Settings

KEY = ["notebook", "arm", "target", "seed", "task", "benchmark"]


class Question(Settings):
    """A notebook's arms and claims. It holds no score, only their names."""

    notebook: str
    source: str = ""
    context: list[str] = []
    arms: dict[str, str] = {}  # by name, a hash of the arm
    not_run: dict[str, str] = {}  # by name, the reason
    unsearched: list[str] = []  # arms with a setting of their own that nobody chose on validation
    # For each arm, target, seed and benchmark: the `run`, its `score`, and its `marks`, `budget` and `seen`.
    rows: list[dict[str, Any]] = []
    provenance: list[dict[str, Any]] = []  # for each seed
    claims: list[Claim] = []
    caution: str = ""

    @classmethod
    def read(cls, file: Path) -> Self:
        return cls.parse(read_json(file, "results"))

    def joined(self, later: Self) -> Self:
        """A notebook can run its arms in several calls. One of the same name gives way to the later."""
        if self.context != later.context:
            return later
        anew = {*later.arms, *later.not_run}
        rows = [row for row in self.rows if row["arm"] not in anew] + later.rows
        arms = {name: key for name, key in (self.arms | later.arms).items() if name not in later.not_run}
        not_run = {name: why for name, why in (self.not_run | later.not_run).items() if name not in arms}
        changes = {
            "arms": arms,
            "not_run": not_run,
            "unsearched": sorted({*self.unsearched} - anew | {*later.unsearched}),
            "rows": sorted(rows, key=lambda row: (row["seed"], list(arms).index(row["arm"]))),
            "provenance": later.provenance,
        }
        return self.model_copy(update=changes)


class Results:
    """One notebook's test scores, for every stored seed that has all of its arms."""

    def __init__(self, question: Question, read: Callable[[Any], Score]) -> None:
        self.question = question
        self.arms = list(question.arms)
        self.not_run = question.not_run
        self.facts = [read(row["score"]) for row in question.rows]
        self.rows = pd.DataFrame(question.rows).assign(notebook=question.notebook)
        self.seeds = sorted(self.rows["seed"].unique().tolist())

    @cached_property
    def scores(self) -> pd.DataFrame:
        """As in `results.csv`."""
        values = pd.DataFrame(self.facts)[list(METRICS)].stack().rename_axis([None, "metric"])
        table = self.rows.join(values.rename("value").reset_index("metric")).reset_index(drop=True)
        return table[[*KEY, "metric", "value", "marks", "revision"]]

    @cached_property
    def people(self) -> pd.DataFrame:
        """Each test person's mean AP."""
        aps = pd.DataFrame(fact["people"] for fact in self.facts)
        table = self.rows[KEY].join(aps).explode(list(aps), ignore_index=True)
        return table.astype({"ap": float, "queries": int, "person": str})

    @property
    def map(self) -> pd.DataFrame:
        return self.scores[self.scores["metric"] == "map"]

    @property
    def averages(self) -> pd.DataFrame:
        """mAP by arm and task: the mean over benchmarks, targets and seeds."""
        return self.map.pivot_table(index="arm", columns="task", values="value").reindex(self.arms)

    @cached_property
    def budgets(self) -> pd.Series:
        """By arm, its steps and the images that it saw."""
        return self.rows.groupby("arm")["budget"].unique().str.join(" or ")

    def differences(self, difference: Difference) -> pd.DataFrame:
        """Of each person's AP, for `paired_interval`."""
        weights = pd.Series(difference.weights)
        compared = self._by_person.reindex(columns=weights.index).dropna()
        if compared.empty:
            raise UserError(f"The arms {', '.join(weights.index)} have no scores in common to compare.")
        return (compared @ weights).rename("ap").reset_index()

    @cached_property
    def _by_person(self) -> pd.DataFrame:
        """An arm that was trained for several targets counts with their mean."""
        return self.people.pivot_table("ap", ["seed", "task", "benchmark", "person", "queries"], "arm")
