from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import profile_for, put_pictures, saved_csv
from unireid.data import read_dataset
from unireid.data.catalog import Catalog
from unireid.data.own import OwnSet
from unireid.data.roles import Roles


@pytest.mark.slow
def test_a_csv_fills_every_role_beside_public_and_simulated_sets(shop, open_study, real_root, tmp_path):
    shop()
    roles = {
        "multi_camera": ["shop", "market1501", "sim_mix"],
        "captioned": ["shop"],
        "single_camera": ["shop"],
    }
    profile = profile_for(tmp_path / "shop/mine.yaml", {"shop": "crops/labels.csv"}, **roles)
    study = open_study(profile=profile, data_root=real_root)
    results = study.run({"two_stage": (arm := study.stage2(study.stage1())), "dynamix": study.dynamix()})
    assert (
        set(results.scores["benchmark"]) == {"shop"} and results.scores["marks"].str.contains("drawn").all()
    )
    split = study.data.own_split()
    assert split["split"].value_counts().to_dict() == {"train": 14, "test": 4, "val": 2}
    trained = pd.read_csv(study.export(study.train(arm)) / "trained_on.csv").query("dataset == 'shop'")
    assert {Path(path).parent.name for path in trained["example"]} == set(
        split.query("split == 'train'")["identity"]
    )
    assert not trained["example"].str.startswith("=").any()


@pytest.mark.slow
def test_without_cameras_a_query_finds_every_picture_but_itself(shop, open_study, tmp_path):
    study = open_study(profile=profile_for(tmp_path / "mine.yaml", {"shop": str(shop("path", "identity"))}))
    results, model = study.run({"photos": study.stage1()}), study.train(study.stage1()).model
    pictures = study.data.rows("shop", "test")
    rows, who = model.embed_images(pictures["path"]), pictures["identity"].to_numpy()
    nearest = (rows @ rows.T - 9 * np.eye(len(rows))).argmax(axis=1)
    assert results.scores.query("metric == 'rank1'")["value"].item() == pytest.approx(
        100 * (who[nearest] == who).mean(), abs=1e-3
    )


def test_two_sets_share_their_identities_unless_they_name_other_people(tmp_path):
    def trained(**people):
        own = {name: {"path": tmp_path / name, "people": people.get(name)} for name in ("old", "new")}
        data = Catalog(
            Roles(own=own, multi_camera=["old"], i2i=["new"], t2i=[]), None, None, tmp_path / "out"
        )
        return data.training(["old"])["identity"].tolist(), "its own value of `people`" in str(data.remarks())

    put_pictures(tmp_path / "old", "01/a.png", "02/a.png", "03/a.png")
    put_pictures(tmp_path / "new", *(f"test/{who}/{n}.png" for who in "34" for n in "ab"))
    assert trained() == (["01", "02"], True)
    assert trained(old="shop", new="shop") == (["01", "02"], False)
    assert trained(old="shop", new="mall") == (["01", "02", "03"], False)


@given(st.lists(st.text(min_size=1), min_size=5, unique=True), st.integers(0, 9), st.randoms())
@pytest.mark.slow
def test_a_drawn_split_keeps_people_whole_in_any_order_of_rows(people, seed, random):
    def split_of(identities):
        return set(OwnSet(path="x", seed=seed).drawn(identities).items())

    found = split_of(2 * people)
    assert len(found) == len(people) and found == split_of(random.sample(people, len(people)))
    assert {"train", "test"} <= {split for _, split in found}


def test_folders_by_split_and_by_person(tmp_path):
    put_pictures(tmp_path, "Train/007/a.png", "Train/7/day 1/b.png", "test/NA/c.png", "test/.hidden/d.png")
    table = read_dataset(tmp_path)
    assert table[["identity", "split"]].to_numpy().tolist() == [
        ["007", "train"],
        ["7", "train"],
        ["NA", "test"],
    ]
    put_pictures(tmp_path, "extra/e.png")
    with pytest.warns(UserWarning, match="in no split's folder"):
        assert read_dataset(tmp_path).equals(table)


def test_a_public_sets_test_people_are_known_in_a_users_listing(real_root, tmp_path):
    """In other crops, and under other identities."""
    names = [f"{who:04d}_c4s1_000001_00.jpg" for who in (1, 21, 22)]
    put_pictures(tmp_path / "mine", *names)
    file = saved_csv(pd.DataFrame({"path": names, "identity": list("abc")}), tmp_path / "mine/a.csv")
    roles = Roles(own={"shop": file}, multi_camera=["shop"], i2i=["market1501"], t2i=[])
    assert Catalog(roles, real_root, None, tmp_path / "out").training(["shop"])["identity"].tolist() == ["a"]


def test_python_is_told_of_a_leak_as_the_commands_are(tmp_path):
    put_pictures(tmp_path, "train/a/0.png", "train/b/0.png", "test/b/1.png", "test/b/2.png")
    with pytest.warns(UserWarning, match="people in both train and test"):
        Catalog(
            Roles(own={"shop": tmp_path}, multi_camera=["shop"], i2i=["shop"], t2i=[]), None, None, tmp_path
        )
