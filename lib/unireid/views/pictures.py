"""Sheets of pictures: who is in a data set, and what a query finds."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from unireid.data.benchmarks import Benchmark, viewpoints
from unireid.data.images import read_image
from unireid.models.model import ReidModel
from unireid.utils.errors import UserError, printable
from unireid.views.style import BLUE, ORANGE, WIDTH, styled

HEIGHT, STEP, GAP = 128, 72, 8  # pixels: a picture's height, and its width with the gap that follows it
SHEET = 200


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
    return figure


@styled()
def ranked(model: ReidModel, benchmark: Benchmark, count: int = 3, top: int = 10) -> Figure:
    """The best matches for a few queries, which are drawn at random and not picked for their looks."""
    queries, gallery = (
        benchmark.query.sample(frac=1, random_state=0).drop_duplicates("person")[:count],
        benchmark.gallery,
    )
    is_photo, queries = benchmark.task == "i2i", queries.assign(view=viewpoints(queries))
    asked = model.embed_images(queries["path"]) if is_photo else model.embed_texts(queries["caption"])
    similarity = asked @ model.embed_images(gallery["path"], benchmark.task).T
    figure = Figure(figsize=(WIDTH, 0.3 + 1.5 * len(queries)), layout="constrained")
    grid = figure.subplots(len(queries), 2, width_ratios=[3, top], squeeze=False)
    for (left, right), query, scores in zip(grid, queries.to_dict("records"), similarity, strict=True):
        found = gallery.iloc[np.argsort(-scores, kind="stable")]
        if is_photo:
            found = found[(found["identity"] != query["identity"]) | (viewpoints(found) != query["view"])]
            _strip(left, [query["path"]], 1)
        else:
            left.text(0, 0.5, _wrapped(query["caption"], 38, 8), va="center", size=8.5)
            left.set_axis_off()
        _strip(right, found["path"][:top].tolist(), top)
        for place, is_match in enumerate(found["identity"][:top] == query["identity"]):
            colour, corner = BLUE if is_match else ORANGE, (place * STEP, 0)
            right.add_patch(
                Rectangle(
                    corner,
                    STEP - GAP,
                    HEIGHT,
                    fill=False,
                    color=colour,
                    lw=3 if is_match else 1,
                    clip_on=False,
                )
            )
            right.text(
                corner[0] + 3,
                4,
                "✓" if is_match else "✗",
                va="top",
                color="white",
                bbox={"fc": colour, "lw": 0, "pad": 1.5},
            )
    grid[0, 0].set_title("query")
    grid[0, 1].set_title(
        f"the first {top} of {len(gallery):,} pictures in {benchmark.name}; ✓ is the same person"
    )
    return figure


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


def _strip(axes: Axes, paths: list[str], slots: int) -> None:
    sheet = np.full((HEIGHT, slots * STEP, 3), 255, dtype=np.uint8)
    for place, path in enumerate(paths):
        sheet[:, place * STEP : (place + 1) * STEP - GAP] = read_image(path, (HEIGHT, STEP - GAP))
    axes.imshow(sheet)
    axes.set(xticks=[], yticks=[], frame_on=False)


def _wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(text, width, max_lines=lines, placeholder=" …")
