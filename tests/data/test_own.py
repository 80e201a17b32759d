from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import profile_for, put_pictures, saved_csv
from unireid import UserError
from unireid.data import read_dataset
from unireid.data.own import OwnSet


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


def test_two_sets_on_the_same_pictures_must_agree_on_the_people(shop, open_study, tmp_path):
    own = {"shop": str(shop("path", "identity")), "told": {"path": str(shop(name="told.csv")), "seed": 1}}
    with pytest.raises(UserError, match="people: shop"):
        open_study(profile=profile_for(tmp_path / "mine.yaml", own, t2i=["told"]))
    own["told"]["people"] = "shop"
    data = open_study(profile=profile_for(tmp_path / "mine.yaml", own, t2i=["told"])).data
    assert not set(data.training(["shop"])["identity"]) & set(data.rows("told", "test")["identity"])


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
    with pytest.raises(UserError, match="a person or a split"):
        read_dataset(tmp_path)


def test_own_captions_cannot_leak_a_public_sets_test_people(real_root, open_study, tmp_path):
    rows = read_dataset(real_root / "Market-1501-v15.09.15").assign(caption="A coat.", split="train")
    own = {"shop": str(saved_csv(rows.drop(columns="captions"), tmp_path / "a.csv"))}
    with pytest.raises(UserError, match="people: market1501"):
        open_study(
            profile=profile_for(tmp_path / "a.yaml", own, i2i=["market1501"], t2i=[]), data_root=real_root
        )
