"""Each layout is read by its rules, or refused with the cause."""

import json
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

from tests.helpers import put_pictures
from unireid import UserError
from unireid.data import read_dataset
from unireid.data.audit import as_text, audit


def labels(path):
    table = read_dataset(path)[["identity", "camera", "split"]].astype(object)
    return sorted(map(tuple, table.where(table.notna(), None).to_numpy()), key=str)


def test_numbered_pictures_in_folders_of_splits_and_people(tmp_path):
    splits = {1: "train", 2: "train", 3: "val", 4: "test"}
    put_pictures(
        tmp_path, *(f"{split}/{who}/0000{who}{n}.jpg" for who, split in splits.items() for n in (1, 2))
    )
    assert labels(tmp_path) == [(str(who), None, split) for who, split in splits.items() for _ in (1, 2)]


@pytest.mark.parametrize("root", ["mine", "labeled", "Market-1501"])
@pytest.mark.parametrize("train", ["train", "bounding_box_train", "Training"])
def test_market_names_in_flat_splits(tmp_path, root, train):
    names = [f"{train}/0001_c1s1_000000_00.jpg", "query/0002_c2s1_000000_00.jpg"]
    names += ["gallery/0002_c12s1_000000_00.jpg", "gallery/-1_c1s1_0_00.jpg", "gt_bbox/0001_c1s1_0_00.jpg"]
    put_pictures(tmp_path / root, *names)
    assert labels(tmp_path / root) == [("1", 1, "train"), ("2", 12, "gallery"), ("2", 2, "query")]
    entry = next(each for each in audit(tmp_path / root)["datasets"] if each["found"])
    assert entry["unlisted"] == {"gallery": 1, "gt_bbox": 1}


def test_market_names_give_cameras_in_folders_of_people_too(tmp_path):
    put_pictures(tmp_path, "anna/0001_c1s1_1.jpg", "anna/0001_c2s1_1.jpg", "bob/0002_c3s1_1.jpg")
    assert labels(tmp_path) == [("anna", 1, None), ("anna", 2, None), ("bob", 3, None)]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("door/p1/0.jpg door/p2/0.jpg till/p1/0.jpg", "which folder of .* is the person"),
        ("crops/day1/0.jpg crops/day2/0.jpg", "no folder for each"),
        ("day1/0.jpg day2/0.jpg", "are not people.*day1"),
        ("2024-05-01/0.jpg 2024-05-02/0.jpg", "are not people"),
        ("whole_body_images/001_001.jpg partial_body_images/001_001.jpg", "are not people"),
        (" ".join(f"{place}/{n}.jpg" for place in ("hall", "yard") for n in range(11)), "places or days"),
        (
            "train/0007/0007_001_01_0303noon_0456_1.jpg test/0008/0008_001_01_0303noon_0456_1.jpg",
            "public set",
        ),
        ("Market/0001_a.bmp CUHK01/0002001.png CUHK03/3_1.png", "public set"),
        ("unknown/0.jpg junk/0.jpg", "no images of people"),
        ("train/door/p1/0.jpg train/till/p1/0.jpg", "which folder of .* is the person"),
        ("cam_a/001_0.bmp cam_b/001_90.bmp", "are not people.*cam_a"),
        ("monday/01_c1_0.jpg monday/02_c1_0.jpg friday/01_c1_0.jpg", "other people than names"),
        ("train/a/0.jpg train/b/0.jpg query/0.jpg", "query images are in no person's folder"),
        ("train/0.jpg test/1.jpg", "no folder for each"),
        ("train/a/0.jpg extra/b/0.jpg extra/c/0.jpg", "which folder of .* is the person"),
        ("20240501/0.jpg 02-05-2024/0.jpg", "are not people"),
        ("cam1_entrance/0.jpg camB/0.jpg 1st_floor/0.jpg", "are not people"),
        ("image_train/0.jpg test_all/0.jpg", "are not people"),
        (" ".join(f"{place}/{n}.jpg" for place in ("1_hall", "2_yard") for n in range(11)), "places or days"),
        (" ".join(f"{place}/{n}.jpg" for place in "abcde" for n in range(51)), "places or days"),
        ("train/Anna/0.jpg test/anna/0.jpg", "also spelt"),
        ("a/0.cr2 b/0.cr2", "0.cr2: this type of image cannot be read"),
    ],
)
def test_folders_that_could_be_misread_are_refused(tmp_path, names, cause):
    put_pictures(tmp_path, *names.split())
    with pytest.raises(UserError, match=cause):
        read_dataset(tmp_path)
    report = audit(tmp_path)
    assert not report["passed"] and "No faults found" not in as_text(report)


