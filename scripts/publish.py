"""Copies a study's scores and plots to `outputs/published/`, and rewrites the manual's tables from them.

python scripts/publish.py outputs/demo              publishes a study that has run
python scripts/publish.py outputs/demo --seeds 5    first runs that seed, beside the published ones
"""

import argparse
import base64
import io
import runpy
import shutil
import sys
from pathlib import Path

import nbformat
import pandas as pd
from PIL import Image

from unireid import cli
from unireid.batch.notebooks import NUMBERED
from unireid.study.profiles import Parameters
from unireid.study.results import CODE, COLUMNS, KEY, PERSON_COLUMNS, is_stale, read_rows, read_runs
from unireid.utils.errors import UserError
from unireid.utils.files import read_json, write_csv

ROOT = Path(__file__).parents[1]
# By name, because other figures and tables show people and captions.
POOLED = [
    "results.json",
    "results.csv",
    "runs.csv",
    "provenance.csv",
    *(f"tables/{name}.csv" for name in ("scorecard", "tuning", "checks")),
    "tables/[0-9][0-9]_scores.csv",
    "tables/00_origins.csv",
    *(f"figures/[0-9][0-9]_{name}.png" for name in ("bars", "tradeoff", "frontier")),
]
# These need weights, so they take in no published seed, and most show only a run's first seed.
FIGURES = ["during_stage2", "forgetting"]
TABLES = ["premises", "map_check", "validation", "costs"]
UNPOOLED = [
    *(f"tables/[0-9][0-9]_{name}.csv" for name in TABLES),
    *(f"figures/[0-9][0-9]_{name}.png" for name in FIGURES),
]
LINEAR = ["figures/08_map.png", "figures/08_cosine.png"]  # They are the same on every profile.


def restore(study: Path, root: Path = ROOT) -> None:
    """Starts a study from the published scores, so that its verdicts take them in."""
    source = root / "outputs/published" / study.name
    if source.exists() and not (study / "results.json").exists():
        if study.exists() and any(study.iterdir()):
            raise UserError(f"{study} holds files but no results. Give a new folder with that name.")
        shutil.copytree(source, study, ignore=shutil.ignore_patterns("*.parquet"), dirs_exist_ok=True)
        for notebook, rows in pd.read_parquet(source / "person_ap").groupby("notebook"):
            write_csv(rows, study / f"person_ap/{notebook}.csv")


def publish(study: Path, root: Path = ROOT) -> None:
    read_json(study / "results.json", "results")
    target = root / "outputs/published" / study.name
    if is_stale(read_rows(study / "results.csv", COLUMNS)).any():
        raise UserError(f"{study} has stale scores, which other code or data made. Run those seeds again.")
    if target.exists() and (lost := _seeds(target) - _seeds(study)):
        notebook, seed = min(lost)
        raise UserError(
            f"{study} lacks seed {seed} of notebook {notebook}, which is published. "
            "Give a new folder and --seeds, so that the verdicts take in every seed."
        )
    if mixed := mixed_seeds(study):
        raise UserError(
            f"Seed {mixed[0]} of {study} mixes two trainings: one run has other scores in one notebook "
            "than in another. Run all of that seed's notebooks in one study."
        )
    for pattern in POOLED + UNPOOLED + LINEAR * (study.name == "demo"):
        for file in study.glob(pattern):
            copy = target / file.relative_to(study)
            if pattern in UNPOOLED and copy.exists() and began_after_seed_0(study, file.name[:2]):
                continue  # The docs cite these as seed 0's.
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    keep_people(study, target)
    is_simulated = read_rows(study / "results.csv", ["marks"])["marks"].str.contains("simulated").all()
    for executed in study.glob(NUMBERED) if study.name == "demo" and is_simulated else ():
        if not began_after_seed_0(study, executed.name[:2]):  # Their figures would add megabytes a seed.
            keep_outputs(executed, root / "notebooks" / executed.name)


def keep_people(study: Path, target: Path) -> None:
    """A file for each seed, which a later seed leaves as it is."""
    people = pd.concat(read_rows(file, PERSON_COLUMNS) for file in sorted(study.glob("person_ap/*.csv")))
    (target / "person_ap").mkdir(exist_ok=True)
    for seed, rows in people.groupby("seed"):
        file, rows = target / f"person_ap/seed-{seed}.parquet", rows.reset_index(drop=True)
        if not (file.exists() and pd.read_parquet(file).equals(rows)):
            rows.to_parquet(file, index=False, compression="zstd", compression_level=19)


def mixed_seeds(study: Path) -> list[int]:
    """Notebooks share runs. A run that scores differently in two of them was trained twice, not alike."""
    arm = ["notebook", "arm", "target", "seed"]
    # An arm of two runs, as `separate` is, does not say which of them gave a score.
    runs = read_runs(study).drop_duplicates(arm, keep=False)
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
            if png := output.get("data", {}).get("image/png"):
                output.data["image/png"] = _with_palette(png)
    nbformat.write(notebook, source)


def _with_palette(png: str) -> str:
    """256 colours take a third of the room."""
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.quantize(dither=Image.Dither.NONE).save(smaller := io.BytesIO(), "png", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def _seeds(study: Path) -> set[tuple[str, int]]:
    return set(read_rows(study / "results.csv", ["notebook", "seed"]).itertuples(index=False, name=None))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path, help="a profile's folder, such as outputs/demo")
    options, for_study = parser.parse_known_args()  # Any others, such as --seeds, are for `unireid study`.
    study = options.study.resolve()
    try:
        if for_study:
            restore(study)
        if not read_runs(study)["inputs"].str.contains(f"--code={CODE}").all():
            raise UserError(
                f"Other code made the scores in {study}. Run all seeds again with `unireid study`."
            )
        command = ["study", "--profile", study.name, "--out", str(study.parent), *for_study]
        if for_study and (status := cli.main(command)):
            sys.exit(status)
        publish(study)
    except UserError as error:
        sys.exit(str(error))
    runpy.run_path(str(ROOT / "scripts/findings.py"), run_name="__main__")
