"""What the repository shows follows from the scores that it holds."""

import re
import runpy
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from unireid.errors import UserError

from unireid.study import scorecard
from unireid.study.results import KEY, PERSON_COLUMNS, read_rows
from unireid.study.verdicts import Difference, differences_of, paired_interval

ROOT = Path(__file__).parents[1]
STUDIES = [ROOT / "outputs/published" / name for name in ("demo", "laptop")]
JUDGED = [study for study in STUDIES if (study / "tables/scorecard.csv").exists()]
publishing, findings = (runpy.run_path(ROOT / f"scripts/{name}.py") for name in ("publish", "findings"))


def people_of(study):
    return pd.concat(read_rows(file, PERSON_COLUMNS) for file in study.glob("person_ap/*.csv"))


@pytest.mark.parametrize("page", findings["PAGES"], ids=lambda page: page.name)
def test_the_pages_tables_are_those_of_the_published_results(page):
    assert "<!-- table" in (text := page.read_text(encoding="utf-8"))
    assert findings["rewritten"](page) == text, "Run scripts/findings.py."


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
def test_each_map_is_the_mean_over_its_people(study):
    people = people_of(study).eval("total = ap * queries").groupby(KEY)[["total", "queries"]].sum()
    scores = read_rows(study / "results.csv", [*KEY, "metric", "value"]).query("metric == 'map'")
    gaps = scores.set_index(KEY)["value"] - people["total"] / people["queries"]
    assert (gaps.abs() < 1e-3).all()


@pytest.mark.parametrize("study", JUDGED, ids=lambda folder: folder.name)
def test_each_verdict_takes_in_every_published_seed(study):
    people = dict(iter(people_of(study).groupby("notebook")))
    card = pd.read_csv(study / "tables/scorecard.csv", dtype={"notebook": str}).dropna(subset="ours")
    assert len(card)
    for row in card.itertuples():
        better, worse = (re.findall(r"\w+\b(?!\()", side) for side in row.arms.split(" - "))
        own = people[row.notebook]
        own = own if row.task == "both" else own[own["task"] == row.task]
        interval = paired_interval(differences_of(own, Difference(better=better, worse=worse).weights))
        found = interval.estimate, interval.low, interval.high
        assert found == pytest.approx((row.ours, row.low, row.high), abs=0.01), row.id


@pytest.mark.parametrize("study", JUDGED, ids=lambda folder: folder.name)
def test_each_verdict_is_corrected_for_all_of_its_family(study):
    card = scorecard.read(study)
    assert card.equals(scorecard.corrected(card))
    assert (card.query("ours != ''")["holm p"] != "").all()


def test_the_demo_is_a_sound_instrument():
    scores = read_rows(STUDIES[0] / "results.csv", [*KEY, "metric", "value"]).query("metric == 'map'")
    assert set(scores.groupby(["notebook", "arm"])["seed"].agg(frozenset)) == {frozenset(range(5))}
    by_seed = scores.query("notebook == '00'").pivot_table("value", "seed", "task")
    assert (by_seed.std() <= 1.5).tolist() == [True, True]
    assert pd.read_csv(STUDIES[0] / "tables/00_premises.csv")["holds"].tolist() == [True] * 8


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_holds_small_outputs_of_simulated_people(file):
    text = file.read_text(encoding="utf-8")
    assert len(text) < 1.5e6 and "demo profile, simulated data" in text and "profile, real" not in text


def test_no_picture_or_caption_is_published(tmp_path):
    study = shutil.copytree(STUDIES[1], tmp_path / "laptop")
    private = ["figures/00_people.png", "figures/00_text_queries.png", "report.html", "00_pipeline.ipynb"]
    (study / "figures").mkdir(exist_ok=True)
    for name in private:
        (study / name).write_text("someone")
    publishing["publish"](study, tmp_path)
    copied = [file for file in (tmp_path / "outputs").rglob("*") if file.is_file()]
    assert len(copied) == len(list(STUDIES[1].rglob("*.*")))
    assert not any(file.read_bytes() == b"someone" for file in copied)


def test_a_study_that_lacks_a_published_seed_replaces_nothing(tmp_path):
    study = shutil.copytree(STUDIES[1], tmp_path / "laptop")
    publishing["publish"](study, tmp_path)
    rows = pd.read_csv(study / "results.csv", dtype=str)
    rows.query("seed == '0'").assign(seed=9).to_csv(study / "results.csv", index=False)
    with pytest.raises(UserError, match="lacks seed 0 of notebook 00"):
        publishing["publish"](study, tmp_path)
    assert pd.read_csv(tmp_path / "outputs/published/laptop/results.csv", dtype=str).equals(rows)


@pytest.mark.parametrize(("seeds", "shown"), [([3], "published"), ("3,0", "published"), ([0, 3], "new")])
def test_a_later_seed_leaves_what_shows_seed_0_alone(tmp_path, seeds, shown):
    study = shutil.copytree(STUDIES[1], tmp_path / "laptop")
    names = ["tables/02_cosines.csv", "figures/02_conflict.png", "tables/02_scores.csv"]
    for text in ("published", "new"):
        for name in names:
            (study / name).write_text(text)
        publishing["publish"](study, tmp_path)
        ran = nbformat.v4.new_notebook(metadata={"papermill": {"parameters": {"seeds": seeds}}})
        nbformat.write(ran, study / "02_losses.ipynb")
    target = tmp_path / "outputs/published/laptop"
    assert [(target / name).read_text() for name in names] == [shown, shown, "new"]


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
def test_a_run_scores_alike_in_every_notebook(study):
    assert publishing["mixed_seeds"](study) == []


def test_a_seed_that_mixes_two_trainings_is_not_published(tmp_path):
    study = shutil.copytree(STUDIES[1], tmp_path / "laptop")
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
