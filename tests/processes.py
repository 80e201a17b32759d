"""New processes, forked from one that has done the imports, which take longer than most tests."""

import multiprocessing
import os
import signal
from contextlib import contextmanager

import pytest

FORKED = multiprocessing.get_context("forkserver")
FORKED.set_forkserver_preload(["unireid.batch.runner", "seaborn", "torch._dynamo", "sklearn.mixture"])
forks = pytest.mark.xdist_group("forks")  # so that only one worker starts such a server


@contextmanager
def started(work, *given, environment=None, context=FORKED):
    """A process that calls `work`, a function of some module. It ends with the block at the latest."""
    process = context.Process(target=_call, args=[work, given, environment or {}])
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def status_of(work, *given, environment=None):
    with started(work, *given, environment=environment) as process:
        process.join(600)
        return process.exitcode


def _call(work, given, environment):
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A study may have started the server.
    work(*given)
