"""What the repository shows follows from the scores that it holds."""

import runpy

import pandas as pd
import pytest

from tests.helpers import ROOT, STUDIES
from unireid.study.results import KEY
from unireid.utils.files import write_csv

findings = runpy.run_path(ROOT / "scripts/findings.py")


@pytest.mark.parametrize("page", findings["PAGES"], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_pages_tables_are_those_of_the_published_results(page):
    assert "<!-- table" in (text := page.read_text(encoding="utf-8"))
    assert findings["rewritten"](page) == text, "Run scripts/findings.py."


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_each_map_is_the_mean_over_its_people(study):
    record = findings["record"](study.name)
    assert list(record.results) == [file.stem for file in sorted(study.glob("questions/*"))]
    for results in record.results.values():
        people = results.people.eval("total = ap * queries").groupby(KEY)[["total", "queries"]].sum()
        gaps = results.map.set_index(KEY)["value"] - people["total"] / people["queries"]
        assert (gaps.abs() < 1e-3).all()


@pytest.mark.parametrize("study", STUDIES, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_the_published_tables_are_those_of_the_published_scores(study, tmp_path):
    for name, table in findings["views"](study.name).items():
        write_csv(table, tmp_path / "now.csv")
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "now.csv"), pd.read_csv(study / name))


def test_the_demo_is_a_sound_instrument():
    scores = pd.read_csv(STUDIES[0] / "results.csv", dtype={"notebook": str}).query("metric == 'map'")
    assert set(scores.groupby(["notebook", "arm"])["seed"].agg(frozenset)) == {frozenset(range(5))}
    by_seed = scores.query("notebook == '00'").pivot_table("value", "seed", "task")
    assert (by_seed.std() <= 1.5).tolist() == [True, True]
    assert pd.read_csv(STUDIES[0] / "tables/00_premises.csv")["holds"].tolist() == [True] * 8


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_holds_small_outputs_of_simulated_people(file):
    text = file.read_text(encoding="utf-8")
    assert len(text) < 1.5e6 and "demo profile, simulated data" in text and "profile, real" not in text
