"""What version 1 of each format looked like. `stored/v1` is never made again: see docs/contributing.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import unireid
from unireid.search import open_index
from unireid.study import Run, Study
from unireid.study.results import COLUMNS, is_stale, read_rows


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/v1", tmp_path / "v1"))
    return json.loads(Path("expected.json").read_text())


def test_the_model_gives_the_same_vectors(stored):
    model = unireid.load(stored["model"], "cpu")
    for task in ("i2i", "t2i"):
        assert np.allclose(model.embed_images([stored["picture"]], task), stored[task], atol=1e-4)
    assert np.allclose(model.embed_texts([stored["text"]]), stored["caption"], atol=1e-4)


def test_the_index_gives_the_same_answers(stored):
    found = open_index("index", device="cpu").search(stored["text"], top=24).set_index("file")["score"]
    assert found.to_dict() == pytest.approx(stored["found"], abs=1e-4)


def test_the_runs_open_whole(stored):
    run = Run.open(next(Path("out/tiny/runs").glob("stage2-*")), "cpu")
    assert run.arm.start == run.start.arm and run.arm.frozen and run.is_finished
    assert len(run.losses) and len(run.trained_on) and len(run.validation) and run.model.text
    assert run.budget.endswith("steps")


@pytest.mark.slow
def test_the_results_and_runs_are_kept_beside_new_ones(stored):
    def run(seed):
        study = Study("00", profile="tiny.yaml", out="out", seeds=[seed], device="cpu")
        return study.run({"two_stage": study.stage2(study.stage1(captioned=()))})

    before = read_rows(Path("out/tiny/results.csv"), COLUMNS)
    files = {file: file.read_bytes() for file in Path("out/tiny/runs").rglob("*.*")}
    assert run(1).seeds == [1]  # Other code trained seed 0.
    old = read_rows(Path("out/tiny/results.csv"), COLUMNS).query("seed == 0")
    assert old["value"].tolist() == before["value"].tolist() and is_stale(old).all()
    assert run(0).seeds == [0, 1]
    assert (
        read_rows(Path("out/tiny/stale/results.csv"), COLUMNS)["value"].tolist() == before["value"].tolist()
    )
    assert all(file.read_bytes() == content for file, content in files.items())
