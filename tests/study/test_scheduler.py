import os
import signal
import sys
import threading

import joblib
import psutil
import pytest
import torch

from tests.helpers import plan_of, run_study
from tests.processes import FORKED, forks, started
from unireid.batch import runner
from unireid.study import scheduler


def train_for_ever(out, pipe):
    os.dup2(pipe.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test that runs in the background lacks it.
    runner.processes_for = lambda *_: (2, 1)
    sys.exit(run_study(out, "--only=04", "--set=stage1.steps=100000"))


@forks
@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_runs_side_by_side_end_with_their_study(tmp_path, ending, status):
    ours, theirs = FORKED.Pipe(duplex=False)
    with ours:
        with started(train_for_ever, tmp_path, theirs) as study:
            theirs.close()
            while study.is_alive() and not list(tmp_path.glob("smoke/runs/stage1-*")):
                study.join(0.1)
            commands = [" ".join(child.cmdline()) for child in psutil.Process(study.pid).children()]
            assert sum("LokyProcess" in command for command in commands) == 2
            os.kill(study.pid, getattr(signal, ending))
            study.join(120)
            assert study.exitcode == status
        while True:  # The pipe closes only when all who share it have ended.
            assert ours.poll(120), "A process outlived the study."
            if not os.read(ours.fileno(), 4096):
                break


def test_a_run_whose_start_is_training_lets_a_later_one_pass(open_study, monkeypatch):
    study, ended, passed = open_study(), [], threading.Event()
    arms = {"two_stage": study.stage2(study.stage1()), "rde": study.stage2(None, frozen=False)}
    jobs = plan_of(study, arms).jobs
    assert [bool(job.arm.start) for job in jobs] == [False, True, False]

    def work(_, job, *rest):
        is_in_time = job == jobs[2] or passed.wait(10)  # The other two would hold both processes.
        ended.append((job, is_in_time))
        passed.set()
        return job.id

    def threads(count, *_):
        return joblib.Parallel(count, "threading", return_as="generator_unordered", pre_dispatch="n_jobs")

    monkeypatch.setattr(scheduler, "_in_worker", work)
    monkeypatch.setattr(scheduler, "_pool", threads)
    for job, _ in zip(jobs, scheduler.train_ahead(study.runs, jobs, "test", 2), strict=True):
        assert (job, True) in ended
    assert ended[0] == (jobs[2], True)


def test_a_run_whose_start_has_failed_is_not_put_off(open_study, monkeypatch):
    study = open_study()
    others = {f"rde{n}": study.stage2(None, frozen=False, epochs=n) for n in range(1, 5)}
    jobs, begun = plan_of(study, {"two_stage": study.stage2(study.stage1())} | others).jobs, []

    def in_turn(tasks):
        for _, (_, job, *_), _ in tasks:
            begun.append(job)  # It trains nothing, as if each run failed.
            yield job.id

    monkeypatch.setattr(scheduler, "_pool", lambda *_: in_turn)
    list(scheduler.train_ahead(study.runs, jobs, "test", 2))
    assert begun == jobs


@pytest.mark.parametrize(("gpus", "expected"), [(2, (2, 1)), (4, (1, 4))])
def test_each_gpu_gets_a_run_of_its_own_if_there_are_runs_enough(open_study, monkeypatch, gpus, expected):
    study = open_study(overrides={"every_gpu": True})
    jobs = plan_of(study, {"ours": study.stage2(study.stage1()), "rde": study.stage2(frozen=False)}).jobs
    monkeypatch.setattr(study.workspace, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert len(jobs) == 3 and scheduler.processes_for(study.runs, jobs) == expected


def test_no_two_workers_take_one_gpu(tmp_path):
    assert [scheduler._own_number(tmp_path) for _ in range(3)] == [0, 1, 2]


def test_a_chain_of_runs_gets_every_core(open_study, monkeypatch):
    study = open_study()
    monkeypatch.setattr(scheduler, "side_by_side", lambda _: 4)
    chain = {"ours": study.stage2(study.stage1())}
    for arms, expected in (chain, 1), (chain | {"rde": study.stage2(frozen=False)}, 2):
        assert scheduler.processes_for(study.runs, plan_of(study, arms).jobs) == (expected, 1)
