"""One offline page: a summary, the scorecard, then each executed notebook without its code."""

from html import unescape
from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from latex2mathml.converter import convert
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from unireid.study import paper, verdicts
from unireid.study.record import Record
from unireid.study.workspace import Workspace
from unireid.utils.digests import revision
from unireid.views.display import as_html

HIDDEN = {"notebook-only", "papermill-error-cell-tag"}  # the tags of cells that speak of code


class _Prose(IPythonRenderer):
    """Formulas become MathML, which a browser draws with no script and no network."""

    def block_math(self, body: str) -> str:
        return f'<div class="exhibit">{convert(body, display="block")}</div>'

    def inline_math(self, body: str) -> str:
        return convert(body)


def scorecard_as_text(record: Record) -> str:
    """For a terminal. The report has each row's arms, budgets and notes too."""
    card = record.scorecard()
    if card.empty:
        return ""
    table = verdicts.for_reading(card).drop(columns="arms")
    return f"\nScorecard\n{table.reset_index().to_string(index=False)}\n{record.caveats(card)}"


def write_report(workspace: Workspace, record: Record) -> Path:
    folder = workspace.folder
    card = record.scorecard()
    executed = [folder.path / name for name in folder.listing() if name.endswith(".ipynb")]
    sections = [_section(file, record) for file in executed if file.exists()]
    parts = [part for section in sections for part in section["parts"]]
    rows = verdicts.for_reading(card).reset_index().rename(columns={verdicts.MEASURED: "measured"})
    rows = rows.join(card[["notebook", "holds paper", "budgets", "by benchmark", "note"]])
    pages = jinja2.Environment(loader=jinja2.PackageLoader("unireid.batch", "."), autoescape=True)
    html = pages.get_template("report.html").render(
        profile=folder.path.name,
        revision=revision(),
        paper=paper,
        scope=workspace.scope,
        tally=card.loc[card["family"] == "paper", "verdict"].value_counts().to_dict(),
        leads=[part for part in parts if part.get("role") == "lead"],
        headlines=[part["text"] for part in parts if part.get("role") == "headline"],
        scorecard=rows.assign(kind=card["verdict"]).to_dict("records"),
        caveats=record.caveats(card),
        sources=record.sources or workspace.source,
        sections=sections,
    )
    folder.write_text("report.html", html)
    return folder.path / "report.html"


def _section(file: Path, record: Record) -> dict[str, Any]:
    number = file.name[:2]
    card = record.verdicts_of(number)
    section: dict[str, Any] = {"number": number, "title": file.stem, "parts": []}
    for cell in nbformat.read(file, as_version=4).cells:
        outputs = cell.get("outputs", ())
        if cell.metadata.get("papermill", {}).get("status") == "running":
            section["failure"] = "It was interrupted."
        for output in outputs:
            if output.output_type == "error":
                section["failure"] = f"Cell [{cell.execution_count}]: {output.ename}: {output.evalue}"
        if HIDDEN.intersection(cell.metadata.get("tags", ())):
            continue
        if cell.cell_type == "markdown":
            if cell.source.startswith("# "):
                section["title"] = cell.source.splitlines()[0].removeprefix("# ")
            section["parts"].append({"html": MarkdownWithMath(_Prose(escape=False)).render(cell.source)})
        section["parts"] += [_part(output, card) for output in outputs]
    return section


def _part(output: Any, card: pd.DataFrame) -> dict[str, Any]:
    data = output.get("data", {})
    metadata = output.get("metadata", {})
    if output.get("name") == "stdout":
        return {"text": output.text}
    if "image/png" in data:
        alt = unescape(metadata.get("image/png", {}).get("alt", ""))  # A notebook holds it escaped.
        return {"png": data["image/png"], "alt": alt, "role": metadata.get("role")}
    if metadata.get("role") == "verdicts" and len(card):  # as they stand after all notebooks
        caption = f"Verdicts, by the rule above the scorecard. {verdicts.notes(card)}"
        return {"html": as_html(verdicts.for_reading(card), caption, card["source"].iloc[0])}
    if metadata.get("role") == "headline":
        return {"role": "headline", "text": data["text/plain"]}
    if "text/html" in data:
        return {"html": data["text/html"]}
    return {"text": data.get("text/plain") if output.output_type == "execute_result" else ""}
