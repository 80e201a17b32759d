"""Curves, bars and scatter plots of losses and scores."""

from collections.abc import Collection, Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from unireid.views.style import BLUE, GREY, MARKERS, WIDTH, colours_of, panels, styled

OVERLAP = "////"
BENCHMARK_COLOURS = {"i2i": ("#B5B5B5", "#7A7A7A", "#333333"), "t2i": ("#BCB3E2", "#8072C2", "#45318C")}


@styled()
def two_stages() -> Figure:
    """The method as a diagram. Blue learns, and grey is frozen."""
    figure, axes = panels(2, height=2.3)
    stages = {
        "Stage 1: learn who is who": (BLUE, "text encoder\n(a side signal)", "identity losses", "IAM loss"),
        "Stage 2: align text to that space": (
            GREY,
            "a new\ntext encoder",
            "photo queries:\nunchanged",
            "TAL loss",
        ),
    }
    for panel, (title, (colour, reader, upper, lower)) in zip(axes, stages.items(), strict=True):
        encoder = "image encoder" + "\n(frozen)" * (colour == GREY)
        boxes = {
            (0, 1): "images",
            (1, 1): encoder,
            (2, 1): upper,
            (0, 0): "captions",
            (1, 0): reader,
            (2, 0): lower,
        }
        for place, words in boxes.items():
            face = {(1, 1): colour, (1, 0): BLUE}.get(place, "white")
            frame, ink = {"boxstyle": "round,pad=0.5", "fc": face, "ec": GREY}, "w" if face == BLUE else "k"
            panel.text(*place, words, ha="center", va="center", color=ink, bbox=frame)
        arrows = [((x + 0.25 + 0.1 * x, y), (x + 0.65, y)) for x in (0, 1) for y in (0, 1)]
        for start, end in [*arrows, ((1.3, 0.7), (1.8, 0.22))]:
            panel.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "k"})
        panel.set(title=title, xlim=(-0.4, 2.5), ylim=(-0.5, 1.5))
        panel.set_axis_off()
    return figure


