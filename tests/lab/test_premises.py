import numpy as np
import pandas as pd
import pytest
import torch

from unireid.lab.premises import look_alike_share, times_chance, visibility
from unireid.lab.probes import look_alike_accuracy
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.study import scorecard
from unireid.study.profiles import load_profile

DEMO = load_profile("demo")
PERSON, DESCRIPTION = pd.Series(list("aabbccdd")), np.array([0, 0, 0, 0, 1, 1, 2, 2])


@pytest.fixture
def street(open_study):
    """The data of a study with enough people to measure on."""
    target = {"people": {"plaza": 400}, "captions": 1, "val": 100}
    return open_study(overrides={"world.sets.sim_witness": target}).data


def test_look_alikes_are_counted_by_person_and_told_apart_among_themselves():
    assert look_alike_share(PERSON, DESCRIPTION) == 50
    assert look_alike_accuracy(np.eye(4).repeat(2, axis=0), PERSON, DESCRIPTION) == 100
    assert look_alike_accuracy(np.eye(3)[DESCRIPTION], PERSON, DESCRIPTION) == 0  # It knows only the words.


@pytest.mark.slow
def test_the_shipped_start_is_aligned_and_can_learn_to_see_what_comes_and_goes(street):
    spec, captions = (
        ModelSpec(image=DEMO.image, text=DEMO.stage2.text, heads=HeadSpec(token_dim=0)),
        street.benchmarks["val"][-1],
    )
    torch.manual_seed(0)
    untrained = ReidModel(spec.but(text={"pretrained": False}))
    assert times_chance(ReidModel(spec), captions) > 5 > 2 > times_chance(untrained, captions)
    assert (visibility(DEMO.image, street, captions) > 75).tolist() == [True] * 3


def test_a_failed_or_unmeasured_premise_is_said_beside_the_verdicts(tmp_path):
    card = pd.DataFrame([dict.fromkeys(scorecard.COLUMNS, "") | {"source": "mine, simulated data"}])
    assert "have not been measured" in scorecard.caveats(card, tmp_path)
    (tmp_path / "tables").mkdir()
    for holds, source, words in (
        (True, "mine, simulated data", "All of them hold"),
        (False, "mine, simulated data", "FAIL here: Enough look-alikes."),
        (True, "other settings", "have not been measured"),
    ):
        rows = pd.DataFrame({"premise": ["Enough look-alikes"], "holds": holds, "source": source})
        rows.to_csv(tmp_path / "tables/00_premises.csv")
        assert words in scorecard.caveats(card, tmp_path)
