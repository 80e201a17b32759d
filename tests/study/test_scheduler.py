import os

import psutil
import pytest

from tests.helpers import run_study
from tests.processes import FORKED, forks, started
from unireid.batch import runner


def train_for_ever(out, pipe):
    os.dup2(pipe.fileno(), 2)
    runner.side_by_side = lambda _: 2
    run_study(out, "--only=04", "--set=stage1.steps=100000")


@forks
@pytest.mark.slow
def test_runs_side_by_side_end_with_a_killed_study(tmp_path):
    ours, theirs = FORKED.Pipe(duplex=False)
    with ours, os.fdopen(ours.fileno(), closefd=False) as errors:
        with started(train_for_ever, tmp_path, theirs) as study:
            theirs.close()
            assert any("left: dynamix" in line for line in errors)
            assert len(psutil.Process(study.pid).children()) >= 2
        while True:  # The pipe closes only when all who share it have ended.
            assert ours.poll(120), "A process outlived the study."
            if not os.read(ours.fileno(), 4096):
                break
