import re

import pandas as pd
import pytest

from unireid import UserError
from unireid.views.display import as_html, as_latex


def test_names_stay_text_in_every_kind_of_table(open_study, capsys):
    study = open_study()
    study.show(pd.DataFrame({"=2+2": ["=1+1", "a_b 5%"]}, index=["@me", "<b>"]), "names", "50% of a_b")
    assert (study.folder / "tables/test_names.csv").read_text().startswith("index,'=2+2,source\n'@me,'=1+1,")
    latex = (study.folder / "tables/test_names.tex").read_text()
    assert r"a\_b 5\%" in latex and r"50\% of a\_b" in latex


def test_users_text_stays_text_in_tables(open_study):
    study = open_study()
    study.show(pd.DataFrame({"a_b": ["<b>50%</b>"]}), "odd", "100% & more")
    latex = (study.folder / "tables/test_odd.tex").read_text()
    assert r"a\_b" in latex and r"50\%" in latex and r"100\% \& more (smoke profile, simulated data)" in latex
    with pytest.raises(UserError, match="must start with a letter"):
        study.run({"=1+1": study.stage1()})


def test_latex_scores_have_their_spread_and_the_best_in_bold():
    scores = pd.DataFrame({"mAP": [10.0, 30.0, None], "marks": ["a_b", "", ""]}, ["x", "y", "z"])
    latex = as_latex(scores, "Scores.", "here", pd.DataFrame({"mAP": [1.0, 2.0]}, ["x", "y"]))
    assert (
        r"x & 10.0 $\pm$ 1.0 & a\_b" in latex
        and r"y & \textbf{30.0} $\pm$ 2.0" in latex
        and "z & -- &" in latex
    )
    assert "textbf" not in as_latex(scores, "Counts.", "here")


def test_a_column_of_small_numbers_is_not_rounded_away():
    html = as_html(pd.DataFrame({"millions": [0.04, None], "mAP": [0.04, 50.26]}), "Sizes.", "here")
    assert re.findall("<td>(.*)</td>", html) == ["0.04", "0.0", "", "50.3"]