def test_every_picture_without_a_row_is_counted_and_named(tmp_path):
    put_pictures(tmp_path, "a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg", "b/2.JXL", "cover.png")
    with pytest.warns(UserWarning, match="Left out 2 images"):
        assert len(read_dataset(tmp_path)) == 4
    (entry,) = audit(tmp_path)["datasets"]
    assert [Path(case.split(": ")[0]).name for case in entry["faults"]["left_out"]] == ["2.JXL", "cover.png"]


def listed(folder, rows):
    """The same records as a CSV and as JSON."""
    pd.DataFrame(rows).rename(columns={"id": "identity", "file_path": "path"}).to_csv(
        folder / "a.csv", index=False
    )
    records = [{**row, "captions": [row["caption"]]} for row in rows]
    (folder / "caption_all.json").write_text(json.dumps(records))
    return folder / "a.csv", folder / "caption_all.json"


@pytest.mark.parametrize(
    ("written", "meant"), [([], [None] * 3), (["training", "Val", "gallery"], ["train", "val", "gallery"])]
)
def test_json_is_read_as_the_same_csv(tmp_path, written, meant):
    rows = [{"id": n, "file_path": f"cam_a/{n}.jpg", "caption": f" Coat {n}."} for n in range(3)]
    for row, split in zip(rows, written, strict=False):
        row["split"] = split
    files = listed(tmp_path, [*rows, rows[0] | {"caption": "Hat."}])
    pd.testing.assert_frame_equal(*map(read_dataset, files))
    assert labels(files[1]) == [(str(n), None, split) for n, split in enumerate(meant)]
    assert read_dataset(files[1])["captions"][0] == ["Coat 0.", "Hat."]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"split": "dev"}, "not one of"),
        ({"split": None}, "split is empty"),
        ({"id": None}, "needs a path and an identity"),
        ({"id": "anna"}, "also spelt"),
        ({"id": "An\u200bna"}, "also spelt"),
        ({"camera": "Door"}, "camera 'door' is also spelt"),
        ({"file_path": "./0.jpg", "id": "Bob"}, "another identity"),
    ],
)
def test_json_and_csv_have_the_same_checks(tmp_path, change, cause):
    row = {"id": "Anna", "file_path": "0.jpg", "camera": "door", "split": "train", "caption": "A coat."}
    for file in listed(tmp_path, [row, row | {"file_path": "1.jpg"} | change]):
        with pytest.raises(UserError, match=cause):
            read_dataset(file)


@pytest.mark.parametrize("pictures", [".", "imgs"])
def test_a_listing_in_a_folder_says_who_the_people_are(tmp_path, pictures):
    rows = [{"id": n, "file_path": f"cam_{c}/{n}.bmp", "caption": "A hat."} for n in range(10) for c in "ab"]
    put_pictures(tmp_path / pictures, *(row["file_path"] for row in rows))
    spreadsheet, _ = listed(tmp_path, rows)
    with pytest.raises(UserError, match=r"a\.csv and caption_all\.json"):
        read_dataset(tmp_path)
    spreadsheet.unlink()
    assert read_dataset(tmp_path)["identity"].nunique() == 10
    report = audit(tmp_path)
    assert report["passed"] and report["datasets"][0]["layout"]["cameras"] == "none"
    assert "Layout: the JSON file caption_all.json\n  People: the key id" in as_text(report)


def test_a_name_is_one_person_however_its_accent_is_stored(tmp_path):
    forms = [unicodedata.normalize(form, "José") for form in ("NFC", "NFD")]
    put_pictures(tmp_path, f"train/{forms[0]}/0.jpg", f"test/{forms[1]}/0.jpg", "test/Bob/0.jpg")
    assert audit(tmp_path)["datasets"][0]["faults"]["train_and_test"] == ["José"]
    rows = [{"id": form, "file_path": f"{n}.jpg", "caption": ""} for n, form in enumerate(forms)]
    assert [set(read_dataset(file)["identity"]) for file in listed(tmp_path, rows)] == [{"José"}] * 2


