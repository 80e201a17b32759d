import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import put_pictures
from hypothesis import given
from hypothesis import strategies as st
from unireid.study.sheets import read_csv, write_csv

import unireid
from unireid import UserError
from unireid.cli import main
from unireid.data import read_dataset
from unireid.data.own import OwnSet
from unireid.study import finetune, tables

PEOPLE = ["007", "7", "NA", "=1+1", "a_b%", *map(str, range(100, 115))]
COLUMNS = ["path", "identity", "camera", "caption"]


@pytest.fixture
def shop(tmp_path):
    rows = [
        (f"{who}/{n}.png", who, f"door {n % 2}", f"A coat, size {who}.") for who in PEOPLE for n in range(3)
    ]
    put_pictures(tmp_path / "shop/crops", *(row[0] for row in rows))
    return lambda *columns, name="labels.csv": _saved(
        pd.DataFrame(rows, columns=COLUMNS)[list(columns or COLUMNS)], tmp_path / "shop/crops" / name
    )


def _saved(table, file):
    table.to_csv(file, index=False)
    return file


def profile_for(file, own, **roles):
    roles = {
        "multi_camera": ["shop"],
        "captioned": [],
        "single_camera": [],
        "i2i": ["shop"],
        "t2i": ["shop"],
    } | roles
    file.write_text(json.dumps({"extends": "smoke", "data": {"own": own, **roles}}))
    return file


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


def test_a_study_on_bare_folders_runs_what_it_can_and_says_what_not(shop, tmp_path, capfd):
    shop().unlink()
    profile = profile_for(tmp_path / "mine.yaml", {"shop": "shop/crops"})
    assert main(["study", "--profile", str(profile), "--out", str(tmp_path), "--device", "cpu"]) == 0
    printed = capfd.readouterr().out
    for words in (
        "14 train, 2 val, 4 test",
        "no cameras",
        "`caption` column",
        "Left out 02_",
        "Left out 08_",
    ):
        assert words in printed
    rows = pd.read_csv(tmp_path / "mine/results.csv")
    assert set(rows["task"]) == {"i2i"} and rows["marks"].str.contains("no camera rule").all()
    assert unireid.load(tmp_path / "mine/model").text is None and (tmp_path / "mine/split.csv").exists()


def test_without_cameras_a_query_finds_every_picture_but_itself(shop, open_study, tmp_path):
    study = open_study(profile=profile_for(tmp_path / "mine.yaml", {"shop": str(shop("path", "identity"))}))
    results, model = study.run({"photos": study.stage1()}), study.train(study.stage1()).model
    pictures = study.data.rows("shop", "test")
    rows, who = model.embed_images(pictures["path"]), pictures["identity"].to_numpy()
    nearest = (rows @ rows.T - 9 * np.eye(len(rows))).argmax(axis=1)
    assert tables.every_metric(results)["R1"].item() == pytest.approx(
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
def test_a_drawn_split_keeps_people_whole_in_any_order_of_rows(people, seed, random):
    def split_of(identities):
        table = pd.DataFrame(
            {"identity": identities, "camera": None, "split": None, "captions": [[]] * len(identities)}
        )
        found = OwnSet(path="x", seed=seed).completed(table, "x", is_benchmark=True)
        return set(zip(found["identity"], found["split"], strict=True))

    found = split_of(2 * people)
    assert len(found) == len(people) and found == split_of(random.sample(people, len(people)))
    assert {"train", "test"} <= {split for _, split in found}


TEXT = st.text(st.sampled_from("07NAone é人\"',;\t|=\n"), min_size=1).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "My people, June\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_spreadsheet_writes_is_read_back(
    tmp_path_factory, rows, separator, ending, above, quoting
):
    text, file = io.StringIO(), tmp_path_factory.mktemp("sheet") / "people.csv"
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows(
        [[" Path", "IDENTITY ", "Caption"], [], *([f"a\\{n}.jpg", *row] for n, row in enumerate(rows))]
    )
    file.write_bytes((above + text.getvalue()).encode())
    table = read_dataset(file)
    assert list(zip(table["identity"], table["captions"], strict=True)) == [
        (who, [said]) for who, said in rows
    ]
    assert table["path"][0] == str(file.parent / "a" / "0.jpg")


@given(st.lists(st.text(st.sampled_from("=+-@'1a_%, "), min_size=1).filter(str.strip), min_size=1))
def test_text_is_written_as_no_formula_and_read_back_whole(tmp_path_factory, texts):
    write_csv(pd.DataFrame({"text": texts}), file := tmp_path_factory.mktemp("sheet") / "out.csv")
    assert read_csv(file, ["text"])["text"].tolist() == texts
    cells = [row[0] for row in csv.reader(file.read_text().splitlines())]
    assert all(cell[0] not in "=+-@" or cell[1:].isdigit() for cell in cells)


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


