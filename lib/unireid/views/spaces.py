"""UMAPs of embedding spaces. A layout illustrates; no score or claim rests on one."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor
from torch.nn.functional import normalize

from unireid.data.benchmarks import Benchmark
from unireid.models.model import ReidModel
from unireid.views.style import DISTINCT, GREY, MORE, panels, styled

MARKERS = "os^Dv"


def nearest(rows: Tensor, among: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each unit row, its `count` nearest of `among`, exactly, and their cosines."""
    cosines, found = zip(*((part @ among.T).topk(count) for part in rows.split(256)), strict=True)
    return torch.cat(found).numpy(), torch.cat(cosines).numpy()


def layout(rows: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
    """Two coordinates for each embedding, which UMAP moves there from `start`."""
    if len(rows) < 4:  # Too few for UMAP, and three points lie in a plane as they are.
        left, lengths, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
        return np.pad(left * lengths, ((0, 0), (0, 2)))[:, :2]
    with warnings.catch_warnings(action="ignore"), ExitStack() as afterwards:
        # numba resets the threads that it shares with torch, and later runs would then round differently.
        afterwards.callback(torch.set_num_threads, torch.get_num_threads())
        from umap import UMAP  # Slow to import, so only when a figure needs it.

        unit, count = normalize(torch.tensor(rows), dim=1), min(15, len(rows) - 1)
        found, cosines = nearest(unit, unit, count)
        options: dict[str, Any] = {"precomputed_knn": (found, (1 - cosines).clip(min=0))}
        options["n_epochs"] = 200  # its default for large sets; small ones settle within that too
        options |= {} if start is None else {"init": start}
        return UMAP(count, min_dist=0.4, metric="cosine", random_state=0, **options).fit_transform(rows)


@styled()
def joint_umap(models: Mapping[str, ReidModel], benchmark: Benchmark, people: int = 40) -> Figure:
    """Pictures and captions in one layout for each model, with eight people in colour."""
    pictures = some_people(benchmark.gallery, people)
    captions = benchmark.query[benchmark.query["person"].isin(pictures["person"])].groupby("person").head(8)
    coloured = pictures["person"].unique()[: len(DISTINCT)]
    figure, axes = panels(len(models))
    for panel, (name, model) in zip(axes, models.items(), strict=True):
        rows = [model.embed_images(pictures["path"], "t2i"), model.embed_texts(captions["caption"])]
        points = np.split(layout(np.concatenate(rows)), [len(pictures)])
        for places, table, marker in zip(points, (pictures, captions), "ox", strict=True):
            _by_person(panel, places, table["person"], coloured, marker)
        panel.set(title=name, xticks=[], yticks=[])
    keys = [Line2D([], [], marker=marker, ls="", color="#555555") for marker in "ox"]
    title = f"{benchmark.name}: {pictures['person'].nunique()} test people, {len(coloured)} in colour"
    figure.legend(keys, ["picture", "caption"], title=title, loc="outside lower center", ncols=2)
    return figure


@styled()
def photo_umap(models: Mapping[str, ReidModel], benchmark: Benchmark, people: int = 40) -> Figure:
    """Each model's layout of photos twice: coloured by person, and below by camera."""
    gallery = benchmark.gallery
    pictures = some_people(gallery[gallery["person"].isin(benchmark.query["person"])], people)
    coloured, colours = pictures["person"].unique()[: len(DISTINCT)], DISTINCT + MORE
    figure, axes = panels(2 * len(models), columns=len(models), height=min(2.8, 11 / len(models)))
    for above, below, (name, model) in zip(axes, axes[len(models) :], models.items(), strict=False):
        points = layout(model.embed_images(pictures["path"]))
        _by_person(above, points, pictures["person"], coloured, "o")
        for number, (camera, rows) in enumerate(pictures.groupby("camera", dropna=False).indices.items()):
            marker = MARKERS[number % len(MARKERS)]
            below.scatter(
                points[rows, 0],
                points[rows, 1],
                s=12,
                color=colours[number % len(colours)],
                marker=marker,
                lw=0,
                label=str(camera),
            )
        above.set(title=name, xticks=[], yticks=[])
        below.set(xticks=[], yticks=[])
    axes[0].set_ylabel(f"by person ({len(coloured)} of {pictures['person'].nunique()} in colour)")
    axes[len(models)].set_ylabel("by camera")
    figure.legend(
        *below.get_legend_handles_labels(),
        title=f"cameras of {benchmark.name}",
        loc="outside lower center",
        ncols=8,
    )
    return figure


def some_people(table: pd.DataFrame, count: int, pictures: int = 12) -> pd.DataFrame:
    shuffled = table.sample(frac=1, random_state=0)
    return (
        shuffled[shuffled["person"].isin(shuffled["person"].unique()[:count])]
        .groupby("person")
        .head(pictures)
    )


def _by_person(axes: Axes, points: np.ndarray, person: pd.Series, coloured: np.ndarray, marker: str) -> None:
    x, y = points[~person.isin(coloured).to_numpy()].T
    axes.scatter(x, y, s=9, color=GREY, marker=marker, lw=0.6, alpha=0.7)
    for someone, colour in zip(coloured, DISTINCT, strict=False):
        x, y = points[(person == someone).to_numpy()].T
        axes.scatter(x, y, s=22, color=colour, marker=marker, lw=1.2, zorder=2)
