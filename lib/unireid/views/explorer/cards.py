"""The explorer's HTML. All of it passes through one escaping template, so users' text stays text."""

import base64
import warnings
from functools import cache
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import torch
from PIL import Image

from unireid.data.images import as_batch, read_image
from unireid.models.model import ReidModel, evaluating
from unireid.search import SIMULATED
from unireid.utils.errors import UserError
from unireid.views.explorer.embeddings import EmbeddingSpace, Points, Query, Ranking, unicode

SIZE, SHEET = (128, 64), 60


def render(macro: str, *arguments: Any) -> str:
    return unicode(
        f'<div class="tex2jax_ignore mathjax_ignore">{getattr(_macros(), macro)(*arguments)}</div>'
    )


def hover(spaces: list[EmbeddingSpace], point: int) -> str:
    row = spaces[0].points.table.iloc[point]
    facts = row[["person", "camera", "role", "file"]].dropna().to_dict()
    if aps := [f"{space.ap[point]:.0f}" for space in spaces if not np.isnan(space.ap[point])]:
        facts["AP"] = " and ".join(aps)
    return render("hover", row, facts)


def sheet(points: Points, selected: np.ndarray) -> str:
    ordered = selected[np.lexsort((points.is_caption[selected], points.person[selected]))]
    shown = ordered[np.linspace(0, len(ordered) - 1, min(SHEET, len(ordered))).round().astype(int)]
    people = len(set(points.person[selected]) - {-1})
    return render("sheet", points.table.iloc[shown].to_dict("records"), len(selected), people)


def answer(space: EmbeddingSpace, query: Query) -> tuple[str, np.ndarray | None]:
    """The ranked strip and where the query lands, or why this model has neither."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            ranking = space.rank(query)
        return _strip(space, query, ranking, [str(warning.message) for warning in caught or ()]), ranking.xy
    except UserError as error:
        return render("text", f"{space.name}: {error}"), None


def selected_patches(model: ReidModel, picture: np.ndarray) -> np.ndarray:
    """For each cell of the tower's grid, whether the token-selection head takes it."""
    with evaluating(model):
        features = model.image_features(as_batch(np.stack([picture])).to(model.device), ["t2i"])["t2i"]
    cells, (height, width) = features.attention.shape[1], picture.shape[:2]
    # A CNN's grid follows from its stride, which only the number of cells gives away.
    divisors = (rows for rows in range(1, cells + 1) if cells % rows == 0)
    rows = min(divisors, key=lambda rows: abs(rows**2 / cells - height / width))
    is_striped = model.spec.image.library == "unireid"
    return _is_top(features.attention[0], model.kept(cells)).reshape(cells if is_striped else rows, -1)


def selected_words(model: ReidModel, text: str) -> list[tuple[str, bool]]:
    """The tokens that fit the context, each with whether the token-selection head takes it."""
    tower = model.text_tower
    with evaluating(model):
        attention = tower(tower.tokenizer([text])).attention[0, 1:-1]
    is_selected = _is_top(attention, model.kept(tower.spec.context - 2))
    return list(zip(tower.tokenizer.spelt(text), is_selected.tolist(), strict=False))


def _strip(space: EmbeddingSpace, query: Query, ranking: Ranking, notes: list[str]) -> str:
    model, table, is_text = space.models["t2i"], space.points.table, ranking.task == "t2i"
    found, summary = table.iloc[ranking.found].to_dict("records"), ""
    asked: Any = BytesIO(query) if isinstance(query, bytes) else query
    if isinstance(query, int):
        asked, ap, first = (
            table["caption" if is_text else "path"][query],
            space.ap[query],
            ranking.first_match,
        )
        summary = "" if np.isnan(ap) else f"AP {ap:.0f}. "
        summary += f"The first right match ranks {first:,}." if first else "It has no match to find."
    if isinstance(query, bytes) and model.spec.simulated:
        notes.append(SIMULATED)
    source = found[0]["path"] if is_text else asked
    picture = read_image(source, SIZE)
    if model.spec.heads.token_dim:
        cells = Image.fromarray(selected_patches(model, read_image(source, model.spec.image.size)))
        is_selected = np.asarray(cells.resize(SIZE[::-1], Image.Resampling.NEAREST))
        picture = np.where(is_selected[..., None], picture, picture // 4)
        room = model.kept(model.text_tower.spec.context - 2)
        notes.append(
            f"The token heads kept the bright patches and the marked words, of which they can take {room}."
            if is_text
            else "The token head keeps the bright patches for text queries. A photo query uses them all."
        )
    is_match = [None] * len(found) if ranking.is_match is None else ranking.is_match.tolist()
    results = list(zip(found, ranking.cosines.tolist(), is_match, strict=True))
    words = selected_words(model, asked) if is_text else []
    return render("ranking", space.name, summary, _data_url(picture), words, notes, results)


def _is_top(attention: torch.Tensor, count: int) -> np.ndarray:
    return np.isin(np.arange(len(attention)), attention.cpu().topk(min(count, len(attention))).indices)


def _data_url(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(content := BytesIO(), "jpeg", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _thumbnail(path: str) -> str:
    try:
        return _data_url(read_image(path, SIZE))
    except UserError:  # It has gone since it was embedded, and the page shows its name.
        return "data:,"


@cache
def _macros() -> Any:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("unireid.views.explorer", "."), autoescape=True)
    pages.filters |= {"thumbnail": _thumbnail, "short": lambda name: "" if pd.isna(name) else name[-6:]}
    return pages.get_template("cards.html").module
