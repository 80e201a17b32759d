"""Figures of the conflict lab's measurements. Bars are 95% intervals over batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unireid.lab.gradients import ALL, margin
from unireid.views.style import BLACK, BLUE, GREEN, GREY, ORANGE, RED, SKY, arm_colour, panels, styled

MAIN = "the two tasks"
LINES = {  # A control that should show nothing is dotted.
    MAIN: (BLACK, "o-"),
    "shuffled captions": ("#888888", "o:"),
    "same pictures": (GREEN, "s-"),
    "same pictures, shuffled": (SKY, "s:"),
    "identity twice": (BLUE, "^--"),
    "captions twice": (RED, "v--"),
    "identity loss, after a step on identity": (BLUE, "^--"),
    "identity loss, after a step on caption": (BLACK, "o-"),
    "caption loss, after a step on identity": (ORANGE, "s-"),
    "caption loss, after a step on caption": (RED, "v--"),
}


@styled()
def conflict_by_layer(angles: pd.DataFrame) -> Figure:
    """`Measured.angles`: for each model, the cosines, and below them the ratio of the lengths."""
    count = angles["model"].nunique()
    figure, axes = panels(2 * count, columns=count, height=2.5, sharex=True, sharey="row")
    for above, below, (name, rows) in zip(
        axes, axes[count:], angles.groupby("model", sort=False), strict=False
    ):
        _lines(above, rows, "layer", "cosine", "comparison", title=name)
        _ratio(below, rows, "layer")
    axes[0].set_ylabel("cosine of the gradients")
    axes[count].set_ylabel("length: caption / identity")
    return _with_keys(figure, axes[0])


@styled()
def conflict_along(angles: pd.DataFrame, effects: pd.DataFrame, label: str) -> Figure:
    """Where `model` is a number, such as the epoch: the whole encoder's cosines, lengths and effects."""
    figure, (cosines, lengths, changes) = panels(3, height=3.6)
    whole = angles[angles["layer"] == ALL]
    _lines(cosines, whole, "model", "cosine", "comparison", title="cosine of the gradients")
    _ratio(lengths, whole, "model", title="length: caption / identity")
    if not effects.empty:
        rows = effects.assign(line=effects["held-out loss"] + " loss, after a step on " + effects["step on"])
        _lines(changes, rows, "model", "change", "line", title="change in held-out loss, %")
    for panel in (cosines, lengths, changes):
        panel.set_xlabel(label)
    for panel, columns in ((cosines, 2), (changes, 1)):
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=columns, fontsize=8)
    return figure


@styled()
def frontier(averages: Mapping[str, pd.DataFrame], reference: str, goal: float) -> Figure:
    """A panel for each table of mAP by arm and task. The corner is `goal` above `reference`, at no cost."""
    figure, axes = panels(len(averages), height=3.9)
    arms = list(dict.fromkeys(arm for table in averages.values() for arm in table.index))
    for panel, (title, table) in zip(axes, averages.items(), strict=True):
        for arm, row in table.iterrows():
            look: dict[str, Any] = {"color": arm_colour(str(arm).split("_")[0]), "s": 45}
            look["marker"] = "osD^v"[[name for name in arms if name[:4] == str(arm)[:4]].index(arm) % 5]
            if arm == "chosen":
                look = {"marker": "o", "s": 260, "fc": "none", "ec": BLACK}
            panel.scatter(row["i2i"], row["t2i"], label=arm, zorder=3, **look)
        i2i, t2i = table.loc[reference, ["i2i", "t2i"]] + (-0.1, goal)
        panel.update_datalim([(i2i + 0.5, t2i + 0.5)])
        panel.margins(0.12)
        panel.autoscale_view()
        (_, right), (_, top) = panel.set_xlim(*panel.get_xlim()), panel.set_ylim(*panel.get_ylim())
        panel.fill_between([i2i, right], t2i, top, color=GREEN, alpha=0.12, lw=0, label="the goal")
        panel.set(title=title, xlabel="I2I mAP", ylabel="T2I mAP")
    figure.set_figwidth(11)
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside right center", labelspacing=0.9)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, x: str, y: str, by: str, **labels: Any) -> None:
    is_named = not pd.api.types.is_numeric_dtype(rows[x])
    places = pd.Series(range(rows[x].nunique()) if is_named else rows[x].unique(), rows[x].unique())
    nudge = 0.012 * np.ptp(places)  # so that the bars do not hide one another
    for number, (name, own) in enumerate(rows.groupby(by, sort=False)):
        values, (colour, style) = own.groupby(x, sort=False)[y], LINES[str(name)]
        shifted = places + nudge * (number - (rows[by].nunique() - 1) / 2)
        axes.errorbar(
            shifted, values.mean(), values.agg(margin), fmt=style, color=colour, ms=4, lw=1.1, label=name
        )
    axes.axhline(0, color=GREY, lw=0.8, zorder=0)
    axes.set_xticks(places, [name if is_named else f"{name:g}" for name in places.index])
    axes.tick_params(axis="x", labelrotation=45 * is_named)
    axes.set(**labels)


def _ratio(axes: Axes, rows: pd.DataFrame, x: str, **labels: Any) -> None:
    _lines(axes, rows[rows["comparison"].isin([MAIN, "same pictures"])], x, "ratio", "comparison", **labels)


def _with_keys(figure: Figure, axes: Axes) -> Figure:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
