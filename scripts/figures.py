"""Draws the figures of the README and the findings, from the scorecards in `outputs/published/`."""

import textwrap
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.data.simulation.drawing import invent_camera, photograph
from unireid.data.simulation.people import Look, invent_person
from unireid.views.style import save_figure

ROOT = Path(__file__).parents[1]
PROFILES = {"demo": "simulated", "laptop_clip": "real", "laptop_clip_2_blocks": "real, two blocks trained"}
BLUE, ORANGE, GREEN, RED, PURPLE = sns.color_palette("colorblind", 5)
COLOURS = {
    "simulated": BLUE,
    f"real, on {OWN_CAMERAS}": PURPLE,
    "real, on new cameras or text": RED,
    "real, two blocks trained": "darkgrey",
}
TASKS = {"i2i": "photo queries", "t2i": "text queries", "both": "both kinds of query"}


def verdicts() -> pd.DataFrame:
    cards = [
        pd.read_csv(ROOT / f"outputs/published/{name}/tables/scorecard.csv").assign(data=title)
        for name, title in PROFILES.items()
    ]
    return pd.concat(cards, ignore_index=True).dropna(subset="ours").fillna({"cameras": ""})


def seeds_of(rows: pd.DataFrame) -> str:
    count = int(rows["seeds"].min())
    return "one seed" if count == 1 else f"{count} seeds"


def problem() -> Figure:
    rng = np.random.default_rng(3)
    first = invent_person(rng)
    look_alike = replace(first, build=first.build + 0.25, skin=(235, 195, 165))
    shots = [("Person A", first, False), ("Person A", first, True), ("Person B", look_alike, True)]
    figure, ax = plt.subplots(figsize=(7.6, 2.7), layout="constrained")
    for place, (name, person, has_umbrella) in enumerate(shots):
        image = photograph(person, Look(False, has_umbrella, False), invent_camera(0.1, rng), rng)
        ax.imshow(image, extent=(3 * place, 3 * place + 1, 0, 2), interpolation="bicubic")
        ax.text(3 * place + 0.5, -0.08, name, ha="center", va="top")
    pulls = [
        (2, BLUE, "Photo queries", "need these two close:\nthey show one person"),
        (5, RED, "Text queries", "need these two close:\none description fits both"),
    ]
    for middle, colour, title, reason in pulls:
        for side in (-1, 1):
            arrow = {"arrowstyle": "-|>", "color": colour, "lw": 2}
            ax.annotate("", (middle + 0.05 * side, 1), (middle + 0.9 * side, 1), arrowprops=arrow)
        ax.text(middle, 1.2, title, ha="center", color=colour, size="large")
        ax.text(middle, 0.8, reason, ha="center", va="top")
    ax.set(xlim=(0, 7), ylim=(-0.3, 2))
    ax.set_axis_off()
    return figure


def conflict() -> Figure:
    """The identity-trained encoder, unfrozen less frozen."""
    rows = verdicts()
    rows = rows[rows["claim"].str.startswith("Freezing an identity-trained")]
    figure, axes = plt.subplots(
        1, 2, figsize=(7.6, 3.2), sharey=True, width_ratios=[2, 3], layout="constrained"
    )
    for ax, data in zip(axes, ["simulated", "real"], strict=True):
        own = rows[rows["data"] == data]
        gains = np.where(
            own["task"] == "i2i", -own["ours"], own["ours"]
        )  # The photo claim is about freezing.
        cameras = own["cameras"].map({OWN_CAMERAS: ",\nknown cameras", NEW_CAMERAS: ",\nnew cameras", "": ""})
        colours = [BLUE if task == "i2i" else RED for task in own["task"]]
        bars = ax.bar(
            own["task"].map(TASKS) + cameras, gains, 0.6, yerr=own["high"] - own["ours"], color=colours
        )
        ax.bar_label(bars, fmt="{:+.1f}", padding=2)
        ax.axhline(0, color="black", linewidth=0.8)
        ax.set_title(f"{data.capitalize()} people, {seeds_of(own)}")
        ax.margins(y=0.15)
    axes[0].set_ylabel("change in mAP")
    figure.suptitle("What happens if captions may train the image encoder after stage 1")
    sns.despine(figure)
    return figure


def forest() -> Figure:
    rows = verdicts().query("family == 'paper'")
    rows["series"] = rows["data"].replace("real", "real, on new cameras or text")
    rows.loc[rows["cameras"] == OWN_CAMERAS, "series"] = f"real, on {OWN_CAMERAS}"
    claims = rows.drop_duplicates(["id", "task"]).set_index(["id", "task"])
    rows["place"] = claims.index.get_indexer(pd.MultiIndex.from_frame(rows[["id", "task"]]))
    figure, ax = plt.subplots(figsize=(9.5, 10), layout="constrained")
    for place in range(0, len(claims), 2):
        ax.axhspan(place - 0.5, place + 0.5, color="whitesmoke", zorder=0)
    ax.axvline(0, color="black", linewidth=0.8)
    sizes = pd.to_numeric(claims["paper"], errors="coerce")
    ax.plot(sizes, np.arange(len(claims)) - 0.34, "kD", markersize=5, label="the paper")
    for shift, (series, colour) in zip([-0.17, 0, 0.17, 0.34], COLOURS.items(), strict=True):
        own = rows[rows["series"] == series]
        label = f"{series} ({seeds_of(own)})"
        half = own["high"] - own["ours"]
        ax.errorbar(own["ours"], own["place"] + shift, xerr=half, fmt="o", ms=4, color=colour, label=label)
    words = [
        f"{id}  {claim}" if TASKS[task] in claim else f"{id}  {claim} ({TASKS[task]})"
        for (id, task), claim in claims["claim"].items()
    ]
    ax.set_yticks(range(len(claims)), [textwrap.fill(line, 52) for line in words])
    ax.set_xscale("asinh", linear_width=4)
    ticks = [-10, -5, -2, 0, 2, 5, 10, 20, 30]
    ax.set_xticks(ticks, map(str, ticks))
    ax.minorticks_off()
    ax.set(ylim=(len(claims) - 0.5, -0.5), xlabel="difference in mAP, on a compressed axis")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    sns.despine(figure)
    return figure


if __name__ == "__main__":
    sns.set_theme(style="ticks", font_scale=0.85)
    intervals = "Lines are 95% intervals."
    for draw, source in {problem: "simulated people", conflict: intervals, forest: intervals}.items():
        save_figure(draw(), ROOT / f"docs/pictures/{draw.__name__}.png", source)
