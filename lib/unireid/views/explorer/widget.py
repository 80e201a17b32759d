"""The controls, and what each of them does."""

from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import ipywidgets as ui
import numpy as np
import pandas as pd

from unireid.data.benchmarks import Benchmark
from unireid.utils.errors import MEBIBYTES, UserError
from unireid.views.explorer import cards
from unireid.views.explorer.embeddings import EmbeddingCache, Query, export
from unireid.views.explorer.plot import AP, HEIGHT, Plot, colouring
from unireid.views.layout import FAITHFULNESS

LISTED = 30
HINT = "Hover, click a point, or take the lasso from beside a plot. Any small points are captions."
TITLES = ["Worst queries, left", "Worst queries, right", "Changed most, right less left"]
NOBODY = np.empty(0, dtype=np.uint32)
AUTO = {"width": "auto"}
SHARE = {"flex": "1 1 0", "min_width": "0", "width": "auto"}


class PhotoButton(anywidget.AnyWidget):
    """Sends a file in parts, since Jupyter closes the connection on a message of over 10 MiB."""

    _esm = """
    // JupyterLab would take the arrow keys in a list for its own, and move to another cell.
    document.addEventListener("focusin", (event) => {
      event.target.closest(".unireid select")?.setAttribute("data-lm-suppress-shortcuts", "true");
    });
    export default { render({ model, el }) {
      el.innerHTML = `<button class="jupyter-button widget-button">Photo</button>
                      <input type="file" accept="image/*" hidden>`;
      const [button, input] = el.children, part = 2 ** 20;
      button.onclick = () => input.click();
      input.onchange = async () => {
        const content = await input.files[0].slice(0, LIMIT * part + 1).arrayBuffer();
        input.value = "";  // Choosing the same file again is then a change.
        for (let start = 0, last = false; !last; start += part) {
          last = start + part >= content.byteLength;
          model.send({ first: start === 0, last }, undefined, [content.slice(start, start + part)]);
        }
      };
    } };
    """.replace("LIMIT", str(MEBIBYTES["picture"]))

    def __init__(self, chosen: Callable[[bytes], None]) -> None:
        super().__init__()
        self._chosen = chosen
        self.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, bool], buffers: list[memoryview]) -> None:
        if message["first"]:
            self._parts: list[memoryview] = []
        self._parts += buffers
        if message["last"]:
            self._chosen(b"".join(self._parts))


