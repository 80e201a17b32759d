import os

import pandas as pd
import pytest

from tests.helpers import put_pictures
from unireid import UserError
from unireid.data import datasets, table
from unireid.study import TARGET
from unireid.study.collect import SAW_TARGET


@pytest.mark.slow
def test_no_test_or_validation_person_is_trained_on(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root)
    arm = study.stage2(study.stage1())
    results, run = study.run({"ours": arm}), study.train(arm)
    market = {int(person.split("/")[1]) for person in run.trained_on["person"] if person.startswith("market")}
    assert market == {1, *range(4, 11)}
    assert study.data.removed()["people removed"].to_dict() == {"market1501": 2, "cuhk_pedes": 2}
    assert set(results.scores["marks"]) == {f"v15.09.15; subset; {SAW_TARGET}", f"subset; {SAW_TARGET}"}
    photo, text = (set(benchmark.query["person"]) for benchmark in study.data.benchmarks["val"])
    assert (photo, text) == ({"market1501/2"}, {"market1501/2", "cuhk01/6"})

    study.export(run)
    listed = pd.read_csv(study.folder / "model/trained_on.csv")
    assert listed.groupby(["stage", "dataset"]).size().tolist() == [6, 8, 6]
    assert all((real_root / example).is_file() for example in listed["example"])


@pytest.mark.slow
def test_an_overlap_on_purpose_is_marked(open_study, real_root, real_profile):
    study = open_study(profile=real_profile, data_root=real_root, overrides={"data.official_stage2": True})
    arms = {
        "frozen": study.stage2(study.stage1()),
        "trained": study.stage2(study.stage1(), frozen=False),
        "kept": study.stage1(captioned=[TARGET], keep_shared=[TARGET]),
    }
    marked = study.run(arms).map.query("marks.str.contains('overlap: 2 people')")
    assert marked[["arm", "task"]].to_numpy().tolist() == [["trained", "i2i"], ["kept", "i2i"]]


def test_one_camera_is_explained_before_training(open_study, real_root, real_profile):
    for file in real_root.glob("Market*/bounding_box_test/*_c2s1*"):
        file.unlink()
    with pytest.raises(UserError, match="another camera"):
        open_study(profile=real_profile, data_root=real_root)


@pytest.mark.slow
def test_a_query_without_a_match_is_counted_beside_the_score(open_study, real_root, real_profile):
    next(real_root.glob("Market*/bounding_box_test/0024_c2*")).unlink()
    study = open_study(profile=real_profile, data_root=real_root)
    assert "1 queries skipped" in study.run({"ours": study.stage1()}).map["marks"].iloc[0]


@pytest.mark.slow
def test_missing_data_is_named_with_its_source_and_layout(open_study, real_root, real_profile):
    with pytest.raises(UserError, match=r"(?s)CUHK03.*Source: https.*Expected layout"):
        open_study(profile="laptop", data_root=real_root)
    study = open_study(
        profile=real_profile, data_root=real_root, overrides={"data.single_camera": ["luperson_nl"]}
    )
    results = study.run({"dynamix": study.dynamix(), "retext": study.stage1()})
    assert results.arms == ["retext"] and "LUPerson-NL" in results.not_run["dynamix"]


def test_a_set_is_read_once_until_its_listing_changes(open_study, real_root, real_profile, monkeypatch):
    def tables():
        study = open_study(profile=real_profile, data_root=real_root)
        return pd.concat([study.data.dataset(name).table for name in ("market1501", "cuhk_pedes")])

    monkeypatch.setattr(table, "CHUNK", 7)
    first = tables()
    monkeypatch.setattr(datasets, "read_public", lambda *_: 1 / 0)
    pd.testing.assert_frame_equal(tables(), first)
    os.utime(real_root / "CUHK-PEDES/reid_raw.json", (0, 0))
    with pytest.raises(ZeroDivisionError):
        tables()


@pytest.mark.slow
def test_a_sample_takes_whole_people_and_leaves_the_test_split(open_study):
    whole, part = (open_study(overrides={"data.at_most.sim_witness": most}).data for most in (None, 11))
    assert part.rows("sim_witness", "train")["person"].value_counts().tolist() == [2] * 5
    assert part.benchmark("t2i").fingerprint == whole.benchmark("t2i").fingerprint


def test_a_set_without_its_training_split_is_not_passed_over(open_study, real_root, real_profile):
    put_pictures(real_root / "iust/query", "0001_c1s1_1.jpg")
    study = open_study(profile=real_profile, data_root=real_root)
    with pytest.raises(UserError, match="iust has no training split"):
        study.train(study.stage1(multi_camera=["market1501", "iust"]))
