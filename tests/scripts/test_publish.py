import runpy

import nbformat
import pandas as pd
import pytest

from tests.helpers import ROOT, STUDIES
from unireid import UserError

pytestmark = pytest.mark.slow
publishing = runpy.run_path(ROOT / "scripts/publish.py")


def restored(folder):
    """The published scores of `laptop_clip` as a study has them, with only the first notebooks' people."""
    publishing["restore"](study := folder / "laptop_clip")
    for file in study.glob("person_ap/0[2-9].csv"):
        file.unlink()
    return study


def test_another_seed_changes_no_earlier_seeds_file(tmp_path):
    study = restored(tmp_path)
    publishing["publish"](study, tmp_path)
    before = {
        file: file.stat().st_mtime_ns for file in tmp_path.glob("outputs/published/laptop_clip/person_ap/*")
    }
    rows = pd.read_csv(file := study / "person_ap/00.csv", dtype=str)
    pd.concat([rows, rows.query("seed == '0'").assign(seed=9)]).to_csv(file, index=False)
    publishing["publish"](study, tmp_path)
    after = {
        file: file.stat().st_mtime_ns for file in tmp_path.glob("outputs/published/laptop_clip/person_ap/*")
    }
    assert len(after) == len(before) + 1 and before.items() < after.items()


def test_stale_scores_are_not_published(tmp_path):
    rows = pd.read_csv(file := restored(tmp_path) / "results.csv", dtype=str)
    rows.assign(marks="stale").to_csv(file, index=False)
    with pytest.raises(UserError, match="stale"):
        publishing["publish"](file.parent, tmp_path)


def test_no_picture_or_caption_is_published(tmp_path):
    study = restored(tmp_path)
    private = ["figures/00_people.png", "figures/00_text_queries.png", "report.html", "00_pipeline.ipynb"]
    (study / "figures").mkdir(exist_ok=True)
    for name in private:
        (study / name).write_text("someone")
    publishing["publish"](study, tmp_path)
    copied = [file for file in (tmp_path / "outputs").rglob("*") if file.is_file()]
    assert {file.name for file in copied} >= {file.name for file in STUDIES[1].glob("[ft]*/*")}
    assert not any(file.read_bytes() == b"someone" for file in copied)


def test_a_study_that_lacks_a_published_seed_replaces_nothing(tmp_path):
    study = restored(tmp_path)
    publishing["publish"](study, tmp_path)
    rows = pd.read_csv(study / "results.csv", dtype=str)
    rows.query("seed == '0'").assign(seed=9).to_csv(study / "results.csv", index=False)
    with pytest.raises(UserError, match="lacks seed 0 of notebook 00"):
        publishing["publish"](study, tmp_path)
    assert pd.read_csv(tmp_path / "outputs/published/laptop_clip/results.csv", dtype=str).equals(rows)


@pytest.mark.parametrize(("seeds", "shown"), [([3], "published"), ("3,0", "published"), ([0, 3], "new")])
def test_a_later_seed_leaves_what_shows_seed_0_alone(tmp_path, seeds, shown):
    study = restored(tmp_path)
    names = ["tables/02_validation.csv", "figures/02_forgetting.png", "tables/02_scores.csv"]
    for text in ("published", "new"):
        for name in names:
            (study / name).write_text(text)
        publishing["publish"](study, tmp_path)
        ran = nbformat.v4.new_notebook(metadata={"papermill": {"parameters": {"seeds": seeds}}})
        nbformat.write(ran, study / "02_losses.ipynb")
    target = tmp_path / "outputs/published/laptop_clip"
    assert [(target / name).read_text() for name in names] == [shown, shown, "new"]


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
def test_a_run_scores_alike_in_every_notebook(study):
    assert publishing["mixed_seeds"](study) == []


def test_a_seed_that_mixes_two_trainings_is_not_published(tmp_path):
    study = restored(tmp_path)
    rows = pd.read_csv(study / "results.csv", dtype={"notebook": str})
    rows.loc[(rows["notebook"] == "00") & (rows["seed"] == 0), "value"] += 0.1
    rows.to_csv(study / "results.csv", index=False)
    with pytest.raises(UserError, match=r"Seed 0 .* mixes two trainings"):
        publishing["publish"](study, tmp_path)
    assert not (tmp_path / "outputs").exists()


def test_a_notebook_takes_outputs_only_from_a_finished_run_of_itself(tmp_path):
    def saved(name, source, outputs=(), **metadata):
        cell = nbformat.v4.new_code_cell(source, outputs=list(outputs), metadata=metadata)
        nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / name)
        return tmp_path / name

    outputs = [nbformat.v4.new_output("stream", name=name, text=name) for name in ("stdout", "stderr")]
    source = saved("source", "go()")
    publishing["keep_outputs"](saved("ran", "go()", outputs, papermill={"status": "completed"}), source)
    for code, status in (("stop()", "completed"), ("go()", "failed")):
        with pytest.raises(UserError, match="no finished run"):
            publishing["keep_outputs"](saved("ran", code, papermill={"status": status}), source)
    assert nbformat.read(source, 4).cells[0].outputs == outputs[:1]
