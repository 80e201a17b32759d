"""The toy on its circle: as figures, as an animation, and with sliders."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle
from PIL import Image

from unireid.lab.toy import LOSSES, PERSON, STEPS, UMBRELLA, Toy, on_circle
from unireid.utils.files import atomic_write, require_own
from unireid.views.style import BLACK, BLUE, GREEN, GREY, PINK, RED, SIGNATURE, SKY, is_signed, panels, styled

COLOURS = np.array([GREEN, PINK, SKY])[PERSON]
KEYS = {
    "picture": ("o", "#555555"),
    "with an umbrella": ("^", "#555555"),
    "caption": ("x", "#555555"),
    "pull of identity": (">", BLUE),
    "pull of captions": (">", RED),
}
TICK = 3  # steps in a frame


@styled()
def toys(named: Mapping[str, Toy]) -> Figure:
    """A panel for each toy, as it is now."""
    figure, axes = panels(len(named), height=2.5)
    for panel, (name, toy) in zip(axes, named.items(), strict=True):
        _Dial(panel).show(toy)
        panel.set_title(name)
    _add_keys(figure, loc="outside lower center", ncols=len(KEYS))
    return figure


def toy_animation(toy: Toy, file: str | Path) -> None:
    """Train the toy, and save that as a GIF."""
    require_own(file := Path(file).expanduser(), is_signed)
    screen = _Screen()
    frames = [screen(toy), *(screen(toy.train(TICK)) for _ in range(STEPS // TICK // 2))]
    waits = [1200, *[120] * (len(frames) - 2), 2000]
    with atomic_write(file, is_signed) as draft:
        options = {"append_images": frames[1:], "duration": waits, "loop": 0, "comment": SIGNATURE}
        frames[0].save(draft, "gif", save_all=True, **options)


class ToyControls(widgets.HBox):
    """Sliders change the pulls where the points stand. Play trains, and stop goes back to the start."""

    def __init__(self) -> None:
        self.toy, self._screen = Toy(), _Screen()
        wide = {"style": {"description_width": "110px"}}
        self.controls = {
            "loss": widgets.SelectionSlider(options=list(LOSSES), description="caption loss", **wide),
            "identity_weight": widgets.FloatSlider(1, max=5, description="identity weight", **wide),
            "caption_weight": widgets.FloatSlider(1, max=5, description="caption weight", **wide),
            "detail": widgets.FloatSlider(self.toy.detail, max=1, description="caption detail", **wide),
            "frozen": widgets.Checkbox(description="freeze the pictures"),
        }
        self.play = widgets.Play(max=10_000, interval=100, show_repeat=False)
        self.picture, self.status = widgets.Image(format="png", width=460), widgets.Label()
        for control in [*self.controls.values(), self.play]:
            control.observe(self._update, "value")
        side = widgets.VBox([*self.controls.values(), self.play, self.status])
        super().__init__([self.picture, side], layout={"flex_flow": "row wrap", "align_items": "center"})
        self.add_class("unireid-toy")
        self._update({"owner": None})

    def _update(self, change: Mapping[str, Any]) -> None:
        for name, control in self.controls.items():
            setattr(self.toy, name, control.value)
        if change["owner"] is self.play:
            self.toy.train(TICK) if self.play.value else self.toy.reset()
        self._screen(self.toy).save(png := BytesIO(), "png", compress_level=1)
        self.picture.value = png.getvalue()
        cosine = self.toy.readings()["cosine of the pulls"]
        self.status.value = f"Step {self.toy.steps}. Cosine of the pulls: {cosine:+.2f}"


class _Dial:
    """Its artists are made once and then moved, which is far quicker than drawing anew."""

    def __init__(self, axes: Axes) -> None:
        axes.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), aspect="equal")
        axes.set_axis_off()
        axes.add_patch(Circle((0, 0), 1, fill=False, color=GREY))
        zeros, umbrella = np.zeros(len(PERSON)), UMBRELLA.numpy()
        self.pictures = [
            (
                rows,
                axes.scatter(
                    zeros[rows], zeros[rows], size, COLOURS[rows], marker=marker, ec=BLACK, zorder=3
                ),
            )
            for rows, size, marker in ((~umbrella, 90, "o"), (umbrella, 130, "^"))
        ]
        self.captions = axes.scatter(zeros, zeros, 50, COLOURS, marker="x", linewidths=2)
        self.ties = [axes.plot([], [], ":", color=colour, lw=1)[0] for colour in COLOURS]
        arrows: Any = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.009, "minlength": 0}
        self.pulls = [axes.quiver(*[zeros] * 4, color=colour, zorder=4, **arrows) for colour in (BLUE, RED)]
        self.readings = axes.text(0, 0, "", ha="center", va="center", size=8.5, zorder=5)
        self.readings.set_bbox({"fc": "white", "ec": "none", "alpha": 0.8})

    def show(self, toy: Toy) -> None:
        points, captions = on_circle(toy.pictures).numpy(), 0.8 * toy.captions().numpy()
        for rows, dots in self.pictures:
            dots.set_offsets(points[rows])
        self.captions.set_offsets(captions)
        for tie, *ends in zip(self.ties, points, captions, strict=True):
            tie.set_data(*np.transpose(ends))
        along = points[:, ::-1] * (-1, 1)
        for arrows, pull, radius in zip(self.pulls, toy.pulls(), (1.13, 1.24), strict=False):
            arrows.set_offsets(radius * points)
            # By the square root, so that a weak pull still shows beside a strong one.
            arrows.set_UVC(*(along * (pull.sign() * torch.tanh(1.2 * pull.abs().sqrt())).numpy()[:, None]).T)
            arrows.set_alpha(0.3 if toy.frozen else 1)
        lines = (f"{name.split(' of')[0]} {value:.2f}" for name, value in toy.readings().items())
        self.readings.set_text("\n".join(lines))


class _Screen:
    @styled()
    def __init__(self) -> None:
        self.canvas = FigureCanvasAgg(figure := Figure(figsize=(4.6, 4.6), dpi=100))
        _add_keys(figure, loc="lower center", ncols=3, fontsize=8)
        self.axes = figure.add_axes((0.05, 0.1, 0.9, 0.9))
        self.dial = _Dial(self.axes)
        self.axes.set_visible(False)
        self.canvas.draw()
        self.axes.set_visible(True)
        self.background = self.canvas.copy_from_bbox(figure.bbox)

    def __call__(self, toy: Toy) -> Image.Image:
        self.dial.show(toy)
        self.canvas.restore_region(self.background)
        self.axes.draw(self.canvas.get_renderer())
        return Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")


def _add_keys(figure: Figure, **options: Any) -> None:
    keys = [Line2D([], [], ls="", marker=marker, color=colour) for marker, colour in KEYS.values()]
    figure.legend(keys, KEYS, **options)
