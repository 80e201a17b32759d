import json
import shutil

import pandas as pd

from tests.helpers import put_pictures
from unireid.cli import main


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


def test_sound_data_passes_its_audit(shop, capsys):
    assert main(["audit", str(shop())]) == 0
    assert "14 train, 2 val, 4 test" in capsys.readouterr().out
