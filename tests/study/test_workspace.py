import pandas as pd
import pytest
import torch

from unireid import UserError
from unireid.study import Study


def test_an_export_leaves_whatever_else_lies_in_its_folder(trained_study, two_stage):
    folder = (study := trained_study).export(two_stage)
    for name in ("index/index.json", "tuned/model.json", "notes.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    study.export(two_stage.start)
    assert [file.read_bytes() for file in folder.rglob("*.*")].count(b"mine") == 3


@pytest.mark.parametrize("name", ["model/model.json", "tables/test_t.csv"])
@pytest.mark.parametrize("is_edit", [False, True])
def test_a_file_that_a_user_wrote_or_edited_is_kept(trained_study, two_stage, name, is_edit):
    def write():
        trained_study.export(two_stage)
        trained_study.show(pd.DataFrame({"a": [1]}), "t", "")

    if is_edit:
        write()
    file = trained_study.folder / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    with pytest.warns(match="would have been lost"):
        write()
    assert [each.read_text() for each in trained_study.folder.glob(f"kept/*/{name}")] == ["mine"]
    assert file.read_text() != "mine"


@pytest.mark.parametrize("content", ["", "[]", "{"])
def test_a_damaged_list_of_files_is_mended(open_study, content):
    study = open_study()
    table = pd.DataFrame({"a": [1]})
    study.show(table, "t", "")
    whole = (study.folder / ".written.json").read_bytes()
    (study.folder / ".written.json").write_text(content)
    study.show(table, "t", "")
    assert (study.folder / ".written.json").read_bytes() == whole and not (study.folder / "kept").exists()


def test_a_profile_that_needs_a_gpu_does_not_fall_back_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="needs a GPU"):
        Study("00", profile="paper", out=tmp_path)
    needy = {"profile": "smoke", "out": tmp_path, "overrides": {"needs_gpu": True}}
    assert Study("00", device="cpu", **needy).workspace.device.type == "cpu"
    assert Study("00", device="cuda", plan_only=True, **needy).workspace.device.type == "cuda"
