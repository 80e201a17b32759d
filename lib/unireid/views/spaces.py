"""Embedding spaces, as UMAPs and as histograms of cosines. No score or claim rests on a layout."""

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
from unireid.views.pictures import thumbnail_at
from unireid.views.style import BLUE, DISTINCT, GREY, ORANGE, panels, styled

COLOURED = 4  # people
KINDS = [f"{person} person, {camera} camera" for person in ("same", "other") for camera in ("same", "other")]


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
    """Pictures and captions in one layout for each model, with a few people in colour."""
    pictures = some_people(benchmark.gallery, people)
    captions = benchmark.query[benchmark.query["person"].isin(pictures["person"])].groupby("person").head(4)
    figure, axes = panels(len(models), columns=3, height=3.8)
    for panel, (name, model) in zip(axes, models.items(), strict=True):
        rows = [model.embed_images(pictures["path"], "t2i"), model.embed_texts(captions["caption"])]
        points = np.split(layout(np.concatenate(rows)), [len(pictures)])
        _by_person(panel, points[1], captions, pictures, "x")
        _by_person(panel, points[0], pictures, pictures, "o")
        panel.set_title(f"{name}: {_nearest_is_own(rows[1] @ rows[0].T, captions, pictures):.0%}")
    keys = [Line2D([], [], marker=marker, ls="", color="#555555") for marker in "ox"]
    figure.legend(keys, ["picture", "caption"], loc="outside lower center", ncols=2)
    figure.suptitle(
        f"How often a caption's nearest picture shows its person, among {pictures['person'].nunique()} people"
    )
    return figure


@styled()
def photo_umap(models: Mapping[str, ReidModel], benchmark: Benchmark, people: int = 40) -> Figure:
    """Each model's layout of photos, with a few people in colour."""
    gallery = benchmark.gallery
    pictures = some_people(
        pd.concat([benchmark.query, gallery[gallery["person"].isin(benchmark.query["person"])]]), people
    )
    pictures = pictures.drop_duplicates("path")
    figure, axes = panels(len(models), columns=3, height=3.8)
    for panel, (name, model) in zip(axes, models.items(), strict=True):
        rows = model.embed_images(pictures["path"])
        _by_person(panel, layout(rows), pictures, pictures, "o")
        panel.set_title(
            f"{name}: {_nearest_is_own(rows @ rows.T - 2 * np.eye(len(rows)), pictures, pictures):.0%}"
        )
    figure.suptitle(
        f"How often a photo's nearest photo shows its person, among {pictures['person'].nunique()} people"
    )
    return figure


def pair_similarities(
    models: Mapping[str, ReidModel], benchmark: Benchmark, people: int = 100
) -> pd.DataFrame:
    """A row for each model and pair of test pictures: `arm`, `pair` (one of KINDS) and `cosine`."""
    table = pd.concat([benchmark.query, benchmark.gallery])
    pictures = some_people(table[table["person"].isin(benchmark.query["person"])], people, pictures=8)
    first, second = np.triu_indices(len(pictures), 1)
    person, camera = (pd.factorize(pictures[column])[0] for column in ("person", "camera"))
    kind = pd.Categorical.from_codes(
        2 * (person[first] != person[second]) + (camera[first] != camera[second]), KINDS
    )
    embedded = {name: model.embed_images(pictures["path"]) for name, model in models.items()}
    return pd.concat(
        pd.DataFrame({"arm": name, "pair": kind, "cosine": (rows @ rows.T)[first, second]})
        for name, rows in embedded.items()
    )


@styled()
def similarity_histograms(pairs: pd.DataFrame) -> Figure:
    figure, axes = panels(pairs["arm"].nunique(), columns=3, height=2.2, sharex=True)
    edges = np.linspace(pairs["cosine"].min() - 0.01, 1.001, 36)
    for panel, (arm, rows) in zip(axes, pairs.groupby("arm", sort=False), strict=True):
        for kind, cosines in rows.groupby("pair")["cosine"]:
            colour = BLUE if str(kind).startswith("same") else ORANGE
            line, density = (
                "--" if "same camera" in str(kind) else "-",
                np.histogram(cosines, edges, density=True)[0],
            )
            panel.plot((edges[1:] + edges[:-1]) / 2, density, line, color=colour, label=kind)
        panel.set(title=arm, xlabel="cosine", yticks=[])
    figure.suptitle("A photo query is hard where the blue curves overlap the orange ones")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def some_people(table: pd.DataFrame, count: int, pictures: int = 12) -> pd.DataFrame:
    shuffled = table.sample(frac=1, random_state=0)
    return (
        shuffled[shuffled["person"].isin(shuffled["person"].unique()[:count])]
        .groupby("person")
        .head(pictures)
    )


def _nearest_is_own(cosines: np.ndarray, queries: pd.DataFrame, pictures: pd.DataFrame) -> float:
    """In the full space, and not on the plane."""
    return float(
        np.mean(pictures["person"].to_numpy()[cosines.argmax(axis=1)] == queries["person"].to_numpy())
    )


def _by_person(
    axes: Axes, points: np.ndarray, rows: pd.DataFrame, pictures: pd.DataFrame, marker: str
) -> None:
    """The first people of `pictures` are in colour, and each has a thumbnail."""
    axes.scatter(points[:, 0], points[:, 1], s=10, color=GREY, marker=marker, lw=0.7, alpha=0.6)
    for person, colour in zip(pictures["person"].unique(), DISTINCT[:COLOURED], strict=False):
        own = np.flatnonzero(rows["person"] == person)
        axes.scatter(points[own, 0], points[own, 1], s=36, color=colour, marker=marker, lw=1.6, zorder=4)
        if rows is pictures:
            thumbnail_at(axes, rows["path"].iloc[own[0]], points[own[0]], colour, beside=True)
    axes.set(xticks=[], yticks=[])
    axes.margins(0.18)
