"""Runs the notebooks headless, one after another, and leaves a report."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import nbformat
import torch

from unireid.batch.kernel import execute
from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import NotebookPlans
from unireid.batch.report import scorecard_as_text, write_report
from unireid.models.towers import ImageTower, TextTower
from unireid.study.cache import RunCache
from unireid.study.parameters import Parameters
from unireid.study.planning import cost, duration
from unireid.study.record import current_record, forget_if_edited, remove_outdated_views, write_views
from unireid.study.scheduler import processes_for, side_by_side, train_ahead, train_here
from unireid.study.workspace import Workspace
from unireid.training import check_arm
from unireid.utils import distributed
from unireid.utils.errors import UserError
from unireid.utils.files import require_folder, shipped
from unireid.utils.memory import KEEP_MEMORY


@patch.dict(os.environ, KEEP_MEMORY)  # for the processes that start meanwhile
def run_study(
    parameters: Parameters,
    only: Sequence[str] = (),
    *,
    folder: Path | None = None,
    processes: int | None = None,
    train_only: bool = False,
    as_json: bool = False,
    run: str | None = None,
    arguments: Sequence[str] = (),
) -> list[str]:
    """Returns a message for each failure. `arguments` are this command's, for other processes.

    `as_json` only lists the runs, and `run` is the id of the one run to train.
    """
    began = time.monotonic()
    notebooks = chosen_notebooks(only, folder)
    require_folder(parameters.out_folder, to_write=not parameters.plan_only)
    workspace = Workspace(parameters)
    profile = workspace.profile
    out = workspace.folder.path
    if notebooks[0].parent.resolve() == out.resolve():
        raise UserError(f"The executed notebooks would replace those in {out}. Give another --out.")
    runs = RunCache(workspace)
    if run is not None or (distributed.is_launched() and not parameters.plan_only):
        return _train_as_job(notebooks, runs, run)
    if not (parameters.plan_only or train_only):
        workspace.context()  # It reads all the data now, which would slow the threads that plan.
    plans = NotebookPlans(notebooks, runs)
    for job in plans.jobs:
        check_arm(job.arm)
    if as_json:
        print(json.dumps(plans.listed(), indent=1))
        return plans.failures
    print(f"{profile.name}: {profile.about}".strip(": "), *workspace.data.remarks(), sep="\n")
    if notebooks[0].parent != shipped("notebooks"):
        print(f"The notebooks are those in {notebooks[0].parent}.")
    for notebook, reason in plans.left_out.items():
        print(f"Left out {notebook.stem}, because {reason}")
    if parameters.plan_only:
        print(plans)
        return plans.failures
    _prepare(plans)
    _forget_edited(plans, chosen_notebooks((), folder))
    at_once, sharing = processes_for(runs, plans.jobs)
    if processes and (processes > 1 or profile.every_gpu):
        at_once = 1
        sharing = processes
    if sharing > 1 and plans.jobs:
        _torchrun(sharing, workspace.device, arguments)
        plans = NotebookPlans(notebooks, runs)
    if train_only:
        list(train_ahead(runs, plans.jobs, None, at_once))
        left = [job for job in plans.jobs if not runs[job.arm].is_finished]
        return [*plans.failures, *map(str, train_here(runs, left))]
    failures = _execute(plans, at_once)
    record = write_views(workspace)
    print(scorecard_as_text(record))
    report = write_report(workspace, record)
    ending = "Ended, with failures," if failures else "Done"
    print(f"\n{ending} in {duration(time.monotonic() - began)}. Report: {report}")
    return failures


def _train_as_job(notebooks: list[Path], runs: RunCache, run: str | None) -> list[str]:
    """One run of a cluster's, which is scored too, or all of them as one of torchrun's processes."""
    with distributed.process_group(runs.workspace.device):
        jobs = []
        if distributed.is_main():
            plans = NotebookPlans(notebooks, runs)
            jobs = plans.jobs if run is None else [plans.job(run)]
        errors = list(map(str, train_here(runs, distributed.broadcast(jobs), run and "test")))
    # A failure would make torchrun stop the study. The notebooks meet these again, and name them.
    return errors if run else []


def _prepare(plans: NotebookPlans) -> None:
    """Finds, before the first notebook, what would fail in every one."""
    workspace = plans.runs.workspace
    stages = [part for job in plans.jobs for part in job.arm.parts if not part.imported]
    for image in {stage.image for stage in stages if stage.image.pretrained}:
        ImageTower(image)  # It fetches the weights.
    for text in {stage.text for stage in stages if stage.reads_captions and stage.text.pretrained}:
        TextTower(text, 1)
    remove_outdated_views(workspace)
    if workspace.profile.data.own:
        workspace.folder.write_csv("split.csv", workspace.data.own_split())
        print(f"Each person's split is in {workspace.folder.path / 'split.csv'}.")


def _forget_edited(plans: NotebookPlans, notebooks: list[Path]) -> None:
    """Also those that this study does not run, if they have results."""
    workspace = plans.runs.workspace
    stored = current_record(workspace).results
    others = [notebook for notebook in notebooks if notebook.name[:2] in stored and notebook not in plans.of]
    for notebook, plan in (plans.of | NotebookPlans(others, plans.runs).of).items():
        forget_if_edited(notebook.name[:2], plan)
    write_views(workspace)


def _execute(plans: NotebookPlans, processes: int) -> list[str]:
    workspace = plans.runs.workspace
    in_parallel = side_by_side(workspace.profile)
    failures = []
    # Side by side, the runs are trained ahead of their notebooks. Otherwise each notebook trains its own.
    left = len(plans.jobs)
    with closing(train_ahead(plans.runs, plans.jobs, "test", processes)) as trained:
        for done, (notebook, plan) in enumerate(plans.of.items()):
            progress = f"[{done + 1}/{len(plans.of)}] {notebook.stem}. {cost(plan.needed, in_parallel)}"
            print(f"\n{progress} Time left in the study: about {plans.duration(done)}.", flush=True)
            list(islice(trained, len(plan.jobs)))
            left -= len(plan.jobs)
            sharing = processes if left else 1  # More threads would spin, waiting for a busy core.
            try:
                _execute_one(notebook, workspace, max(torch.get_num_threads() // sharing, 1))
            except UserError as error:
                failures.append(str(error))
                print(error, file=sys.stderr)
    return failures


def _execute_one(notebook: Path, workspace: Workspace, threads: int) -> None:
    """Leaves the executed copy in the study's folder, however it ends, and prints its scores."""
    workspace.folder.remove_each(f"{notebook.name[:2]}_*.ipynb")  # It may have had another name.
    with TemporaryDirectory() as scratch:
        executed = Path(scratch, "executed.ipynb")
        try:
            execute(
                notebook,
                executed,
                workspace.parameters,
                {"OMP_NUM_THREADS": str(threads)},
                stderr_file=sys.stderr,
                coalesce_streams=True,  # Only the last state of each progress bar is kept.
            )
        finally:
            if executed.exists():
                workspace.folder.write_text(notebook.name, executed.read_text(encoding="utf-8"))
        for cell in nbformat.read(executed, as_version=4).cells:
            for output in cell.get("outputs", ()):
                if output.get("metadata", {}).get("role") == "scores":
                    print(output.data["text/plain"], flush=True)


def _torchrun(processes: int, device: torch.device, arguments: Sequence[str]) -> None:
    """Run `unireid ARGUMENTS` in several processes on this machine."""
    distributed.require_processes(device, processes)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    child = subprocess.Popen(
        [sys.executable, *torchrun, f"--nproc-per-node={processes}", "-m", "unireid", *arguments]
    )
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        child.wait()
    finally:  # Killed outright, torchrun would leave its processes holding the GPUs.
        child.terminate()
        child.wait()
        signal.signal(signal.SIGTERM, usual)
    if child.returncode:
        raise UserError("Training failed, as shown above. What was trained until then is kept.")