def test_a_no_break_space_stays_in_a_path(tmp_path):
    put_pictures(tmp_path, name := "at 9\N{NO-BREAK SPACE}am.png")
    for file in listed(tmp_path, [{"id": 1, "file_path": name, "caption": ""}]):
        assert Path(read_dataset(file)["path"][0]).is_file()


@pytest.mark.parametrize(
    ("folder", "name", "expected"),
    [
        ("IUSTPersonReID", "bounding_box_train/0001_c17s1_024962_01.jpg", ("1", 17, "train")),
        ("cuhk-sysu", "CUHK-SYSU/cuhksysu4reid/train/08848_s17661_0000001_0.jpg", ("8848", 0, "train")),
        ("OWD", "test/0007_c84s1_1.jpg", ("7", 84, "test")),
    ],
)
def test_public_sets_as_they_are_given_out(tmp_path, folder, name, expected):
    put_pictures(tmp_path / folder, name)
    assert labels(tmp_path / folder) == [expected]


def test_msmt17_keeps_its_people_apart_under_another_name(tmp_path):
    put_pictures(tmp_path, *(f"{split}/0007/0007_001_01_a.jpg" for split in ("train", "test")))
    for split in ("train", "val", "query", "gallery"):
        (tmp_path / f"list_{split}.txt").write_text("0007/0007_001_01_a.jpg 7\n")
    assert set(read_dataset(tmp_path)["identity"]) == {"train/7", "test/7"}


def test_a_whole_number_with_a_point_is_that_number(tmp_path):
    (file := tmp_path / "a.json").write_text('[{"id": 7.0, "path": "a.jpg"}, {"id": 7, "path": "b.jpg"}]')
    assert read_dataset(file)["identity"].tolist() == ["7", "7"]


def csv(folder, *rows, name="a.csv"):
    """Of `path identity split` rows."""
    put_pictures(folder, *(row.split()[0] for row in rows))
    (folder / name).write_text("\n".join(["path identity split", *rows]).replace(" ", ","))
    return folder / name


@pytest.mark.parametrize(
    ("trained", "tested"), [("7.0", "7"), ("7.000000", "7"), ("007", "7"), ("P07", "p7"), ("1.002", "1002")]
)
def test_a_number_in_two_spellings_is_not_both_trained_and_tested(tmp_path, trained, tested):
    file = csv(
        tmp_path, f"a.png {trained} train", "b.png 8 train", f"c.png {tested} test", f"d.png {tested} test"
    )
    assert audit(file)["datasets"][0]["faults"] == {"train_and_test": [tested]}


def test_beside_a_query_the_test_images_are_the_gallery(tmp_path):
    names = [f"{split}/{who}/0.png" for split in ("query", "test") for who in "ab"]
    file = csv(tmp_path / "data", *(f"{name} {name.split('/')[1]} {name.split('/')[0]}" for name in names))
    file = file.rename(tmp_path / "a.csv")
    expected = [(who, None, split) for who in "ab" for split in ("gallery", "query")]
    assert labels(file) == labels(tmp_path / "data") == expected


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    "nobody",
    [
        "-1",
        "-1.0",
        "unknown",
        "Distractors",
        "junk",
        "nan",
        "#REF!",
        "unlabelled",
        "00-1",
        "none",
        "unknown_person",
        "_unsorted",
        "false_positives",
        "not_a_person",
    ],
)
def test_nobody_is_no_person_in_any_layout(tmp_path, nobody):
    file = csv(tmp_path, *(f"{who}/0.png {who} test" for who in ("a", "b", nobody)))
    assert set(read_dataset(file)["identity"]) == {"a", "b"}
    file.unlink()
    assert set(read_dataset(tmp_path)["identity"]) == {"a", "b"}


