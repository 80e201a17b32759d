"""What the repository shows follows from the scores that it holds."""

import re
import runpy

import pandas as pd
import pytest

from tests.helpers import ROOT, STUDIES
from unireid.study import scorecard
from unireid.study.results import KEY, PERSON_COLUMNS, read_rows
from unireid.study.verdicts import Difference, differences_of, paired_interval

JUDGED = [study for study in STUDIES if (study / "tables/scorecard.csv").exists()]
findings = runpy.run_path(ROOT / "scripts/findings.py")


def people_of(study):
    return pd.concat(read_rows(file, PERSON_COLUMNS) for file in study.glob("person_ap/*.csv"))


@pytest.mark.parametrize("page", findings["PAGES"], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_pages_tables_are_those_of_the_published_results(page):
    assert "<!-- table" in (text := page.read_text(encoding="utf-8"))
    assert findings["rewritten"](page) == text, "Run scripts/findings.py."


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_each_map_is_the_mean_over_its_people(study):
    people = people_of(study).eval("total = ap * queries").groupby(KEY)[["total", "queries"]].sum()
    scores = read_rows(study / "results.csv", [*KEY, "metric", "value"]).query("metric == 'map'")
    gaps = scores.set_index(KEY)["value"] - people["total"] / people["queries"]
    assert (gaps.abs() < 1e-3).all()


@pytest.mark.parametrize("study", JUDGED, ids=lambda folder: folder.name)
@pytest.mark.slow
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
