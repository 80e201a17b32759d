"""One offline page: the scorecard, then each executed notebook without its code."""

from pathlib import Path
from typing import Any

import jinja2
import nbformat
import pandas as pd
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import markdown2html_mistune

from unireid.files import replacing, revision
from unireid.shelf import NUMBERED
from unireid.study import exhibits, scorecard


def write_report(folder: Path) -> Path:
    card = scorecard.read(folder)
    page = jinja2.Environment(
        loader=jinja2.PackageLoader("unireid.study", "."), autoescape=True
    ).get_template("report.html")
    html = page.render(
        profile=folder.name,
        revision=revision(),
        scorecard=scorecard.for_reading(card)
        .reset_index()
        .assign(notebook=card["notebook"], kind=card["verdict"])
        .to_dict("records"),
        caveats=scorecard.caveats(card, folder),
        sources=card["source"].unique().tolist(),
        sections=[_section(notebook, card) for notebook in sorted(folder.glob(NUMBERED))],
    )
    with replacing(folder / "report.html") as draft:
        draft.write_text(html, encoding="utf-8")
    return folder / "report.html"


def _section(file: Path, card: pd.DataFrame) -> dict[str, Any]:
    """Prose, tables and figures. A cell tagged `notebook-only` speaks of code, and is left out."""
    parts, title, failure = [], file.stem, ""
    for cell in nbformat.read(file, as_version=4).cells:
        tags = cell.metadata.get("tags", ())
        if cell.metadata.get("papermill", {}).get("status") == "running":
            failure = "It was interrupted."
        if cell.cell_type == "markdown" and not {"notebook-only", "papermill-error-cell-tag"} & set(tags):
            title = cell.source.splitlines()[0][2:] if cell.source.startswith("# ") else title
            parts.append({"html": Markup(markdown2html_mistune(cell.source))})
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if output.output_type == "error":
                failure = f"Cell [{cell.execution_count}]: {output.ename}: {output.evalue}"
            elif "image/png" in data:
                parts.append(
                    {"png": data["image/png"], "alt": output.metadata.get("image/png", {}).get("alt", "")}
                )
            elif scorecard.PROVISIONAL in data.get("text/html", ""):
                own = card[card["notebook"] == file.name[:2]]
                table = exhibits.as_html(
                    scorecard.for_reading(own), "Verdicts.", ", ".join(own["source"].unique())
                )
                parts.append({"html": Markup(table)})
            elif "text/html" in data:
                parts.append({"html": Markup(data["text/html"])})
    return {"number": file.name[:2], "title": title, "parts": parts, "failure": failure}