class Controls(ui.VBox):
    selected: np.ndarray = NOBODY
    query: Query | None = None
    on_card: int | None = None  # the point that the card shows
    _is_busy = False

    def __init__(
        self, cache: EmbeddingCache, names: Sequence[str], benchmark: Benchmark, source: str
    ) -> None:
        self.cache = cache
        self.spaces = cache.spaces(names, [benchmark])

        every = tuple(cache.benchmarks)
        sets: dict[str, tuple] = {f"{each.name} ({each.task.upper()})": (each,) for each in every}
        if len(every) > 1:
            sets["all"] = every
        self.benchmarks = ui.Dropdown(options=sets, value=(benchmark,), description="Benchmark", layout=SHARE)
        self.colour = ui.Dropdown(description="Colour", layout=SHARE)
        self.centred = ui.Checkbox(description="Centre each modality", indent=False, layout=AUTO)
        self.save = ui.Button(description="Export Parquet")
        self.models = [ui.Dropdown(options=list(cache.models), value=name, layout=AUTO) for name in names]
        self.plots = [Plot() for _ in names]
        self.notes = [ui.HTML() for _ in names]
        self.card = ui.HTML(layout={"flex": "0 0 150px", "height": f"{HEIGHT + 48}px", "overflow": "auto"})
        self.legend = ui.HTML()
        self.text = ui.Text(
            placeholder="Describe someone, and press Enter", continuous_update=False, layout=SHARE
        )
        self.status = ui.HTML(layout=SHARE).add_class("status")
        self.results = ui.HTML()
        self.lists = [ui.Select(rows=6, layout=AUTO) for _ in TITLES[: 2 * len(names) - 1]]

        sides = zip(self.models, self.plots, self.notes, strict=True)
        listings = zip(map(ui.HTML, TITLES), self.lists, strict=False)
        self.listings = ui.HBox([ui.VBox(listing, layout=SHARE) for listing in listings])
        # A query's results must fit on a laptop's screen together with the plots.
        rows = [
            ui.HBox([self.benchmarks, self.colour, self.centred, self.save]),
            ui.HBox([*(ui.VBox(side, layout=SHARE) for side in sides), self.card]),
            self.legend,
            ui.HBox(
                [self.text, PhotoButton(lambda content: self._do(self._ask_photo, content)), self.status]
            ),
            self.results,
            self.listings,
            ui.HTML(cards.render("footer", source)),
        ]
        super().__init__(rows)
        self.add_class("unireid")
        self._do(self._show_spaces)
        self._listen()

    def _listen(self) -> None:
        def on(widget: Any, action: Callable[[Any], None], trait: str = "value") -> None:
            widget.observe(lambda change: self._do(action, change), trait)

        for widget in (self.benchmarks, self.centred, *self.models):
            on(widget, self._change_spaces)
        on(self.colour, self._draw)
        on(self.text, lambda change: self._ask(change.new.strip() or None))
        for listing in self.lists:
            on(listing, lambda change: self._ask(change.new))
        for plot in self.plots:
            on(plot, self._select, "selection")
            plot.observe(self._hover, "hovering")
        self.save.on_click(lambda _: self._do(self._export))

    def _do(self, action: Callable[..., None], *arguments: Any) -> None:
        """Acts on what the user did, and not on the changes that this makes to other controls."""
        if self._is_busy:
            return
        self._is_busy = True
        self._say(HINT)
        try:
            action(*arguments)
        except (UserError, OSError, KeyboardInterrupt) as error:  # A traceback would only reach the log.
            self._say(str(error) or "Interrupted.")
        finally:
            self._is_busy = False

    def _change_spaces(self, change: Any) -> None:
        self._say("Embedding and laying out. That can take minutes, and is kept for next time.")
        names = [model.value for model in self.models]
        try:
            self.spaces = self.cache.spaces(names, self.benchmarks.value, self.centred.value)
        except BaseException:  # The control must not name what is not shown.
            change.owner.value = change.old
            raise
        if change.owner is self.benchmarks:  # A point's number now means another point.
            self.selected = NOBODY
            self.on_card = None
            if isinstance(self.query, int):
                self.query = None
        self._say(HINT)
        self._show_spaces()

    def _show_spaces(self) -> None:
        table = self.spaces[0].points.table
        chosen = self.colour.value
        known = table.drop(columns=["role", "file", "path", "caption"]).dropna(axis=1, how="all")
        has_scores = any(np.isfinite(space.ap).any() for space in self.spaces)
        self.colour.options = [*known, AP] if has_scores else list(known)
        self.colour.value = next(
            name for name in (chosen, "person", "data set") if name in self.colour.options
        )
        self.listings.layout.display = None if has_scores else "none"
        self.centred.disabled = not (self.centred.value or table["caption"].count())
        for note, space in zip(self.notes, self.spaces, strict=True):
            note.value = cards.render("note", FAITHFULNESS.format(space.faithfulness))
        aps = [pd.Series(space.ap).dropna() for space in self.spaces]
        entries = [_entries(table, ap.sort_values(kind="stable"), "AP {:.0f}") for ap in aps]
        change = (aps[-1] - aps[0]).dropna()
        entries.append(_entries(table, change.sort_values(key=abs, ascending=False), "{:+.0f}"))
        for listing, options in zip(self.lists, entries, strict=False):
            listing.options = options
            listing.value = None
        self._draw()
        self._answer()

    def _draw(self, _: Any = None) -> None:
        for plot, space in zip(self.plots, self.spaces, strict=True):
            colours, legend = colouring(space, self.colour.value)
            plot.draw(space, colours)
        self.legend.value = cards.render("legend", legend)

    def _hover(self, change: Any) -> None:
        if change.new in range(len(self.spaces[0].xy)):
            self.on_card = change.new
            self.card.value = cards.hover(self.spaces, change.new)

    def _select(self, change: Any) -> None:
        points = NOBODY if change.new is None else change.new[change.new < len(self.spaces[0].xy)]
        if not np.array_equal(points, self.selected):  # The browser echoes what the other plot selected.
            self._ask(int(points[0]) if len(points) == 1 else None, points, in_use=change.owner)

    def _ask_photo(self, content: bytes) -> None:
        if len(content) > MEBIBYTES["picture"] * 2**20:
            raise UserError(f"That file is past the limit of {MEBIBYTES['picture']} MiB for any image.")
        self._ask(content)

    def _ask(self, query: Query | None, selected: Any = NOBODY, in_use: Plot | None = None) -> None:
        self.query = query
        self.on_card = query if isinstance(query, int) else None
        self.selected = np.array(selected if self.on_card is None else [query], np.uint32)
        # The other ways to ask are emptied, so that asking for the same again is a change.
        if not isinstance(query, str):
            self.text.value = ""
        for listing in self.lists:
            if listing.value != query:
                listing.value = None
        self._answer(in_use)

    def _answer(self, in_use: Plot | None = None) -> None:
        """Each plot zooms out to show the answer, but for the one that the user asked in."""
        html = cards.sheet(self.spaces[0].points, self.selected) if len(self.selected) > 1 else ""
        for plot, space in zip(self.plots, self.spaces, strict=True):
            strip, cross = ("", None) if self.query is None else cards.answer(space, self.query)
            html += strip
            plot.mark(self.selected, cross)
            if plot is not in_use:
                plot.reset_view()
        self.results.value = html
        self.card.value = "" if self.on_card is None else cards.hover(self.spaces, self.on_card)

    def _export(self) -> None:
        file = self.cache.exports / "points.parquet"
        number = 1
        while file.exists():
            number += 1
            file = file.with_stem(f"points-{number}")
        export(self.spaces, file)
        self._say(f"Saved {file}")

    def _say(self, message: str) -> None:
        self.status.value = cards.render("text", message)


def _entries(table: pd.DataFrame, values: pd.Series, form: str) -> list[tuple[str, int]]:
    """The first of these points. ipywidgets tells options apart by their labels, so each gets a number."""
    rows = table.loc[values.index[:LISTED]]
    names = rows["caption"].fillna(rows["file"].str.split("/").str[-1])
    return [
        (f"{number}. {form.format(values[point])}: {name[:120]}", point)
        for number, (point, name) in enumerate(names.items(), 1)
    ]
