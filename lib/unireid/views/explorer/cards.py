"""The explorer's HTML. All of it passes through one escaping template, so users' text stays text."""

import base64
import warnings
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from unireid.data.images import read_image, read_images
from unireid.models.model import ReidModel, evaluating
from unireid.search.index import SIMULATED
from unireid.utils.errors import UserError
from unireid.utils.points import unicode
from unireid.views.explorer.embeddings import EmbeddingSpace, Points, Query, Ranking

SIZE = (128, 64)
SHEET = 60  # points that a contact sheet shows


def render(macro: str, *arguments: Any, **values: Any) -> str:
    html = getattr(PAGES.get_template("cards.html").module, macro)(*arguments, **values)
    return unicode(f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>')


def hover(spaces: list[EmbeddingSpace], point: int) -> str:
    aps = [space.ap[point] for space in spaces if not np.isnan(space.ap[point])]
    return render("hover", spaces[0].points.table.iloc[point].dropna().to_dict(), aps)


def sheet(points: Points, selected: np.ndarray) -> str:
    ordered = points.table.iloc[selected].sort_values(["person", "role"])
    shown = ordered.iloc[np.linspace(0, len(ordered) - 1, min(SHEET, len(ordered)), dtype=int)]
    return render("sheet", shown.fillna("").to_dict("records"), len(ordered), ordered["person"].nunique())


def answer(space: EmbeddingSpace, query: Query) -> tuple[str, np.ndarray | None]:
    """The ranked strip and where the query lands, or why this model has neither."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            ranking = space.rank(query)
        return _strip(space, query, ranking, [warning.message for warning in caught or ()]), ranking.xy
    except UserError as error:
        return render("text", f"{space.name}: {error}"), None


def selected_patches(model: ReidModel, path: str) -> np.ndarray:
    """For each cell of the tower's grid, whether the token-selection head takes it."""
    height, width = size = model.spec.image.size
    with evaluating(model):
        attention = model.image_features(read_images([path], size).to(model.device), ["t2i"])[
            "t2i"
        ].attention[0]
    rows = cells = len(attention)  # Our small tower has stripes.
    if model.spec.image.library != "unireid":
        # A CNN's grid follows from its stride, which only the number of cells gives away.
        divisors = [count for count in range(1, cells + 1) if cells % count == 0]
        rows = min(divisors, key=lambda count: abs(count**2 / cells - height / width))
    return _is_top(attention, model.kept(cells)).reshape(rows, -1)


def selected_words(model: ReidModel, text: str) -> list[tuple[str, bool]]:
    """The tokens that fit the context, each with whether the token-selection head takes it."""
    tower = model.text_tower
    with evaluating(model):
        attention = tower(tower.tokenizer([text])).attention[0, 1:-1]
    is_selected = _is_top(attention, model.kept(tower.spec.context - 2))
    return list(zip(tower.tokenizer.spelt(text), is_selected.tolist(), strict=False))


def _strip(space: EmbeddingSpace, query: Query, ranking: Ranking, notes: list[Any]) -> str:
    model = space.models["t2i"]
    table = space.points.table
    found = table.iloc[ranking.found].assign(cosine=ranking.cosines, is_match=ranking.is_match)
    details: dict[str, Any] = {"first": ranking.first_match}
    asked: Any = query
    if isinstance(query, int):
        asked = table["caption" if ranking.task == "t2i" else "path"][query]
        if ranking.is_match is not None:
            details["ap"] = space.ap[query]
    elif isinstance(query, bytes):
        asked = BytesIO(query)
        if model.spec.simulated:
            notes.append(SIMULATED)
    if ranking.task == "i2i":
        image = read_image(asked, SIZE)
    else:  # The best match stands in for the query, with what the token heads took from both.
        path = found["path"].iloc[0]
        image = read_image(path, SIZE)
        details["words"] = selected_words(model, asked)
        if model.spec.heads.token_dim:
            mask = Image.fromarray(selected_patches(model, path)).resize(SIZE[::-1])
            image = np.where(np.asarray(mask)[..., None], image, image // 4)
            details["room"] = model.kept(model.text_tower.spec.context - 2)
    return render("ranking", space.name, _data_url(image), found.to_dict("records"), notes, **details)


def _is_top(attention: torch.Tensor, count: int) -> np.ndarray:
    ranks = attention.argsort(descending=True).argsort()
    return (ranks < count).cpu().numpy()


def _data_url(image: np.ndarray) -> str:
    content = BytesIO()
    Image.fromarray(image).save(content, "jpeg", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _thumbnail(path: str) -> str:
    try:
        return _data_url(read_image(path, SIZE))
    except UserError:  # It has gone since it was embedded, and the page shows its name.
        return "data:,"


PAGES = jinja2.Environment(loader=jinja2.PackageLoader("unireid.views.explorer", "."), autoescape=True)
PAGES.filters["thumbnail"] = _thumbnail
