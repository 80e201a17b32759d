"""Scores, laid out for reading."""

from collections.abc import Mapping

import pandas as pd

from unireid.data.benchmarks import PROTOCOLS
from unireid.data.market_attributes import TEMPLATED
from unireid.study.collect import IMPORTED, SAW_TARGET, ZERO_SHOT
from unireid.study.results import Results
from unireid.study.runs import Run
from unireid.study.scores import Score

TITLES = {"rank1": "R1", "rank5": "R5", "rank10": "R10", "map": "mAP", "minp": "mINP"}
ARM_MARKS = (SAW_TARGET, TEMPLATED, IMPORTED, ZERO_SHOT)  # They say nothing about a benchmark.


def scores(results: Results) -> pd.DataFrame:
    """The layout of the paper's tables: a row per arm, averaged over seeds and targets."""
    table = _means(results.scores)
    table["", "", "training"] = results.budgets
    marks = _marks(results).query("not everywhere")
    if len(marks):
        named = marks["mark"].where(marks["mark"].isin(ARM_MARKS), marks["benchmark"] + " " + marks["mark"])
        by_arm = named.groupby(marks["arm"]).unique().str.join("; ")
        table["", "", "marks"] = by_arm.reindex(table.index, fill_value="")
    return table.reindex(results.arms).rename_axis("arm")


def spread(results: Results) -> pd.DataFrame:
    """The standard deviation over seeds of each number in `scores`."""
    return pd.concat(_means(rows) for _, rows in results.scores.groupby("seed")).groupby(level=0).std()


def about(results: Results) -> str:
    """The caption of `scores`: seeds, protocols, and what holds for a benchmark in every row."""
    said = [f"Our test scores in percent; seeds: {', '.join(map(str, results.seeds))}."]
    said += [f"{task.upper()}: {protocol}." for task, protocol in PROTOCOLS.items()]
    for benchmark, marks in _marks(results).query("everywhere").groupby("benchmark", sort=False)["mark"]:
        said.append(f"{benchmark}: {', '.join(marks.unique())}.")
    if results.not_run:
        said.append(f"Not run: {', '.join(results.not_run)}.")
    return " ".join(said)


def by_head(scores: list[Score]) -> pd.DataFrame:
    rows = []
    for score in scores:
        heads = {"fused" if score["task"] == "t2i" else "global": score, **score.get("heads", {})}
        rows += [score | metrics | {"embedding": head} for head, metrics in heads.items()]
    index = ["task", "benchmark", "embedding"]
    return pd.DataFrame(rows, columns=[*index, *TITLES]).set_index(index).rename(columns=TITLES)


def curves(runs: Mapping[str, Run]) -> pd.DataFrame:
    """The validation scores during training: `arm`, `step`, `epoch`, `i2i`, `t2i` and `drift`."""
    tables = []
    for name, run in runs.items():
        table = run.validation.reset_index().rename(columns={"val_i2i": "i2i", "val_t2i": "t2i"})
        steps = table["epoch"] * len(run.history) / run.arm.parts[-1].epochs
        tables.append(table.assign(arm=name, step=steps.round().astype(int)))
    table = pd.concat(tables or [pd.DataFrame()], ignore_index=True)
    return table.reindex(columns=["arm", "step", "epoch", "i2i", "t2i", "drift"])


def _means(scores: pd.DataFrame) -> pd.DataFrame:
    averages = scores[scores["metric"] == "map"].pivot_table("value", "arm", "task")
    columns = {}
    for task, rows in scores[scores["metric"].isin(["rank1", "map"])].groupby("task"):
        for (benchmark, metric), own in rows.groupby(["benchmark", "metric"], sort=False):
            columns[task.upper(), benchmark, TITLES[metric]] = own.groupby("arm")["value"].mean()
        columns[task.upper(), "average", "mAP"] = averages[task]
    columns["both", "average", "mAP"] = averages.reindex(columns=["i2i", "t2i"]).mean(axis=1, skipna=False)
    return pd.DataFrame(columns)


def _marks(results: Results) -> pd.DataFrame:
    """A row for each score and mark. It is `everywhere` if all scores on that benchmark have it."""
    rows = results.rows
    scored = rows.groupby("benchmark")["arm"].transform("size")
    rows = rows.assign(mark=rows["marks"].str.split("; "), scores=scored)
    marks = rows.explode("mark", ignore_index=True).query("mark != ''")
    counts = marks.groupby(["benchmark", "mark"])["arm"].transform("size")
    return marks.assign(everywhere=(counts == marks["scores"]) & ~marks["mark"].isin([SAW_TARGET, TEMPLATED]))
