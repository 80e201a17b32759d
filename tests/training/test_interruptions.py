import os
import signal

import pandas as pd
import pytest
import torch

from tests.helpers import KINDS, arm_of, same_weights, smoke_study
from tests.processes import forks, status_of
from tests.training.test_caching import last_blocks_arm
from unireid.study import cache
from unireid.training import loop, progress
from unireid.training.loop import train


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_run_stopped_every_few_steps_ends_with_the_same_weights(
    shared_study, build, tmp_path, monkeypatch, kind
):
    for module in (loop, progress):
        monkeypatch.setattr(module, "READ_EVERY", 2)
    arm, restarts = arm_of(shared_study, kind), 0
    history = train(whole := build(arm), tmp_path / "whole")
    take_step, taken = loop.take_step, []

    def failing(*given):
        taken.append(1)
        if len(taken) % 3 == 0:
            raise KeyboardInterrupt
        return take_step(*given)

    monkeypatch.setattr(loop, "take_step", failing)
    while True:
        try:
            again = train(resumed := build(arm), tmp_path / "broken")
            break
        except KeyboardInterrupt:
            restarts += 1
    assert restarts
    pd.testing.assert_frame_equal(again, history)
    assert same_weights(resumed.model, whole.model)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3, 4])
def test_sigterm_is_obeyed_after_a_checkpoint_of_that_very_step(shared_study, build, tmp_path, step):
    arm = last_blocks_arm(shared_study, "retext").but(token_dropout=0.5)  # It draws at every step.
    stopped, steps = build(arm), iter(range(1, 9))
    stopped.after_step = lambda usual=stopped.after_step: (
        usual() or (next(steps) == step and signal.raise_signal(signal.SIGTERM))
    )
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(stopped, tmp_path / "stopped", save_after=1000)
    finally:
        assert signal.signal(signal.SIGTERM, before) is signal.default_int_handler
    assert len(torch.load(tmp_path / "stopped")["history"]) == step
    whole, resumed = build(arm), build(arm)
    pd.testing.assert_frame_equal(train(resumed, tmp_path / "stopped"), train(whole, tmp_path / "whole"))
    assert same_weights(resumed, whole)


def be_killed_while_saving(out):
    def flush(draft):
        if len(torch.load(draft)["history"]) > 3:
            os.truncate(draft, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

    progress.flush, cache.CHECKPOINT_SECONDS = flush, 0
    study = smoke_study(out)
    study.train(study.stage1())


@forks
@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(open_study, two_stage, tmp_path, monkeypatch):
    study, take_step, taken = open_study(), loop.take_step, []
    assert status_of(be_killed_while_saving, tmp_path) == -signal.SIGKILL
    assert list(study.runs[study.stage1()].folder.glob(".draft.*"))
    monkeypatch.setattr(loop, "take_step", lambda *given: taken.append(1) or take_step(*given))
    run = study.train(study.stage1())
    assert len(taken) == 3 and same_weights(run.model, two_stage.start.model)
    assert not list(run.folder.glob("*checkpoint*")) and not list(run.folder.glob(".draft.*"))
