"""A UMAP of embedding spaces: one function lays it out as a table, and another draws that."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.figure import Figure

from unireid.data.benchmarks import caption_queries
from unireid.models.model import ReidModel, Task
from unireid.views.layout import FAITHFULNESS, lay_out
from unireid.views.style import GREY, plain_text

COLOURED = 7  # values. The next colour of seaborn's palettes is a grey.
MARKERS = {"image": "o", "caption": "X"}


def umap_points(models: Mapping[str, ReidModel], data: pd.DataFrame, task: Task = "i2i") -> pd.DataFrame:
    """For each model, the images of `data` with `model`, `modality`, `x`, `y` and `faithfulness` added.

    With `task="t2i"` it is the space of text queries, and each image's first caption is a point too.
    """
    points = data.assign(modality="image")
    if task == "t2i":
        captions = caption_queries(data).drop_duplicates("path")
        points = pd.concat([points, captions.assign(modality="caption")])
    tables = []
    xy = np.full((len(points), 2), np.nan)
    for name, model in models.items():
        rows = model.embed_images(data["path"], task)
        if task == "t2i":
            rows = np.concatenate([rows, model.embed_texts(captions["caption"])])
        layout = lay_out(torch.from_numpy(rows), anchor=xy)
        xy = layout["xy"].numpy()
        tables.append(
            points.assign(model=name, x=xy[:, 0], y=xy[:, 1], faithfulness=layout["faithfulness"].item())
        )
    return pd.concat(tables, ignore_index=True)


@plain_text()
def umap(data: pd.DataFrame, hue: str = "person", ax: Any = None, **options: Any) -> Figure:
    """A panel for each model in `umap_points`' table. `ax` has an Axes for each.

    The first seven values of `hue`, or those of `hue_order`, are in colour. `options` go to seaborn.
    """
    count = data["model"].nunique()
    if ax is None:
        ax = Figure(figsize=(4.4 * count + 1.6, 4.5), layout="constrained").subplots(1, count)
    values = data[hue].dropna().unique()
    if data[hue].dtype.kind != "f":
        values = options.setdefault("hue_order", sorted(values[:COLOURED]))
    style = "modality" if data["modality"].nunique() > 1 else None
    marks = {"x": "x", "y": "y", "style": style, "markers": MARKERS}
    for panel, (name, points) in zip(np.ravel(ax), data.groupby("model", sort=False), strict=True):
        is_coloured = points[hue].isin(values)
        sns.scatterplot(points[~is_coloured], color=GREY, s=16, legend=False, ax=panel, **marks)
        if is_coloured.any():
            sns.scatterplot(points[is_coloured], hue=hue, ax=panel, **marks | options)
        panel.set(title=textwrap.fill(name, 45), xticks=[], yticks=[], ylabel="")
        panel.set_xlabel(FAITHFULNESS.format(points["faithfulness"].iloc[0]), size="small")
        panel.legend_ = None  # One, beside the last panel, is enough.
    if is_coloured.any():
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return panel.figure
