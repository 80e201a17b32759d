"""The paper's tables, as published."""

from collections.abc import Collection
from functools import cache

import pandas as pd

from unireid.study.statistics import Claim
from unireid.utils.files import shipped

TITLE = "Towards Resolving Optimization Conflicts Between Image- and Text-Based Person Re-Identification"
SOURCE = "the paper's figures: ViT-B/16 on the full real data sets"
CLAIMS = 18  # the size of the family `paper`, however many of them have been judged
PHOTO_CLAIMS = 8  # of those, the ones that count twice where cameras are judged apart


def table(number: int, arms: Collection[str] | None = None) -> pd.DataFrame:
    """A whole table, or its rows for these arms."""
    rows = _rows().query("table == @number")
    if arms is not None:
        rows = rows[rows["arm"].isin(arms)]
    index = ["method"] if arms is None else ["arm", "method"]
    scores = rows.set_index(index).filter(like=" ").dropna(axis=1, how="all")
    return scores if scores.empty else scores.set_axis(scores.columns.str.split(expand=True), axis=1)


def beside(number: int, scores: pd.DataFrame) -> pd.DataFrame:
    """Table 1 or 2 as published, followed by the mAP of the same arms in `scores`, rows of `results.csv`."""
    published = table(number, arms())
    measured = scores.query("metric == 'map'").pivot_table("value", "arm", ["task", "benchmark"])
    for task, benchmark in measured:
        own = measured[task, benchmark].reindex(published.index.get_level_values("arm"))
        published[f"measured {task.upper()}", benchmark, "mAP"] = own.to_numpy()
    return published


def difference(claim: Claim) -> str:
    """In average mAP, if the tables have all of the claim's arms."""
    rows = _rows().dropna(subset="arm").drop_duplicates("arm").set_index("arm").reindex(list(claim.weights))
    averages = rows[[f"{task.upper()} average mAP" for task in claim.tasks]].mean(axis=1, skipna=False)
    return "" if averages.isna().any() else f"{round(averages @ pd.Series(claim.weights), 2):+g}"


def arms() -> list[str]:
    return _rows()["arm"].dropna().tolist()


@cache
def _rows() -> pd.DataFrame:
    return pd.read_csv(shipped("data_manifests") / "paper" / "tables.csv", comment="#")
