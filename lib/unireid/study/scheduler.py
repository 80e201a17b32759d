"""The one scheduler. It trains runs right here, or small ones side by side with a core each."""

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
from collections.abc import Generator, Iterator, Sequence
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


def schedule(
    runs: RunCache, jobs: Sequence[Job], split: str | None = None, processes: int = 1
) -> Generator[DivergedError | None, None, None]:
    """Trains each job, and scores it on `split`. After each it yields the error, if the run diverged.

    Several processes work ahead of the caller. What fails in them is left for a single process to report.
    """
    if processes > 1:
        yield from _ahead(runs, jobs, split, processes)
        return
    diverged = set[Arm]()
    for done, job in enumerate(jobs):
        try:
            if job.arm.start in diverged:
                diverged.add(job.arm)
            else:
                _work(runs, job, _title(job, jobs[done:], len(jobs)), split)
            yield None
        except DivergedError as error:  # All processes of a launch see one loss, and so get here together.
            diverged.add(job.arm)
            yield DivergedError(f"{job} ({runs[job.arm].folder.name}): {error}")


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
            _pool(processes, "list")(joblib.delayed(_draw)(profile, name, folder) for name in absent)


def _ahead(runs: RunCache, jobs: Sequence[Job], split: str | None, processes: int) -> Iterator[None]:
    """Yields for each job in turn, once it has ended."""
    given = pickle.dumps(runs.workspace.parameters)
    ended = set[int]()
    starts = {n: runs[job.arm].start for n, job in enumerate(jobs)}
    numbers = {job.arm: n for n, job in enumerate(jobs)}

    def is_ready(n: int) -> bool:  # A start that has failed is not waited for.
        start = starts[n]
        return not start or start.is_finished or numbers.get(start.arm) in ended

    def tasks() -> Iterator[Any]:
        """Read a little ahead of the processes. A job whose start is still training lets later ones pass."""
        while starts:
            n = next(filter(is_ready, starts), min(starts))
            title = _title(jobs[n], [jobs[each] for each in starts], len(jobs), processes)
            del starts[n]
            yield joblib.delayed(_in_worker)(given, n, jobs[n], title, split)

    outcomes = _pool(processes, "generator_unordered")(tasks())
    try:
        with contextlib.suppress(BrokenExecutor):  # A process was killed, say for memory.
            for n in range(len(jobs)):
                while n not in ended:
                    ended.add(next(outcomes))
                yield None
    finally:
        with warnings.catch_warnings(action="ignore"):  # about the runs that are cancelled
            outcomes.close()


def _title(job: Job, left: Sequence[Job], count: int, processes: int = 1) -> str:
    seconds = sum(each.seconds for each in left) / processes
    return f"Run {count - len(left) + 1} of {count}, about {duration(seconds)} left: {job}"


def _work(runs: RunCache, job: Job, title: str, split: str | None, is_quiet: bool = False) -> None:
    _say(title)
    with contextlib.redirect_stderr(io.StringIO() if is_quiet else sys.stderr):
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
        sys.stderr.write(f"{line}\n")  # in one piece, since several processes write


def _in_worker(parameters: bytes, number: int, job: Job, title: str, split: str | None) -> int:
    with contextlib.suppress(Exception):  # It is quiet, since progress bars would garble each other.
        _work(_cache_of(parameters), job, title, split, is_quiet=True)
    return number


def _draw(profile: Profile, name: str, folder: Path) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        Catalog(profile.data, None, profile.world, folder).dataset(name)


@cache
def _cache_of(parameters: bytes) -> RunCache:
    return RunCache(Workspace(pickle.loads(parameters)))


def _pool(processes: int, results: str) -> joblib.Parallel:
    start = {"initializer": _start_worker, "initargs": [os.getpid()]}
    return joblib.Parallel(processes, return_as=results, batch_size=1, pre_dispatch="n_jobs", **start)


def _start_worker(study: int) -> None:
    """On Ctrl-C the study ends its workers. If it is killed, they end themselves, and free their locks."""

    def end_with_study() -> None:
        while study in [parent.pid for parent in psutil.Process().parents()]:
            time.sleep(1)
        os._exit(1)

    # loky takes the decoded images for a leak, and would start the process again.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    gc.freeze()  # Collections need not walk through all that was imported.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which an ended process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_study, daemon=True).start()
