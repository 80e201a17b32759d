"""The paper's tables, as published."""

from collections.abc import Collection

import pandas as pd

from unireid.utils.files import shipped

TITLE = "Towards Resolving Optimization Conflicts Between Image- and Text-Based Person Re-Identification"
SOURCE = "the paper's figures: ViT-B/16 on the full real data sets"
CLAIMS = 18  # the scorecard's rows for its sections 4.1 to 4.6


def table(number: int, arms: Collection[str] | None = None) -> pd.DataFrame:
    """A whole table, or its rows for these arms."""
    rows = _rows().query("table == @number")
    if arms is not None:
        rows = rows[rows["arm"].isin(arms)]
    scores = (
        rows.set_index(["method"] if arms is None else ["arm", "method"])
        .filter(like=" ")
        .dropna(axis=1, how="all")
    )
    return scores if scores.empty else scores.set_axis(scores.columns.str.split(expand=True), axis=1)


def averages() -> pd.DataFrame:
    """Average mAP by arm and task."""
    rows = _rows().dropna(subset="arm").drop_duplicates("arm").set_index("arm")
    return pd.DataFrame({task: rows[f"{task.upper()} average mAP"] for task in ("i2i", "t2i")})


def _rows() -> pd.DataFrame:
    return pd.read_csv(shipped("data_manifests") / "paper" / "tables.csv", comment="#")
