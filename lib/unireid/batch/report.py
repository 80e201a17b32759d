"""One offline page: a summary, the scorecard, then each executed notebook without its code."""

import base64
from html import unescape
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from unireid.batch.notebooks import NUMBERED
from unireid.study import paper, scorecard
from unireid.study.workspace import Workspace
from unireid.utils.digests import revision
from unireid.views.display import as_html


class _Prose(IPythonRenderer):
    """Formulas become MathML, which a browser draws with no script and no network."""

    def block_math(self, body: str) -> str:
        return convert(body, display="block")

    def inline_math(self, body: str) -> str:
        return convert(body)


def write_report(workspace: Workspace) -> Path:
    card = scorecard.read(folder := workspace.folder.path)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("unireid.batch", "."), autoescape=True)
    rows = scorecard.for_reading(card).reset_index().assign(notebook=card["notebook"], kind=card["verdict"])
    plots = sorted(folder.glob("figures/[0-9][0-9]_forgetting.png"))
    html = pages.get_template("report.html").render(
        profile=folder.name,
        revision=revision(),
        title=paper.TITLE,
        scope=scorecard.scope(workspace.profile.trial, workspace.source),
        tally=card.loc[card["id"].map(scorecard.family_of) == "paper", "verdict"].value_counts().to_dict(),
        claims=paper.CLAIMS,
        forgetting=plots and base64.b64encode(plots[-1].read_bytes()).decode(),
        scorecard=rows.to_dict("records"),
        caveats=scorecard.caveats(card, folder),
        sources=card["source"].unique().tolist() or [workspace.source],
        sections=[_section(notebook, card) for notebook in sorted(folder.glob(NUMBERED))],
    )
    workspace.folder.write_text("report.html", html)
    return folder / "report.html"


def _section(file: Path, card: pd.DataFrame) -> dict[str, Any]:
    """Prose, tables and figures. A cell tagged `notebook-only` speaks of code, and is left out."""
    parts, title, failure = list[dict[str, str]](), file.stem, ""
    for cell in nbformat.read(file, as_version=4).cells:
        tags = cell.metadata.get("tags", ())
        if cell.metadata.get("papermill", {}).get("status") == "running":
            failure = "It was interrupted."
        if cell.cell_type == "markdown" and not {"notebook-only", "papermill-error-cell-tag"} & set(tags):
            title = cell.source.splitlines()[0][2:] if cell.source.startswith("# ") else title
            parts.append({"html": Markup(MarkdownWithMath(_Prose(escape=False)).render(cell.source))})
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if output.output_type == "error":
                failure = f"Cell [{cell.execution_count}]: {output.ename}: {output.evalue}"
            elif "image/png" in data:
                alt = output.metadata.get("image/png", {}).get("alt", "")  # A notebook holds it escaped.
                parts.append({"png": data["image/png"], "alt": unescape(alt)})
            elif scorecard.PROVISIONAL in data.get("text/html", ""):
                own = card[card["notebook"] == file.name[:2]]
                table = as_html(scorecard.for_reading(own), "Verdicts.", ", ".join(own["source"].unique()))
                parts.append({"html": Markup(table)})
            elif "text/html" in data:
                parts.append({"html": Markup(data["text/html"])})
    return {"number": file.name[:2], "title": title, "parts": parts, "failure": failure}
