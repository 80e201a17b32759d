"""`results.csv`, and beside it each person's AP, from which intervals can be rebuilt without any weights."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd
from filelock import FileLock

from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.files import digest, read_json, source_digest, write_json
from unireid.metrics import METRICS
from unireid.study.run import TRAINING_CODE, Run
from unireid.study.scoring import score
from unireid.study.sheets import read_csv, write_csv
from unireid.training.arms import Stage1, datasets_of, imported_of, lineage, parts, target_of

TASKS = ("i2i", "t2i")
KEY = ["notebook", "arm", "target", "seed", "task", "benchmark"]
COLUMNS = [*KEY, "metric", "value", "marks", "revision"]
PERSON_COLUMNS = [*KEY, "person", "queries", "ap", "setting", "code"]
RUN_COLUMNS = ["notebook", "arm", "target", "seed", "run"]
SCORING_CODE = source_digest("metrics.py", "study/scoring.py")
OLDER = "older code"
SAW_TARGET = "† stage 1 saw the target's captions"
NUMBERS = {"seed": int, "value": float, "queries": int, "ap": float}


@dataclass(frozen=True)
class Results:
    """One notebook's test scores, for every stored seed that has all of its arms as they are now."""

    scores: pd.DataFrame  # as in results.csv
    people: pd.DataFrame
    arms: list[str]
    not_run: dict[str, str]  # the reason, by arm
    budgets: dict[str, str] = field(default_factory=dict)  # steps and pictures seen, by arm
    seen: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # as `seen_by` gives them, by arm
    unsearched: Collection[str] = ()  # arms with a setting of their own that nobody chose on validation

    @classmethod
    def pooled(
        cls, scores: pd.DataFrame, people: pd.DataFrame, settings: dict[str, str], not_run: dict[str, str]
    ) -> Self:
        people = people[people["setting"] == people["arm"].map(settings)]
        people = people[people.groupby("seed")["arm"].transform("nunique") == len(settings)]
        scores = scores[scores["arm"].isin(settings) & scores["seed"].isin(people["seed"])]
        # Seeds that were stored earlier were marked by the code of their day.
        stale = people[~people["code"].isin(TRAINING_CODE.values())]
        older = scores.set_index(KEY).index.isin(stale.set_index(KEY).index)
        marks = scores["marks"].mask(
            older & ~scores["marks"].str.contains(OLDER), scores["marks"] + f"; {OLDER}"
        )
        return cls(scores.assign(marks=marks), people, list(settings), not_run)

    @property
    def seeds(self) -> list[int]:
        return sorted(self.scores["seed"].unique().tolist())

    @property
    def map(self) -> pd.DataFrame:
        return self.scores[self.scores["metric"] == "map"]

    @property
    def averages(self) -> pd.DataFrame:
        """mAP by arm and task: the mean over benchmarks, targets and seeds."""
        return self.map.pivot_table(index="arm", columns="task", values="value").reindex(self.arms)


def scores_of(run: Run, benchmark: Benchmark) -> dict[str, Any]:
    """Computed once, and kept with the run."""
    run = run.encoder if benchmark.task == "i2i" else run
    name = [benchmark.split, benchmark.task, benchmark.name, digest([benchmark.fingerprint, SCORING_CODE])]
    file = run.folder / "scores" / f"{'-'.join(name)}.json"
    if not file.exists():
        write_json(file, "scores", score(run.model, benchmark))
    return read_json(file, "scores", [*METRICS, "skipped", "people"])


def benchmarks_of(run: Run, catalog: Catalog, split: str = "test") -> list[Benchmark]:
    """Every photo benchmark. Of the caption ones, the run's target, or all if none is its target."""
    target = target_of(run.arm)
    reads_text = bool(target) or run.model.text is not None
    texts = ([target] if target in catalog.roles.t2i else catalog.roles.t2i) if reads_text else []
    return [
        benchmark
        for benchmark in catalog.benchmarks[split]
        if benchmark.task == "i2i" or benchmark.name in texts
    ]


