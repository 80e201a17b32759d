"""`unireid evaluate`."""

import json
import shutil

import pandas as pd
import pytest

from tests.helpers import profile_for, put_pictures, refused, saved_csv
from unireid.cli import main
from unireid.metrics import METRICS

pytestmark = pytest.mark.filterwarnings("ignore:This model was trained on simulated")


@pytest.fixture
def scored(capsys):
    def rows(*arguments):
        capsys.readouterr()
        assert main(["evaluate", *map(str, arguments), "--json"]) == 0
        return {row["task"]: row for row in json.loads(capsys.readouterr().out)}

    return rows


def trained(study):
    results = study.run({"arm": (arm := study.stage2(study.stage1()))})
    return study.export(study.train(arm)), results.scores.set_index(["task", "metric"])["value"]


def assert_equal(row, expected):
    assert [row[name] for name in METRICS] == pytest.approx(expected[row["task"]][list(METRICS)], abs=1e-3)


@pytest.mark.slow
def test_it_equals_the_study_on_public_sets_also_after_the_official_stage_2(
    open_study, real_root, real_profile, scored
):
    study = open_study(profile=real_profile, data_root=real_root, overrides={"data.official_stage2": True})
    model, expected = trained(study)
    photos = scored(model, real_root / "Market-1501-v15.09.15")
    assert list(photos) == ["i2i"] and photos["i2i"]["left_out"] == 0  # The frozen encoder never met them.
    assert_equal(photos["i2i"], expected)
    assert_equal(scored(model, real_root / "CUHK-PEDES")["t2i"], expected)


@pytest.mark.slow
def test_it_equals_the_study_on_a_set_whose_split_the_study_drew(open_study, shop, tmp_path, scored, capsys):
    study = open_study(profile=profile_for(tmp_path / "mine.yaml", {"shop": str(labels := shop())}))
    model, expected = trained(study)
    for row in scored(model, labels).values():
        assert_equal(row, expected)
        assert row["left_out"] == 14
    assert main(["evaluate", str(model), str(labels), "--rerank"]) == 0
    assert "I2I, re-ranked" in capsys.readouterr().out
    known = pd.read_csv(labels, dtype=str, keep_default_na=False).merge(study.data.own_split())
    saved_csv(known.query("split == 'train'").drop(columns="split"), labels)
    assert "trained on 14 people" in refused(capsys, "evaluate", model, labels)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_people_whom_another_public_set_lent_are_left_out(
    open_study, real_root, real_profile, scored, version
):
    study = open_study(profile=real_profile, data_root=real_root, overrides={"data.t2i": []})
    model = study.export(study.train(study.stage1()))
    if version == 1:
        (model / "trained_on.parquet").unlink()
    row = scored(model, real_root / "CUHK-PEDES")["i2i"]
    assert (row["left_out"], row["gallery"]) == (1, 4)  # Market's person 3, in other crops


def test_a_query_and_a_gallery_alone_will_do(two_stage, tmp_path, scored, capsys):
    names = [f"{split}/{who}/{split}.png" for split in ("query", "gallery") for who in "abc"]
    put_pictures(data := tmp_path / "data", *names)
    plain, reranked = (scored(two_stage.folder / "model", data, *flag)["i2i"] for flag in ([], ["--rerank"]))
    assert (plain["queries"], plain["gallery"], plain["reranked"], reranked["reranked"]) == (
        3,
        3,
        False,
        True,
    )
    assert plain["min_score"] == reranked["min_score"]  # `search` ranks by cosine.
    shutil.rmtree(data / "query")
    assert "needs query and gallery" in refused(capsys, "evaluate", two_stage.folder / "model", data)
    (data / "gallery").rename(data / "train")
    assert "has no split `test`" in refused(capsys, "evaluate", two_stage.folder / "model", data)
