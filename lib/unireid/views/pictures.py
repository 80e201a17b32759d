"""Sheets of pictures: who is in a data set, and what a query finds."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.patches import Rectangle

from unireid.data.benchmarks import Benchmark
from unireid.data.images import read_image
from unireid.models.model import ReidModel
from unireid.utils.errors import UserError, printable
from unireid.views.style import BLUE, ORANGE, WIDTH, styled

HEIGHT, STEP, GAP = 128, 72, 8  # pixels: a picture's height, and its width with the gap that follows it
SHEET = 200
CANDIDATES = 200  # queries among which to look for one that two models answer differently


@styled()
def people(table: pd.DataFrame, count: int = 6, pictures: int = 4) -> Figure:
    """A few people at random, each with a caption of their first picture if there is one."""
    persons = table["person"].drop_duplicates().sample(frac=1, random_state=0)[:count]
    figure = Figure(figsize=(WIDTH, 2.3 * -(-len(persons) // 3)), layout="constrained")
    for place, person in enumerate(persons, 1):
        rows = table[table["person"] == person].sample(frac=1, random_state=0)[:pictures]
        axes = figure.add_subplot(-(-len(persons) // 3), 3, place)
        _strip(axes, rows["path"].tolist(), pictures)
        axes.set_xlabel(_wrapped(" ".join(rows["captions"].iloc[0][:1]), 52, 3), size=8, loc="left")
    figure.suptitle("Each group of pictures is one person")
    return figure


@styled()
def ranked(model: ReidModel, benchmark: Benchmark, count: int = 3, top: int = 10) -> Figure:
    """The best matches for a few queries, which are drawn at random and not picked for their looks."""
    queries = benchmark.query.sample(frac=1, random_state=0).drop_duplicates("person")[:count]
    found = _rankings(model, benchmark, queries, top)
    rows = [(queries[place : place + 1], own, "") for place, own in enumerate(found)]
    title = (
        f"The first {top} of {len(benchmark.gallery):,} pictures in {benchmark.name}; ✓ is the same person"
    )
    return _ranking_figure(rows, top, title)


@styled()
def disagreement(models: Mapping[str, ReidModel], benchmark: Benchmark, top: int = 10) -> Figure:
    """A query whose first result is right for the first model and wrong for the last, if there is one."""
    queries, names = benchmark.query.sample(frac=1, random_state=0)[:CANDIDATES], list(models)
    found = {name: _rankings(models[name], benchmark, queries, top) for name in (names[0], names[-1])}
    first, last = (
        np.array([own["identity"].iloc[0] for own in found[name]]) == queries["identity"].to_numpy()
        for name in (names[0], names[-1])
    )
    place = int(np.argmax(first & ~last))
    rows = [(queries[place : place + 1], own[place], name) for name, own in found.items()]
    counts = (
        f"{(first & ~last).sum()} only with {names[0]}, and {(last & ~first).sum()} only with {names[-1]}"
    )
    return _ranking_figure(rows, top, f"Of {len(queries)} queries, the first result is right in {counts}")


@styled()
def contact_sheet(found: pd.DataFrame, title: str = "") -> Figure:
    """What `Index.search` found, ten to a row."""
    if len(found) > SHEET:
        raise UserError(f"A contact sheet holds at most {SHEET} pictures, not {len(found)}.")
    columns, rows = min(len(found), 10), -(-len(found) // 10)
    figure = Figure(figsize=(max(1.1 * columns, 4), 0.5 + 2.6 * rows), layout="constrained")
    figure.suptitle(_wrapped(printable(title), 12 * max(columns, 4), 2))
    for place, row in enumerate(found.to_dict("records"), 1):
        axes = figure.add_subplot(rows, columns, place)
        _strip(axes, [row["path"]], 1)
        axes.set_title(f"{row['rank']}: {row['score']:.3f}", size=9)
        axes.set_xlabel(_wrapped(printable(row["file"])[-54:], 18, 4), size=7)
    return figure


def thumbnail_at(axes: Axes, path: str, place: np.ndarray, colour: str, beside: bool = False) -> None:
    """A picture in a frame of this colour: on a point, or beside it on a line."""
    picture, frame = OffsetImage(read_image(path, (96, 48)), zoom=0.42), {"ec": colour, "lw": 2}
    shift: dict[str, Any] = {"xybox": (-22, 26), "boxcoords": "offset points"} if beside else {}
    line = {"arrowstyle": "-", "color": colour} if beside else None
    axes.add_artist(
        AnnotationBbox(picture, tuple(place), pad=0.05, bboxprops=frame, arrowprops=line, **shift)
    )


def _rankings(model: ReidModel, benchmark: Benchmark, queries: pd.DataFrame, top: int) -> list[pd.DataFrame]:
    """Each query's first gallery rows, under the benchmark's protocol."""
    is_photo, gallery = benchmark.task == "i2i", benchmark.gallery
    asked = model.embed_images(queries["path"]) if is_photo else model.embed_texts(queries["caption"])
    orders = np.argsort(-asked @ model.embed_images(gallery["path"], benchmark.task).T, kind="stable")
    ignored = (benchmark.ignored(queries[place : place + 1]) for place in range(len(queries)))
    return [gallery.iloc[order[~mask[order]][:top]] for order, mask in zip(orders, ignored, strict=True)]


def _ranking_figure(rows: list[tuple[pd.DataFrame, pd.DataFrame, str]], top: int, title: str) -> Figure:
    """Each row has a query, what it found, and a label."""
    figure = Figure(figsize=(WIDTH, 0.4 + 1.6 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 2, width_ratios=[3, top], squeeze=False)
    for (left, right), (query, found, label) in zip(grid, rows, strict=True):
        if "caption" in query:
            left.text(0, 0.5, _wrapped(query["caption"].item(), 38, 8), va="center", size=8.5)
            left.set_axis_off()
        else:
            _strip(left, query["path"].tolist(), 1)
        _strip(right, found["path"].tolist(), top)
        right.set_title(label, loc="left")
        for place, is_match in enumerate(found["identity"] == query["identity"].item()):
            colour, width, sign = (BLUE, 3, "✓") if is_match else (ORANGE, 1, "✗")
            frame = Rectangle((place * STEP, 0), STEP - GAP, HEIGHT, fill=False, color=colour, lw=width)
            right.add_patch(frame).set_clip_on(False)
            right.text(
                place * STEP + 3, 4, sign, va="top", color="w", bbox={"fc": colour, "lw": 0, "pad": 1.5}
            )
    grid[0, 0].set_title("query")
    figure.suptitle(title)
    return figure


def _strip(axes: Axes, paths: list[str], slots: int) -> None:
    sheet = np.full((HEIGHT, slots * STEP, 3), 255, dtype=np.uint8)
    for place, path in enumerate(paths):
        sheet[:, place * STEP : (place + 1) * STEP - GAP] = read_image(path, (HEIGHT, STEP - GAP))
    axes.imshow(sheet)
    axes.set(xticks=[], yticks=[], frame_on=False)


def _wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder=" …")
