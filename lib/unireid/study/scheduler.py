"""Trains a plan's jobs right here, or small ones side by side with a core each."""

import contextlib
import gc
import io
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
from typing import Any

import joblib
import psutil
import torch
from joblib.externals.loky import process_executor
from tqdm import tqdm

from unireid.data.catalog import Catalog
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
        _announce(job, jobs)
        try:
            _work(runs, job, split)
        except DivergedError as error:  # All processes of a launch see one loss, and so get here together.
            diverged.add(job.arm)
            yield DivergedError(f"{job} ({job.id}): {error}")


def train_ahead(runs: RunCache, jobs: list[Job], split: str, processes: int) -> Generator[None, None, None]:
    """Several processes work ahead of the caller. This yields for each job in turn, once it has ended.

    What fails in them, and everything if there is only one process, is left for the caller to train.
    """
    if processes == 1:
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
            _announce(job, jobs, processes)
            yield joblib.delayed(_in_worker)(parameters, job, split)

    outcomes = _pool(processes)(tasks())
    try:
        with contextlib.suppress(BrokenExecutor):  # A process was killed, say for memory.
            for job in jobs:
                while job.id not in ended:
                    ended.add(next(outcomes))
                yield None
    finally:
        with warnings.catch_warnings(action="ignore"):  # about the runs that are cancelled
            outcomes.close()


def side_by_side(profile: Profile) -> int:
    """How many runs this machine can train at once."""
    room = int(psutil.virtual_memory().total / 2**30 / profile.run_gib) - 1
    return max(min(profile.side_by_side, joblib.cpu_count(), torch.get_num_threads(), room), 1)


def draw_world(profile: Profile, folder: Path) -> None:
    """The simulated sets that the profile uses, side by side and the largest first."""
    world = profile.world
    processes = side_by_side(profile)
    if not world or processes == 1:
        return
    used = {*profile.data.names, *profile.map_checks}
    absent = [name for name in world.sets if name in used and not world.folder(name, folder).exists()]
    absent.sort(key=lambda name: -sum(world.sets[name].people.values()) * world.sets[name].pictures)
    if absent:
        _say("Drawing the simulated people.")
        with contextlib.suppress(BrokenExecutor):  # What is left is drawn on first use.
            list(_pool(processes)(joblib.delayed(_draw)(profile, name, folder) for name in absent))


def _announce(job: Job, jobs: list[Job], processes: int = 1) -> None:
    done = jobs.index(job)
    seconds = sum(each.seconds for each in jobs[done:]) / processes
    _say(f"Run {done + 1} of {len(jobs)}, about {duration(seconds)} left: {job}")


def _work(runs: RunCache, job: Job, split: str | None) -> None:
    run = runs.train(job.arm, str(job))
    if not (split and is_main()):
        return
    scores = [
        f"{benchmark.name} {score_of(runs, run, benchmark)['map']:.1f}"
        for benchmark in benchmarks_of(run, runs.data, split)
        if benchmark.task == "i2i" or job.arm.kind != "stage1"
    ]
    if scores:
        _say(f"{split.capitalize()} mAP of {job}: {', '.join(scores)}")


def _say(line: str) -> None:
    if is_main():
        print(line, file=sys.stderr)


def _in_worker(parameters: bytes, job: Job, split: str) -> str:
    with contextlib.suppress(Exception):
        _work(_cache_of(parameters), job, split)
    return job.id


def _draw(profile: Profile, name: str, folder: Path) -> None:
    Catalog(profile.data, None, profile.world, folder).dataset(name)


@cache
def _cache_of(parameters: bytes) -> RunCache:
    return RunCache(Workspace(pickle.loads(parameters)))


def _pool(processes: int) -> joblib.Parallel:
    start = {"initializer": _start_worker, "initargs": [os.getpid()]}
    return joblib.Parallel(
        processes, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs", **start
    )


def _start_worker(study: int) -> None:
    """On Ctrl-C the study ends its workers. If it is killed, they end themselves, and free their locks."""

    def end_with_study() -> None:
        while study in [parent.pid for parent in psutil.Process().parents()]:
            time.sleep(1)
        os._exit(1)

    # loky takes the decoded images for a leak, and would start the process again.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    gc.freeze()  # Collections need not walk through all that was imported.
    sys.stderr = io.StringIO()  # Their progress bars would garble each other.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which an ended process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_study, daemon=True).start()
