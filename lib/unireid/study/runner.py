"""Runs the notebooks headless, one after another, and leaves a report."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import nbformat
import papermill
import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from unireid.data.catalog import NO_CAPTIONS, NO_VALIDATION
from unireid.errors import NO_MEMORY, lacks_memory
from unireid.files import require_folder, shipped
from unireid.shelf import chosen_notebooks
from unireid.study import tables
from unireid.study.bench import Bench
from unireid.study.launching import default_processes, launch, train_ahead
from unireid.study.parameters import Parameters
from unireid.study.planning import Plan, plans_of, print_plans, time_for
from unireid.study.readiness import require_inputs
from unireid.study.report import write_report
from unireid.study.sheets import write_csv
from unireid.study.side_by_side import when_trained
from unireid.training.team import is_launched

# glibc otherwise returns each step's tensors to the system and asks for them again, which slows a CPU run.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class OwnKernel(AsyncKernelManager):
    """This very interpreter, whichever kernels are registered."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, transport_encryption="auto" if zmq.has("curve") else "disabled")

    @property
    def kernel_spec(self) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python", metadata={"supported_encryption": "curve"})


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
    bench = Bench(parameters)
    bench.runs.slowness()  # reads every run's record, so that a damaged one is named once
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
    return _run_notebooks(plans, bench, given)


def _run_notebooks(plans: dict[Path, Plan], bench: Bench, given: dict[str, Any]) -> list[str]:
    began, failures = time.monotonic(), []
    ready = when_trained({notebook: plan.jobs for notebook, plan in plans.items()}, bench)
    with mock.patch.dict(os.environ, KEEP_MEMORY), closing(ready):
        for done, (notebook, plan) in enumerate(plans.items()):
            print(
                f"\n[{done + 1}/{len(plans)}] {notebook.stem}. {tables.cost(plan.table)}",
                f"Time left in the study: about {time_for(dict(list(plans.items())[done:]), bench)}.",
                flush=True,
            )
            if failure := _execute(next(ready), bench.folder / notebook.name, given):
                failures.append(failure)
                print(failure, file=sys.stderr)
            else:
                _print_scores(bench.folder / notebook.name)
    ending = "Ended, with failures," if failures else "Done"
    print(f"\n{ending} in {tables.duration(time.monotonic() - began)}. Report: {write_report(bench.folder)}")
    return failures


def _execute(notebook: Path, executed: Path, given: dict[str, Any]) -> str | None:
    executed.parent.mkdir(parents=True, exist_ok=True)
    try:
        papermill.execute_notebook(
            notebook,
            executed,
            given,
            kernel_manager_class=OwnKernel,
            progress_bar=False,
            stderr_file=sys.stderr,
            coalesce_streams=True,  # keeps only the last state of each progress bar
        )
    except papermill.PapermillExecutionError as error:
        first_line = error.source.strip().splitlines()[0]
        cause = f"{error.ename}: {error.evalue}"
        cause = NO_MEMORY if lacks_memory(RuntimeError(cause)) else cause
        return f"{notebook.name} failed in cell [{error.exec_count}], `{first_line}`: {cause}"
    except nbformat.reader.NotJSONError:
        return f"{notebook} is no notebook. Delete it, and `unireid notebooks` copies it afresh."
    except DeadKernelError:
        return f"{notebook.name} failed: its kernel died, perhaps for lack of memory. See {executed}."
    return None


def _print_scores(executed: Path) -> None:
    for cell in nbformat.read(executed, as_version=4).cells:
        if cell.cell_type == "code" and "study.compare(" in cell.source:
            shown = (output.data["text/plain"] for output in cell.outputs if "data" in output)
            print(next(shown, ""), flush=True)
