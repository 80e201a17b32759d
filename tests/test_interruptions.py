import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest
import torch
from conftest import KINDS, arm_of, same_weights
from unireid.training.store import STORE_FILE, FeatureStore

from unireid import UserError
from unireid.training import loop
from unireid.training.loop import train


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_stopped_every_few_steps_ends_with_the_same_weights(
    shared_study, build, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(loop, "STRETCH", 2)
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


KILLED_WHILE_SAVING = """
import os, sys, torch
from unireid.study import Study, runs

def save(state, file, whole=torch.save):
    whole(state, file)
    if len(state["history"]) > 3:
        os.truncate(file, 1000)
        os.kill(os.getpid(), 9)

torch.set_num_threads(int(sys.argv[2]))
torch.save, runs.CHECKPOINT_SECONDS = save, 0
study = Study("test", profile="smoke", out=sys.argv[1], device="cpu")
study.train(study.stage1())
"""


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(open_study, tmp_path, monkeypatch):
    # Other numbers of threads round differently.
    torch.set_num_threads(threads := torch.get_num_threads())
    other = open_study(out=tmp_path / "unbroken")
    unbroken = other.train(other.stage1())
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path, str(threads)])
    assert killed.returncode == -signal.SIGKILL
    study, take_step, taken = open_study(), loop.take_step, []
    assert list(study.runs[study.stage1()].folder.glob(".checkpoint*"))
    monkeypatch.setattr(loop, "take_step", lambda *given: taken.append(1) or take_step(*given))
    run = study.train(study.stage1())
    assert len(taken) == 3 and same_weights(run.model, unbroken.model)
    assert not list(run.folder.glob("*checkpoint*"))


def test_the_store_is_filled_once_and_removed_with_the_checkpoint(two_stage, build, tmp_path, monkeypatch):
    build(two_stage.arm).prepare(tmp_path)
    monkeypatch.setattr(FeatureStore, "fill", lambda *_: pytest.fail("filled again"))
    (objective := build(two_stage.arm)).prepare(tmp_path)
    assert objective.batches[0, 0]["seen"].any() and not (two_stage.folder / STORE_FILE).exists()


def test_a_store_that_the_disk_cannot_hold_is_refused_at_once(shared_study, build, tmp_path):
    with pytest.raises(UserError, match="Make room"):
        build(shared_study.stage2(views=10**12, store_gib=1e12)).prepare(tmp_path)


def test_runs_side_by_side_end_with_a_killed_study(tmp_path):
    command = (
        "import unireid.cli as c, unireid.study.side_by_side as s; s.processes_for = lambda _: 2; c.main()"
    )
    options = ["study", "--profile=smoke", "--only=04", f"--out={tmp_path}", "--set=stage1.steps=100000"]
    study = psutil.Popen([sys.executable, "-c", command, *options], stderr=subprocess.PIPE, text=True)
    try:
        assert any(line.startswith("Training dynamix") for line in study.stderr)
        workers = study.children()
    finally:
        study.kill()
    study.communicate(timeout=120)  # The pipe closes only when all who share it have ended.
    assert len(workers) >= 2
