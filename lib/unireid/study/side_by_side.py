"""Small runs, several at a time. On a CPU they gain far more from a core each than from sharing all cores."""

import contextlib
import io
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Generator, Mapping
from concurrent.futures import BrokenExecutor
from functools import cache
from pathlib import Path
from unittest import mock

import joblib
import psutil
import torch
from tqdm import tqdm

from unireid.study import tables
from unireid.study.bench import Bench
from unireid.study.parameters import Parameters
from unireid.study.results import benchmarks_of, scores_of
from unireid.study.runs import label_of
from unireid.training.arms import Arm, lineage, target_of

# This notebook is one chain of runs. It has all the cores, so that the first scores come soon.
ALONE = "00"
MEMORY = 2 * 2**30  # bytes for each process
Job = tuple[Arm, str, float]  # a run, the name of an arm that needs it, and its estimated seconds


def processes_for(bench: Bench) -> int:
    room = psutil.virtual_memory().total // MEMORY - 1
    return max(min(bench.profile.side_by_side, joblib.cpu_count(), torch.get_num_threads(), room), 1)


def when_trained(jobs: Mapping[Path, list[Job]], bench: Bench) -> Generator[Path, None, None]:
    """Yields each notebook once its runs are done. The later ones' runs go on meanwhile."""
    processes = processes_for(bench)
    yield from (notebook for notebook in jobs if notebook.name.startswith(ALONE))
    jobs = {notebook: own for notebook, own in jobs.items() if not notebook.name.startswith(ALONE)}
    # Within a notebook, those that others build on come first, so that no process waits.
    queue = [job for own in jobs.values() for job in sorted(own, key=lambda job: len(lineage(job[0])))]
    if processes == 1 or len(queue) < 2:
        yield from jobs
        return
    given, began, done = bench.parameters.model_dump_json(), time.monotonic(), 0
    # The notebooks' kernels inherit this. Their threads would otherwise spin, waiting for a busy core.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(max(torch.get_num_threads() // processes, 1))):
        pool = joblib.Parallel(
            processes,
            return_as="generator",
            batch_size=1,
            pre_dispatch="n_jobs",
            initializer=_follow,
            initargs=[os.getpid()],
        )
        results = pool(joblib.delayed(_train)(given, arm, name) for arm, name, _ in queue)
        try:
            for notebook, own in jobs.items():
                with contextlib.suppress(
                    BrokenExecutor
                ):  # Killed, say for memory: the notebooks train instead.
                    for _ in zip(own, results, strict=False):
                        done += 1
                        spent, left = (sum(job[2] for job in part) for part in (queue[:done], queue[done:]))
                        seconds = left * (time.monotonic() - began) / (spent or 1)
                        _say(f"{done} of {len(queue)} runs done, about {tables.duration(seconds)} left.")
                yield notebook
        finally:
            with warnings.catch_warnings(action="ignore"):  # about the runs that are cancelled
                results.close()


def _follow(study: int) -> None:
    """On Ctrl-C the study ends its processes. If it is killed, they end themselves, and free their locks."""

    def watch() -> None:
        while study in [parent.pid for parent in psutil.Process().parents()]:
            time.sleep(1)
        os._exit(1)

    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which an ended process would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _train(given: str, arm: Arm, name: str) -> None:
    bench = _bench(given)
    _say(f"Training {label_of(arm, name)}")
    # Several progress bars would garble one another. A notebook meets any failure again, and names it.
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(Exception):
        run = bench.runs.finished(arm)
        is_on_dial = target_of(arm) in bench.data.dial  # It is never tested.
        for benchmark in [] if is_on_dial else benchmarks_of(run, bench.data):
            if benchmark.task == "i2i" or target_of(arm):
                scores_of(run, benchmark)


def _say(line: str) -> None:
    sys.stderr.write(f"{line}\n")  # in one piece, since several processes write


@cache
def _bench(given: str) -> Bench:
    return Bench(Parameters.parse(json.loads(given)))
