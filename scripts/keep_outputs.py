"""Gives the notebooks the outputs of a study of `demo`: python scripts/keep_outputs.py outputs/demo"""

import base64
import io
import sys
from pathlib import Path

import nbformat
from PIL import Image

from unireid.study import Record
from unireid.utils.errors import UserError

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def keep_outputs(executed: Path, source: Path) -> None:
    """Gives `source` the outputs of its executed copy, without progress bars or papermill's notes."""
    notebook = nbformat.read(source, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    ran = [
        cell
        for cell in nbformat.read(executed, as_version=4).cells
        if cell.cell_type == "code" and "injected-parameters" not in cell.metadata.get("tags", ())
    ]
    is_whole = all(cell.metadata["papermill"]["status"] == "completed" for cell in ran)
    if not is_whole or [cell.source for cell in cells] != [cell.source for cell in ran]:
        raise UserError(f"{executed} is no finished run of {source} as it is now. Run it again.")
    for count, (cell, done) in enumerate(zip(cells, ran, strict=True), 1):
        cell.execution_count = count
        cell.outputs = [output for output in done.outputs if output.get("name") != "stderr"]
        for output in cell.outputs:
            if "execution_count" in output:
                output.execution_count = count
            if png := output.get("data", {}).get("image/png"):
                output.data["image/png"] = _with_palette(png)
    nbformat.write(notebook, source)


def _with_palette(png: str) -> str:
    """256 colours take a third of the room."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.quantize(dither=Image.Dither.NONE).save(smaller := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


if __name__ == "__main__":
    study = Path(sys.argv[1])
    sources = {results.question.source for results in Record(study).results.values()}
    if sources != {"demo profile, simulated data"}:
        sys.exit("The notebooks keep only the outputs of demo, with no --set. Others may show real people.")
    for executed in sorted(study.glob("[0-9][0-9]_*.ipynb")):
        keep_outputs(executed, NOTEBOOKS / executed.name)
