"""`laptop_clip`'s roles, on its four downloads in miniature."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import savemat

from tests.helpers import CLIP, put_captions, put_pictures
from unireid import UserError
from unireid.cli import main
from unireid.data import market_attributes
from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.study import Claim, Record

MARKET = "Market-1501-v15.09.15"
# The manifests' subset has Market's 1, 4-6, 10, 12, 15 and 18, and CUHK01's 5, 10, 14 and 17-19.
CAPTIONED = {
    "train": ["Market/0001_", "Market/0015_", "CUHK01/0005"],
    "val": ["Market/0004_", "Market/0010_", "CUHK01/0010", "CUHK01/0014"],
    "test": ["Market/0005_", "Market/0012_", "CUHK01/0017"],
}


@pytest.fixture
def root(tmp_path):
    def market(folder, people, shots):
        return [
            f"{folder}/{who:04d}_c{camera}s1_{shot:06d}_01.jpg"
            for who in people
            for camera, count in shots.items()
            for shot in range(count)
        ]

    root = tmp_path / "data"
    put_pictures(
        root / MARKET,
        *market("bounding_box_train", range(1, 7), {1: 3, 2: 2}),
        *market("bounding_box_test", [0, *range(10, 16)], {1: 2, 3: 7}),
        *(f"query/{who:04d}_c{camera}s1_000009_00.jpg" for who in (10, 11, 13) for camera in (1, 3)),
    )
    put_pictures(
        root / "CUHK01/campus", *(f"{who:04d}00{n}.png" for who in (1, 2, 5, 10, 14, 17) for n in "1234")
    )
    people = {"bounding_box_train": range(1, 7), "query": (7, 8), "bounding_box_test": (7, 8)}
    put_pictures(
        root / "cuhk03-np/detected",
        *(f"{top}/{who:04d}_c{n % 2 + 1}_{n}.png" for top in people for who in people[top] for n in range(4)),
    )
    listed = enumerate(((split, start) for split in CAPTIONED for start in CAPTIONED[split]), 1)
    put_captions(
        root / "CUHK-PEDES",
        "reid_raw.json",
        [(who, split, f"{start}00{n}.jpg") for who, (split, start) in listed for n in "12"],
    )
    fields = [*market_attributes.FIELDS, "upred", "downblue"]
    labels = {name: np.arange(16) % 2 + 1 for name in fields} | {"image_index": np.arange(16)}
    savemat(
        root / market_attributes.FILE,
        {
            "market_attribute": {
                "train": {name: row[:7] for name, row in labels.items()},
                "test": {name: row[7:] for name, row in labels.items()},
            }
        },
    )
    return root


@pytest.fixture
def opened(open_study, root):
    tower, batch = CLIP | {"layers": 3}, {"size": 4, "per_person": 2}
    small = {
        "image": tower | {"size": [32, 16], "patch": 8},
        "stage1": {"text": tower, "epochs": 1, "steps": 2, "batch": batch, "captioned_batch": batch},
        "stage2": {"text": tower, "text_blocks": 2},
    }
    return lambda **changes: open_study(
        profile="laptop_clip", data_root=root, overrides=small | changes.pop("overrides", {}), **changes
    )


def numbers(table):
    return sorted({int(person.rpartition("/")[2]) for person in table["person"]})


def test_each_role_has_its_own_people_and_nobody_held_out_is_trained_on(opened):
    data = opened().data
    mix, tracks = (data.training([name]) for name in ("market1501", "market1501_tracks"))
    assert numbers(mix) == [1, 2, 3, 6] and set(mix.groupby(["person", "camera"]).size()) == {2}
    assert numbers(tracks) == [14, 15] and set(tracks["camera"]) == {3} and len(tracks) == 2 * 6
    market = data.benchmark("i2i", "market1501")
    assert numbers(market.gallery) == [11, 13] and market.query is market.gallery  # 10 has captions.
    cuhk01 = data.benchmark("i2i", "cuhk01").gallery
    assert numbers(cuhk01) == [1, 2] and cuhk01["camera"].tolist() == [1, 2] * 2
    assert [each.name for each in data.benchmarks["val"]] == ["cuhk03_np", "market1501", "cuhk_pedes"]
    assert numbers(data.benchmarks["val"][1].gallery) == [4]
    assert numbers(data.training(["cuhk01"])) == [5]
    photos = data.benchmarks["val"][0].gallery
    assert len(numbers(photos)) == 2 and not set(numbers(photos)) & set(numbers(data.training(["cuhk03_np"])))


def test_captions_say_what_the_attributes_do_unless_retexts_are_there(opened, root):
    tracks = opened().data.training(["market1501_tracks"])
    for person, (caption,) in tracks[["person", "captions"]].to_numpy():
        said = ["woman", "red short-sleeved", "blue shorts", "a hat", "a backpack"]
        said = said if int(person[-1]) % 2 else [" man", "a long-sleeved", "a long skirt"]
        assert all(words in caption for words in said) and "  " not in caption
    (root / market_attributes.FILE).unlink()
    with pytest.raises(UserError, match="Put market_attribute"):
        opened().data.training(["market1501_tracks"])
    written = {"/".join(path.split("/")[-2:]): "A green coat." for path in tracks["path"]}
    (root / "market-1501.json").write_text(json.dumps(written))
    data = opened().data
    assert data.training(["market1501_tracks"])["captions"].tolist() == [["A green coat."]] * len(tracks)
    assert not data.dataset("market1501_tracks").marks


def test_every_claim_can_be_tested_and_the_audit_lists_no_set_twice(root, tmp_path, capsys):
    assert (
        main(
            [
                "study",
                "--profile",
                "laptop_clip",
                "--data-root",
                str(root),
                "--out",
                str(tmp_path),
                "--dry-run",
            ]
        )
        == 0
    )
    plan, claims = capsys.readouterr().out.split("The paper's claims, in 18 rows:\n")
    assert claims.count("4.") == 16 and claims.count("tested") == claims.count("can be tested.") == 1
    assert "Not run: no_camera, because the laptop_clip profile lists it" in plan
    main(["audit", "--data-root", str(root), "--json"])
    assert "cuhk01/train" in (audit := capsys.readouterr().out) and "market1501_tracks" not in audit


@pytest.mark.slow
def test_only_what_read_the_made_captions_is_marked(opened):
    study = opened()
    arms = {"ours": study.stage2(study.stage1()), "rde": study.stage2(None, frozen=False)}
    results = study.run(arms)
    marked = results.scores["marks"].str.contains(market_attributes.TEMPLATED)
    assert marked.equals(results.scores["arm"] == "ours") and "target's" not in "".join(
        results.scores["marks"]
    )
    study.judge(results, Claim(id="4.1", claim="It is better", task="i2i", better="ours", worse="rde"))
    assert "†" in study.verdict("4.1").row["note"]


def test_fewer_test_people_leave_the_others_to_train_on(opened, root):
    put_pictures(root / MARKET, "query/0014_c1s1_000009_00.jpg", "query/0014_c3s1_000009_00.jpg")
    data = opened(overrides={"data.test_people.market1501": 2}).data
    tested = numbers(data.rows("market1501", "test"))
    assert len(tested) == 2
    assert sorted(tested + numbers(data.training(["market1501_tracks"]))) == [11, 13, 14, 15]


@pytest.mark.slow
def test_curves_keep_the_two_kinds_of_camera_apart_and_outlast_their_runs(opened):
    study = opened()
    arms = {"unfrozen": study.stage2(study.stage1(), frozen=False, watches=1)}
    first = study.curves(arms)
    assert first["i2i"].tolist() == pytest.approx(first[[OWN_CAMERAS, NEW_CAMERAS]].mean(axis=1).tolist())
    shutil.rmtree(study.folder / "runs")

    later = opened(seeds=[1])
    both = later.curves(arms, every_seed=True)
    assert both["seed"].tolist() == [0, 0, 1, 1] and both[:2].drop(columns="seed").equals(first)
    assert later.run(arms).seeds == [1]
    assert Record(later.folder).results["test"].curves["t2i"].tolist() == pytest.approx(both["t2i"].tolist())
