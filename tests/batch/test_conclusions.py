"""The notebooks show simulated outputs. Their conclusions must also be true of the real verdicts."""

from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from unireid.batch.notebooks import chosen_notebooks
from unireid.study import scorecard

REAL = Path(__file__).parents[2] / "outputs/published/laptop_clip"


@pytest.mark.parametrize(
    ("notebook", "sentence"),
    [
        ("01", "It does rule out a gap of the paper's size."),
        ("03", "that for RDE's own encoder is the further from 0."),
        ("08", "Shown to harm them: more steps."),
    ],
)
def test_a_conclusion_tells_a_real_result_that_goes_against_the_paper(notebook, sentence):
    said = []
    study = SimpleNamespace(
        verdict=lambda id, task="", about="": scorecard.verdict(REAL, notebook, id, task, about),
        conclude=lambda *findings, limit: said.extend(map(str, findings)),
    )
    claims = scorecard.read(REAL).query("notebook == @notebook").itertuples()
    names = {"study": study, "claims": claims, "has_both_pairs": True, "best": "", "remedies": []}
    cells = nbformat.read(chosen_notebooks([notebook])[0], 4).cells
    exec([cell.source for cell in cells if "study.verdict(" in cell.source][-1], names)
    assert sentence in " ".join([*said, *names["remedies"]])