def test_markets_distractors_are_nobody_unless_that_number_is_asked_for(tmp_path):
    put_pictures(tmp_path / "test", *(f"000{who}_c{camera}s1_1.jpg" for who in "012" for camera in "12"))
    with pytest.warns(UserWarning, match="0 is no one person"):
        assert set(read_dataset(tmp_path)["identity"]) == {"1", "2"}
    put_pictures(tmp_path / "query", "0001_c3s1_1.jpg")
    assert audit(tmp_path)["datasets"][0]["counts"]["gallery"] == {"people": 2, "pictures": 6, "captions": 0}
    put_pictures(tmp_path / "query", "0000_c3s1_1.jpg")
    assert audit(tmp_path)["datasets"][0]["counts"]["gallery"]["people"] == 3


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("names", ["{who}/{n}.jpg", "{who}/{who}_c{n}_0.jpg", "{who}_c{n}_0.jpg"])
@pytest.mark.parametrize(
    "stray",
    [
        "cover.jpg",
        "1/cover.jpg",
        "1/old/cover.jpg",
        "9_c1_0.jpg",
        "@eaDir/1/SYNOPHOTO_THUMB_M.jpg",
        "1/@eaDir/1.jpg/SYNOPHOTO_THUMB_M.jpg",
        "#recycle/3_c1_0.jpg",
        "$RECYCLE.BIN/0.jpg",
        "__MACOSX/1/0.jpg",
        "~snapshot/hourly/1/0.jpg",
        "thumbnails/0.jpg",
        "test/0.jpg",
        "2 - Copy/0.jpg",
        "mine/demo/figures/0.png",
    ],
)
def test_a_stray_file_changes_no_other_row_and_is_no_new_person(tmp_path, names, stray):
    put_pictures(tmp_path, *(names.format(who=who, n=n) for who in "12" for n in "12"))
    before = read_dataset(tmp_path)
    put_pictures(tmp_path, stray)
    (study := tmp_path / "mine/demo/data").mkdir(parents=True)
    (study / "index-shop-0.parquet").touch()
    after = read_dataset(tmp_path)
    pd.testing.assert_frame_equal(after[after["path"].isin(before["path"])].reset_index(drop=True), before)
    assert set(after["identity"]) <= {"1", "2", "9"} and (stray[0] in "19" or len(after) == 4)
    assert "@" not in "".join(after["path"].str.removeprefix(str(tmp_path)))


def test_a_stray_folder_beside_the_splits_costs_only_itself(tmp_path):
    put_pictures(tmp_path, "probe/Cam/0.jpg", "gallery/Cam/0.jpg", "gallery/Valerie/0.jpg", "docs/logo.png")
    with pytest.warns(UserWarning, match="logo.png: it is in no split's folder"):
        assert labels(tmp_path) == [
            ("Cam", None, "gallery"),
            ("Cam", None, "query"),
            ("Valerie", None, "gallery"),
        ]


@pytest.mark.parametrize("blank", ["nan", "N/A", "unknown", "-1"])
def test_a_word_for_no_value_is_no_camera(tmp_path, blank):
    (file := tmp_path / "a.csv").write_text(f"path,identity,camera\na.jpg,1,{blank}")
    assert labels(file) == [("1", None, None)]


def test_a_camera_in_two_spellings_is_not_two_cameras(tmp_path):
    (file := tmp_path / "a.csv").write_text("path,identity,camera\na.jpg,1,1\nb.jpg,1,01")
    with pytest.raises(UserError, match="also spelt"):
        read_dataset(file)


def test_a_few_subfolders_belong_to_their_person(tmp_path):
    put_pictures(tmp_path, "a/0.jpg", "a/1.jpg", "a/old/0.jpg", "b/0.jpg", "b/old/0.jpg")
    assert read_dataset(tmp_path)["identity"].tolist() == list("aaabb")


def test_a_stray_listing_does_not_stand_for_its_folder(tmp_path):
    put_pictures(tmp_path, *(f"{who}/{n}.png" for who in "ab" for n in range(3)))
    file = csv(tmp_path, "a/0.png a test", "b/0.png b test")
    with pytest.raises(UserError, match="less than half"):
        read_dataset(tmp_path)
    assert len(read_dataset(file)) == 2


def test_one_person_or_a_public_set_without_a_split_is_not_faultless(tmp_path):
    assert "one person" in as_text(audit(csv(tmp_path / "mine", "a.png 1 test", "b.png 1 test")))
    put_pictures(tmp_path / "Market-1501/bounding_box_train", "0001_c1s1_1.jpg")
    assert "lacks the split query" in (text := as_text(audit(tmp_path))) and "No faults" not in text
