"""The notebooks show simulated outputs. Their conclusions must also be true of the real verdicts."""

from functools import cache, partial
from types import SimpleNamespace

import pandas as pd
import pytest

from tests.helpers import ROOT
from tests.notebooks.cells import run_cells
from unireid.study import Record
from unireid.study.profiles import load_profile

WHOLE = "laptop_clip"
TWO_BLOCKS = "laptop_clip_2_blocks"
TERMS = ["instance", "centroid", "camera", "matching", "structure"]
# What the cells above a conclusion leave on laptop_clip.
GIVEN = {"has_both_pairs": True, "has_base": True, "has_control": False, "terms": TERMS, "watched": {}}
GIVEN["arms"] = {}
GIVEN |= dict.fromkeys(["best", "the_conflict", "the_map", "the_rule", "the_bias"], "")


@cache
def published(profile):
    return Record(ROOT / "outputs/published" / profile)


@pytest.mark.parametrize(
    ("profile", "notebook", "sentence"),
    [
        (TWO_BLOCKS, "01", "So this run cannot say whether RDE is any worse there."),
        (TWO_BLOCKS, "02", "So neither loss is shown to be the better there."),
        (TWO_BLOCKS, "03", "freezing it is worth -3.8 mAP (contradicted) to photo queries."),
        (TWO_BLOCKS, "04", 'TAL loss beats DynaMix" is inconclusive after the correction'),
        (TWO_BLOCKS, "05", "So this run cannot say whether it keeps up after tuning."),
        (TWO_BLOCKS, "06", '"Leaked test people raise photo scores" (I2I) is not tested here.'),
        (TWO_BLOCKS, "08", "Shown to harm them: more steps."),
        (WHOLE, "04", 'and the TAL loss beats DynaMix" is supported'),
        (WHOLE, "06", 'cameras helps photo queries" is contradicted'),
    ],
)
@pytest.mark.slow
@pytest.mark.xdist_group("conclusions")
def test_a_conclusion_tells_a_real_result_that_goes_against_the_paper(profile, notebook, sentence):
    said = []
    study = SimpleNamespace(
        verdict=partial(published(profile).verdict, notebook),
        conclude=lambda *findings, limit, headline="": said.extend(map(str, [headline, *findings])),
        profile=load_profile("demo"),
    )
    run_cells(notebook, "study.conclude(", study=study, **GIVEN)
    assert sentence in " ".join(said) and "clearly miss" not in " ".join(said)


@pytest.mark.parametrize(
    ("lost", "control", "in_02", "in_08"),
    [
        (9, 0, "captions make the encoder forget", "forgets identity"),
        (9, 10, "nothing here shows that captions", "forgets identity"),
        (0, 0, "no clear harm", "`identity_loss` +0.0. The"),
        (-9, 0, "helps photo", "helps photo"),
    ],
)
def test_the_words_follow_the_curves(lost, control, in_02, in_08):
    curves = pd.DataFrame(
        {"arm": ["frozen", "unfrozen", "identity_loss"], "step": 9, "i2i": [50, 50 - lost, 50 - control]}
    )
    assert in_02 in run_cells("02", "def reading_of")["reading_of"](curves, "i2i")
    kept = pd.DataFrame({"arm": "unfrozen", "unnamed": [90, 80], "passing": float("nan")})
    said = run_cells("08", "the_conflict =", curves=curves, kept=kept)["the_conflict"]
    assert in_08 in said and "from 90% to 80%" in said and "nan" not in said


def test_the_rule_names_the_level_above_which_freezing_never_hurt():
    cells = pd.DataFrame({"transfer": [0.5, 0.6, 0.8, 0.9, 1], "gain": [-9, -5, 4, -1, 8], "cosine": 0})
    said = run_cells("08", "the_rule =", cells=cells, checked=pd.DataFrame(), in_words=str, most_saved=4)
    assert "more than 90%" in said["the_rule"] and "3 of 4 cells" in said["the_rule"]
