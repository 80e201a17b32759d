"""The lab's figures: forgetting through stage 2, the map of when freezing pays, and the remedies."""

from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from unireid.lab.linear import GRID
from unireid.views.pictures import thumbnail_at
from unireid.views.style import BLACK, BLUE, GREEN, GREY, MARKERS, ORANGE, colours_of, panels, styled

TASKS = {"i2i": "Photo queries (I2I), mAP", "t2i": "Text queries (T2I), mAP"}
PROBES = {"unnamed": "Cues that no caption names, % right", "passing": "Things that come and go, % right"}
AXES = {"passing": "strength of things that come and go", "gap": "how new the target's cameras are"}


@styled()
def forgetting(curves: pd.DataFrame, kept: pd.DataFrame | None = None) -> Figure:
    """Both tasks by step, and beside them any probes. The title compares the second arm with the first."""
    tables = [(curves, column, title) for column, title in TASKS.items()]
    tables += [(kept, column, title) for column, title in PROBES.items() if kept is not None]
    tables = [(table, column, title) for table, column, title in tables if table[column].notna().any()]
    figure, axes = panels(len(tables), columns=2, height=2.9, sharex=True)
    colours = colours_of(curves["arm"])
    for panel, (table, column, title) in zip(axes, tables, strict=True):
        for arm, rows in table.groupby("arm", sort=False):
            marker = MARKERS[list(colours).index(arm) % len(MARKERS)]
            panel.plot(rows["step"], rows[column], marker=marker, ms=4, color=colours[str(arm)], label=arm)
        panel.set(title=title, xlabel="steps of stage 2")
        panel.tick_params(labelbottom=True)
    ends = curves.groupby("arm", sort=False)[list(TASKS)].last()
    i2i, t2i = ends.iloc[1] - ends.iloc[0]
    on_text = f", and {_apart(t2i)} it on text" * pd.notna(t2i)
    figure.suptitle(f"{ends.index[1]} ends {_apart(i2i)} {ends.index[0]} on photos{on_text}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


@styled()
def drift(pictures: pd.DataFrame, embeddings: Mapping[int, np.ndarray], *steps: int) -> Figure:
    """The person whose pictures part the most, at these steps, in the plane that best shows them parting."""
    first, last = (embeddings[step] for step in (min(embeddings), max(embeddings)))
    people = pictures.groupby("person").indices.values()
    own = max(people, key=lambda rows: _likeness(first[rows]) - _likeness(last[rows]))
    plane = np.linalg.svd(last[own] - last[own].mean(axis=0))[2][:2].T
    places = {step: (rows - rows[own].mean(axis=0)) @ plane for step, rows in embeddings.items()}
    reach = 1.3 * max(np.abs(each[own]).max() for each in places.values()) or 1
    figure, axes = panels(len(steps), height=3.6)
    for panel, step in zip(axes, steps, strict=True):
        panel.scatter(places[step][:, 0], places[step][:, 1], s=6, color=GREY, alpha=0.6)
        for row in own:
            thumbnail_at(panel, pictures["path"].iloc[row], places[step][row], ORANGE)
        panel.set(xlim=(-reach, reach), ylim=(-reach, reach), xticks=[], yticks=[])
        panel.set_title(f"Step {step}: their mean cosine is {_likeness(embeddings[step][own]):.2f}")
    has_parted = _likeness(last[own]) < _likeness(first[own])
    figure.suptitle("One person's pictures move apart" if has_parted else "Nobody's pictures move apart")
    return figure


@styled()
def freezing_map(cells: pd.DataFrame) -> Figure:
    """`linear.cells`: a panel for each share of identity that captions cannot name."""
    figure, axes = panels(cells.index.get_level_values("unnamed").nunique(), height=3.2, sharey=True)
    most = cells["i2i"].abs().max()
    for panel, (unnamed, rows) in zip(axes, cells["i2i"].groupby("unnamed"), strict=True):
        gains = rows.droplevel("unnamed").unstack()
        x, y = gains.columns, gains.index
        shades = panel.pcolormesh(x, y, gains, cmap="RdBu", vmin=-1.4 * most, vmax=1.4 * most)
        # The edge values reach to the border, so that the line does too.
        wide = [np.pad(axis, 1, "reflect", reflect_type="odd") for axis in (x, y)]
        limits = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}
        if gains.min(axis=None) < 0 < gains.max(axis=None):
            panel.contour(*wide, np.pad(gains, 1, "edge"), [0], colors=BLACK, linewidths=2)
        for (passing, gap), gain in gains.stack().items():
            label = f"{gain:+.{int(abs(gain) < 1)}f}"
            panel.text(gap, passing, label, ha="center", va="center", bbox={"fc": "w", "lw": 0, "pad": 1.5})
        panel.set(
            title=f"{unnamed:.0%} of identity has no name", xlabel=AXES["gap"], xticks=x, yticks=y, **limits
        )
    axes[0].set_ylabel(AXES["passing"])
    figure.colorbar(shades, ax=axes, label="I2I mAP: frozen minus unfrozen")
    wins = f"{(cells['i2i'] > 0).sum()} of {len(cells)}"
    figure.suptitle(f"Freezing helps photo queries in {wins} settings (blue), and hurts in the rest (red)")
    return figure


