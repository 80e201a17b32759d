"""The profile that takes whichever data sets are there."""

import json
import re
import shutil

import pytest

from tests.helpers import instance
from unireid import UserError
from unireid.cli import main
from unireid.study import LARGE, TARGET


def put_retext(root, entries=None):
    market = root / "Market-1501-v15.09.15"
    names = [file.relative_to(market).as_posix() for file in market.rglob("*.jpg")]
    (folder := root / "ReText/texts_for_multi_camera").mkdir(parents=True, exist_ok=True)
    (folder / "market-1501.json").write_text(
        json.dumps(entries or {name: f"This is {name}." for name in names})
    )


@pytest.fixture
def opened(open_study, real_root):
    return lambda: open_study(profile="workstation", data_root=real_root)


def test_each_role_takes_what_is_there(opened, real_root):
    roles = (data := opened().data).roles
    assert (roles.multi_camera, roles.captioned, roles.i2i, roles.t2i) == (
        ("market1501",),
        (),
        ("market1501",),
        ("cuhk_pedes",),
    )
    validating = data.people(["market1501"], "val")
    assert len(validating) == 3 and not validating & set(data.training(["market1501"])["person"])
    shutil.rmtree(real_root / "Market-1501-v15.09.15")
    roles = opened().data.roles
    assert (roles.multi_camera, roles.i2i) == (("cuhk_pedes",), ())
    shutil.rmtree(real_root / "CUHK-PEDES")
    with pytest.raises(UserError, match="lacks data"):
        opened()


def test_retexts_captions_reach_the_training_pictures_alone(opened, real_root):
    put_retext(real_root)
    study = opened()
    assert study.stage1().captioned == ("market1501",) and "market1501 as the pretraining set" in study.source
    for row in study.data.training(["market1501"]).itertuples():
        assert row.captions == [f"This is {row.file.partition('/')[2]}."]
    assert not study.data.rows("market1501", "test")["captions"].list.len().any()
    for entries, cause in (
        ({"other.jpg": "A coat."}, "names no training image"),
        ([1], "must map each path"),
    ):
        put_retext(real_root, entries)
        with pytest.raises(UserError, match=cause):
            opened()


def test_no_stage_2_trains_on_text_test_people_or_on_anyone_who_validates(opened, real_root):
    put_retext(real_root)
    study = opened()
    tested = study.data.people(["cuhk_pedes"], "test")
    validating = {person for each in study.data.benchmarks["val"] for person in each.gallery["person"]}
    for target in (LARGE, TARGET):
        arm = instance(study, study.stage2(None, target, frozen=False))
        assert not set(study.data.training(arm.datasets, arm.keep_shared)["person"]) & (tested | validating)


@pytest.mark.slow
def test_the_dry_run_says_which_claims_can_be_tested(real_root, tmp_path, capsys):
    def printed():
        options = ["--data-root", str(real_root), "--out", str(tmp_path / "out"), "--device", "cuda"]
        assert main(["study", "--profile", "workstation", "--dry-run", *options]) == 0
        return capsys.readouterr().out

    before = printed()
    assert "4.1, 4.3a, 4.3b, 4.6a can be tested on stand-in arms" in before
    assert "4.3c, 4.5a, 4.5b, 4.6b, 4.6c, 4.6d, 4.6e cannot be tested, because" in before
    assert (
        "msmt17 would add a benchmark for photo queries" in before and "ReText's captions would add" in before
    )
    put_retext(real_root)
    assert re.findall("(.*) cannot be tested", printed()) == ["  4.6d, 4.6e"]  # Both arms train on Market.
    shutil.rmtree(real_root / "CUHK-PEDES")
    assert "Left out 04_text_supervision" in (photos_only := printed()) and "In all: 1 runs" in photos_only
