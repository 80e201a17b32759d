import shutil
import threading
from pathlib import Path

import pytest
import torch

from unireid.study import runs
from unireid.study.run import TRAINING_CODE
from unireid.training.stage1 import Stage1Objective


@pytest.mark.slow
def test_a_run_is_trained_once_and_older_code_is_flagged(trained_study, open_study, monkeypatch):
    study = trained_study
    arms = {"ours": study.stage2(study.stage1())}
    first = study.run(arms)
    monkeypatch.setattr(runs, "train", lambda *_, **__: pytest.fail("trained again"))
    assert open_study("other").run(arms).scores["value"].tolist() == first.scores["value"].tolist()
    assert not first.scores["marks"].str.contains("older code").any()
    monkeypatch.setitem(TRAINING_CODE, "other", "changed")
    assert study.run(arms).scores["marks"].str.contains("older code").all()


@pytest.mark.slow
def test_an_earlier_seed_is_flagged_once_the_code_has_changed(trained_study, open_study, monkeypatch):
    study = trained_study
    study.run({"ours": study.stage1()})
    monkeypatch.setitem(TRAINING_CODE, "other", "changed")
    scores = open_study(seeds=1).run({"ours": study.stage1()}).scores
    assert scores["marks"].str.contains("older code").equals(scores["seed"] == 0)


@pytest.mark.slow
def test_a_change_to_dynamix_flags_only_what_is_built_on_it(trained_study, open_study, monkeypatch):
    study = trained_study
    arms = {"ours": study.stage2(study.stage1()), "dynamix": study.stage2(study.dynamix())}
    study.run(arms)
    monkeypatch.setitem(TRAINING_CODE, "dynamix", "changed")
    scores = open_study(seeds=1).run(arms).scores
    assert scores["marks"].str.contains("older code").equals(scores.eval("seed == 0 and arm == 'dynamix'"))


@pytest.mark.slow
def test_a_run_is_trained_again_if_its_start_has_other_weights(trained_study, monkeypatch):
    study = trained_study
    arms = {"ours": study.stage2(study.stage1())}
    before = study.run(arms).averages
    shutil.rmtree(study.train(study.stage1()).folder)
    assert study.plan_of(arms)["state"].tolist() == ["to train", "to train"]
    monkeypatch.setattr(Stage1Objective, "after_step", lambda _: None)
    assert (study.run(arms).averages != before).all(axis=None)
    run = study.train(arms["ours"])
    assert run.model.image.trunk.top.maps.equal(run.start.model.image.trunk.top.maps)


@pytest.mark.slow
def test_the_hash_follows_the_arm_and_the_data_but_not_their_place(
    open_study, real_root, real_profile, tmp_path
):
    def key(root, **changes):
        study = open_study(profile=real_profile, data_root=root)
        return study.runs.key(study.stage1(**changes))

    moved = shutil.copytree(real_root, tmp_path / "moved")
    assert key(real_root) == key(moved) != key(moved, seed=1) != key(moved, momentum=0.1)
    next(moved.glob("Market*/bounding_box_train/0005*")).unlink()
    assert key(real_root) != key(moved)


@pytest.mark.slow
def test_a_first_estimate_follows_this_machines_speed(open_study, monkeypatch):
    def estimate():
        study = open_study(overrides={"pace.yardstick": 2.0})
        return study.plan_of({"ours": study.stage1()})["seconds"].item()

    torch.manual_seed(0)
    assert estimate() > 0 and torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    for seconds, expected in ((2.0, 0.8), (6.0, 2.4)):  # 6 steps of 0.05 s, and 0.5 s for the run
        monkeypatch.setattr(runs, "yardstick", lambda *_, seconds=seconds: seconds)
        assert estimate() == pytest.approx(expected)


@pytest.mark.slow
def test_training_never_looks_at_a_test_picture(open_study):
    study = open_study()
    for benchmark in study.data.benchmarks["test"]:
        for path in {*benchmark.query["path"], *benchmark.gallery["path"]}:
            Path(path).write_bytes(b"")
    assert "val_t2i" in study.train(study.stage2(study.stage1())).validation


@pytest.mark.slow
def test_two_studies_in_one_folder_train_a_run_once(open_study, monkeypatch, capsys):
    first, second, train, trainings = open_study(), open_study(), runs.train, []
    rival = threading.Thread(target=second.train, args=[second.stage1()])

    def while_a_rival_starts(*given, **options):
        trainings.append(1)
        rival.start()
        while rival.is_alive() and "Waiting for another study" not in capsys.readouterr().err:
            rival.join(0.05)
        return train(*given, **options)

    monkeypatch.setattr(runs, "train", while_a_rival_starts)
    first.train(first.stage1())
    rival.join()
    assert len(trainings) == 1
