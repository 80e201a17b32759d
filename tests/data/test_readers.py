import json

import pytest

from tests.helpers import labels, put_captions, put_pictures
from unireid.cli import main
from unireid.data import read_dataset
from unireid.data.audit import audit
from unireid.data.manifests import downloads

# By folder: the data set, and pictures with the identity, camera and split that each should get.
NAMED = {
    "Market-1501-v15.09.15": (
        "market1501",
        {
            "bounding_box_train/0777_c3s2_012345_02.jpg.jpg": ("777", 3, "train"),
            "query/0001_c12s1_000001_00.JPG": ("1", 12, "query"),
        },
    ),
    "cuhk03-np/detected": ("cuhk03_np", {"query/0858_c2_7.png": ("858", 2, "query")}),
    "cuhk03-np/labeled": ("cuhk03_np", {"bounding_box_test/2_015_2_07.png": ("858", 2, "gallery")}),
    "CUHK01": ("cuhk01", {"campus/0001003.PNG": ("1", 2, "test"), "campus/0005002.png": ("5", 1, "train")}),
    "ENTIRe-ID": ("entire_id", {"bounding_box_test/00123_c027s0_456789.jpg": ("123", 27, "gallery")}),
    "IUSTPersonReID": ("iust", {"bounding_box_train/0123_c17_s1_000456.jpg": ("123", 17, "train")}),
    "cuhksysu": ("cuhk_sysu", {"cropped_images/p321_s4567_1.jpg": ("321", 0, "train")}),
    "cuhk_sysu": ("cuhk_sysu", {"cropped_images/p321_s4567_1.jpg": ("321", 0, "train")}),
    "cuhksysu4reid": (
        "cuhk_sysu",
        {"query/0005_1.jpg": ("5", 1, "query"), "gallery/0005_2.jpg": ("5", 0, "gallery")},
    ),
    "PANDA": ("panda", {"scene1/5/12.jpg": ("scene1/5", None, "train")}),
    "owd": ("owd", {"007/a.jpg": ("007", None, "train"), "8/a.jpg": ("8", None, "train")}),
    "LUPerson-NL": ("luperson_nl", {"peru/lima/abc/000321_0004567_02.jpg": ("321", None, "train")}),
}
# By folder: the data set, its file, its pictures' folder, the path's key, a path, and its camera.
CAPTIONED = [
    ("CUHK-PEDES", "cuhk_pedes", "reid_raw.json", "imgs", "file_path", "cam_a/123_90.bmp", None),
    (
        "ICFG-PEDES",
        "icfg_pedes",
        "ICFG-PEDES.json",
        "imgs",
        "file_path",
        "test/0123/0123_004_09_0303noon_0456_1.jpg",
        9,
    ),
    (
        "icfg_pedes",
        "icfg_pedes",
        "ICFG_PEDES.json",
        "imgs",
        "file_path",
        "train/0123/0123_004_15_0303noon_0456_1_ex.jpg",
        15,
    ),
    ("RSTPReid", "rstpreid", "data_captions.json", "imgs", "img_path", "0123_c14_0004.jpg", 14),
    ("SYNTH-PEDES", "synth_pedes", "synthpedes-dataset.json", "", "file_path", "Part1/55/3.jpg", None),
    ("synth-pedes", "synth_pedes", "synthpedes_dataset.json", "", "file_path", "Part11/55/3.jpg", None),
]


def found(root):
    return {entry["name"]: entry for entry in audit(root)["datasets"] if entry["found"]}


def shared(root):
    return {(pair["a"], pair["b"]): pair["people"] for pair in audit(root)["overlaps"]}


def put_msmt(folder, train="train", test="test"):
    for split, place, camera in (
        ("train", train, 1),
        ("val", train, 2),
        ("query", test, 3),
        ("gallery", test, 15),
    ):
        name = f"0007/0007_001_{camera:02d}_0303noon_0456_1.jpg"
        put_pictures(folder / place, name)
        (folder / f"list_{split}.txt").write_text(f"{name} 7\n")


def test_every_manifest_has_a_layout_test():
    tested = {name for name, _ in NAMED.values()} | {case[1] for case in CAPTIONED} | {"msmt17"}
    assert tested == {known.name for known in downloads()} and len(tested) == 14


