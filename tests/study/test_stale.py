"""A stored score stands only as long as all that made it."""

import json

import pandas as pd
import pytest

from tests.helpers import profile_for
from unireid.study import Claim, results, runs
from unireid.study.results import COLUMNS, is_stale, read_rows
from unireid.training import Stage1Objective, custom

pytestmark = pytest.mark.slow
SCALE = 1


class Mine(Stage1Objective):
    def weight(self, term):
        return SCALE


@pytest.fixture
def lab(open_study, shop, tmp_path):
    """Runs a notebook that compares two arms on the shop, and gives its study."""
    profile = profile_for(tmp_path / "mine.yaml", {"shop": str(shop())})

    def run(notebook, **given):
        study = open_study(notebook, profile=profile, **given)
        short = study.stage1(captioned=(), epochs=1)
        found = study.run({"a": short, "b": short.but(objective=custom(Mine))})
        study.compare(found)
        study.judge(found, Claim(id="x", claim="A wins", task="i2i", better="a", worse="b"))
        return study

    return run


def relabel(folder, monkeypatch):
    rows = pd.read_csv(file := folder / "shop/crops/labels.csv", dtype=str, keep_default_na=False)
    rows.assign(identity="new " + rows["identity"]).to_csv(file, index=False)


def edit_profile(folder, monkeypatch):
    file = folder / "mine.yaml"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stage1": {"steps": 1}}))


def edit_library(folder, monkeypatch):
    monkeypatch.setattr(runs, "TRAINING_CODE", "changed")
    monkeypatch.setattr(results, "CODE", "changed")


def stale_rows(study):
    rows = read_rows(study.folder / "results.csv", COLUMNS)
    return set(rows.loc[is_stale(rows), ["notebook", "arm", "seed"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("change", [relabel, edit_profile, edit_library])
def test_a_change_withdraws_the_notebooks_that_were_not_run_again(lab, tmp_path, monkeypatch, change):
    lab("03")
    before = read_rows(lab("00").folder / "results.csv", COLUMNS)
    lab("00").workspace.folder.write_text("report.html", "A wins")
    change(tmp_path, monkeypatch)
    folder = (study := lab("00")).folder
    assert not (folder / "report.html").exists()
    assert stale_rows(study) == {("03", "a", 0), ("03", "b", 0)}
    card = pd.read_csv(folder / "tables/scorecard.csv", dtype=str).set_index("notebook")
    assert card.loc["03", "verdict"] == "stale" != card.loc["00", "verdict"] and pd.isna(
        card.loc["03", "ours"]
    )
    assert not list(folder.glob("tables/03_*")) and (folder / "stale/tables/03_scores.csv").exists()
    assert len(list(folder.glob("runs/*/model"))) == 4

    assert not stale_rows(lab("03")) and (folder / "tables/03_scores.csv").exists()
    assert read_rows(folder / "stale/results.csv", COLUMNS)["value"].tolist() == before["value"].tolist()


def test_an_edited_loss_withdraws_its_other_seeds_and_no_other_arm(lab, monkeypatch):
    lab("00")
    monkeypatch.setitem(globals(), "SCALE", 90)
    study = lab("00", seeds=1)
    assert stale_rows(study) == {("00", "b", 0)} and study.runs.folder.exists()
    assert pd.read_csv(study.folder / "tables/scorecard.csv")["seeds"].tolist() == [1]


def test_other_settings_and_a_moved_data_set_withdraw_nothing(lab, tmp_path):
    lab("03")
    moved = (tmp_path / "shop").rename(tmp_path / "moved")
    profile_for(tmp_path / "mine.yaml", {"shop": str(moved / "crops/labels.csv")})
    assert not stale_rows(lab("00", overrides={"stage1.steps": 1}))
