"""Trains a plan's jobs right here, or side by side with a core or a GPU each."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import BrokenExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import psutil
import torch
from joblib.externals.loky import process_executor
from tqdm import tqdm

from unireid.study.cache import RunCache
from unireid.study.planning import Job, duration
from unireid.study.profiles import Profile
from unireid.study.scores import benchmarks_of, score_of
from unireid.study.workspace import Workspace
from unireid.training.arms import Arm
from unireid.utils.distributed import is_main
from unireid.utils.errors import DivergedError


def train_here(runs: RunCache, jobs: list[Job], split: str | None = None) -> Iterator[DivergedError]:
    """Trains each job, and scores it on `split`. Yields an error for each run that diverges."""
    diverged = set[Arm]()
    for job in jobs:
        if job.arm.start in diverged:
            diverged.add(job.arm)
            continue
        if is_main():
            print(_title(job, jobs), file=sys.stderr)
        try:
            _work(runs, job, split)
        except DivergedError as error:  # All processes of a launch see one loss, and so get here together.
            diverged.add(job.arm)
            yield DivergedError(f"{job} ({job.id}): {error}")


def train_ahead(
    runs: RunCache, jobs: list[Job], split: str | None, processes: int
) -> Generator[None, None, None]:
    """Several processes work ahead of the caller. This yields for each job in turn, once it has ended.

    What fails in them, and everything if there is only one process, is left for the caller to train.
    """
    if processes == 1 or not jobs:
        return
    parameters = pickle.dumps(runs.workspace.parameters)
    starts = {job: runs[job.arm].start for job in jobs}  # of the jobs that are still to be handed out
    ended = set[str]()

    def is_ready(job: Job) -> bool:  # A start that has failed is not waited for.
        start = starts[job]
        return not start or start.is_finished or start.folder.name in ended

    def tasks() -> Iterator[Any]:
        """Read a little ahead of the processes. A job whose start is still training lets later ones pass."""
        while starts:
            job = max(starts, key=is_ready)
            del starts[job]
            yield joblib.delayed(_in_worker)(parameters, job, _title(job, jobs, processes), split)

    gpus = torch.cuda.device_count() if str(runs.workspace.device) == "cuda" else 0
    scratch = TemporaryDirectory()
    outcomes = _pool(processes, gpus, scratch.name)(tasks())
    try:
        with contextlib.suppress(BrokenExecutor):  # A process was killed, say for memory.
            for job in jobs:
                while job.id not in ended:
                    ended.add(next(outcomes))
                yield None
    finally:
        with warnings.catch_warnings(action="ignore"):  # about the runs that are cancelled
            outcomes.close()
        scratch.cleanup()


def side_by_side(profile: Profile) -> int:
    """How many runs this machine can train at once."""
    room = int(psutil.virtual_memory().total / 2**30 / profile.run_gib) - 1
    return max(min(profile.side_by_side, joblib.cpu_count(), torch.get_num_threads(), room), 1)


def processes_for(runs: RunCache, jobs: list[Job]) -> tuple[int, int]:
    """How many runs to train at once, and among how many GPUs to share each."""
    profile = runs.workspace.profile
    if not (profile.every_gpu and str(runs.workspace.device) == "cuda"):
        # Runs that each start from the last would leave all cores but one idle.
        last = {job.arm for job in jobs} - {job.arm.start for job in jobs}
        return min(side_by_side(profile), max(len(last), 1)), 1
    gpus = torch.cuda.device_count()
    waiting = {job.arm for job in jobs}
    can_start = sum(job.arm.start not in waiting for job in jobs)
    # Sharing a small batch makes the GPUs wait for each other several times a step.
    return (gpus, 1) if can_start >= gpus else (1, gpus)


def _title(job: Job, jobs: list[Job], processes: int = 1) -> str:
    done = jobs.index(job)
    seconds = sum(each.seconds for each in jobs[done:]) / processes
    return f"Run {done + 1} of {len(jobs)}, about {duration(seconds)} left: {job}"


def _work(runs: RunCache, job: Job, split: str | None) -> None:
    run = runs.train(job.arm, str(job))
    if split and is_main():
        for benchmark in benchmarks_of(run, runs.data, split):
            if benchmark.task == "i2i" or job.arm.kind != "stage1":  # Few arms end with stage 1.
                score_of(runs, run, benchmark)


def _in_worker(parameters: bytes, job: Job, title: str, split: str | None) -> str:
    print(title, flush=True)
    with contextlib.suppress(Exception):
        _work(_cache_of(parameters), job, split)
    return job.id


@cache
def _cache_of(parameters: bytes) -> RunCache:
    return RunCache(Workspace(pickle.loads(parameters)))


def _pool(processes: int, gpus: int, scratch: str) -> joblib.Parallel:
    return joblib.Parallel(
        processes,
        return_as="generator_unordered",
        batch_size=1,
        pre_dispatch="n_jobs",
        initializer=_start_worker,
        initargs=[os.getpid(), processes, gpus, scratch],
    )


def _own_number(scratch: Path) -> int:
    """The lowest that no other worker has taken."""
    number = 0
    while True:
        with contextlib.suppress(FileExistsError):
            (scratch / str(number)).mkdir()
            return number
        number += 1


def _start_worker(study: int, processes: int, gpus: int, scratch: str) -> None:
    """On Ctrl-C the study ends its workers. If it is killed, they end themselves, and free their locks."""

    def end_with_study() -> None:
        while study in [parent.pid for parent in psutil.Process().parents()]:
            time.sleep(1)
        os._exit(1)

    os.environ["LOCAL_WORLD_SIZE"] = str(processes)  # Their loaders share the cores.
    if gpus:
        torch.cuda.set_device(_own_number(Path(scratch)) % gpus)
    # loky takes the decoded images for a leak, and would start the process again.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    gc.freeze()  # Collections need not walk through all that was imported.
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115  Progress bars would garble each other.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which an ended process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_study, daemon=True).start()
