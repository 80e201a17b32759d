import shutil
import threading

import pytest
import torch

from tests.helpers import VIT, plan_of, put_pictures, same_weights
from unireid.study import cache, planning
from unireid.training.stage1 import Stage1Objective
from unireid.utils.digests import source_digest


def test_a_run_is_trained_once(trained_study, open_study, monkeypatch):
    monkeypatch.setattr(cache, "train", lambda *_, **__: pytest.fail("trained again"))
    arms = {"ours": trained_study.stage2(trained_study.stage1())}
    assert open_study("other").run(arms).averages.equals(trained_study.run(arms).averages)


def test_other_training_code_trains_again_and_keeps_the_old_run(trained_study, monkeypatch):
    old = trained_study.train(trained_study.stage1())
    monkeypatch.setattr(cache, "TRAINING_CODE", "changed")
    new = trained_study.train(trained_study.stage1())
    assert new.folder != old.folder and new.is_finished and old.is_finished


def test_other_pretrained_weights_in_the_same_file_are_another_run(shared_study, tmp_path):
    arm, folders = shared_study.stage1(image=VIT | {"pretrained": str(tmp_path / "weights")}), set()
    for content in ("a", "b", "a"):
        (tmp_path / "weights").write_text(content)
        folders.add(shared_study.runs[arm].folder)
    assert len(folders) == 2


@pytest.mark.slow
def test_a_run_is_trained_again_if_its_start_has_other_weights(trained_study, monkeypatch):
    study = trained_study
    arms = {"ours": study.stage2(study.stage1())}
    before = study.run(arms).averages
    shutil.rmtree(study.train(study.stage1()).folder)
    assert len(plan_of(study, arms).jobs) == 2
    monkeypatch.setattr(Stage1Objective, "after_step", lambda _: None)
    assert study.run(arms).averages.equals(before)  # The scores are there, so nothing is trained.
    study.train(study.stage1())
    assert (study.run(arms).averages != before).all(axis=None)
    run = study.train(arms["ours"])
    assert run.model.image.trunk.top.maps.equal(run.start.model.image.trunk.top.maps)
    assert (
        len(list(study.runs.folder.glob("stage2-*/model/weights.safetensors"))) == 2
    )  # The old one is kept.


@pytest.mark.slow
def test_the_hash_follows_the_arm_and_the_data_but_not_their_place(
    open_study, real_root, real_profile, tmp_path
):
    def key(root, **changes):
        study = open_study(profile=real_profile, data_root=root)
        return study.runs[study.stage1(**changes)].folder.name

    moved = shutil.copytree(real_root, tmp_path / "moved")
    assert key(real_root) == key(moved) != key(moved, seed=1) != key(moved, momentum=0.1)
    next(moved.glob("Market*/bounding_box_train/0005*")).unlink()
    assert key(real_root) != key(moved)


@pytest.mark.slow
def test_a_first_estimate_follows_this_machines_speed(open_study, monkeypatch):
    def estimate():
        study = open_study(overrides={"pace.yardstick": 2.0})
        return plan_of(study, {"ours": study.stage1()}).jobs[0].seconds

    torch.manual_seed(0)
    assert estimate() > 0 and torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    for seconds, expected in ((2.0, 0.8), (6.0, 2.4)):  # 6 steps of 0.05 s, and 0.5 s for the run
        monkeypatch.setattr(planning, "yardstick", lambda *_, seconds=seconds: seconds)
        assert estimate() == pytest.approx(expected)


@pytest.mark.slow
def test_no_test_picture_reaches_training_or_validation(open_study, two_stage):
    study = open_study()
    for benchmark in study.data.benchmarks["test"]:
        put_pictures(study.folder, *benchmark.query["path"], *benchmark.gallery["path"])
    run = study.train(two_stage.arm)
    assert same_weights(run.model, two_stage.model) and run.validation.equals(two_stage.validation)


@pytest.mark.slow
def test_two_studies_in_one_folder_train_a_run_once(open_study, monkeypatch, capsys):
    first, second, train, trainings = open_study(), open_study(), cache.train, []
    rival = threading.Thread(target=second.train, args=[second.stage1()])

    def while_a_rival_starts(*given, **options):
        trainings.append(1)
        rival.start()
        while rival.is_alive() and "Waiting for another study" not in capsys.readouterr().err:
            rival.join(0.05)
        return train(*given, **options)

    monkeypatch.setattr(cache, "train", while_a_rival_starts)
    first.train(first.stage1())
    rival.join()
    assert len(trainings) == 1


@pytest.mark.slow
@pytest.mark.parametrize("file", ["run.json", "history.csv", "model/weights.safetensors"])
def test_a_damaged_run_is_trained_again(trained_study, two_stage, file):
    run = trained_study.train(trained_study.stage1())
    (run.folder / file).write_bytes(bytes(512) + (run.folder / file).read_bytes()[512:])
    assert same_weights(trained_study.train(run.arm).model, two_stage.start.model)


def test_every_file_that_a_key_hashes_is_there():
    with pytest.raises(FileNotFoundError):
        source_digest("metrics.py", "renamed.py")