def cell_curves(curves: pd.DataFrame, **cell: float) -> Figure:
    """One cell of `linear.sweep`, as the mean of its seeds."""
    rows = curves[(curves[list(cell)] == pd.Series(cell)).all(axis=1)]
    rows = rows.assign(arm=rows["frozen"].map({True: "frozen", False: "unfrozen"}))
    return forgetting(rows.groupby(["arm", "step"], as_index=False)[list(TASKS)].mean())


@styled()
def cosine_test(cells: pd.DataFrame) -> Figure:
    """`linear.cells`: the gradients' cosine against the harm that it is meant to detect."""
    figure, (axes,) = panels(1, height=3.2)
    axes.scatter(cells["i2i"], cells["cosine"], color=BLUE)
    axes.axhline(0, color=GREY, lw=0.8)
    axes.set(xlabel="I2I mAP that unfreezing loses", ylabel="cosine of the two gradients", ylim=(-1, 1))
    worst = cells.loc[cells["i2i"].idxmax()]
    figure.suptitle(f"Where unfreezing loses {worst['i2i']:.0f} mAP, the cosine reads {worst['cosine']:+.2f}")
    return figure


@styled()
def frontier(averages: Mapping[str, pd.DataFrame], reference: str, goal: float) -> Figure:
    """For each table of mAP by arm and task, what each arm gains over `reference`. `goal` is for T2I."""
    arms = list(dict.fromkeys(arm for table in averages.values() for arm in table.index))
    figure, axes = panels(len(TASKS), height=0.6 + 0.22 * len(arms), sharey=True)
    gains = {name: (table - table.loc[reference]).reindex(arms) for name, table in averages.items()}
    for panel, (task, title) in zip(axes, TASKS.items(), strict=True):
        for (name, table), face in zip(reversed(gains.items()), [BLUE, *["none"] * len(gains)], strict=False):
            panel.scatter(table[task], range(len(arms)), fc=face, ec=BLUE, label=name, zorder=3)
        _reference_lines(panel, goal if task == "t2i" else None)
        panel.set(title=title, xlabel=f"gain over {reference}", yticks=range(len(arms)), yticklabels=arms)
    axes[0].invert_yaxis()
    name, first = next(iter(gains.items()))
    best = first.loc[first["i2i"] >= 0, "t2i"]
    figure.suptitle(
        f"On {name}, {best.idxmax()} gains most on text without losing on photos: {best.max():+.1f} mAP"
    )
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def drift_slider(pictures: pd.DataFrame, embeddings: Mapping[int, np.ndarray]) -> Any:
    return _sliders(lambda step: drift(pictures, embeddings, step), {"step": list(embeddings)})


def map_sliders(curves: pd.DataFrame) -> Any:
    return _sliders(
        lambda **cell: cell_curves(curves, **cell), {name: curves[name].unique().tolist() for name in GRID}
    )


def _sliders(draw: Callable[..., Figure], options: Mapping[str, list[Any]]) -> Any:
    import ipywidgets as widgets

    sliders = {name: widgets.SelectionSlider(options=own, description=name) for name, own in options.items()}
    picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    @styled()
    def redraw(change: Any = None) -> None:
        draw(**{name: slider.value for name, slider in sliders.items()}).savefig(png := BytesIO(), dpi=90)
        picture.value = png.getvalue()

    for slider in sliders.values():
        slider.continuous_update = False
        slider.observe(redraw, "value")
    redraw()
    return widgets.VBox([*sliders.values(), picture]).add_class("unireid-sliders")


def _reference_lines(axes: Axes, goal: float | None) -> None:
    axes.grid(axis="y", color="#EEEEEE")
    axes.axvline(0, color=BLACK, lw=0.8)
    if goal is not None:
        axes.axvline(goal, color=GREEN, ls="--", label="the goal")


def _likeness(rows: np.ndarray) -> float:
    """The mean cosine between these unit rows. One alone is like itself."""
    return float((rows @ rows.T)[np.triu_indices(len(rows), 1)].mean()) if len(rows) > 1 else 1.0


def _apart(difference: float) -> str:
    return f"{abs(difference):.1f} mAP {'below' if difference < 0 else 'above'}"
