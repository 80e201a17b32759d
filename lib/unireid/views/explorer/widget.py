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
from unireid.views.explorer.plot import HEIGHT, Plot, colour_choices, colouring
from unireid.views.layout import FAITHFULNESS

LISTED = 30
HINT = "Hover, click a point, or take the lasso from beside a plot. Small points are captions."
PROMPT = "Describe someone, and press Enter"
NOBODY = np.empty(0, dtype=np.uint32)
AUTO, SHARE = {"width": "auto"}, {"flex": "1 1 0", "min_width": "0", "width": "auto"}


class PhotoButton(anywidget.AnyWidget):
    """Sends a file in parts, since Jupyter closes the connection on a message of over 10 MiB."""

    _esm = """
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
        self._chosen, self._content = chosen, bytearray()
        self.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, bool], buffers: list[memoryview]) -> None:
        if message["first"]:
            self._content.clear()
        self._content += b"".join(buffers)
        if message["last"]:
            self._chosen(bytes(self._content))


class Controls(ui.VBox):
    def __init__(
        self, cache: EmbeddingCache, names: Sequence[str], benchmark: Benchmark, source: str
    ) -> None:
        self.cache, self.spaces, self._is_busy = cache, cache.spaces(names, [benchmark]), False
        self.selected: np.ndarray = NOBODY
        self.query: Query | None = None

        every = tuple(cache.catalog.benchmarks["test"])
        sets = [*((f"{each.name} ({each.task.upper()})", (each,)) for each in every), ("all", every)]
        self.benchmarks = ui.Dropdown(options=sets, value=(benchmark,), description="Benchmark", layout=SHARE)
        self.colour = ui.Dropdown(description="Colour", layout=SHARE)
        self.centred = ui.Checkbox(description="Centre each modality", indent=False, layout=AUTO)
        self.save = ui.Button(description="Export Parquet")
        self.models = [ui.Dropdown(options=list(cache.models), value=name, layout=AUTO) for name in names]
        self.plots, self.notes = [Plot() for _ in names], [ui.HTML() for _ in names]
        self.card = ui.HTML(layout={"flex": "0 0 150px", "height": f"{HEIGHT + 48}px", "overflow": "auto"})
        self.text = ui.Text(placeholder=PROMPT, continuous_update=False, layout=SHARE)
        self.photo = PhotoButton(lambda content: self._do(self._ask_photo, content))
        self.legend, self.status, self.results = ui.HTML(), ui.HTML(), ui.HTML()
        titles = ["Worst queries, left", "Worst queries, right", "Changed most, right less left"]
        self.lists = [ui.Select(rows=6, layout=AUTO) for _ in titles[: 2 * len(names) - 1]]

        sides = zip(self.models, self.plots, self.notes, strict=True)
        listings = zip(map(ui.HTML, titles), self.lists, strict=False)
        # A query's results must fit on a laptop's screen together with the plots.
        rows = [
            ui.HBox([self.benchmarks, self.colour, self.centred, self.save]),
            ui.HBox([*(ui.VBox(side, layout=SHARE) for side in sides), self.card]),
            self.legend,
            ui.HBox([self.text, self.photo]),
            self.status,
            self.results,
            ui.HBox([ui.VBox(listing, layout=SHARE) for listing in listings]),
            ui.HTML(cards.render("style") + cards.render("text", source)),
        ]
        super().__init__(rows)
        self.add_class("unireid")
        self._do(self._show_spaces)
        self._listen()

    def _listen(self) -> None:
        def on(widget: Any, trait: str, action: Callable[[Any], None]) -> None:
            widget.observe(lambda change: self._do(action, change), trait)

        for widget in (self.benchmarks, self.centred, *self.models):
            on(widget, "value", self._change_spaces)
        on(self.colour, "value", lambda _: self._draw())
        on(self.text, "value", lambda change: self._ask(change.new.strip() or None))
        for listing in self.lists:
            on(listing, "value", lambda change: self._ask(change.new))
        for plot in self.plots:
            on(plot, "selection", lambda change: self._select(change.new))
            plot.observe(lambda change: self._hover(change.new), "hovering")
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
        if change.owner is self.benchmarks:
            self.selected, self.query = NOBODY, None if isinstance(self.query, int) else self.query
            self.card.value = ""
        self._say(HINT)
        self._show_spaces()

    def _show_spaces(self) -> None:
        points, chosen = self.spaces[0].points, self.colour.value
        self.colour.options = colour_choices(points)
        self.colour.value = chosen if chosen in self.colour.options else "person"
        self.centred.disabled = not (self.centred.value or points.is_caption.any())
        for note, space in zip(self.notes, self.spaces, strict=True):
            note.value = cards.render("note", FAITHFULNESS.format(space.faithfulness))
        aps = [pd.Series(space.ap) for space in self.spaces]
        entries = [_entries(points.table, ap.dropna().nsmallest(LISTED), "AP {:.0f}") for ap in aps]
        change = (aps[-1] - aps[0]).dropna()
        entries.append(_entries(points.table, change[change.abs().nlargest(LISTED).index], "{:+.0f}"))
        for listing, options in zip(self.lists, entries, strict=False):
            listing.options, listing.value = options, None
        self._draw()
        self._answer()

    def _draw(self) -> None:
        for plot, space in zip(self.plots, self.spaces, strict=True):
            colours, legend = colouring(space, self.colour.value)
            plot.draw(space, colours)
        self.legend.value = cards.render("legend", legend)

    def _hover(self, point: int | None) -> None:
        if point is not None and 0 <= point < len(self.spaces[0].xy):
            self.card.value = cards.hover(self.spaces, point)

    def _select(self, points: np.ndarray | None) -> None:
        points = NOBODY if points is None else points[points < len(self.spaces[0].xy)]
        if not np.array_equal(points, self.selected):  # The browser echoes what the other plot selected.
            self._ask(int(points[0]) if len(points) == 1 else None, points)

    def _ask_photo(self, content: bytes) -> None:
        if len(content) > MEBIBYTES["picture"] * 2**20:
            raise UserError(f"That file is past the limit of {MEBIBYTES['picture']} MiB for any picture.")
        self._ask(content)

    def _ask(self, query: Query | None, selected: np.ndarray = NOBODY) -> None:
        self.query, self.selected = (
            query,
            np.array([query] if isinstance(query, int) else selected, np.uint32),
        )
        # Emptied, so that asking for the same again is a change.
        self.text.value = self.text.value if isinstance(query, str) else ""
        for listing in self.lists:
            listing.value = listing.value if listing.value == query else None
        self._answer()

    def _answer(self) -> None:
        parts = [cards.sheet(self.spaces[0].points, self.selected)] if len(self.selected) > 1 else []
        for plot, space in zip(self.plots, self.spaces, strict=True):
            html, cross = ("", None) if self.query is None else cards.answer(space, self.query)
            parts.append(html)
            plot.mark(self.selected, cross)
        self.results.value = "".join(parts)

    def _export(self) -> None:
        export(self.spaces, file := self.cache.folder.parent / "points.parquet")
        self._say(f"Saved {file}")

    def _say(self, message: str) -> None:
        self.status.value = cards.render("text", message)


def _entries(table: pd.DataFrame, values: pd.Series, form: str) -> list[tuple[str, int]]:
    rows = table.loc[values.index]
    names = rows["caption"].fillna(rows["file"].str.split("/").str[-1])
    # ipywidgets tells options apart by their labels, so each gets a number.
    numbered = enumerate(zip(values.index.tolist(), values, names, strict=True), 1)
    return [(f"{n}. {form.format(value)}: {name[:120]}", point) for n, (point, value, name) in numbered]
