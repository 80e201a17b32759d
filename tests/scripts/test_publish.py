import runpy
import shutil

import nbformat
import pandas as pd
import pytest

from tests.helpers import ROOT, smoke_study
from unireid import UserError
from unireid.study import Record, workspace

pytestmark = pytest.mark.slow
publishing = runpy.run_path(ROOT / "scripts/publish.py")
keep_outputs = runpy.run_path(ROOT / "scripts/keep_outputs.py")["keep_outputs"]


def run(study):
    return study.run({"first": study.stage1()})


@pytest.fixture
def published(trained_study, tmp_path):
    run(trained_study)
    (trained_study.folder / "figures").mkdir()
    for name in ("figures/00_people.png", "figures/00_text_queries.png", "figures/08_map.png", "report.html"):
        (trained_study.folder / name).write_text("someone")
    publishing["publish"](trained_study.workspace, tmp_path / "published")
    return tmp_path / "published"


def test_a_new_seed_pools_with_the_published_ones_and_changes_no_file_of_theirs(published, tmp_path):
    before = (published / "scores/seed-0.parquet").stat().st_mtime_ns
    shutil.copytree(tmp_path / "smoke/data", tmp_path / "elsewhere/smoke/data")
    study = smoke_study(tmp_path / "elsewhere", seeds=[1])
    run(study)
    with pytest.raises(UserError, match="lacks seed 0 of notebook test"):
        publishing["publish"](study.workspace, published)
    publishing["restore"](study.workspace, published)
    results = run(study)
    publishing["publish"](study.workspace, published)
    assert results.seeds == [0, 1] and Record(published).results["test"].scores.equals(results.scores)
    assert (published / "scores/seed-0.parquet").stat().st_mtime_ns == before


def test_a_new_notebook_joins_the_published_ones_on_another_machine(published, tmp_path):
    shutil.copytree(tmp_path / "smoke/data", tmp_path / "elsewhere/smoke/data")
    study = smoke_study(tmp_path / "elsewhere", notebook="later")
    publishing["restore"](study.workspace, published)
    run(study)
    publishing["publish"](study.workspace, published)
    results = Record(published).results
    assert set(results) == {"test", "later"} and results["later"].map["value"].equals(
        results["test"].map["value"]
    )
    assert not any(study.folder.glob("runs/*/model"))  # The published scores served.


def test_published_scores_outlast_the_code_but_then_pool_with_nothing(published, trained_study, monkeypatch):
    scores = pd.read_csv(trained_study.folder / "results.csv")["value"]
    monkeypatch.setattr(workspace, "TRAINING_CODE", "changed")
    trained_study.workspace.refresh()
    assert Record(published).results["test"].scores["value"].tolist() == pytest.approx(scores.tolist())
    with pytest.raises(UserError, match="no seed can be pooled"):
        publishing["restore"](trained_study.workspace, published)
    with pytest.raises(UserError, match="has no scores"):
        publishing["publish"](trained_study.workspace, published)


def test_no_image_or_caption_is_published_nor_a_figure_of_an_unfinished_notebook(published):
    assert not any(file.read_bytes() == b"someone" for file in published.rglob("*.*"))


def test_a_notebook_takes_outputs_only_from_a_finished_run_of_itself(tmp_path):
    def saved(name, source, outputs=(), **metadata):
        cell = nbformat.v4.new_code_cell(source, outputs=list(outputs), metadata=metadata)
        nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / name)
        return tmp_path / name

    outputs = [nbformat.v4.new_output("stream", name=name, text=name) for name in ("stdout", "stderr")]
    source = saved("source", "go()")
    keep_outputs(saved("ran", "go()", outputs, papermill={"status": "completed"}), source)
    for code, status in (("stop()", "completed"), ("go()", "failed")):
        with pytest.raises(UserError, match="no finished run"):
            keep_outputs(saved("ran", code, papermill={"status": status}), source)
    assert nbformat.read(source, 4).cells[0].outputs == outputs[:1]
