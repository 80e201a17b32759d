"""`unireid evaluate`."""

import json
import shutil

import pandas as pd
import pytest
from PIL import Image

from tests.helpers import profile_for, put_captions, put_pictures, refused, saved_csv
from unireid.cli import main
from unireid.finetune import finetune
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
    assert reranked["plain"] == {name: plain[name] for name in METRICS}
    assert main(["evaluate", str(two_stage.folder / "model"), str(data), "--rerank"]) == 0
    printed, said = capsys.readouterr()
    assert [line[:14].strip() for line in printed.splitlines()[1:3]] == ["I2I", "I2I, re-ranked"]
    assert "3 people by the folders' names, such as a, b, c" in said
    assert plain["min_score"] == reranked["min_score"]  # `search` ranks by cosine.
    shutil.rmtree(data / "query")
    assert "needs query and gallery" in refused(capsys, "evaluate", two_stage.folder / "model", data)
    (data / "gallery").rename(data / "train")
    assert "has no split `test`" in refused(capsys, "evaluate", two_stage.folder / "model", data)


def listing(folder, people):
    rows = [(f"{who}_{n}.png", who) for who in people for n in "ab"]
    put_pictures(folder, *(path for path, _ in rows))
    return saved_csv(pd.DataFrame(rows, columns=["path", "identity"]), folder / "labels.csv")


@pytest.fixture
def tuned(two_stage, tmp_path):
    """On the people 001 to 004."""
    file = listing(tmp_path / "train", ["001", "002", "003", "004"])
    saved_csv(pd.read_csv(file, dtype=str).assign(split="train"), file)
    finetune(two_stage.folder / "model", file, tmp_path / "tuned", steps=1)
    return tmp_path / "tuned"


@pytest.mark.slow
def test_a_namesake_in_another_file_is_left_out_unless_they_are_other_people(tuned, tmp_path, scored, capsys):
    data = listing(tmp_path / "test", ["3", "4.0", "5", "6"])
    assert scored(tuned, data)["i2i"]["left_out"] == 2
    assert scored(tuned, data, "--people", "mall")["i2i"]["left_out"] == 0
    assert main(["evaluate", str(tuned), str(listing(tmp_path / "same", "1234"))]) == 1
    assert "give --people a new name" in capsys.readouterr().err

    for who in "ab":  # No name can hide a copy.
        with Image.open(tmp_path / f"train/001_{who}.png") as image:
            image.resize((64, 128), Image.Resampling.BILINEAR).save(data.with_name(f"3_{who}.png"), "jpeg")
    assert scored(tuned, data, "--people", "mall")["i2i"]["left_out"] == 1


@pytest.mark.slow
def test_without_its_record_a_model_and_those_tuned_from_it_do_not_claim_0(tuned, tmp_path, scored, capsys):
    (tuned / "split.csv").unlink()
    (tuned / "trained_on.parquet").write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="no full record"):
        finetune(tuned, listing(tmp_path / "more", "abcd"), tmp_path / "again", steps=1)
    data = listing(tmp_path / "test", "56")
    for model in (tuned, tmp_path / "again"):
        assert scored(model, data)["i2i"]["left_out"] is None
    assert main(["evaluate", str(tuned), str(data)]) == 0
    assert "It is not known" in (printed := capsys.readouterr().out) and "Left out 0" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["Market-1501-v15.09.15", "renamed"])
def test_shared_people_are_known_in_any_form_of_a_public_set(two_stage, real_root, tmp_path, scored, folder):
    market = (real_root / "Market-1501-v15.09.15").rename(real_root / folder)
    finetune(two_stage.folder / "model", market, tmp_path / "tuned", steps=1)
    assert scored(tmp_path / "tuned", real_root / "CUHK-PEDES")["i2i"]["left_out"] == 1
    records = json.loads((file := real_root / "CUHK-PEDES/reid_raw.json").read_text())
    file.unlink()
    file.with_name("caption_all.json").write_text(json.dumps([each | {"split": None} for each in records]))
    assert scored(tmp_path / "tuned", file.parent)["i2i"]["left_out"] == 3  # Market's 1, 2 and 3


@pytest.mark.slow
def test_people_who_cannot_be_matched_are_not_said_to_be_absent(two_stage, tmp_path, scored):
    records = [(who, "train", f"{who}_c1_{n}.jpg") for who in range(4) for n in "12"]
    put_captions(tmp_path / "RSTPReid", "data_captions.json", records)
    records = [(who, "test", f"test/000{who}/000{who}_001_0{n}_a.jpg") for who in range(2) for n in "12"]
    put_captions(tmp_path / "ICFG-PEDES", "ICFG-PEDES.json", records)
    finetune(two_stage.folder / "model", tmp_path / "RSTPReid", tmp_path / "tuned", steps=1)
    assert scored(tmp_path / "tuned", tmp_path / "ICFG-PEDES")["t2i"]["left_out"] is None


def test_per_camera_stands_beside_the_plain_score(two_stage, shop, capsys):
    command = ["evaluate", str(two_stage.folder / "model"), str(shop()), "--per-camera"]
    assert main([*command, "--json"]) == 0
    photo, text = json.loads(capsys.readouterr().out)
    assert photo["per_camera"] and photo["plain"]["map"] != photo["map"] and not text["per_camera"]
    assert main(command) == 0 and "I2I, per camera" in capsys.readouterr().out
    shop("path", "identity")
    assert main(command) == 1 and "camera of every image" in capsys.readouterr().err
