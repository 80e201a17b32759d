import pandas as pd
import pytest
import torch

from unireid import UserError
from unireid.study import Study


def test_an_export_leaves_whatever_else_lies_in_its_folder(open_study, two_stage):
    folder = (study := open_study()).export(two_stage)
    for name in ("index/index.json", "tuned/model.json", "notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    study.export(two_stage.start)
    assert [file.read_bytes() for file in folder.rglob("*.*")].count(b"mine") == 3


@pytest.mark.parametrize("name", ["model/model.json", "tables/test_t.csv"])
def test_a_file_that_no_study_wrote_is_not_replaced(open_study, two_stage, name):
    def write():
        study.export(two_stage)
        study.show(pd.DataFrame({"a": [1]}), "t", "")

    (file := (study := open_study()).folder / name).parent.mkdir()
    file.write_text("mine")
    with pytest.raises(UserError, match="Move it away"):
        write()
    assert file.read_text() == "mine"
    file.rename(file.with_name("mine"))
    write()
    assert file.exists()


def test_a_file_that_was_edited_since_is_kept(open_study):
    (study := open_study()).show(table := pd.DataFrame({"a": [1]}), "t", "")
    (study.folder / "tables/test_t.tex").write_text("mine")
    with pytest.warns(match="had been changed"):
        study.show(table, "t", "")
    assert [file.read_text() for file in study.folder.glob("edited/*/tables/*")] == ["mine"]


def test_an_edit_outlives_going_stale_twice(open_study):
    study, table = open_study(), pd.DataFrame({"a": [1]})
    study.show(table, "t", "")
    (study.folder / "tables/test_t.tex").write_text("mine")
    with pytest.warns(match="had been changed"):
        study.workspace.folder.set_aside("test")
    study.show(table, "t", "")
    study.workspace.folder.set_aside("test")
    assert [file.read_text() for file in study.folder.glob("edited/*/tables/*")] == ["mine"]


def test_a_profile_that_needs_a_gpu_does_not_fall_back_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="needs a GPU"):
        Study("00", profile="paper", out=tmp_path)
    needy = {"profile": "smoke", "out": tmp_path, "overrides": {"needs_gpu": True}}
    assert Study("00", device="cpu", **needy).workspace.device.type == "cpu"
    assert Study("00", device="cuda", plan_only=True, **needy).workspace.device.type == "cuda"
