"""Small runs, several at a time. They gain far more from a core each than from sharing all cores."""

import contextlib
import gc
import io
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from functools import cache
from pathlib import Path

import joblib
import psutil
import torch
from joblib.externals.loky import process_executor
from tqdm import tqdm

from unireid.data.simulation.world import World
from unireid.study.bench import Bench
from unireid.study.parameters import Parameters
from unireid.study.profiles import Profile
from unireid.study.results import benchmarks_of, scores_of
from unireid.study.roles import datasets_behind
from unireid.study.runs import label_of
from unireid.training.arms import Arm, lineage, target_of

MEMORY = 2 * 2**30  # bytes for each process
Job = tuple[Arm, str, float]  # a run, the name of an arm that needs it, and its estimated seconds


def processes_for(profile: Profile) -> int:
    room = psutil.virtual_memory().total // MEMORY - 1
    return max(min(profile.side_by_side, joblib.cpu_count(), torch.get_num_threads(), room), 1)


def draw_world(profile: Profile, folder: Path) -> None:
    """The simulated sets that the profile uses, the largest first."""
    if (world := profile.world) and (processes := processes_for(profile)) > 1:
        sets = {name: spec for name, spec in world.sets.items() if name in [*profile.data.names, *world.dial]}
        names = sorted(sets, key=lambda name: -sum(sets[name].people.values()) * sets[name].pictures)
        if absent := [name for name in names if not world.folder(name, folder).exists()]:
            _say("Drawing the simulated people.")
            with contextlib.suppress(BrokenExecutor):  # What is left is drawn on first use.
                _pool(processes, "list")(joblib.delayed(_draw)(world, name, folder) for name in absent)


def when_trained(jobs: Mapping[Path, list[Job]], bench: Bench) -> Generator[Path, None, None]:
    """Yields each notebook once its runs are done. The later ones' runs go on meanwhile."""
    processes = processes_for(bench.profile)
    # Within a notebook, those that others build on come first, so that no process waits.
    queue = [job for own in jobs.values() for job in sorted(own, key=lambda job: len(lineage(job[0])))]
    if processes == 1 or len(queue) < 2:
        yield from jobs
        return
    given = bench.parameters.model_dump_json()
    # The notebooks' kernel inherits this. Its threads would otherwise spin, waiting for a busy core.
    with environment(OMP_NUM_THREADS=str(max(torch.get_num_threads() // processes, 1))):
        results = _pool(processes, "generator")(joblib.delayed(_train)(given, *job[:2]) for job in queue)
        try:
            for notebook, own in jobs.items():
                with contextlib.suppress(
                    BrokenExecutor
                ):  # Killed, say for memory: the notebook trains instead.
                    for _ in zip(own, results, strict=False):
                        pass
                yield notebook
        finally:
            with warnings.catch_warnings(action="ignore"):  # about the runs that are cancelled
                results.close()


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """For the processes that start meanwhile."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _pool(processes: int, results: str) -> joblib.Parallel:
    options = {"batch_size": 1, "pre_dispatch": "n_jobs", "initializer": _follow, "initargs": [os.getpid()]}
    return joblib.Parallel(processes, return_as=results, **options)


def _follow(study: int) -> None:
    """On Ctrl-C the study ends its processes. If it is killed, they end themselves, and free their locks."""

    def watch() -> None:
        while study in [parent.pid for parent in psutil.Process().parents()]:
            time.sleep(1)
        os._exit(1)

    # loky takes the decoded pictures for a leak, and would start the process again.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    gc.freeze()  # Collections need not walk through all that was imported.
    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which an ended process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _draw(world: World, name: str, folder: Path) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        world.labels(name, folder)


def _train(given: str, arm: Arm, name: str) -> None:
    bench, scores = _bench(given), list[str]()
    _say(f"Training {label_of(arm, name)}")
    # Several progress bars would garble one another. A notebook meets any failure again, and names it.
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(Exception):
        run = bench.runs.finished(arm)
        is_on_dial = datasets_behind(arm) & set(bench.data.dial)  # It is never tested.
        for benchmark in [] if is_on_dial else benchmarks_of(run, bench.data):
            if benchmark.task == "i2i" or target_of(arm):
                scores.append(f"{benchmark.name} {scores_of(run, benchmark)['map']:.1f}")
    if scores:
        _say(f"Test mAP of {label_of(arm, name)}: {', '.join(scores)}")


def _say(line: str) -> None:
    sys.stderr.write(f"{line}\n")  # in one piece, since several processes write


@cache
def _bench(given: str) -> Bench:
    return Bench(Parameters.parse(json.loads(given)))