def rows_of(
    run: Run, catalog: Catalog, extra_marks: list[str], tasks: Collection[str] = TASKS
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The run's test scores and its people's APs."""
    rows, people = [], []
    for benchmark in (each for each in benchmarks_of(run, catalog) if each.task in tasks):
        scores, source = scores_of(run, benchmark), run.encoder if benchmark.task == "i2i" else run
        marks = [*benchmark.marks, *catalog.overlap_marks(benchmark, source.trained_on), *extra_marks]
        if scores["skipped"]:
            marks.append(f"{scores['skipped']} queries skipped")
        if scores.get("captions_cut"):
            marks.append(f"{scores['captions_cut']:.1%} of captions cut")
        if any(map(imported_of, lineage(run.arm))):
            marks.append("imported weights")
        if _saw_target_captions(run, catalog):
            marks.append(SAW_TARGET)
        if not source.is_current:
            marks.append(OLDER)
        place = {"task": benchmark.task, "benchmark": benchmark.name}
        made = {"marks": "; ".join(marks), "revision": source.record["revision"]}
        rows += [place | made | {"metric": metric, "value": scores[metric]} for metric in METRICS]
        people.append(pd.DataFrame(scores["people"]).assign(**place, code=source.record["code"]))
    return pd.DataFrame(rows), pd.concat(people)


def seen_by(run: Run, catalog: Catalog) -> set[tuple[str, str]]:
    """The task and name of each benchmark whose domain was trained on. A person's name starts with it."""

    def domains(rows: pd.DataFrame) -> set[str]:
        return {person.partition("/")[0] for person in rows["person"].unique()}

    trained = {"i2i": domains(run.encoder.trained_on), "t2i": domains(run.trained_on)}
    return {(b.task, b.name) for b in catalog.benchmarks["test"] if domains(b.query) & trained[b.task]}


def _saw_target_captions(run: Run, catalog: Catalog) -> bool:
    """That favours an arm. On real data it happens in 4.6, and wherever there is no large captioned set."""
    first, last = parts(run.chain[0].arm)[0], parts(run.arm)[-1]
    if not (isinstance(first, Stage1) and (first.weights.matching or first.weights.reconstruction)):
        return False
    targets = set(catalog.roles.t2i).intersection(datasets_of(last)) or set(catalog.roles.t2i)
    return any(name in targets and not catalog.is_simulated(name) for name in first.captioned)


def store(
    folder: Path, scores: pd.DataFrame, people: pd.DataFrame, origins: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Replace the rows of these arms and seeds, and keep all others. Returns all of this notebook's."""
    notebook, version = scores["notebook"].iloc[0], folder / "results.json"
    with FileLock(folder / ".lock"):
        if version.exists():
            read_json(version, "results")
        files = ["results.csv", "runs.csv", "provenance.csv", "person_ap/*.csv", "tables/scorecard.csv"]
        write_json(version, "results", {"files": files})
        merge_into(folder / "provenance.csv", origins, ["notebook", "seed"])
        replaced = ["notebook", "arm", "seed"]
        merge_into(folder / "runs.csv", scores[RUN_COLUMNS].drop_duplicates(), replaced)
        people = merge_into(
            folder / "person_ap" / f"{notebook}.csv", people[PERSON_COLUMNS].round(4), replaced
        )
        scores = merge_into(folder / "results.csv", scores[COLUMNS].round(4), replaced)
    return scores[scores["notebook"] == notebook], people


def merge_into(file: Path, rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    if file.exists():
        rows = merged_rows(read_rows(file, list(rows.columns)), rows, key)
    write_csv(rows, file)
    return rows


def merged_rows(earlier: pd.DataFrame, rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
    kept = earlier[~earlier.set_index(key).index.isin(rows.set_index(key).index)]
    return pd.concat([kept, rows], ignore_index=True).sort_values("notebook", kind="stable")


def read_rows(file: Path, columns: list[str]) -> pd.DataFrame:
    """As text where it is not a number, so that notebook `00` keeps its name."""
    return read_csv(file, columns, {name: kind for name, kind in NUMBERS.items() if name in columns})[columns]
