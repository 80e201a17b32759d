import pytest

from tests.helpers import same_weights
from tests.notebooks.cells import run_cells


@pytest.mark.slow
def test_a_cold_text_encoder_gets_the_warm_ones_steps_and_goes_on(shared_study, build):
    first = shared_study.stage1(shared_dim=None, steps=9)
    given = {"study": shared_study, "encoder": first, "roles": shared_study.profile.data}
    cold = run_cells("08", "def caught_up", **given)["starts"]["cold"]
    caught_up = shared_study.train(cold.start)
    assert len(caught_up.history) == len(caught_up.start.history)
    branched = build(cold.but(heads={"branch": 1})).model
    assert same_weights(branched.text, caught_up.model.text) and branched.branch
