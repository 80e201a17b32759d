"""Figures and tables, displayed in a notebook and saved, each with the data that made it."""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.utils.files import write_csv

Writing = Callable[[str], AbstractContextManager[Path]]  # gives the place at which to write a named file


def show(
    exhibit: Any, stem: str, caption: str, source: str, writing: Writing, spread: pd.DataFrame | None = None
) -> None:
    """A table is saved as CSV and as LaTeX, and a figure as PNG. For `spread`, see `as_latex`."""
    if isinstance(exhibit, pd.DataFrame):
        names = [" ".join(name).strip() if isinstance(name, tuple) else name for name in exhibit]
        rows = exhibit.set_axis(names, axis=1).round(2).assign(source=source)
        with writing(f"tables/{stem}.csv") as draft:
            write_csv(rows.reset_index(allow_duplicates=True), draft)
        with writing(f"tables/{stem}.tex") as draft:
            draft.write_text(
                as_latex(exhibit, caption, source, spread), encoding="utf-8", errors="backslashreplace"
            )
        table(exhibit, caption, source)
        return
    from unireid.views.style import save_figure  # matplotlib is slow to import.

    with writing(f"figures/{stem}.png") as draft:
        save_figure(exhibit, draft, source)
        png = draft.read_bytes()
    _display({"image/png": png, "text/plain": caption}, {"image/png": {"alt": escape(caption)}})
    _display({"text/html": _as_text(_caption(caption, source)), "text/plain": f"({source})"})


def table(rows: pd.DataFrame, caption: str, source: str) -> None:
    plain = rows.to_string(float_format="{:.1f}".format, na_rep="")
    _display({"text/html": as_html(rows, caption, source), "text/plain": f"{plain}\n{caption} ({source})"})


def paragraphs(texts: Iterable[str]) -> None:
    """Plain text, in which backticks mark the name of an arm."""
    texts = list(filter(None, texts))
    html = "".join(f"<p>{re.sub('`(.*?)`', _as_code, escape(each))}</p>" for each in texts)
    _display({"text/html": _as_text(html), "text/plain": "\n\n".join(texts)})


def as_html(rows: pd.DataFrame, caption: str, source: str) -> str:
    html = rows.to_html(float_format="{:.1f}".format, na_rep="", border=0)
    return _as_text(html + _caption(caption, source))


def as_latex(rows: pd.DataFrame, caption: str, source: str, spread: pd.DataFrame | None = None) -> str:
    """With `spread`, the numbers are scores: each column's best is bold, and each gets its spread, if any."""
    sides = "l" * rows.index.nlevels + "".join("r" if kind.kind in "fiu" else "l" for kind in rows.dtypes)
    numbers = [] if spread is None else [name for name in rows if rows[name].dtype.kind == "f"]
    if spread is not None and numbers:
        spread, rows = spread.reindex(index=rows.index, columns=numbers), rows.copy()
        caption += " The best of each column is bold." * (len(rows) > 1)
        if spread.notna().any(axis=None):
            caption += " After each mean stands its standard deviation over the seeds."
        for name in numbers:
            rows[name] = _scores_in_latex(rows[name], spread[name])
    # pandas escapes cells but not captions, so the caption is formatted as a cell first.
    title = pd.DataFrame([f"{caption} ({source})"]).style.format(escape="latex").hide().hide(axis=1)
    styled = rows.rename_axis(index=[None] * rows.index.nlevels).style
    styled = styled.format(precision=1, na_rep="--", escape="latex").format_index(escape="latex")
    styled = styled.format(subset=(slice(None), numbers)) if numbers else styled  # They are LaTeX already.
    return styled.format_index(escape="latex", axis=1).to_latex(
        column_format=sides,
        hrules=True,
        multicol_align="c",
        sparse_index=False,
        caption=title.to_string().strip(),
    )


def _scores_in_latex(scores: pd.Series, spread: pd.Series) -> list[str]:
    cells = []
    for score, deviation in zip(scores, spread, strict=True):
        cell = "--" if pd.isna(score) else f"{score:.1f}"
        cell = rf"\textbf{{{cell}}}" if cell == f"{scores.max():.1f}" and len(scores) > 1 else cell
        cells.append(cell if pd.isna(deviation) else rf"{cell} $\pm$ {deviation:.1f}")
    return cells


def is_attended() -> bool:
    """Whether a person runs this cell. papermill and nbconvert tell the kernel that nobody can type."""
    kernel = getattr(_shell(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def _display(forms: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
    if _shell():
        from IPython.display import display

        display(forms, metadata=metadata, raw=True)
    else:
        print(forms["text/plain"])


def _shell() -> Any:
    """A command needs no IPython, and a notebook has imported it."""
    return sys.modules.get("IPython") and sys.modules["IPython"].get_ipython()


def _as_code(name: re.Match[str]) -> str:
    return f"<code>{name[1]}</code>"


def _caption(caption: str, source: str) -> str:
    return f'<p class="caption"><small>{escape(caption)} <b>({escape(source)})</b></small></p>'


def _as_text(html: str) -> str:
    """Keeps Jupyter from reading dollar signs as mathematics."""
    return f'<div class="exhibit tex2jax_ignore mathjax_ignore">{html}</div>'
