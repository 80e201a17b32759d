"""Copies a study's scores and plots to `outputs/published/`, and rewrites the manual's tables from them.

python scripts/publish.py outputs/demo              publishes a study that has run
python scripts/publish.py outputs/demo --seeds 5    first runs that seed, beside the published ones
"""

import argparse
import json
import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd

from unireid import cli
from unireid.study import Record
from unireid.study.parameters import Parameters
from unireid.study.record import current_record, remove_outdated_views, stored_question
from unireid.study.scores import Score, weights_of
from unireid.study.workspace import Workspace
from unireid.utils.errors import UserError

PUBLISHED = Path(__file__).parents[1] / "outputs/published"
# By name, because other figures and tables show people and captions.
POOLED = [
    "results.json",
    *(f"tables/{name}.csv" for name in ("tuning", "checks", "00_origins", "08_validation", "08_per_camera")),
    *(f"figures/[0-9][0-9]_{name}.png" for name in ("bars", "tradeoff", "frontier", "map", "cosine")),
    *(f"figures/[0-9][0-9]_{name}.png" for name in ("during_stage2", "forgetting", "domain_data")),
]
# These need weights, so they show only the first seed that a study was given.
UNPOOLED = [f"tables/{name}.csv" for name in ("00_premises", "00_validation", "08_map_check", "08_costs")]


def restore(workspace: Workspace, target: Path) -> None:
    """Gives a study the published scores, so that its verdicts take them in."""
    for results in Record(target).results.values():
        if not workspace.is_current(results.question.context):
            raise UserError(
                f"Other code, settings or data made {target}, so no seed can be pooled with it. "
                "Run all of its seeds with `unireid study`, and publish that."
            )
    for published in target.glob("questions/*.json"):  # so that a later notebook can join them
        file = workspace.folder.path / published.relative_to(target)
        if not stored_question(workspace, published.stem).rows:
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(published, file)
    for packed in target.glob("scores/*.parquet"):
        for name, content in pd.read_parquet(packed).to_numpy():
            file = workspace.folder.path / f"scores/{name}.json"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content, encoding="utf-8")


def publish(workspace: Workspace, target: Path) -> None:
    study = workspace.folder.path
    remove_outdated_views(workspace)
    record = current_record(workspace)
    if not record.results:
        raise UserError(f"{study} has no scores that today's code, settings and data would give.")
    lost = _seeds(Record(target)) - _seeds(record) if target.exists() else set()
    if lost:
        notebook, seed = min(lost)
        raise UserError(f"{study} lacks seed {seed} of notebook {notebook}, which is published.")
    facts = [fact for results in record.results.values() for fact in results.facts]
    trainings = {pair for fact in facts for pair in weights_of(fact).items()}

    files = [study / f"questions/{notebook}.json" for notebook in record.results]
    files += [file for pattern in POOLED for file in study.glob(pattern)]
    files += [
        file
        for pattern in UNPOOLED
        for file in study.glob(pattern)
        if _began_with_seed_0(study, file.name[:2])
    ]
    for file in files:
        notebook = file.name[:2]
        if notebook.isdecimal() and notebook not in record.results:  # It stopped halfway.
            continue
        copy = target / file.relative_to(study)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    for folder in study.glob("scores/seed-*"):
        _pack(folder, trainings, target / f"scores/{folder.name}.parquet")


def _pack(folder: Path, trainings: set[tuple[str, str]], file: Path) -> None:
    """A file for each seed, which a later seed leaves as it is. It has validation scores and curves too."""
    scores = [json.loads(each.read_bytes()) for each in sorted(folder.glob("*.json"))]
    rows = [(score["name"], json.dumps(score)) for score in scores if _belongs(score, trainings)]
    table = pd.DataFrame(rows, columns=["name", "score"])
    if rows and not (file.exists() and pd.read_parquet(file).equals(table)):
        file.parent.mkdir(exist_ok=True)
        table.to_parquet(file, index=False, compression="zstd", compression_level=19)


def _belongs(score: Score, trainings: set[tuple[str, str]]) -> bool:
    """A control may have a curve and no test score, so for a curve it is the start that counts."""
    runs = list(weights_of(score).items())
    return set(runs[:1] if "points" in score else runs) <= trainings


def _began_with_seed_0(study: Path, notebook: str) -> bool:
    executed = (json.loads(file.read_bytes()) for file in study.glob(f"{notebook}_*.ipynb"))
    return any(each["metadata"]["papermill"]["parameters"]["seeds"][0] == 0 for each in executed)


def _seeds(record: Record) -> set[tuple[str, int]]:
    return {(notebook, seed) for notebook, results in record.results.items() for seed in results.seeds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", type=Path, help="a profile's folder, such as outputs/demo")
    parser.add_argument("--data-root", default="")
    options, for_study = parser.parse_known_args()  # Any others, such as --seeds, are for `unireid study`.
    study = options.study.resolve()
    try:
        workspace = Workspace(
            Parameters(profile=study.name, out=study.parent, data_root=options.data_root, plan_only=True)
        )
        if for_study:
            if (PUBLISHED / study.name).exists():
                restore(workspace, PUBLISHED / study.name)
            places = ["--profile", study.name, "--out", str(study.parent)]
            if options.data_root:
                places += ["--data-root", options.data_root]
            if status := cli.main(["study", *places, *for_study]):
                sys.exit(status)
        publish(workspace, PUBLISHED / study.name)
    except UserError as error:
        sys.exit(str(error))
    for script in ("findings.py", "figures.py"):
        runpy.run_path(str(Path(__file__).with_name(script)), run_name="__main__")