def test_one_audit_finds_every_kind_of_fault(tmp_path, capsys):
    put_pictures(tmp_path, *(f"{name}.png" for name in "abcde"))
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    (tmp_path / "broken.png").write_bytes((tmp_path / "b.png").read_bytes()[:60])
    rows = "a,1,1,train copy,2,1,gallery b,2,2,query c,1,1,gallery d,3,1,query"
    rows += " gone,4,1,train broken,4,1,train e,,1,train"
    lines = ["path,identity,camera,split", *(row.replace(",", ".png,", 1) for row in rows.split())]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    for arguments in ([tmp_path / "labels.csv"], ["--data-root", tmp_path]):
        assert main(["audit", *map(str, arguments), "--json"]) == 1
        (entry,) = json.loads(capsys.readouterr().out)["datasets"]
        expected = {
            "rows": "line 9",
            "missing": "gone.png",
            "unreadable": "broken.png",
            "duplicates": "copy.png",
        }
        for kind, words in (expected | {"train_and_test": "1", "unmatched_queries": "d.png"}).items():
            (case,) = entry["faults"][kind]
            assert words in case


def test_a_split_by_picture_and_a_stray_comma_are_both_found(shop, capsys):
    table = pd.read_csv(file := shop(), dtype=str, keep_default_na=False)
    file.write_text(
        table.assign(split=["train", "train", "val"] * 20).to_csv(index=False) + "a.png,1,1,a, b,train"
    )
    assert main(["audit", str(file), "--json"]) == 1
    faults = json.loads(capsys.readouterr().out)["datasets"][0]["faults"]
    assert len(faults["train_and_val"]) == 20 and "line 62" in faults["rows"][0]


def test_loose_pictures_do_not_pass_an_audit(tmp_path, capsys):
    put_pictures(tmp_path, "a.png", "b.png")
    assert main(["audit", str(tmp_path)]) == 1 and "no folder for each" in capsys.readouterr().out


def test_a_header_may_hold_its_separator_in_quotes(tmp_path):
    (tmp_path / "a.csv").write_text('path,"height, cm",identity,camera\na.png,170,007,door')
    assert read_dataset(tmp_path / "a.csv")[["identity", "camera"]].to_numpy().tolist() == [["007", "door"]]


def test_own_captions_cannot_leak_a_public_sets_test_people(real_root, open_study, tmp_path):
    rows = read_dataset(real_root / "Market-1501-v15.09.15").assign(caption="A coat.", split="train")
    own = {"shop": str(_saved(rows.drop(columns="captions"), tmp_path / "a.csv"))}
    with pytest.raises(UserError, match="people: market1501"):
        open_study(
            profile=profile_for(tmp_path / "a.yaml", own, i2i=["market1501"], t2i=[]), data_root=real_root
        )


def test_without_val_people_the_lab_is_left_out(shop, tmp_path, capsys):
    profile = profile_for(tmp_path / "mine.yaml", {"shop": {"path": str(shop()), "val": 0}})
    assert main(["study", "--profile", str(profile), "--out", str(tmp_path), "--only", "08"]) == 0
    assert "Left out 08_conflict_lab, because choosing" in capsys.readouterr().out


def test_sound_data_passes_its_audit(shop, capsys):
    assert main(["audit", str(shop())]) == 0
    assert "14 train, 2 val, 4 test" in capsys.readouterr().out


def test_a_broken_picture_stops_a_study_before_it_trains(shop, tmp_path, capsys):
    file = shop()
    (file.parent / "100/1.png").write_text("not a picture")
    profile = profile_for(tmp_path / "mine.yaml", {"shop": str(file)})
    assert main(["study", "--profile", str(profile), "--out", str(tmp_path), "--only", "00"]) == 1
    assert "1.png" in capsys.readouterr().err and not (tmp_path / "mine/runs").exists()


@pytest.mark.filterwarnings("ignore:.*simulated")
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[:2]], ids=["captions", "none"])
def test_a_finetuned_model_indexes_and_searches(shop, two_stage, tmp_path, capsys, columns):
    file, old, new = shop(*columns), two_stage.folder / "model", tmp_path / "tuned"
    assert main(["finetune", str(old), str(file), "--out", str(new), "--steps", "4"]) == 0
    printed = capsys.readouterr()
    assert "after" in printed.out and ("photo queries only" in printed.err) == ("caption" not in columns)
    assert main(["index", str(new), str(file.parent), "--out", str(tmp_path / "index")]) == 0
    assert main(["search", str(tmp_path / "index"), "--image", str(file.parent / "7/0.png")]) == 0
    assert main(["search", str(tmp_path / "index"), "--text", "a coat"]) == ("caption" not in columns)
    with pytest.raises(UserError, match="would be lost"):
        finetune(old, file, new)


def test_finetuning_learns_the_people_it_is_given(shop, two_stage, tmp_path):
    table = pd.read_csv(file := shop(), dtype=str, keep_default_na=False)
    _saved(table[:12].assign(split="train"), file)
    assert finetune(two_stage.folder / "model", file, tmp_path / "tuned", steps=60, rate=1e-2).empty
    pictures = read_dataset(file)

    def photo_map(model):
        rows, own = model.embed_images(pictures["path"]), range(12)
        return unireid.metrics.evaluate(rows, rows, pictures["identity"], pictures["identity"], own, own).map

    assert photo_map(unireid.load(tmp_path / "tuned")) > photo_map(two_stage.model) + 10
