"""Runs the notebooks headless, one after another, and leaves a report."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path

import torch

from unireid.batch.notebooks import chosen_notebooks
from unireid.batch.plans import NotebookPlans
from unireid.models.towers import ImageTower, TextTower
from unireid.study import scorecard, tables
from unireid.study.profiles import Parameters, load_profile
from unireid.study.results import mark_stale, read_runs
from unireid.study.runs import RunCache
from unireid.study.scheduler import draw_world, schedule, side_by_side
from unireid.study.workspace import Workspace
from unireid.utils import distributed
from unireid.utils.errors import UserError
from unireid.utils.files import require_folder, shipped

# glibc otherwise returns each step's tensors to the system and asks for them again, which slows a CPU run.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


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
    notebooks = chosen_notebooks(only, folder)
    require_folder(parameters.out_folder, to_write=not parameters.plan_only)
    began, profile = time.monotonic(), load_profile(parameters.profile, parameters.overrides)
    if notebooks[0].parent.resolve() == (parameters.out_folder / profile.name).resolve():
        raise UserError(
            f"The executed notebooks would replace those in {notebooks[0].parent}. Give another --out."
        )
    with _environment(KEEP_MEMORY):
        draw_world(profile, parameters.out_folder / profile.name / "data")
    runs = RunCache(workspace := Workspace(parameters))
    runs.records()  # so that a damaged one is named once
    plans = NotebookPlans(notebooks, runs)
    if as_json:
        print(json.dumps(plans.listed(), indent=1))
        return plans.failures
    if run is not None:  # It scores the run too, so that the notebooks need no GPU time.
        jobs = [plans.job(run)]
        with distributed.process_group(workspace.device):
            return list(map(str, filter(None, schedule(runs, jobs, "test"))))
    if distributed.is_launched() and not parameters.plan_only:
        # No failure here, or torchrun would stop the study: the notebooks meet these again, and name them.
        sys.stderr.writelines(f"{failure}\n" for failure in _train(plans))
        return []
    print(f"{profile.name}: {profile.about}".strip(": "), *workspace.data.remarks(), sep="\n")
    if notebooks[0].parent != shipped("notebooks"):
        print(f"The notebooks are those in {notebooks[0].parent}.")
    for notebook, reason in plans.left_out.items():
        print(f"Left out {notebook.stem}, because {reason}")
    if parameters.plan_only:
        print(plans)
        return plans.failures
    _prepare(plans, folder)
    every_gpu = profile.every_gpu and str(workspace.device) == "cuda"
    if (processes := processes or (torch.cuda.device_count() if every_gpu else 1)) > 1:
        _torchrun(processes, workspace.device, arguments)
        plans = NotebookPlans(notebooks, runs)
    failures = _train(plans) if train_only else _execute(plans)
    if not train_only:
        from unireid.batch.report import write_report  # It needs Jupyter, which training does not.

        ending = "Ended, with failures," if failures else "Done"
        print(f"\n{scorecard.as_text(workspace.folder.path)}")
        report = write_report(workspace)
        print(f"\n{ending} in {tables.duration(time.monotonic() - began)}. Report: {report}")
    return failures


def _prepare(plans: NotebookPlans, folder: Path | None) -> None:
    """Finds, before the first notebook, what has gone stale and what would fail in every one."""
    workspace = plans.runs.workspace
    stages = [part for job in plans.jobs for part in job.arm.parts if not part.imported]
    for image in {stage.image for stage in stages if stage.image.pretrained}:
        ImageTower(image)  # It fetches the weights.
    for text in {stage.text for stage in stages if stage.reads_captions and stage.text.pretrained}:
        TextTower(text, 1)
    stored = set(read_runs(workspace.folder.path)["notebook"])  # Their arms may have been edited too.
    others = [
        each for each in chosen_notebooks((), folder) if each.name[:2] in stored and each not in plans.of
    ]
    planned = plans.of | NotebookPlans(others, plans.runs).of
    if stale := mark_stale(workspace, {each.name[:2]: plan for each, plan in planned.items()}):
        print(f"The data, code or settings behind {', '.join(stale)} have changed. Their results are stale.")
    if workspace.profile.data.own:
        workspace.folder.write_csv("split.csv", workspace.data.own_split())
        print(f"Each person's split is in {workspace.folder.path / 'split.csv'}.")


def _train(plans: NotebookPlans) -> list[str]:
    """Without the notebooks, which then find every run cached."""
    with distributed.process_group(plans.runs.workspace.device):
        errors = list(filter(None, schedule(plans.runs, distributed.broadcast(plans.jobs))))
        return [*plans.failures, *map(str, errors)] if distributed.is_main() else []


def _execute(plans: NotebookPlans) -> list[str]:
    from unireid.batch.kernel import Kernel

    workspace, failures = plans.runs.workspace, []
    sys.stderr.writelines(f"{failure} It is tried all the same.\n" for failure in plans.failures)
    # Side by side, the runs are trained ahead of their notebooks. Otherwise each notebook trains its own.
    processes = side_by_side(workspace.profile) if len(plans.jobs) > 1 else 1
    ahead = schedule(plans.runs, plans.jobs if processes > 1 else [], "test", processes)
    # The kernel's threads would otherwise spin, waiting for a core that is busy.
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // processes, 1))} if processes > 1 else {}
    with _environment(KEEP_MEMORY | threads), closing(ahead), closing(Kernel()) as kernel:
        for done, notebook in enumerate(notebooks := list(plans.of)):
            print(
                f"\n[{done + 1}/{len(notebooks)}] {notebook.stem}. {tables.cost(plans.table(notebook))}",
                end=" ",
            )
            print(f"Time left in the study: about {plans.duration(notebooks[done:])}.", flush=True)
            list(islice(ahead, len(plans.new[notebook])))
            if failure := kernel.execute(notebook, workspace.folder, workspace.parameters.for_papermill()):
                failures.append(failure)
                print(failure, file=sys.stderr)
            else:
                _print_scores(workspace.folder.path / notebook.name)
    return failures


def _print_scores(executed: Path) -> None:
    for cell in json.loads(executed.read_bytes())["cells"]:
        if cell["cell_type"] == "code" and "study.compare(" in "".join(cell["source"]):
            shown = (output["data"]["text/plain"] for output in cell["outputs"] if "data" in output)
            print("".join(next(shown, "")), flush=True)


def _torchrun(processes: int, device: torch.device, arguments: Sequence[str]) -> None:
    """Run `unireid ARGUMENTS` in several processes on this machine."""
    distributed.require_processes(device, processes)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *torchrun, f"--nproc-per-node={processes}", "-m", "unireid", *arguments]
    child, usual = subprocess.Popen(command), signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        child.wait()
    finally:  # Killed outright, torchrun would leave its processes holding the GPUs.
        child.terminate()
        child.wait()
        signal.signal(signal.SIGTERM, usual)
    if child.returncode:
        raise UserError("Training failed, as shown above. What was trained until then is kept.")


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """For the processes that start meanwhile."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
