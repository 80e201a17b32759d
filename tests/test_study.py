import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
import torch
from unireid.study.parameters import Parameters
from unireid.study.run import TRAINING_CODE

import unireid
from unireid import UserError
from unireid.metrics import evaluate
from unireid.study import LARGE, runs
from unireid.study.profiles import load_profile
from unireid.training.stage1 import Stage1Objective


def stored(study):
    return pd.read_csv(study.folder / "results.csv", dtype={"notebook": str})


def test_the_exported_model_gives_the_reported_scores(shared_study, two_stage):
    reported = shared_study.run({"ours": two_stage.arm}).map.set_index("task")["value"]
    shared_study.export(two_stage)
    model = unireid.load(shared_study.folder / "model")
    query, gallery = (getattr(shared_study.data.benchmark("i2i"), side) for side in ("query", "gallery"))
    labels = [table[column] for column in ("identity", "camera") for table in (query, gallery)]
    photos = evaluate(model.embed_images(query["path"]), model.embed_images(gallery["path"]), *labels)
    query, gallery = (getattr(shared_study.data.benchmark("t2i"), side) for side in ("query", "gallery"))
    texts = evaluate(
        model.embed_texts(query["caption"]),
        model.embed_images(gallery["path"], "t2i"),
        query["identity"],
        gallery["identity"],
    )
    assert [photos.map, texts.map] == pytest.approx(reported[["i2i", "t2i"]].tolist(), abs=1e-3)
    assert model.spec.simulated


def test_a_run_is_trained_once_and_older_code_is_flagged(open_study, monkeypatch):
    study = open_study()
    arms = {"ours": study.stage2(study.stage1())}
    first = study.run(arms)
    monkeypatch.setattr(runs, "train", lambda *_, **__: pytest.fail("trained again"))
    assert open_study("other").run(arms).scores["value"].tolist() == first.scores["value"].tolist()
    assert not first.scores["marks"].str.contains("older code").any()
    monkeypatch.setitem(TRAINING_CODE, "other", "changed")
    assert study.run(arms).scores["marks"].str.contains("older code").all()


def test_an_earlier_seed_is_flagged_once_the_code_has_changed(open_study, monkeypatch):
    study = open_study()
    study.run({"ours": study.stage1()})
    monkeypatch.setitem(TRAINING_CODE, "other", "changed")
    scores = open_study(seeds=1).run({"ours": study.stage1()}).scores
    assert scores["marks"].str.contains("older code").equals(scores["seed"] == 0)


def test_a_change_to_dynamix_flags_only_what_is_built_on_it(open_study, monkeypatch):
    study = open_study()
    arms = {"ours": study.stage2(study.stage1()), "dynamix": study.stage2(study.dynamix())}
    study.run(arms)
    monkeypatch.setitem(TRAINING_CODE, "dynamix", "changed")
    scores = open_study(seeds=1).run(arms).scores
    assert scores["marks"].str.contains("older code").equals(scores.eval("seed == 0 and arm == 'dynamix'"))


def test_a_run_is_trained_again_if_its_start_has_other_weights(open_study, monkeypatch):
    study = open_study()
    arms = {"ours": study.stage2(study.stage1())}
    before = study.run(arms).averages
    shutil.rmtree(study.train(study.stage1()).folder)
    assert study.plan_of(arms)["state"].tolist() == ["to train", "to train"]
    monkeypatch.setattr(Stage1Objective, "after_step", lambda _: None)
    assert (study.run(arms).averages != before).all(axis=None)
    run = study.train(arms["ours"])
    assert run.model.image.trunk.top.maps.equal(run.start.model.image.trunk.top.maps)


