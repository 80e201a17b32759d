"""A score is stored once and for good. It is shown only as long as today's arms, data and code name it."""

import json
import shutil

import pandas as pd
import pytest

from tests.helpers import profile_for, same_weights
from unireid import load
from unireid.cli import main
from unireid.study import Claim, cache, workspace
from unireid.training import Stage1Objective, custom

pytestmark = pytest.mark.slow
SCALE = 1


class Mine(Stage1Objective):
    def weight(self, term):
        return SCALE if term == "instance" else 1


@pytest.fixture
def lab(open_study, shop, tmp_path):
    """Runs a notebook that compares two arms on the shop, and gives its study and its results."""
    profile = profile_for(tmp_path / "mine.yaml", {"shop": str(shop())})

    def run(notebook, **given):
        study = open_study(notebook, profile=profile, **given)
        short = study.stage1(captioned=(), epochs=1, watches=0)
        results = study.run({"a": short, "b": short.but(objective=custom(Mine))})
        study.compare(results)
        study.judge(results, Claim(id=notebook, claim="A wins", task="i2i", better="a", worse="b"))
        return study, results

    return run


def relabel(folder, monkeypatch=None):
    file = folder / "shop/crops/labels.csv"
    rows = pd.read_csv(file, dtype=str, keep_default_na=False)
    rows.assign(identity="new " + rows["identity"]).to_csv(file, index=False)


def edit_profile(folder, monkeypatch):
    file = folder / "mine.yaml"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stage1": {"steps": 1}}))


def edit_library(folder, monkeypatch):
    for module in (cache, workspace):
        monkeypatch.setattr(module, "TRAINING_CODE", "changed")


def shown(study, name="results.csv"):
    return pd.read_csv(study.folder / name, dtype={"notebook": str})


def files_of(study, pattern="**/*"):
    files = (file for file in study.folder.glob(pattern) if file.is_file() and file.name != ".lock")
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}


@pytest.mark.parametrize("change", [relabel, edit_profile, edit_library])
def test_after_a_change_no_old_score_is_shown_and_none_is_lost(lab, tmp_path, monkeypatch, change):
    study, _ = lab("03")
    study.workspace.folder.write_text("report.html", "A wins")
    facts = files_of(study, "scores/*/*")
    change(tmp_path, monkeypatch)
    study, _ = lab("00")
    assert set(shown(study)["notebook"]) == set(shown(study, "tables/scorecard.csv")["notebook"]) == {"00"}
    assert not [
        *study.folder.glob("tables/03*"),
        *study.folder.glob("person_ap/03*"),
        *study.folder.glob("report*"),
    ]
    assert facts.items() < files_of(study, "scores/*/*").items()


def test_running_a_notebook_again_changes_no_file(lab):
    lab("02")
    before = files_of(lab("03")[0])
    study, _ = lab("02")
    assert files_of(study) == before


def test_claims_of_several_cells_stand_together_however_often_each_runs(lab):
    study, results = lab("03")
    first = Claim(id="03", claim="A wins", task="i2i", better="a", worse="b")
    study.judge(results, first.but(id="mine", claim="Badly put"))
    study.judge(results, first.but(id="mine"))
    before = files_of(study)
    study.judge(results, first)
    assert files_of(study) == before and study.verdict("mine").row["claim"] == "A wins"
    assert shown(study, "tables/scorecard.csv")["id"].tolist() == ["03", "mine"]


def test_an_arm_that_is_edited_by_hand_leaves_no_view_of_its_old_scores(lab, open_study):
    study, _ = lab("03")
    for name in ("03_mine.ipynb", "report.html"):
        study.workspace.folder.write_text(name, "A wins")
    study = open_study("03", profile=study.parameters.profile)
    before = files_of(study)
    study.plan({"a": study.stage1(captioned=(), epochs=1, watches=0), "new": study.stage1()})
    assert files_of(study) == before
    study.plan({"a": study.stage1(captioned=(), epochs=2, watches=0)})
    left = {file.relative_to(study.folder).parts[0] for file in files_of(study)}
    assert left - {"cache"} == {"data", "runs", "scores", "results.json", ".written.json"}