@pytest.mark.parametrize("folder", NAMED)
def test_sets_that_name_their_people_in_paths(tmp_path, folder):
    name, pictures = NAMED[folder]
    put_pictures(tmp_path / folder, *pictures)
    for stray in ("Thumbs.db", ".DS_Store", "._0001_c1s1_000001_01.jpg"):
        (tmp_path / folder / next(iter(pictures))).with_name(stray).write_text("stray")
    table = read_dataset(tmp_path / folder)
    assert list(table) == ["path", "identity", "camera", "split", "captions"]
    assert labels(table) == list(pictures.values())
    assert list(found(tmp_path)) == [name]


@pytest.mark.parametrize(("folder", "name", "file", "pictures", "key", "path", "camera"), CAPTIONED)
def test_captioned_sets(tmp_path, folder, name, file, pictures, key, path, camera):
    put_captions(tmp_path / folder, file, [(42, "train", path)], pictures, key)
    table = read_dataset(tmp_path / folder)
    assert labels(table) == [("42", camera, "train")]
    assert table.loc[0, ["path", "captions"]].tolist() == [
        str(tmp_path / folder / pictures / path),
        ["A coat.", "A hat."],
    ]
    assert list(found(tmp_path)) == [name]


@pytest.mark.parametrize(
    ("edition", "folders"), [("V1", ("train", "test")), ("V2", ("mask_train_v2", "mask_test_v2"))]
)
def test_msmt17_numbers_its_test_people_afresh(tmp_path, edition, folders):
    put_msmt(tmp_path / f"MSMT17_{edition}", *folders)
    expected = [
        ("train/7", 1, "train"),
        ("train/7", 2, "val"),
        ("test/7", 3, "query"),
        ("test/7", 15, "gallery"),
    ]
    assert labels(read_dataset(tmp_path / f"MSMT17_{edition}")) == expected
    assert found(tmp_path)["msmt17"]["edition"] == edition
    assert ("msmt17/train", "msmt17/test") not in shared(tmp_path)


def test_market_drops_junk_keeps_distractors_and_is_known_when_renamed(tmp_path):
    put_pictures(tmp_path / "mine/bounding_box_test", "-1_c1s1_000001_01.jpg", "0000_c1s1_000001_01.jpg")
    assert labels(read_dataset(tmp_path / "mine")) == [("0", 1, "gallery")]


def test_audit_finds_shared_people_under_other_names(real_root, capsys):
    assert main(["audit", "--data-root", str(real_root), "--json"]) == 0
    overlaps = json.loads(capsys.readouterr().out)["overlaps"]
    assert {"a": "cuhk_pedes/train", "b": "market1501/test", "people": 2} in overlaps
    assert {"a": "cuhk_pedes/test", "b": "market1501/train", "people": 1} in overlaps
    main(["audit", "--data-root", str(real_root)])
    text = capsys.readouterr().out
    assert "10 (official 751)" in text and "Expected layout: DATA_ROOT/RSTPReid" in text


def test_the_other_overlap_rules(tmp_path):
    put_msmt(tmp_path / "MSMT17_V1")
    put_pictures(
        tmp_path, "cuhksysu/cropped_images/p321_s4567_1.jpg", "cuhk03-np/detected/query/2_015_2_07.png"
    )
    put_pictures(tmp_path, "Market-1501/query/0858_c1s1_000001_00.jpg")  # the same number, and someone else
    put_captions(
        tmp_path / "CUHK-PEDES",
        "reid_raw.json",
        [(1, "train", "CUHK03/858_3.jpg"), (2, "test", "train_query/p321_s9.jpg")],
    )
    put_captions(
        tmp_path / "ICFG-PEDES",
        "ICFG-PEDES.json",
        [(0, "train", "test/0007/0007_004_09_0303noon_0456_1.jpg")],
    )
    put_captions(
        tmp_path / "RSTPReid", "data_captions.json", [(7, "train", "0007_c9_0004.jpg")], key="img_path"
    )
    assert set(shared(tmp_path)) == {
        ("cuhk_pedes/train", "cuhk03_np/test"),
        ("cuhk_pedes/test", "cuhk_sysu/train"),
        ("icfg_pedes/train", "msmt17/test"),
        ("msmt17/train", "msmt17/val"),
    }
    assert {"a": "rstpreid", "b": "msmt17"} in audit(tmp_path)["declared_overlaps"]
