"""The explorer's HTML. All of it passes through one escaping template, so users' text stays text."""

import base64
import warnings
from functools import lru_cache
from io import BytesIO
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from PIL import Image

from unireid.data.images import read_image
from unireid.search import SIMULATED
from unireid.utils.errors import UserError
from unireid.views.explorer.kept import kept_patches, kept_words
from unireid.views.explorer.points import Points
from unireid.views.explorer.scene import Scene
from unireid.views.explorer.space import Query, Ranking, Space

SIZE, SHEET = (128, 64), 60


def render(macro: str, *arguments: Any) -> str:
    return f'<div class="tex2jax_ignore mathjax_ignore">{getattr(_macros(), macro)(*arguments)}</div>'


def hover(scene: Scene, point: int) -> str:
    row = scene.points.table.iloc[point]
    facts = row[["person", "camera", "role", "file"]].dropna().to_dict()
    if aps := [f"{side.space.ap[point]:.0f}" for side in scene.sides if not np.isnan(side.space.ap[point])]:
        facts["AP"] = " and ".join(aps)
    return render("hover", row, facts)


def sheet(points: Points, selected: np.ndarray) -> str:
    ordered = selected[np.lexsort((points.is_caption[selected], points.person[selected]))]
    shown = ordered[np.linspace(0, len(ordered) - 1, min(SHEET, len(ordered))).round().astype(int)]
    people = len(set(points.person[selected]) - {-1})
    return render("sheet", points.table.iloc[shown].to_dict("records"), len(selected), people)


def answer(space: Space, query: Query) -> tuple[str, Ranking | None]:
    """The ranked strip, or why this model has none."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            ranking = space.rank(query)
        return _strip(space, query, ranking, [str(warning.message) for warning in caught or ()]), ranking
    except UserError as error:
        return render("text", f"{space.name}: {error}"), None


def _strip(space: Space, query: Query, ranking: Ranking, notes: list[str]) -> str:
    model, table = space.model, space.points.table
    found, summary = table.iloc[ranking.found].to_dict("records"), ""
    if isinstance(query, int):
        row, ap = table.iloc[query], space.ap[query]
        summary = "" if np.isnan(ap) else f"AP {ap:.0f}. "
        first = ranking.first_match
        summary += f"The first right match ranks {first:,}." if first else "It has no match to find."
        text, source = (
            (row["caption"], found[0]["path"]) if row["modality"] == "caption" else ("", row["path"])
        )
    else:
        text, source = (query, found[0]["path"]) if isinstance(query, str) else ("", BytesIO(query))
    if isinstance(query, bytes) and model.spec.simulated:
        notes.append(SIMULATED)
    picture = read_image(source, SIZE)
    if model.spec.heads.token_dim:
        cells = Image.fromarray(kept_patches(model, read_image(source, model.spec.image.size)))
        is_kept = np.asarray(cells.resize(SIZE[::-1], Image.Resampling.NEAREST))
        picture = np.where(is_kept[..., None], picture, picture // 4)
        room = model.kept(model.text_tower.spec.context - 2)
        notes.append(
            f"The token heads kept the bright patches and the marked words, of which they can take {room}."
            if text
            else "The token head keeps the bright patches for text queries. A photo query uses them all."
        )
    is_match = [None] * len(found) if ranking.is_match is None else ranking.is_match.tolist()
    results = list(zip(found, ranking.cosines.tolist(), is_match, strict=True))
    words = kept_words(model, text) if text else []
    return render("ranking", space.name, summary, _as_address(picture), words, notes, results)


def _as_address(picture: np.ndarray) -> str:
    Image.fromarray(picture).save(content := BytesIO(), "jpeg", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _thumbnail(path: str) -> str:
    try:
        return _as_address(read_image(path, SIZE))
    except UserError:  # It has gone since it was embedded, and the page shows its name.
        return "data:,"


@lru_cache(1)
def _macros() -> Any:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("unireid.views.explorer", "."), autoescape=True)
    pages.filters |= {"thumbnail": _thumbnail, "short": lambda name: "" if pd.isna(name) else name[-10:]}
    return pages.get_template("cards.html").module
