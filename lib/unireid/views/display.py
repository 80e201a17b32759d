"""Figures and tables, displayed in a notebook and saved, each with the data that made it."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

Writing = Callable[[str], AbstractContextManager[Path]]  # gives the place at which to write a named file


def flat(rows: pd.DataFrame, source: str) -> pd.DataFrame:
    """With one row of headings, and with its index and its source as columns."""
    names = [" ".join(name).strip() if isinstance(name, tuple) else name for name in rows]
    return rows.set_axis(names, axis=1).assign(source=source).reset_index(allow_duplicates=True)


def figure(drawn: Any, stem: str, caption: str, source: str, writing: Writing, role: str) -> None:
    """Saves a figure, some axes or a seaborn grid as PDF and PNG, and displays it."""
    from matplotlib import pyplot  # slow to import

    from unireid.views.style import save_figure

    for suffix in ("pdf", "png"):
        with writing(f"figures/{stem}.{suffix}") as draft:
            save_figure(drawn.figure, draft, source)
            content = draft.read_bytes()
    pyplot.close(drawn.figure)  # A notebook would show it a second time.
    metadata = {"image/png": {"alt": escape(caption)}, "role": role}
    _display({"image/png": content, "text/plain": caption}, metadata)
    _display({"text/html": _as_text(_caption(caption, source)), "text/plain": f"({source})"})


def table(rows: pd.DataFrame, caption: str, source: str, role: str = "") -> None:
    """By its `role`, the report and the command line know what an output is."""
    plain = rows.to_string(formatters=_formats(rows), float_format="{:.1f}".format, na_rep="")
    forms = {"text/html": as_html(rows, caption, source), "text/plain": f"{plain}\n{caption} ({source})"}
    _display(forms, {"role": role})


def paragraphs(texts: Sequence[str], role: str = "") -> None:
    """Plain text, in which backticks mark the name of an arm."""
    html = "".join(f"<p>{escape(text)}</p>" for text in texts)
    html = re.sub("`(.*?)`", r"<code>\1</code>", html)
    _display({"text/html": _as_text(html), "text/plain": "\n\n".join(texts)}, {"role": role})


def as_html(rows: pd.DataFrame, caption: str, source: str) -> str:
    html = rows.to_html(formatters=_formats(rows), float_format="{:.1f}".format, na_rep="", border=0)
    return _as_text(html + _caption(caption, source))


def _formats(rows: pd.DataFrame) -> dict:
    """Two decimals for a column of small numbers, which would otherwise show as 0.0."""
    return {
        name: "{:.2f}".format
        for name, column in rows.select_dtypes(float).items()
        if column.abs().max() < 0.5
    }


def as_latex(
    rows: pd.DataFrame,
    caption: str,
    source: str,
    spread: pd.DataFrame | None = None,
    label: str | None = None,
) -> str:
    """With `spread`, the numbers are scores: each column's best is bold, and each gets its spread, if any."""
    sides = "l" * rows.index.nlevels + "".join("r" if kind.kind in "fiu" else "l" for kind in rows.dtypes)
    numbers = [] if spread is None else [name for name in rows if rows[name].dtype.kind == "f"]
    if spread is not None and numbers:
        spread = spread.reindex(index=rows.index, columns=numbers)
        rows = rows.copy()
        if len(rows) > 1:
            caption += " The best of each column is bold."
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
        label=label,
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


def _caption(caption: str, source: str) -> str:
    return f'<p class="caption"><small>{escape(caption)} <b>({escape(source)})</b></small></p>'


def _as_text(html: str) -> str:
    """Keeps Jupyter from reading dollar signs as mathematics."""
    return f'<div class="exhibit tex2jax_ignore mathjax_ignore">{html}</div>'
