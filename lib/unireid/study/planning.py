"""What the notebooks would train, found without a kernel."""

import contextlib
import io
import linecache
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import pandas as pd

from unireid.study import tables
from unireid.study.bench import Bench
from unireid.study.notebook import Study
from unireid.study.side_by_side import Job, processes_for
from unireid.training.arms import Arm

TO_DO = ["to train", "data missing"]


class Plan(NamedTuple):
    table: pd.DataFrame  # a row for each run
    runs: dict[Arm, str]  # each with the name of an arm that needs it
    obstacles: dict[str, str]  # why an arm cannot run

    @property
    def jobs(self) -> list[Job]:
        rows = zip(self.runs.items(), self.table["state"], self.table["seconds"], strict=True)
        return [(arm, name, seconds) for (arm, name), state, seconds in rows if state == "to train"]


def plans_of(notebooks: list[Path], given: dict[str, Any]) -> tuple[dict[Path, Plan], list[str]]:
    """Also returns the failures. A run that several notebooks need is charged to the first."""
    plans, failures, seen = {}, [], set[Arm]()
    for notebook in notebooks:
        try:
            study = _planned(notebook, given)
            table = study.planned.copy()
            again = table["state"].isin(TO_DO) & pd.Series(
                [run in seen for run in study.planned_runs], dtype=bool
            )
            table.loc[again, ["state", "seconds"]] = "shared", 0.0
            seen |= set(study.planned_runs)
            plans[notebook] = Plan(table, study.planned_runs, study.obstacles)
        except Exception as error:  # Whatever a notebook does wrong, the others should still run.
            failures.append(f"{notebook.name} cannot be planned: {type(error).__name__}: {error}")
            plans[notebook] = Plan(pd.DataFrame({"state": [], "seconds": []}), {}, {})
    return plans, failures


def time_for(plans: dict[Path, Plan], bench: Bench) -> str:
    pace = bench.profile.pace
    training = sum(plan.table["seconds"].sum() for plan in plans.values())
    notebooks = len(plans) * pace.notebook * bench.runs.slowness()  # They run one after another.
    seconds = max((training + notebooks) / processes_for(bench.profile), notebooks)
    return tables.duration(seconds) + ("" if pace.measured else " (a guess, until some runs have finished)")


def print_plans(plans: dict[Path, Plan], bench: Bench) -> None:
    for notebook, plan in plans.items():
        print(f"\n{notebook.stem}. {tables.cost(plan.table)}")
        if not plan.table.empty:
            print(plan.table.to_string(index=False, na_rep="", float_format="{:.0f}".format))
        for arm, reason in plan.obstacles.items():
            print(f"Not run: {arm}, because {reason}")
    runs = sum(plan.table["state"].isin(TO_DO).sum() for plan in plans.values())
    if bench.missing:
        print(f"\nIn all: {runs} runs, whose cost cannot be estimated without this data:")
        print(*bench.missing.values(), sep="\n")
    else:
        print(f"\nIn all: {runs} runs to train, and about {time_for(plans, bench)}.")


def _planned(notebook: Path, given: dict[str, Any]) -> Study:
    """Runs the cells up to `study.plan` right here, with no kernel. Cells tagged `lesson` plan nothing."""
    namespace: dict[str, Any] = {"__name__": "__main__"}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        for number, cell in enumerate(nbformat.read(notebook, as_version=4).cells):
            tags, name = cell.metadata.get("tags", ()), f"<{notebook.name}, cell {number}>"
            if cell.cell_type == "code" and "lesson" not in tags:
                # As in a kernel, so that `custom` finds an objective's source.
                linecache.cache[name] = (len(cell.source), None, cell.source.splitlines(keepends=True), name)
                exec(compile(cell.source, name, "exec"), namespace)
            if "parameters" in tags:
                namespace |= given | {"plan_only": True}
    return namespace["study"]