def test_a_caution_does_not_outlast_its_data(lab, tmp_path):
    lab("00")[0].caution("These labels are poor.")
    relabel(tmp_path)
    lab("00")
    assert "poor" not in (tmp_path / "mine/questions/00.json").read_text()


def test_results_that_a_spreadsheet_saved_are_kept_and_never_read(lab, tmp_path):
    study, _ = lab("03")
    file = study.folder / "results.csv"
    pd.read_csv(file).assign(value=99).to_csv(file, index=False)  # That turns 03 into 3.
    saved = file.read_bytes()
    relabel(tmp_path)
    with pytest.warns(match="results.csv would have been lost"):
        study, results = lab("03")
    assert shown(study)["value"].tolist() == pytest.approx(results.scores["value"].tolist())
    assert [each.read_bytes() for each in study.folder.glob("kept/*/results.csv")] == [saved]


def test_scores_and_the_last_copy_of_a_model_outlive_the_runs(lab):
    study, first = lab("00")
    model = load(study.export(study.train(study.stage1(captioned=(), epochs=1, watches=0))))
    shutil.rmtree(study.folder / "runs")
    lab("00", overrides={"data.own.shop.test": 0.3})
    study, both = lab("00", seeds=1)
    assert both.seeds == [0, 1] and both.scores.query("seed == 0").equals(first.scores)
    with pytest.warns(match="weights.safetensors"):
        study.export(study.train(study.stage1(captioned=(), epochs=1, watches=0)))
    (kept,) = study.folder.glob("kept/*/model")
    assert same_weights(load(kept), model) and not same_weights(load(study.folder / "model"), model)


def test_a_damaged_score_is_computed_again(lab):
    study, before = lab("00")
    next(study.folder.glob("scores/*/*")).write_text("")
    assert lab("00")[1].scores.equals(before.scores)


def test_an_edited_loss_pools_with_no_earlier_seed(lab, monkeypatch):
    lab("00")
    monkeypatch.setitem(globals(), "SCALE", 90)
    study, results = lab("00", seeds=1)
    assert results.seeds == shown(study)["seed"].unique().tolist() == [1]


def test_a_composed_arm_means_the_same_for_every_seed(open_study):
    for seed, pair in enumerate([("a", "b"), ("b", "a")]):
        study = open_study(seeds=[seed])
        arms = {"a": study.stage1(epochs=1), "b": study.stage1(epochs=1, steps=1)}
        results = study.run(arms, composed={"both": pair, "own": ({seed: "a"}, "a")})
    assert results.seeds == [1]  # Nothing says what `own` is for seed 0.
    photos = (
        study.run(arms, composed={"both": pair}).map.query("task == 'i2i'").groupby("arm")["value"].agg(list)
    )
    assert photos["both"] == photos["b"] != photos["a"] and len(photos["both"]) == 2


def test_other_settings_and_a_moved_data_set_withdraw_nothing(lab, tmp_path):
    lab("03")
    moved = (tmp_path / "shop").rename(tmp_path / "moved")
    profile_for(tmp_path / "mine.yaml", {"shop": str(moved / "crops/labels.csv")})
    study, _ = lab("00", overrides={"stage1.steps": 1})
    assert set(shown(study)["notebook"]) == {"00", "03"} and (study.folder / "tables/03_scores.csv").exists()


def test_a_sweeps_table_does_not_outlast_its_labels(lab, tmp_path):
    options = ["--profile", str(tmp_path / "mine.yaml"), "--out", str(tmp_path)]
    assert main(["sweep", *options, "--set", "stage1.epochs=1", "stage2.epochs=1,2"]) == 0
    assert len(list(tmp_path.glob("mine/*/sweep_*"))) == 4
    relabel(tmp_path)
    lab("00")
    assert not list(tmp_path.glob("mine/*/sweep_*"))
