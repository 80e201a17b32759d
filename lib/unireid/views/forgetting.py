"""Scores as training goes on, which is how forgetting shows."""

from typing import Any

import pandas as pd
import seaborn as sns

from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.views.style import plain_text

PLACES = ["arm", "seed", "step", "epoch"]
TITLES = {
    "i2i": "Photo queries (I2I), mAP",
    OWN_CAMERAS: "Photo queries on stage 1's cameras, mAP",
    NEW_CAMERAS: "Photo queries on new cameras, mAP",
    "t2i": "Text queries (T2I), mAP",
    "drift": "Drift",
}


@plain_text()
def curves(table: pd.DataFrame, x: str = "step", **style: Any) -> sns.FacetGrid:
    """A panel for each measure of `Study.curves`, and a line for each arm, in a band that spans its seeds."""
    if OWN_CAMERAS in table:  # Their mean would hide that the two kinds of camera differ.
        table = table.drop(columns="i2i")
    places = [name for name in PLACES if name in table]
    tidy = table.rename(columns=TITLES).melt(places, var_name="measure").dropna(subset="value")
    count = tidy["measure"].nunique()
    panels = {"col": "measure", "col_wrap": 2 if count == 4 else min(count, 3), "height": 2.8, "aspect": 1.3}
    lines = {"hue": "arm", "kind": "line", "marker": "o", "errorbar": ("pi", 100)}
    grid = sns.relplot(tidy, x=x, y="value", facet_kws={"sharey": False}, **panels | lines | style)
    return grid.set_titles("{col_name}").set_axis_labels(f"{x}s of stage 2", "")
