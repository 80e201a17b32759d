"""A catalog follows what the files hold: changes, copies and damage."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from unireid import UserError
from unireid.data import table as tables
from unireid.data.audit import as_text, audit
from unireid.data.catalog import Catalog
from unireid.data.roles import Roles
from unireid.study import Study
from unireid.study.profiles import load_profile

pytestmark = pytest.mark.filterwarnings("ignore:.* has (images|test or val|queries|people)")
MARKET = {"multi_camera": ["market1501"], "i2i": ["market1501"], "t2i": []}
SHOP = {"multi_camera": ["shop"], "i2i": ["shop"], "t2i": []}


@pytest.fixture
def put():
    """Each call draws other pictures, all of one size in bytes."""
    rng = np.random.default_rng(0)

    def write(*files):
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(16, 8, 3), dtype=np.uint8)).save(file, "bmp")

    return write


@pytest.fixture
def opened(tmp_path):
    return lambda world=None, **roles: Catalog(Roles(**roles), tmp_path, world, tmp_path / ".out")


@pytest.fixture
def market(tmp_path, put):
    folder = tmp_path / "Market-1501"
    for split, people, camera in (("train", (1, 2, 3), 1), ("query", (8, 9), 1), ("gallery", (8, 9), 2)):
        put(*(folder / split / f"{who:04d}_c{camera}s1_{n}.jpg" for who in people for n in (1, 2)))
    return folder


@pytest.fixture
def shop(tmp_path, put):
    """Writes a CSV of `path identity camera split` rows, and draws the pictures that are not there."""

    def write(*rows):
        table = pd.DataFrame(map(str.split, rows), columns=["path", "identity", "camera", "split"])
        put(*(tmp_path / path for path in table["path"] if not (tmp_path / path).exists()))
        table.replace("-", "").to_csv(tmp_path / "shop.csv", index=False)
        return SHOP | {"own": {"shop": tmp_path / "shop.csv"}}

    return write


def facts(data):
    return tables.fingerprint(data.table("market1501")), data.training_facts(("market1501",), ())[0]


@pytest.mark.parametrize("change", ["overwritten", "added", "deleted", "relabelled"])
def test_a_change_in_the_folders_is_noticed_now_and_on_reopening(market, opened, put, change):
    data, file = opened(**MARKET), market / "train/0001_c1s1_1.jpg"
    before, state = facts(data), file.stat()
    if change == "overwritten":
        put(file)
        os.utime(file, ns=(state.st_atime_ns, state.st_mtime_ns))
    elif change == "added":
        put(file.with_name("0001_c1s1_3.jpg"))
    else:
        file.rename(file.with_name(".gone" if change == "deleted" else "0002_c1s1_3.jpg"))
    data.refresh()
    assert not set(facts(data)) & set(before) and facts(opened(**MARKET)) == facts(data)


def test_only_touched_pictures_are_opened_again(market, opened, monkeypatch):
    data, seen, read = opened(**MARKET), [], tables.read_image
    before, table = facts(data), data.dataset("market1501").table
    assert table["content"].tolist() == [tables._hash(Path(path).read_bytes()) for path in table["path"]]
    monkeypatch.setattr(tables, "read_image", lambda path, size: seen.append(path) or read(path, size))
    pd.testing.assert_frame_equal(opened(**MARKET).dataset("market1501").table, table)
    data.refresh()
    assert data.dataset("market1501").table is table
    os.utime(table["path"][0], (0, 0))
    assert facts(opened(**MARKET)) == before and seen == [table["path"][0]]


def fingerprints(folder):
    roles = Roles(own={"shop": folder / "lists/shop.csv"}, multi_camera=["shop"], i2i=["shop"], t2i=["shop"])
    data = Catalog(roles, None, None, folder / "out")
    found = {task: data.benchmark(task).fingerprint for task in ("i2i", "t2i")}
    return found | {"training": data.training_facts(("shop",), ())[0]}


def listed(folder, **changes):
    """The changes are to the last test image. Paths leave the listing's folder."""
    rows = [
        {
            "path": f"../{who}{camera}.bmp",
            "identity": who,
            "camera": camera,
            "split": split,
            "caption": "Hat.",
        }
        for who, split in zip("abc", ["train", "test", "test"], strict=True)
        for camera in "12"
    ]
    rows[-1] |= changes
    (folder / "lists").mkdir(exist_ok=True)
    pd.DataFrame(rows).to_csv(folder / "lists/shop.csv", index=False)


@pytest.fixture
def project(tmp_path, put):
    put(*(tmp_path / f"project/{who}{camera}.bmp" for who in "abcd" for camera in "12"))
    listed(tmp_path / "project")
    return tmp_path / "project"


def test_no_fingerprint_holds_a_path(project, tmp_path):
    before = fingerprints(project)
    moved = shutil.copytree(project, tmp_path / "elsewhere/deeper")
    (moved / "c2.bmp").rename(moved / "renamed.bmp")
    listed(moved, path="../renamed.bmp")
    assert fingerprints(moved) == before


