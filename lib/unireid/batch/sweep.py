"""`unireid sweep`: every combination of some settings, compared on the validation people."""

import gc
import sys
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns

from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import asked_by
from unireid.study import Study
from unireid.study.parameters import Parameters
from unireid.study.planning import Arms, Job, Plan, cost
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
    """On both stages in turn, or on a notebook's arms. All share one cache, so no run is trained twice."""

    def opened(overrides: dict[str, Any]) -> Study:
        """For one combination at a time, since each holds its data sets in memory."""
        gc.collect()  # A study refers to itself, so nothing else would free the earlier ones in time.
        return Study("sweep", **dict(parameters) | {"overrides": overrides})

    fixed = {key: tried[0] for key, tried in values.items() if len(tried) == 1}
    if len(fixed) == len(values):
        raise UserError("Give some setting several values, as in --set stage2.loss.margin=0.1,0.2,0.4")
    if prod(map(len, values.values())) > MOST:
        raise UserError(f"That is past the limit of {MOST:,} combinations.")
    # All are planned first, so that a wrong value is refused before any training.
    trials = {}
    jobs: dict[object, Job] = {}
    for combination in product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        study = opened(chosen)
        arms = _arms(study, notebook, names, folder)
        label = ", ".join(f"{key}={printable(str(chosen[key]))}" for key in values if key not in fixed)
        trials[label] = chosen, arms
        jobs |= {job.id or job.arm: job for job in Plan(study.runs, arms).needed}
    print(f"{len(trials)} combinations. {cost(jobs.values())}")
    if parameters.plan_only:
        print(*study.workspace.missing.values(), sep="\n", end="")
        return

    scores = {}
    people = set()
    caption = f"Validation mAP; seeds: {', '.join(map(str, parameters.seeds))}."
    for label, (chosen, arms) in trials.items():
        study = opened(chosen)
        people.add(tuple(each.fingerprint for each in study.data.benchmarks["val"]))
        try:
            scores[label] = study.validated(arms).query("seed in @parameters.seeds")
        except UserError as error:  # such as a rate that diverges
            print(f"{label} failed. {error}", file=sys.stderr)
            caption += f" {label} failed."
    if not scores:
        raise UserError("Every combination failed.")
    if len(people) > 1:
        caption += " The validation data differs between the rows."
    by_seed = pd.concat(scores, names=["setting"]).rename(columns=lambda task: f"{task.upper()} mAP")
    source = "; ".join([study.source.partition(";")[0], *(f"set {key}={fixed[key]}" for key in fixed)])
    _show(study, by_seed, digest(ascii([values, notebook, names]))[:6], caption, source)


def _show(study: Study, by_seed: pd.DataFrame, name: str, caption: str, source: str) -> None:
    groups = by_seed.rename_axis(columns=None).groupby(["setting", "arm"], sort=False)
    study.show(groups.mean(), name, caption, source=source, spread=groups.std())
    tidy = by_seed.stack().rename("validation mAP").reset_index()
    with sns.axes_style("whitegrid", {"text.parse_math": False}):
        grid = sns.catplot(
            tidy,
            x="validation mAP",
            y="setting",
            hue="arm",
            col="task",
            kind="point",
            errorbar=("pi", 100),
            linestyle="none",
            palette="colorblind",
            sharex=False,
            height=1.5 + 0.3 * tidy["setting"].nunique(),
            aspect=2,
        )
    study.show(
        grid.set_titles("{col_name}"), name, "The mean over the seeds, and their range.", source=source
    )
    print(study.folder / f"tables/sweep_{name}.csv", study.folder / f"figures/sweep_{name}.png", sep="\n")


def _arms(study: Study, notebook: str, names: Sequence[str], folder: Path | None) -> Arms:
    if study.lacks_validation:
        raise UserError(f"Cannot sweep: {study.lacks_validation.reason}")
    usual = study.stage2(study.stage1()) if study.profile.data.t2i else study.stage1()
    arms: Arms = {usual.kind: usual}
    if notebook:
        arms, _ = asked_by(chosen_notebooks([notebook], folder)[0], study.parameters)
    for name in names:
        if name not in arms:
            raise UserError(f"There is no arm {name}. Choose from: {', '.join(arms)}; or name a --notebook.")
    return {name: arms[name] for name in names or arms}
