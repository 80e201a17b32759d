import pandas as pd
import pytest

import unireid
from tests.helpers import profile_for
from unireid.cli import main


@pytest.mark.slow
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


def test_without_val_people_the_lab_is_left_out(shop, tmp_path, capsys):
    profile = profile_for(tmp_path / "mine.yaml", {"shop": {"path": str(shop()), "val": 0}})
    assert main(["study", "--profile", str(profile), "--out", str(tmp_path), "--only", "08"]) == 0
    assert "Left out 08_conflict_lab, because choosing" in capsys.readouterr().out


def test_a_broken_picture_stops_a_study_before_it_trains(shop, tmp_path, capsys):
    file = shop()
    (file.parent / "100/1.png").write_text("not a picture")
    profile = profile_for(tmp_path / "mine.yaml", {"shop": str(file)})
    assert main(["study", "--profile", str(profile), "--out", str(tmp_path), "--only", "00"]) == 1
    assert "1.png" in capsys.readouterr().err and not (tmp_path / "mine/runs").exists()
