"""Sheets of images: who is in a data set, and what a query finds. Lengths are in columns of the sheet."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from unireid.data.benchmarks import Benchmark
from unireid.data.images import read_image
from unireid.models.model import ReidModel
from unireid.utils.errors import UserError, printable
from unireid.views.style import plain_text

WIDTH, HEIGHT = 0.9, 1.8  # of an image
MOST = 200  # images on a contact sheet
CANDIDATES = 200  # queries among which to look for one that two models answer differently
PEOPLE = 60  # among whom those queries search; embedding a whole gallery twice would take minutes


@plain_text()
def people(data: pd.DataFrame, count: int = 6, ax: Axes | None = None) -> Any:
    """Four images each of a few people at random, with the first image's caption if it has one."""
    shuffled = data.sample(frac=1, random_state=0)
    persons = shuffled["person"].unique()[:count]
    ax = _sheet(ax, 13.5, 2.6 * math.ceil(len(persons) / 3), "Each group of images shows one person")
    for place, person in enumerate(persons):
        images = shuffled[shuffled["person"] == person][:4]
        x = 4.5 * (place % 3)
        y = 2.6 * (place // 3)
        _images(ax, x, y, images["path"])
        _words(ax, x, y + HEIGHT + 0.05, " ".join(images["captions"].iloc[0][:1]), letters=52, lines=3)
    return ax.figure


def ranked(model: ReidModel, benchmark: Benchmark, count: int = 3, ax: Axes | None = None) -> Any:
    """The best matches for a few queries, which are drawn at random and not picked for their looks."""
    queries = benchmark.query.sample(frac=1, random_state=0).drop_duplicates("person")[:count]
    rows = [("", *ranking) for ranking in _rankings(model, benchmark, queries)]
    return _ranking_figure(rows, f"The best matches among the images of {benchmark.name}", ax)


def disagreement(models: Mapping[str, ReidModel], benchmark: Benchmark, ax: Axes | None = None) -> Any:
    """A query whose first result is right for the first model and wrong for the last, if there is one."""
    queries = benchmark.query.sample(frac=1, random_state=0)
    persons = queries["person"].unique()[:PEOPLE]
    queries = queries[queries["person"].isin(persons)][:CANDIDATES]
    among = replace(benchmark, gallery=benchmark.gallery[benchmark.gallery["person"].isin(persons)])
    rankings = {name: _rankings(model, among, queries) for name, model in models.items()}
    is_right = np.array([[found["is_match"].iloc[0] for _, found in own] for own in rankings.values()])
    place = np.argmax(is_right[0] & ~is_right[-1])
    rows = [(name, *own[place]) for name, own in rankings.items()]
    return _ranking_figure(rows, f"One query among {len(persons)} people, as each model answers it", ax)


@plain_text()
def contact_sheet(data: pd.DataFrame, title: str = "", ax: Axes | None = None) -> Any:
    """What `Index.search` found, ten to a row."""
    if len(data) > MOST:
        raise UserError(f"A contact sheet holds at most {MOST} images, not {len(data)}.")
    columns = np.clip(len(data), 4, 10)
    rows = math.ceil(len(data) / 10) or 1
    title = textwrap.fill(printable(title), 11 * columns, max_lines=2, placeholder=" …")
    ax = _sheet(ax, columns, 2.6 * rows, title, inches=1.1)
    for place, row in enumerate(data.to_dict("records")):
        x = place % 10
        y = 2.6 * (place // 10) + 0.2
        ax.text(x, y - 0.05, f"{row['rank']}: {row['score']:.3f}", size=9)
        _images(ax, x, y, [row["path"]])
        _words(ax, x, y + HEIGHT + 0.03, printable(row["file"])[-42:], letters=14, lines=4)
    return ax.figure


def _rankings(model: ReidModel, benchmark: Benchmark, queries: pd.DataFrame) -> list[tuple[Any, Any]]:
    """Each query, with its first ten gallery rows under the benchmark's protocol."""
    if benchmark.task == "i2i":
        embeddings = model.embed_images(queries["path"])
    else:
        embeddings = model.embed_texts(queries["caption"])
    cosines = embeddings @ model.embed_images(benchmark.gallery["path"], benchmark.task).T
    rankings = []
    for place, order in enumerate(np.argsort(-cosines, kind="stable")):
        query = queries.iloc[[place]]
        found = benchmark.gallery.iloc[order[~benchmark.ignored(query)[order]][:10]]
        rankings.append((query, found.assign(is_match=found["identity"] == query["identity"].item())))
    return rankings


@plain_text()
def _ranking_figure(rows: list[Any], title: str, ax: Axes | None) -> Any:
    """Each row has a label, a query and what it found."""
    ax = _sheet(ax, 13.1, 2.2 * len(rows), f"{title} (✓ is the same person)")
    for place, (label, query, found) in enumerate(rows):
        y = 2.2 * place + 0.3
        ax.text(3, y - 0.08, label, size=10)
        if "caption" in query:
            _words(ax, 0, y, query["caption"].item(), letters=36, lines=9)
        else:
            _images(ax, 1.5, y, query["path"])
        _images(ax, 3, y, found["path"])
        for x, is_match in enumerate(found["is_match"], 3):
            colour, sign = ("C0", "✓") if is_match else ("C1", "✗")
            ax.add_patch(Rectangle((x, y), WIDTH, HEIGHT, fill=False, ec=colour, lw=3 if is_match else 1))
            ax.text(x + 0.05, y + 0.05, sign, va="top", size=9, color="w", bbox={"fc": colour, "pad": 1.5})
    return ax.figure


def _sheet(ax: Axes | None, width: float, height: float, title: str, inches: float = 0.78) -> Axes:
    ax = ax or Figure(figsize=(inches * width, inches * height + 0.5), layout="constrained").add_subplot()
    ax.set(xlim=(0, width), ylim=(height, 0), title=title)
    ax.set_axis_off()
    return ax


def _images(ax: Axes, left: float, top: float, paths: Any) -> None:
    for place, path in enumerate(paths):
        x = left + place
        ax.imshow(read_image(path, (128, 64)), extent=(x, x + WIDTH, top + HEIGHT, top))


def _words(ax: Axes, x: float, y: float, text: str, letters: int, lines: int) -> None:
    ax.text(x, y, textwrap.fill(text, letters, max_lines=lines, placeholder=" …"), va="top", size=8)