@styled()
def losses(terms: pd.DataFrame) -> Figure:
    """A panel for each column, by step: every value in grey and their running mean in colour."""
    figure, axes = panels(terms.shape[1], height=1.8)
    for panel, (name, values) in zip(axes, terms.items(), strict=True):
        values = values.dropna()
        panel.plot(values, color=GREY, lw=0.6)
        panel.plot(values.rolling(max(len(values) // 20, 1), center=True, min_periods=1).mean(), color=BLUE)
        panel.set(title=name, xlabel="step")
    tenth = max(len(terms) // 10, 1)
    fallen = (terms.tail(tenth).mean() < terms.head(tenth).mean()).sum()
    several = f"{fallen} of the {terms.shape[1]} losses end lower than they began"
    figure.suptitle(
        several if terms.shape[1] > 1 else f"The loss ends {'' if fallen else 'no '}lower than it began"
    )
    return figure


@styled()
def during_stage2(validation: Mapping[str, pd.DataFrame]) -> Figure:
    """Each arm's `Run.validation`."""
    titles = {
        "val_i2i": "I2I validation mAP",
        "val_t2i": "T2I validation mAP",
        "drift": "drift: 1 - cosine with the start",
    }
    figure, axes = panels(len(titles), sharex=True)
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        for (arm, colour), marker in zip(colours_of(validation).items(), cycle(MARKERS), strict=False):
            curve = validation[arm].reindex(columns=[column])[column]
            panel.plot(curve, marker=marker, mfc="none", color=colour, label=arm)
        panel.set(title=title, xlabel="epoch of stage 2")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle("Only an encoder that drifts can change its photo score")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


@styled()
def bars(scores: pd.DataFrame) -> Figure:
    """`Results.map`: a group for each benchmark, and in it a bar for each arm."""
    figure = Figure(figsize=(WIDTH, 3.4), layout="constrained")
    _by_benchmark(figure.subplots(), scores)
    figure.suptitle(_leaders(scores))
    return figure


@styled()
def bars_both_ways(scores: pd.DataFrame, per_target: Collection[str] = ()) -> Figure:
    """Bars are test sets on the left, and arms on the right. `per_target` arms have an encoder a target."""
    figure = Figure(figsize=(WIDTH + 2, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2], sharey=True)
    encoder = scores["arm"].where(~scores["arm"].isin(per_target), scores["arm"] + "\n" + scores["target"])
    colours = {
        name: BENCHMARK_COLOURS[str(task)][number % 3]
        for task, names in scores.groupby("task")["benchmark"]
        for number, name in enumerate(names.unique())
    }
    _grouped(left, scores.assign(group=encoder, bar=scores["benchmark"]), colours, numbers=False)
    _by_benchmark(right, scores, numbers=False)
    for axes in (left, right):
        axes.tick_params(axis="x", labelrotation=90, labelsize=8)
    figure.suptitle(_leaders(scores))
    return figure


@styled()
def tradeoff(averages: pd.DataFrame) -> Figure:
    """`Results.averages`. An arm that answers only one kind of query is a line."""
    figure, (axes,) = panels(1, height=3.8)
    for (arm, colour), marker in zip(colours_of(averages.index).items(), cycle(MARKERS), strict=False):
        i2i, t2i = averages.reindex(columns=["i2i", "t2i"]).loc[arm]
        if np.isnan(t2i):
            axes.axvline(i2i, ls="--", color=colour, label=f"{arm} (photo queries only)")
        else:
            axes.scatter(i2i, t2i, s=70, color=colour, marker=marker, label=arm)
    axes.set_title("A model that serves both kinds of query lies to the upper right")
    axes.set(xlabel="I2I mAP", ylabel="T2I mAP")
    axes.margins(0.2)
    figure.set_figwidth(7.5)
    figure.legend(loc="outside right center")
    return figure


@styled()
def sweep(scores: pd.DataFrame) -> Figure:
    """A panel for each column. The rows are by setting, seed and arm."""
    settings, colours = scores.index.unique("setting"), colours_of(scores.index.unique("arm"))
    figure, axes = panels(scores.shape[1], height=0.8 + 0.35 * len(settings), sharey=True)
    for panel, (name, values) in zip(axes, scores.items(), strict=True):
        for arm, own in values.groupby("arm", sort=False):
            means, colour = own.groupby("setting").mean().reindex(settings), colours[str(arm)]
            panel.plot(
                own, settings.get_indexer(own.index.get_level_values("setting")), ".", color=colour, alpha=0.5
            )
            panel.plot(means, range(len(settings)), "|", ms=14, mew=2, color=colour, label=arm)
        panel.set(xlabel=f"validation {name}", ylim=(len(settings) - 0.5, -0.5))
        panel.set_yticks(range(len(settings)), [each.replace(", ", "\n") for each in settings])
    spans = scores.groupby(["setting", "arm"]).mean().groupby("arm").agg(np.ptp).max()
    figure.suptitle(
        f"The settings move the mean by {' and '.join(f'{span:.1f} {name}' for name, span in spans.items())}"
    )
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.set_figwidth(WIDTH)
    return figure


def _leaders(scores: pd.DataFrame) -> str:
    means = scores.pivot_table("value", "arm", "task")
    near = {task: means.index[means[task] > means[task].max() - 1] for task in means}  # within 1 mAP
    leads = (
        f"{arms[0]} leads in {task.upper()}"
        if len(arms) == 1
        else f"{len(arms)} arms are level in {task.upper()}"
        for task, arms in near.items()
    )
    spans = (f"{np.ptp(means[task].dropna()):.1f}" for task in means)
    return f"On average, {' and '.join(leads)}. The arms span {' and '.join(spans)} mAP"


def _by_benchmark(axes: Axes, scores: pd.DataFrame, numbers: bool = True) -> None:
    rows = scores.assign(group=scores["benchmark"] + "\n" + scores["task"].str.upper(), bar=scores["arm"])
    _grouped(axes, rows.sort_values("task", kind="stable"), colours_of(scores["arm"]), numbers)


def _grouped(axes: Axes, rows: pd.DataFrame, colours: Mapping[str, str], numbers: bool) -> None:
    rows = rows.assign(overlap=rows["marks"].str.contains("overlap"))
    cells = rows.groupby(["group", "bar"]).agg({"value": "mean", "overlap": "any"})
    groups, width = rows["group"].unique().tolist(), 0.84 / len(colours)
    for place, group in enumerate(groups):
        shown = [name for name in colours if (group, name) in cells.index]
        for slot, name in enumerate(shown):
            value, overlap = cells.loc[group, name]
            middle = place + (slot - (len(shown) - 1) / 2) * width
            bar = axes.bar(
                middle, value, width, color=colours[name], ec="white", lw=0.4, hatch=OVERLAP * int(overlap)
            )
            if numbers:
                axes.bar_label(bar, fmt="%.0f", size=7.5)
    keys = [Patch(color=colour, label=name) for name, colour in colours.items()]
    if rows["overlap"].any():
        keys.append(Patch(fc="#555555", ec="white", hatch=OVERLAP, label="trained on some test people"))
    axes.legend(
        handles=keys, loc="lower left", bbox_to_anchor=(0, 1.02), ncols=6 if numbers else 3, fontsize=8
    )
    axes.set_xticks(range(len(groups)), groups)
    axes.set_ylabel("mAP")
