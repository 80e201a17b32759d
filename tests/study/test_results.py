import json
from importlib.metadata import version

import pandas as pd
import pytest

import unireid
from unireid import UserError
from unireid.metrics import evaluate
from unireid.study import LARGE


@pytest.mark.slow
def test_a_composed_arm_takes_each_task_from_its_source(open_study):
    study = open_study(seeds=[0, 1])
    arms = {"a": study.stage2(study.stage1()), "b": study.stage2(study.stage1(), frozen=False)}
    assert study.validated(arms).shape == (4, 2) and not list(study.folder.glob("scores/*/test-*"))
    by_seed = {0: "a", 1: "b"}
    scores = study.run(arms, composed={"two": ("a", "b"), "best": (by_seed, by_seed)}).map
    value = scores.set_index(["arm", "seed", "task"])["value"]
    assert value["two", 0, "i2i"] == value["a", 0, "i2i"] and value["two", 0, "t2i"] == value["b", 0, "t2i"]
    assert value["best", 0, "i2i"] == value["a", 0, "i2i"] and value["best", 1, "i2i"] == value["b", 1, "i2i"]
    with pytest.raises(UserError, match="no arm c"):
        study.run(arms, composed={"two": ("a", "c")})


@pytest.mark.slow
def test_a_composed_arm_has_the_domains_and_budgets_of_its_earlier_seeds_too(open_study):
    for seed in (0, 1):
        study = open_study(seeds=[seed])
        at_home = study.stage1(multi_camera=[study.data.benchmark("i2i").name])
        arms = {"a": study.stage2(study.stage1()), "b": at_home}
        results = study.run(arms, composed={"best": ({0: "b", 1: "a"}, "a")})
    seen = results.rows.query("task == 'i2i'").groupby("arm")["seen"].agg(list).to_dict()
    assert seen == {"a": [False, False], "b": [True, True], "best": [True, False]}
    assert set(results.budgets["best"].split(" or ")) == {results.budgets["a"], results.budgets["b"]}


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


@pytest.mark.usefixtures("trained_study")
@pytest.mark.slow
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
    assert results.seeds == [1] and len(stored(study)) == 20
    assert results.scores["marks"].str.contains("set stage1.steps=1").all()


@pytest.mark.slow
def test_scores_say_what_made_them(open_study):
    study = open_study("00", seeds=[0, 1])
    second = study.stage2(first := study.stage1(), study.profile.data.t2i[0])
    study.run({"first": first, "second": second})
    made = pd.read_csv(study.folder / "provenance.csv").set_index("seed")
    for seed in (0, 1):
        seconds = sum(study.train(arm, seed).record["seconds"] for arm in (first, second))
        assert made.loc[seed, "training_seconds"] == round(seconds)
    assert f"torch {version('torch')}" in made.loc[0, "versions"] and "bf16" in made.loc[0, "hardware"]


def test_newer_results_are_left_alone(trained_study):
    study = trained_study
    (study.folder / "results.json").write_text(json.dumps({"format": "results", "version": 99}))
    with pytest.raises(UserError, match="newer"):
        study.run({"ours": study.stage1()})
    assert not (study.folder / "results.csv").exists()


@pytest.mark.slow
def test_an_arm_without_its_data_is_not_run(open_study):
    study = open_study(overrides={"data.captioned": []})
    results = study.run({"large": study.stage2(study.stage2(None, LARGE)), "plain": study.stage1()})
    assert results.not_run == {"large": "the smoke profile has no pretraining set."}
    assert set(stored(study)["arm"]) == {"plain"}


@pytest.mark.slow
def test_a_notebook_can_run_its_arms_in_several_calls(trained_study):
    study = trained_study
    first = study.run({"first": study.stage1()})
    study.run({"second": study.stage2(study.stage1())})
    before = stored(study)
    assert study.run({"first": study.stage1()}).arms == first.arms == ["first"]
    assert stored(study).equals(before) and set(before["arm"]) == {"first", "second"}
