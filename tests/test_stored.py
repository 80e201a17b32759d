"""The released formats. The folders in `stored/` are never made again: see docs/contributing.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unireid
from unireid.search import open_index
from unireid.study import Record, Run, Study


@pytest.fixture(params=["v1", "v2"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored" / request.param, tmp_path / "copy"))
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
    runs = [Run.open(folder, "cpu") for folder in Path("out/tiny/runs").glob("stage2-*")]
    assert any(run.arm.frozen for run in runs)
    for run in runs:
        assert run.arm.start == run.start.arm and run.is_finished
        assert len(run.losses) and len(run.trained_on) and len(run.validation) and run.model.text


def test_the_results_open_whole(stored):
    results = Record("out/tiny").results["00"]
    assert results.scores["value"].tolist() == pd.read_csv("out/tiny/results.csv")["value"].tolist()
    assert results.people["ap"].tolist() == pd.read_csv("out/tiny/person_ap/00.csv")["ap"].tolist()


@pytest.mark.slow
def test_the_results_and_runs_are_kept_beside_new_ones(stored):
    before = {file: file.read_bytes() for file in Path("out/tiny").rglob("*") if file.is_file()}
    scores = Record("out/tiny").results["00"].scores
    study = Study("00", profile="tiny.yaml", out="out", seeds=[1], device="cpu")
    with pytest.warns(match="kept"):
        results = study.run({"new": study.stage2(study.stage1(captioned=()))})
    assert results.seeds == [1] and set(pd.read_csv("out/tiny/results.csv")["arm"]) == {"new"}
    (kept,) = Path("out/tiny/kept").glob("earlier-*")
    assert Record(kept).results["00"].scores.equals(scores)
    for file, content in before.items():
        moved = kept / file.relative_to("out/tiny")
        assert (moved if moved.exists() else file).read_bytes() == content
