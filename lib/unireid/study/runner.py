"""Runs the notebooks headless, one after another, and leaves a report."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import nbformat

from unireid.data.catalog import NO_CAPTIONS, NO_VALIDATION
from unireid.files import require_folder, shipped
from unireid.shelf import chosen_notebooks
from unireid.study import scorecard, tables
from unireid.study.bench import Bench
from unireid.study.kernel import Kernel
from unireid.study.launching import default_processes, launch, train_ahead
from unireid.study.parameters import Parameters
from unireid.study.planning import Plan, plans_of, print_plans, time_for
from unireid.study.profiles import load_profile
from unireid.study.readiness import require_inputs
from unireid.study.report import write_report
from unireid.study.sheets import write_csv
from unireid.study.side_by_side import draw_world, environment, when_trained
from unireid.training.team import is_launched

# glibc otherwise returns each step's tensors to the system and asks for them again, which slows a CPU run.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run_study(
    parameters: Parameters,
    only: Sequence[str] = (),
    *,
    folder: Path | None = None,
    processes: int | None = None,
    train_only: bool = False,
    arguments: Sequence[str] = (),
) -> list[str]:
    """Returns a message for each failure. `arguments` are this command's, for other processes."""
    notebooks = chosen_notebooks(only, folder)
    require_folder(parameters.out_folder, to_write=not parameters.plan_only)
    began, profile = time.monotonic(), load_profile(parameters.profile, parameters.overrides)
    with environment(**KEEP_MEMORY):
        draw_world(profile, parameters.out_folder / profile.name / "data")
    bench = Bench(parameters)
    bench.runs.records()  # so that a damaged one is named once
    given = parameters.but(out=parameters.out_folder).model_dump(mode="json")
    if is_launched() and not parameters.plan_only:
        # No failure here, or torchrun would stop the study: the notebooks meet these again, and name them.
        for failure in train_ahead(notebooks, given, bench):
            print(failure, file=sys.stderr)
        return []
    print(f"{bench.profile.name}: {bench.profile.about}".strip(": "), *bench.data.remarks(), sep="\n")
    if notebooks[0].parent != shipped("notebooks"):
        print(f"The notebooks are those in {notebooks[0].parent}.")
    plans, failures = plans_of(notebooks, given)
    if parameters.plan_only:
        print_plans(plans, bench)
        return failures
    require_inputs(bench, [arm for plan in plans.values() for arm, _, _ in plan.jobs])
    if bench.profile.data.own:
        write_csv(bench.data.own_split(), bench.folder / "split.csv")
        print(f"Each person's split is in {bench.folder / 'split.csv'}.")
    if (processes := processes or default_processes(bench)) > 1:
        launch(processes, bench, arguments)
    if train_only:
        return train_ahead(notebooks, given, bench)
    for notebook, plan in list(plans.items()):
        reasons = list(plan.obstacles.values())
        # Missing data is a failure, which the notebook reports. These are facts about the user's own data.
        if reason := next((each for each in (NO_CAPTIONS, NO_VALIDATION) if each in reasons), None):
            print(f"Left out {notebook.stem}, because {reason}")
            del plans[notebook]
    return _run_notebooks(plans, bench, given, began)


def _run_notebooks(plans: dict[Path, Plan], bench: Bench, given: dict[str, Any], began: float) -> list[str]:
    failures = []
    ready = when_trained({notebook: plan.jobs for notebook, plan in plans.items()}, bench)
    kernel = Kernel()
    with environment(**KEEP_MEMORY), closing(ready), ExitStack() as kernels:
        kernels.callback(kernel.close)
        for done, (notebook, plan) in enumerate(plans.items()):
            print(
                f"\n[{done + 1}/{len(plans)}] {notebook.stem}. {tables.cost(plan.table)}",
                f"Time left in the study: about {time_for(dict(list(plans.items())[done:]), bench)}.",
                flush=True,
            )
            if failure := kernel.execute(next(ready), bench.folder / notebook.name, given):
                failures.append(failure)
                print(failure, file=sys.stderr)
            else:
                _print_scores(bench.folder / notebook.name)
            if failure or not kernel.forget():
                kernel.close()
                kernels.callback((kernel := Kernel()).close)
    ending = "Ended, with failures," if failures else "Done"
    print(f"\n{scorecard.as_text(bench.folder)}")
    print(f"\n{ending} in {tables.duration(time.monotonic() - began)}. Report: {write_report(bench.folder)}")
    return failures


def _print_scores(executed: Path) -> None:
    for cell in nbformat.read(executed, as_version=4).cells:
        if cell.cell_type == "code" and "study.compare(" in cell.source:
            shown = (output.data["text/plain"] for output in cell.outputs if "data" in output)
            print(next(shown, ""), flush=True)
