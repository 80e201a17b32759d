"""`unireid sweep`: every combination of some settings, compared on the validation people."""

import sys
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from unireid import views
from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import arms_of, planning
from unireid.study import Study, tables
from unireid.study.planning import Arms, Plan
from unireid.study.profiles import Parameters
from unireid.utils.digests import digest
from unireid.utils.errors import UserError, printable

MOST = 1000  # combinations


def sweep(
    parameters: Parameters,
    values: Mapping[str, Sequence[Any]],
    notebook: str = "",
    names: Sequence[str] = (),
    folder: Path | None = None,
) -> None:
    """On the two-stage arm, or on a notebook's arms. All share one cache, so no run is trained twice."""
    if not (swept := [key for key, tried in values.items() if len(tried) > 1]):
        raise UserError("Give some setting several values, as in --set stage2.loss.margin=0.1,0.2,0.4")
    if pd.Series([float(len(tried)) for tried in values.values()]).prod() > MOST:
        raise UserError(f"That is past the limit of {MOST:,} combinations.")
    # All are opened first, so that a wrong value is refused before any training.
    trials: dict[str, tuple[Study, Arms]] = {}
    for chosen in (dict(zip(values, each, strict=True)) for each in product(*values.values())):
        study = Study("sweep", **dict(parameters) | {"overrides": chosen})
        label = ", ".join(f"{key}={printable(str(chosen[key]))}" for key in swept)
        trials[label] = study, _arms(study, notebook, names, folder)
    runs = pd.concat(Plan(study.runs, arms).table() for study, arms in trials.values())
    print(f"{len(trials)} combinations. {tables.cost(runs[~runs['run'].duplicated() | (runs['run'] == '')])}")
    if parameters.plan_only:
        print(*study.workspace.missing.values(), sep="\n", end="")
        return

    scores = {}
    for label, (study, arms) in trials.items():
        try:
            scores[label] = study.validated(arms)
        except UserError as error:  # such as a rate that diverges
            print(f"{label} failed. {error}", file=sys.stderr)
    if not scores:
        raise UserError("Every combination failed.")
    by_seed = pd.concat(scores, names=["setting"]).rename(columns=lambda task: f"{task.upper()} mAP")
    groups = by_seed.rename_axis(columns=None).groupby(["setting", "arm"], sort=False)
    people = {
        tuple(each.fingerprint for each in study.data.benchmarks["val"]) for study, _ in trials.values()
    }
    caption = f"Validation mAP; seeds: {', '.join(map(str, parameters.seeds))}."
    caption += "".join(f" {label} failed." for label in trials if label not in scores)
    caption += " The validation data differs between the rows." * (len(people) > 1)
    fixed = {key: tried[0] for key, tried in values.items() if key not in swept}
    source = "; ".join(
        [study.source.partition(";")[0], *(f"set {key}={value}" for key, value in fixed.items())]
    )
    name = digest(ascii([values, notebook, names]))[:6]
    study.show(groups.mean(), name, caption, source=source, spread=groups.std())
    study.show(views.sweep(by_seed), name, "A dot for each seed.", source=source)
    print(
        *(study.folder / file for file in (f"tables/sweep_{name}.csv", f"figures/sweep_{name}.png")), sep="\n"
    )


def _arms(study: Study, notebook: str, names: Sequence[str], folder: Path | None) -> Arms:
    if lack := study.lacks_validation:
        raise UserError(f"Cannot sweep: {lack.reason}")
    arms: Arms
    if notebook:
        with planning(file := chosen_notebooks([notebook], folder)[0]):
            arms = arms_of(file, study.parameters.for_papermill())
    else:
        encoder = study.stage1()
        arms = {"two_stage": study.stage2(encoder)} if study.profile.data.t2i else {"photos_only": encoder}
    if unknown := [name for name in names if name not in arms]:
        raise UserError(
            f"There is no arm {unknown[0]}. Choose from: {', '.join(arms)}; or name a --notebook."
        )
    return {name: arms[name] for name in names or arms}
