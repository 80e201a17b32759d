"""What version 1 of each format looked like. `stored/v1` is never made again: see docs/contributing.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import unireid
from unireid.search import open_index
from unireid.study import Study
from unireid.study.results import COLUMNS, read_rows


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


def test_an_unfrozen_arm_does_not_take_a_run_whose_batch_norm_adapted(stored):
    study = Study("00", profile="tiny.yaml", out="out", device="cpu")
    (arm,) = study.instances(study.stage2(study.stage1(captioned=()), frozen=False), 0)
    assert study.runs.key(arm) != "f308cb7142fd"  # its hash in version 1


@pytest.mark.slow
def test_the_runs_are_reused_and_the_results_take_another_seed(stored):
    before = read_rows(Path("out/tiny/results.csv"), COLUMNS)
    study = Study("00", profile="tiny.yaml", out="out", seeds=[0], device="cpu")
    arms = {"two_stage": study.stage2(study.stage1(captioned=()))}
    assert study.plan_of(arms)["state"].str.startswith("cached").all()
    run = study.train(arms["two_stage"])
    assert len(run.losses) and len(run.trained_on) and len(run.validation)

    results = Study("00", profile="tiny.yaml", out="out", seeds=[1], device="cpu").run(arms)
    assert results.seeds == [0, 1]
    assert results.scores.query("seed == 0")["value"].tolist() == before["value"].tolist()
