"""The controls, and what each of them does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ipywidgets as ui
import numpy as np
import pandas as pd

from unireid.data.benchmarks import Benchmark
from unireid.utils.errors import UserError
from unireid.views.explorer import cards, colours, layouts
from unireid.views.explorer.plot import HEIGHT, Plot
from unireid.views.explorer.scene import Atlas, Scene
from unireid.views.explorer.space import Query

LISTED = 30
HINT = "Hover, click a point, or take the lasso from beside a plot. Small points are captions."
NOBODY = np.empty(0, dtype=np.uint32)
SHARE = {"flex": "1 1 0", "min_width": "0", "width": "auto"}


class Controls(ui.VBox):
    def __init__(self, atlas: Atlas, names: Sequence[str], benchmark: Benchmark, source: str) -> None:
        self.atlas, self.scene = atlas, atlas.scene(names, [benchmark])
        self.selected: np.ndarray = NOBODY
        self.query: Query | None = None
        self._is_busy = False

        every = tuple(atlas.catalog.benchmarks["test"])
        sets = [(f"{each.name} ({each.task.upper()})", (each,)) for each in every]
        self.benchmarks = ui.Dropdown(
            options=[*sets, ("all", every)], value=(benchmark,), description="Benchmark"
        )
        self.colour = ui.Dropdown(options=colours.choices(self.scene.points), description="Colour")
        self.centred = ui.Checkbox(
            description="Centre each modality", indent=False, layout={"width": "170px"}
        )
        self.runs = [
            ui.Dropdown(options=list(atlas.models), value=name, layout={"width": "auto"}) for name in names
        ]
        self.text = ui.Text(
            placeholder="Describe someone, and press Enter", continuous_update=False, layout=SHARE
        )
        self.photo = ui.FileUpload(accept="image/*", description="Photo")
        self.save = ui.Button(description="Export Parquet")
        titles = [f"Worst queries, {side}" for side in ("left", "right")[: len(names)]]
        titles += ["Changed most, right less left"] * (len(names) - 1)
        self.lists = [ui.Select(rows=6, layout={"width": "auto"}) for _ in titles]
        self.plots = [Plot() for _ in names]
        self.trust = [ui.HTML() for _ in names]
        self.legend, self.results, self.status = ui.HTML(), ui.HTML(), ui.HTML()
        self.card = ui.HTML(layout={"flex": "0 0 150px", "max_height": f"{HEIGHT}px", "overflow": "auto"})

        sides = zip(self.runs, (plot.box for plot in self.plots), self.trust, strict=True)
        listings = zip(map(ui.HTML, titles), self.lists, strict=True)
        rows = [
            ui.HBox(
                [self.benchmarks, self.colour, self.centred, self.save], layout={"flex_flow": "row wrap"}
            ),
            ui.HBox([*(ui.VBox(side, layout=SHARE) for side in sides), self.card]),
            self.legend,
            ui.HBox([self.text, self.photo]),
            self.status,
            self.results,
            ui.HBox([ui.VBox(listing, layout=SHARE) for listing in listings]),
        ]
        super().__init__([*rows, ui.HTML(cards.render("style") + cards.render("text", source))])
        self.add_class("unireid")
        self._listen()
        with self._working():
            self._show_scene()

    def _on(
        self, widget: Any, action: Callable[[Any], None], trait: str = "value", undone: bool = False
    ) -> None:
        def changed(change: Any) -> None:
            if not self._is_busy:  # Otherwise we made this change ourselves.
                with self._working():
                    try:
                        action(change.new)
                    except BaseException:  # The control must not name what is not shown.
                        if undone:
                            widget.value = change.old
                        raise

        widget.observe(changed, trait)

    def _listen(self) -> None:
        on = self._on
        for widget in (self.benchmarks, self.centred, *self.runs):
            on(widget, lambda _: self._change_scene(), undone=True)
        on(self.colour, lambda _: self._draw())
        on(self.text, lambda text: self._ask(text.strip() or None))
        on(self.photo, lambda files: self._ask(bytes(files[-1].content) if files else None))
        for listing in self.lists:
            on(listing, lambda point: self._select(NOBODY if point is None else np.array([point])))
        self.save.on_click(lambda _: self._export(self.atlas.cache.parent / "points.parquet"))

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._is_busy = True
        self._say(HINT)
        try:
            yield
        except (UserError, OSError, KeyboardInterrupt) as error:  # A traceback would only reach the log.
            self._say(str(error) or "Interrupted.")
        finally:
            self._is_busy = False

    def _change_scene(self) -> None:
        self._say("Embedding and laying out. That can take minutes, and is kept for next time.")
        scene = self.atlas.scene([run.value for run in self.runs], self.benchmarks.value, self.centred.value)
        if scene.points.benchmarks != self.scene.points.benchmarks:
            self.selected, self.query = NOBODY, None if isinstance(self.query, int) else self.query
            self.card.value = ""
        self.scene = scene
        self._say(HINT)
        self._show_scene()

    def _show_scene(self) -> None:
        scene, chosen = self.scene, self.colour.value
        self.colour.options = colours.choices(scene.points)
        self.colour.value = chosen if chosen in self.colour.options else "person"
        self.centred.disabled = not (self.centred.value or scene.points.is_caption.any())
        for note, side in zip(self.trust, scene.sides, strict=True):
            note.value = cards.render("text", layouts.in_words(side.faithfulness))
        entries = [
            _entries(scene, scene.worst(side, LISTED), "AP {:.0f}") for side in range(len(scene.sides))
        ]
        entries.append(_entries(scene, scene.most_changed(LISTED), "{:+.0f}"))
        for listing, options in zip(self.lists, entries, strict=False):
            listing.options, listing.value = options, None
        self._draw()

    def _draw(self) -> None:
        for plot, side in zip(self.plots, self.scene.sides, strict=True):
            colouring = colours.colouring(side.space, self.colour.value)
            plot.draw(side, colouring)
            self._on(
                plot.widget, lambda points: self._select(NOBODY if points is None else points), "selection"
            )
            plot.widget.observe(lambda change: self._hover(change.new), "hovering")
        self.legend.value = cards.render("legend", colouring.legend)
        self._answer()

    def _hover(self, point: int | None) -> None:
        if point is not None and 0 <= point < len(self.scene.points):
            self.card.value = cards.hover(self.scene, point)

    def _select(self, points: np.ndarray) -> None:
        if not np.array_equal(points, self.selected):  # The browser echoes what the other plot selected.
            self._ask(int(points[0]) if len(points) == 1 else None, points)

    def _ask(self, query: Query | None, selected: np.ndarray = NOBODY) -> None:
        self.query, self.selected = query, selected.astype(np.uint32)
        # Emptied, so that asking for the same again is a change.
        self.text.value = self.text.value if isinstance(query, str) else ""
        self.photo.value = ()
        for listing in self.lists:
            listing.value = listing.value if listing.value == query else None
        self._answer()

    def _answer(self) -> None:
        parts = [cards.sheet(self.scene.points, self.selected)] if len(self.selected) > 1 else []
        for plot, (space, places, _) in zip(self.plots, self.scene.sides, strict=True):
            html, ranking = ("", None) if self.query is None else cards.answer(space, self.query)
            parts.append(html)
            plot.show(self.selected, layouts.landing(places, ranking.nearest) if ranking else None)
        self.results.value = "".join(parts)

    def _export(self, file: Path) -> None:
        with self._working():
            self.scene.export(file)
            self._say(f"Saved {file}")

    def _say(self, message: str) -> None:
        self.status.value = cards.render("text", message)


def _entries(scene: Scene, values: pd.Series, form: str) -> list[tuple[str, int]]:
    rows = scene.points.table.loc[values.index]
    names = rows["caption"].fillna(rows["file"].str.split("/").str[-1])
    # ipywidgets tells options apart by their labels, so each gets a number.
    numbered = enumerate(zip(values.index.tolist(), values, names, strict=True), 1)
    return [(f"{n}. {form.format(value)}: {name[:120]}", point) for n, (point, value, name) in numbered]
