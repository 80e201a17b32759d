"""Copies a study's scores and plots to `outputs/published/`: python scripts/publish.py outputs/demo"""

import argparse
import base64
import io
import shutil
import sys
from pathlib import Path

import nbformat
from PIL import Image

from unireid.batch.notebooks import NUMBERED
from unireid.study.profiles import Parameters
from unireid.study.results import KEY, RUN_COLUMNS, read_rows
from unireid.utils.errors import UserError
from unireid.utils.files import read_json

ROOT = Path(__file__).parents[1]
# By name, because other figures and tables show people and captions.
POOLED = [
    "results.json",
    "results.csv",
    "runs.csv",
    "provenance.csv",
    "person_ap/[0-9][0-9].csv",
    *(f"tables/{name}.csv" for name in ("scorecard", "tuning", "checks")),
    "tables/[0-9][0-9]_scores.csv",
    *(f"figures/[0-9][0-9]_{name}.png" for name in ("bars", "tradeoff", "frontier")),
]
# These need weights, so they take in no published seed, and most show only a run's first seed.
FIGURES = ["during_stage2", "conflict", "by_layer", "through_training", "dial"]
TABLES = ["premises", "cosines", "dial_trend", "validation", "costs", "probes", "geometry"]
UNPOOLED = [
    *(f"tables/[0-9][0-9]_{name}.csv" for name in TABLES),
    *(f"figures/[0-9][0-9]_{name}.png" for name in FIGURES),
]
LARGEST_PNG = 200_000  # characters. Sheets of pictures are larger, and shrink well as JPEG.


def publish(study: Path, root: Path = ROOT) -> None:
    read_json(study / "results.json", "results")
    target = root / "outputs/published" / study.name
    if target.exists() and (lost := _seeds(target) - _seeds(study)):
        notebook, seed = min(lost)
        raise UserError(
            f"{study} lacks seed {seed} of notebook {notebook}, which is published. "
            f"Copy {target} over it and run the study again, so that its verdicts take in every seed."
        )
    if mixed := mixed_seeds(study):
        raise UserError(
            f"Seed {mixed[0]} of {study} mixes two trainings: one run has other scores in one notebook "
            "than in another. Run all of that seed's notebooks in one study."
        )
    for pattern in POOLED + UNPOOLED:
        for file in study.glob(pattern):
            copy = target / file.relative_to(study)
            if pattern in UNPOOLED and copy.exists() and began_after_seed_0(study, file.name[:2]):
                continue  # The docs cite these as seed 0's.
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    is_simulated = read_rows(study / "results.csv", ["marks"])["marks"].str.contains("simulated").all()
    if study.name == "demo" and is_simulated:
        for executed in study.glob(NUMBERED):
            keep_outputs(executed, root / "notebooks" / executed.name)


def mixed_seeds(study: Path) -> list[int]:
    """Notebooks share runs. A run that scores differently in two of them was trained twice, not alike."""
    arm = ["notebook", "arm", "target", "seed"]
    # An arm of two runs, as `separate` is, does not say which of them gave a score.
    runs = read_rows(study / "runs.csv", RUN_COLUMNS).drop_duplicates(arm, keep=False)
    scores = read_rows(study / "results.csv", [*KEY, "metric", "value"]).merge(runs, on=arm)
    values = scores.groupby(["seed", "run", "task", "benchmark", "metric"])["value"].nunique()
    return values[values > 1].index.unique("seed").tolist()


def began_after_seed_0(study: Path, notebook: str) -> bool:
    executed = (nbformat.read(file, as_version=4) for file in study.glob(f"{notebook}_*.ipynb"))
    given = (each.metadata.papermill.parameters.get("seeds", 0) for each in executed)
    return any(Parameters(seeds=seeds).seeds[0] != 0 for seeds in given)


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
            if len(output.get("data", {}).get("image/png", "")) > LARGEST_PNG:
                output.data["image/jpeg"] = _as_jpeg(output.data.pop("image/png"))
                if "image/png" in output.metadata:
                    output.metadata["image/jpeg"] = output.metadata.pop("image/png")
    nbformat.write(notebook, source)


def _as_jpeg(png: str) -> str:
    jpeg = io.BytesIO()
    Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB").save(jpeg, "jpeg", quality=90)
    return base64.b64encode(jpeg.getvalue()).decode()


def _seeds(study: Path) -> set[tuple[str, int]]:
    return set(read_rows(study / "results.csv", ["notebook", "seed"]).itertuples(index=False, name=None))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="a profile's folder, such as outputs/demo")
    try:
        publish(parser.parse_args().study.resolve())
    except UserError as error:
        sys.exit(str(error))