@pytest.mark.parametrize(
    ("change", "tasks"),
    [
        ({"path": "../d1.bmp"}, ["i2i", "t2i"]),
        ({"identity": "b"}, ["i2i", "t2i"]),
        ({"camera": "1"}, ["i2i"]),
        ({"caption": "Coat."}, ["t2i"]),
    ],
)
def test_a_benchmarks_fingerprint_holds_just_what_is_scored(project, change, tasks):
    before = fingerprints(project)
    listed(project, **change)
    assert [name for name, now in fingerprints(project).items() if now != before[name]] == tasks


@pytest.mark.parametrize("column", ["viewpoint", "person"])
def test_a_benchmarks_fingerprint_holds_derived_labels_too(market, opened, column):
    benchmark = opened(**MARKET).benchmark("i2i")
    other = replace(benchmark, gallery=benchmark.gallery.assign(**{column: benchmark.query[column].iloc[0]}))
    assert other.fingerprint != benchmark.fingerprint


@pytest.mark.parametrize("damage", [lambda file: file.write_text("cut"), pd.DataFrame({"a": [1]}).to_parquet])
def test_a_damaged_index_is_made_again(market, opened, tmp_path, damage):
    before = facts(opened(**MARKET))
    damage(next(tmp_path.glob(".out/index-*")))
    assert facts(opened(**MARKET)) == before and len(list(tmp_path.glob(".out/index-*"))) == 1


def test_two_machines_copies_at_one_path_are_each_decoded_once(market, opened, tmp_path, monkeypatch):
    def switch():
        market.rename(tmp_path / "between")
        (tmp_path / "other").rename(market)
        (tmp_path / "between").rename(tmp_path / "other")
        return facts(opened(**MARKET))

    shutil.copytree(market, tmp_path / "other")
    before = facts(opened(**MARKET))
    assert switch() == before
    monkeypatch.setattr(tables, "read_image", lambda *_: 1 / 0)
    assert [switch(), switch()] == [before] * 2 and len(list(tmp_path.glob(".out/index-*"))) == 2


def test_a_new_split_in_the_listing_moves_who_is_held_out(shop, opened):
    data = opened(**shop("a.bmp 1 - train", "b.bmp 2 - test"))
    assert data.held_out == {"shop/2"} and data.benchmark("i2i").query["file"].item() == "b.bmp"
    shop("a.bmp 1 - test", "b.bmp 2 - train")
    data.refresh()
    assert data.held_out == {"shop/1"} and data.benchmark("i2i").query["file"].item() == "a.bmp"


def test_an_edited_simulated_set_is_noticed_and_a_damaged_one_is_drawn_again(opened, put):
    data = opened(load_profile("smoke").world, multi_camera=["sim_mix"], i2i=["sim_mix"], t2i=[])
    before, file = tables.fingerprint(data.table("sim_mix")), Path(data.dataset("sim_mix").table["path"][0])
    put(file)
    data.refresh()
    assert tables.fingerprint(data.table("sim_mix")) != before
    for damage in (file.unlink, lambda: file.write_text("cut"), file.with_name("labels.csv").unlink):
        damage()
        data.refresh()
        assert tables.fingerprint(data.table("sim_mix")) == before


def test_nobody_with_a_copy_of_a_held_out_picture_is_trained_on(shop, opened, put, tmp_path):
    put(tmp_path / "t.bmp", tmp_path / "b.bmp", tmp_path / "v.bmp")
    for original, copy in (("t.bmp", "a.png"), ("b.bmp", "c.bmp"), ("v.bmp", "d.bmp")):
        Image.open(tmp_path / original).save(tmp_path / copy)
    train = ["a.png 1", "b.bmp 1", "c.bmp 2", "d.bmp 3", "e.bmp 4"]  # 2 is 1, who is 9.
    roles = shop(*(f"{row} - train" for row in train), "t.bmp 9 - test", "u.bmp 9 - test", "v.bmp 8 - val")
    data = opened(**roles)
    assert data.training(["shop"])["person"].tolist() == ["shop/4"]
    for shared, marks in (((), []), (["shop"], ["overlap: 1 people"])):
        assert data.overlap_marks(data.benchmark("i2i"), data.training(["shop"], shared)) == marks
    report = audit(tmp_path / "shop.csv")
    assert len(report["datasets"][0]["faults"]["duplicates"]) == 2
    assert {"a": "shop.csv/train", "b": "shop.csv/test", "people": 2} in report["overlaps"]


def test_a_copy_in_another_set_is_a_leak_too(market, opened, put, tmp_path):
    put(*(tmp_path / f"OWD/{who}/1.jpg" for who in "abc"))
    shutil.copy(market / "gallery/0008_c2s1_1.jpg", tmp_path / "OWD/b/2.jpg")
    data = opened(**MARKET | {"multi_camera": ["owd"]})
    assert data.training(["owd"])["identity"].tolist() == ["a", "c"]