def test_part_of_a_nested_setting_leaves_the_rest(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: smoke\nstage1: {loss: {scale: 14}}")
    mine = load_profile(tmp_path / "mine.yaml").stage1
    assert mine.loss.name == "iam" and mine == load_profile("smoke", {"stage1.loss.scale": 14}).stage1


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


def test_other_seeds_and_notebooks_keep_their_rows_and_only_like_settings_pool(open_study):
    def run(notebook, **given):
        study = open_study(notebook, **given)
        return study, study.run({"ours": study.stage1()})

    run("00", seeds=0)
    run("01", seeds=0)
    study, results = run("00", seeds=1)
    assert results.seeds == [0, 1]
    assert stored(study).groupby(["notebook", "seed"]).size().to_dict() == {
        ("00", 0): 10,
        ("00", 1): 10,
        ("01", 0): 10,
    }
    assert ",".join(stored(study)) == "notebook,arm,target,seed,task,benchmark,metric,value,marks,revision"

    study, results = run("00", seeds=1, overrides={"stage1.steps": 1})
    assert results.seeds == [1] and len(stored(study)) == 30
    assert results.scores["marks"].str.contains("set stage1.steps=1").all()


def test_scores_say_what_made_them(open_study):
    study = open_study("00", seeds=[0, 1])
    second = study.stage2(first := study.stage1(), study.profile.data.t2i[0])
    study.run({"first": first, "second": second})
    made = pd.read_csv(study.folder / "provenance.csv").set_index("seed")
    for seed in (0, 1):
        seconds = sum(study.train(arm, seed).record["seconds"] for arm in (first, second))
        assert made.loc[seed, "training_seconds"] == round(seconds)
    assert f"torch {version('torch')}" in made.loc[0, "versions"] and "bf16" in made.loc[0, "hardware"]


def test_a_first_estimate_follows_this_machines_speed(open_study, monkeypatch):
    def estimate():
        study = open_study(overrides={"pace.yardstick": 2.0})
        return study.plan_of({"ours": study.stage1()})["seconds"].item()

    torch.manual_seed(0)
    assert estimate() > 0 and torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    for seconds, expected in ((2.0, 0.8), (6.0, 2.4)):  # 6 steps of 0.05 s, and 0.5 s for the run
        monkeypatch.setattr(runs, "yardstick", lambda *_, seconds=seconds: seconds)
        assert estimate() == pytest.approx(expected)


def test_newer_results_are_left_alone(open_study):
    study = open_study()
    (study.folder / "results.json").write_text(json.dumps({"format": "results", "version": 99}))
    with pytest.raises(UserError, match="newer"):
        study.run({"ours": study.stage1()})
    assert not (study.folder / "results.csv").exists()


def test_training_never_looks_at_a_test_picture(open_study):
    study = open_study()
    for benchmark in study.data.benchmarks["test"]:
        for path in {*benchmark.query["path"], *benchmark.gallery["path"]}:
            Path(path).write_bytes(b"")
    assert "val_t2i" in study.train(study.stage2(study.stage1())).validation


def test_an_arm_without_its_data_is_not_run(open_study):
    study = open_study(overrides={"data.captioned": []})
    results = study.run({"large": study.stage2(study.stage2(None, LARGE)), "plain": study.stage1()})
    assert results.not_run == {"large": "the smoke profile has no large captioned set."}
    assert set(stored(study)["arm"]) == {"plain"}


@pytest.mark.parametrize(("given", "meant"), [("[0,1]", (0, 1)), (3, (3,)), ("0 2", (0, 2)), ([4], (4,))])
def test_parameters_as_papermill_passes_them(given, meant):
    parameters = Parameters.of_notebook(
        {"seeds": given, "interactive": "false", "overrides": "{stage1.epochs: 2}"}
    )
    assert (parameters.seeds, parameters.interactive, parameters.overrides) == (
        meant,
        False,
        {"stage1.epochs": 2},
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stage1.epoch": 2}, "no setting stage1.epoch"),
        ({"stage2.loss.name": "TAL+id"}, "'tal', 'trl'"),
        ({"pretraining.epoch": 1}, "no setting epoch"),
        ({"image.name": "resnet18"}, "give another `library`"),
        ({"stage1.batch.size": 7}, "multiple of 2"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_profile("smoke", overrides)


def test_users_text_stays_text_in_tables(open_study):
    study = open_study()
    study.show(pd.DataFrame({"a_b": ["<b>50%</b>"]}), "odd", "100% & more")
    latex = (study.folder / "tables/test_odd.tex").read_text()
    assert r"a\_b" in latex and r"50\%" in latex and r"100\% \& more (smoke profile, simulated data)" in latex
    with pytest.raises(UserError, match="must start with a letter"):
        study.run({"=1+1": study.stage1()})
