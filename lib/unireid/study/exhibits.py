"""Figures and tables, displayed in the notebook and saved, each with the data that made it."""

from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from unireid.files import replacing
from unireid.study.sheets import write_csv
from unireid.views.style import save_figure


def show_figure(figure: Figure, stem: Path, caption: str, source: str) -> None:
    file = stem.with_name(f"{stem.name}.png")
    with replacing(file) as draft:
        save_figure(figure, draft, source)
    display(Image(file.read_bytes(), alt=escape(caption)), HTML(_as_text(_caption(caption, source))))


def show_table(table: pd.DataFrame, stem: Path, caption: str, source: str) -> None:
    flat = table.set_axis(
        [" ".join(name).strip() if isinstance(name, tuple) else name for name in table], axis=1
    )
    rows = flat.round(2).assign(source=source).reset_index(allow_duplicates=True)
    write_csv(rows, stem.with_name(f"{stem.name}.csv"))
    write_latex(table, stem.with_name(f"{stem.name}.tex"), caption, source)
    display_table(table, caption, source)


def display_table(table: pd.DataFrame, caption: str, source: str) -> None:
    plain = table.to_string(float_format="{:.1f}".format, na_rep="")
    display(
        {"text/html": as_html(table, caption, source), "text/plain": f"{plain}\n{caption} ({source})"},
        raw=True,
    )


def display_text(text: str) -> None:
    display({"text/html": _as_text(f"<p>{escape(text)}</p>"), "text/plain": text}, raw=True)


def as_html(table: pd.DataFrame, caption: str, source: str) -> str:
    return _as_text(
        table.to_html(float_format="{:.1f}".format, na_rep="", border=0) + _caption(caption, source)
    )


def write_latex(table: pd.DataFrame, file: Path, caption: str, source: str) -> None:
    # pandas escapes cells but not captions, so the caption is formatted as a cell first.
    text = (
        pd.DataFrame([f"{caption} ({source})"]).style.format(escape="latex").hide().hide(axis=1).to_string()
    )
    styled = table.rename_axis(index=[None] * table.index.nlevels).style.format(
        precision=1, na_rep="--", escape="latex"
    )
    styled = styled.format_index(escape="latex").format_index(escape="latex", axis=1)
    with replacing(file) as draft:
        draft.write_text(
            styled.to_latex(hrules=True, multicol_align="c", sparse_index=False, caption=text.strip()),
            encoding="utf-8",
        )


def _caption(caption: str, source: str) -> str:
    return f'<p class="caption"><small>{escape(caption)} <b>({escape(source)})</b></small></p>'


def _as_text(html: str) -> str:
    """Keeps Jupyter from reading dollar signs as mathematics."""
    return f'<div class="exhibit tex2jax_ignore mathjax_ignore">{html}</div>'