@pytest.mark.parametrize("cameras", ["----", "1122", "1324"])
def test_a_copy_is_no_match_for_its_query(shop, opened, put, tmp_path, cameras):
    """Each picture's copy is nearest, then come strangers, and only then the true match."""
    for name in ("00", "01", "10", "11"):
        put(tmp_path / f"{name}.bmp")
        shutil.copy(tmp_path / f"{name}.bmp", tmp_path / f"{name}c.bmp")
    views = list(zip(("0", "0c", "1", "1c"), cameras, strict=True))
    roles = shop(*(f"{who}{view}.bmp {who} {camera} test" for who in "01" for view, camera in views))
    benchmark = opened(**roles).benchmark("i2i")
    rows = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], dtype=float).repeat(2, axis=0)
    assert benchmark.evaluate(rows, rows).rank1 == 0 and not benchmark.skipped
    assert benchmark.ignored(benchmark.query[:1]).nonzero()[0].tolist() == [0, 1]
    assert len(audit(tmp_path / "shop.csv")["datasets"][0]["faults"]["copies"]) == 4


def test_a_damaged_training_picture_of_a_public_set_is_left_out_until_it_is_mended(market, opened):
    data, file = opened(**MARKET), market / "train/0001_c1s1_1.jpg"
    before, whole = facts(data), file.read_bytes()
    file.write_bytes(whole[:99])
    data.refresh()
    with pytest.warns(UserWarning, match=r"Left out 1 images.*0001_c1s1_1"):
        assert len(data.training(["market1501"])) == 5
    file.write_bytes(whole)
    data.refresh()
    assert facts(data) == before


def test_a_damaged_test_picture_is_refused(market, opened):
    (market / "query/0008_c1s1_1.jpg").write_text("cut")
    with pytest.raises(UserError, match=r"(?s)download them again.*0008_c1s1_1"):
        opened(**MARKET).training(["market1501"])


def test_the_papers_mix_starts_on_what_is_public(market, opened, put, tmp_path):
    put(*(tmp_path / f"ENTIRe-ID/{split}/00123_c007s0_4.jpg" for split in ("query", "bounding_box_test")))
    optional = load_profile("paper").data.optional
    data = opened(**MARKET | {"multi_camera": ["entire_id", "panda", "owd"], "optional": optional})
    assert data.roles.multi_camera == ("entire_id",) and len(data.training(["entire_id"])) == 2
    for words in ("panda would add", "owd would add", "query and gallery stand in"):
        assert words in " ".join(data.remarks())


def test_cuhk_pedes_test_people_leave_cuhksysu4reid(opened, put, tmp_path):
    put(*(tmp_path / f"cuhksysu4reid/train/0{who}_s1_0000001_0.jpg" for who in (8848, 8849)))
    put(tmp_path / "CUHK-PEDES/imgs" / (path := "test_query/p8848_s2.jpg"))
    record = {"id": 1, "split": "test", "file_path": path, "captions": ["A hat."]}
    (tmp_path / "CUHK-PEDES/reid_raw.json").write_text(json.dumps([record]))
    data = opened(multi_camera=["cuhk_sysu"], i2i=[], t2i=["cuhk_pedes"])
    assert data.training(["cuhk_sysu"])["identity"].tolist() == ["8849"]


def test_a_video_under_two_cities_is_one_video(market, opened, put, tmp_path):
    put(*(tmp_path / f"LUPerson-NL/peru/{city}/abc/000321_0004567_02.jpg" for city in ("lima", "cusco")))
    assert set(opened(**MARKET).dataset("luperson_nl").table["video"]) == {"abc"}


def study_on(path, out, **roles):
    data = {"own": {"shop": str(path)}, **SHOP, "captioned": [], "single_camera": [], **roles}
    (out / "mine.yaml").write_text(json.dumps({"extends": "smoke", "data": data}))
    return Study("test", profile=out / "mine.yaml", out=out, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("i2i", [[], ["shop"]])
def test_one_captioned_picture_of_each_person_gives_text_scores(put, tmp_path, i2i):
    put(*(tmp_path / f"{who}.bmp" for who in range(20)))
    rows = (f"{who}.bmp,{who},A red coat of size {who}." for who in range(20))
    (file := tmp_path / "shop.csv").write_text("\n".join(["path,identity,caption", *rows]))
    assert audit(file)["passed"]
    study = study_on(file, tmp_path, i2i=i2i, t2i=["shop"])
    assert study.run({"ours": study.stage2(study.stage1())}).map["task"].tolist() == ["t2i"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux takes any bytes as a name.")
def test_names_in_latin_1_go_from_reading_to_the_stored_lists(put, tmp_path):
    root = tmp_path / os.fsdecode(b"caf\xe9")
    put(*(root / os.fsdecode(b"Jos\xe9 %d/%d.bmp" % (who, n)) for who in range(12) for n in (1, 2)))
    assert r"caf\xe9" in as_text(report := audit(root)) and report["passed"]
    for _ in ("read", "from the index"):
        study = study_on(root, tmp_path, multi_camera=["shop", "sim_mix"])
        assert len(study.run({"ours": study.stage1()}).map) == 1
    listed = pd.read_csv(study.export(study.train(study.stage1())) / "trained_on.csv")
    assert listed.query("dataset == 'shop'")["example"].str.startswith(r"Jos\xe9 ").all()
