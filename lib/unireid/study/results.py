"""What a notebook asked, and the tables that follow from the scores that it names."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from unireid.data.benchmarks import PROTOCOLS
from unireid.data.market_attributes import TEMPLATED
from unireid.metrics import METRICS
from unireid.study.scores import Score
from unireid.study.statistics import Claim, Difference
from unireid.utils.errors import UserError
from unireid.utils.files import read_json
from unireid.utils.settings import Settings

TITLES = {"rank1": "R1", "rank5": "R5", "rank10": "R10", "map": "mAP", "minp": "mINP"}
KEY = ["notebook", "arm", "target", "seed", "task", "benchmark"]
# These marks say something about an arm, and nothing about a benchmark.
SAW_TARGET = "† stage 1 saw the target's captions"
IMPORTED = "imported weights"
ZERO_SHOT = "zero-shot"
ARM_MARKS = (SAW_TARGET, TEMPLATED, IMPORTED, ZERO_SHOT)


class Question(Settings):
    """A notebook's arms and claims. It holds no test score, only their names."""

    notebook: str
    source: str = ""
    context: list[str] = []
    arms: dict[str, str] = {}  # by name, a hash of the arm
    not_run: dict[str, str] = {}  # by name, the reason
    unsearched: list[str] = []  # arms with a setting of their own that nobody chose on validation
    # For each arm, target, seed and benchmark: the `run`, its `score`, and its `marks`, `budget` and `seen`.
    rows: list[dict[str, Any]] = []
    provenance: list[dict[str, Any]] = []  # for each seed
    cameras: dict[str, str] = {}  # for each photo benchmark, whether its cameras are stage 1's or new
    aside: list[str] = []  # photo benchmarks that enter no average or verdict
    claims: list[Claim] = []
    caution: str = ""
    curves: list[dict[str, Any]] = []  # what `Study.curves` gave it, for every seed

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
        self.curves = pd.DataFrame(question.curves)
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
        return self.scores.query("metric == 'map'")

    @property
    def averages(self) -> pd.DataFrame:
        """mAP by arm and task: the mean over benchmarks, targets and seeds."""
        return self.counted(self.map).pivot_table("value", "arm", "task").reindex(self.arms)

    @cached_property
    def per_camera(self) -> "Results | None":
        """The photo scores after standardising per camera, if any benchmark's cameras allow that."""
        facts = {row["score"]: fact for row, fact in zip(self.question.rows, self.facts, strict=True)}
        rows = [row for row in self.question.rows if "per_camera" in facts[row["score"]]]
        if not rows:
            return None
        question = self.question.model_copy(update={"rows": rows})
        return Results(question, lambda name: facts[name]["per_camera"])

    def counted(self, rows: pd.DataFrame, cameras: str = "") -> pd.DataFrame:
        """Without the photo benchmarks that stand aside, or that have other cameras than these."""
        others = [name for name, kind in self.question.cameras.items() if cameras not in ("", kind)]
        return rows[(rows["task"] != "i2i") | ~rows["benchmark"].isin([*self.question.aside, *others])]

    @cached_property
    def budgets(self) -> pd.Series:
        """By arm, its steps and the images that it saw."""
        return self.rows.groupby("arm")["budget"].unique().str.join(" or ")

    @property
    def table(self) -> pd.DataFrame:
        """The layout of the paper's tables: a row per arm, averaged over seeds and targets."""
        table = self._means(self.scores)
        table["", "", "training"] = self.budgets
        marks = self._marks.query("not everywhere")
        if len(marks):
            placed = marks["benchmark"] + " " + marks["mark"]
            named = marks["mark"].where(marks["mark"].isin(ARM_MARKS), placed)
            by_arm = named.groupby(marks["arm"]).unique().str.join("; ")
            table["", "", "marks"] = by_arm.reindex(table.index, fill_value="")
        return table.reindex(self.arms).rename_axis("arm")

    @property
    def spread(self) -> pd.DataFrame:
        """The standard deviation over seeds of each number in `table`."""
        return pd.concat(self._means(rows) for _, rows in self.scores.groupby("seed")).groupby(level=0).std()

    @property
    def caption(self) -> str:
        """For `table`: seeds, protocols, and what holds for a benchmark in every row."""
        said = [f"Our test scores in percent; seeds: {', '.join(map(str, self.seeds))}."]
        said += [f"{task.upper()}: {protocol}." for task, protocol in PROTOCOLS.items()]
        for benchmark, marks in self._marks.query("everywhere").groupby("benchmark", sort=False)["mark"]:
            said.append(f"{benchmark}: {', '.join(marks.unique())}.")
        if self.question.aside:
            said.append(f"In no average: {', '.join(self.question.aside)}.")
        if self.not_run:
            said.append(f"Not run: {', '.join(self.not_run)}.")
        return " ".join(said)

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
        return (
            self.people.groupby(["seed", "task", "benchmark", "person", "queries", "arm"])["ap"]
            .mean()
            .unstack()
        )

    @cached_property
    def _marks(self) -> pd.DataFrame:
        """A row for each score and mark. It is `everywhere` if all scores on that benchmark have it."""
        marks = self.rows.assign(mark=self.rows["marks"].str.split("; "))
        marks = marks.explode("mark", ignore_index=True).query("mark != ''")
        marked = marks.groupby(["benchmark", "mark"])["arm"].transform("size")
        scored = marks["benchmark"].map(self.rows["benchmark"].value_counts())
        return marks.assign(everywhere=(marked == scored) & ~marks["mark"].isin([SAW_TARGET, TEMPLATED]))

    def _means(self, scores: pd.DataFrame) -> pd.DataFrame:
        averages = self.counted(scores).query("metric == 'map'").pivot_table("value", "arm", "task")
        columns = {}
        for task, rows in scores.query("metric in ['rank1', 'map']").groupby("task"):
            for (benchmark, metric), own in rows.groupby(["benchmark", "metric"], sort=False):
                columns[task.upper(), benchmark, TITLES[metric]] = own.groupby("arm")["value"].mean()
            columns[task.upper(), "average", "mAP"] = averages[task]
        both = averages.reindex(columns=["i2i", "t2i"])
        columns["both", "average", "mAP"] = both.mean(axis=1, skipna=False)
        return pd.DataFrame(columns)
