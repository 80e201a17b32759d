import numpy as np
import pandas as pd
import pytest

from tests.helpers import same_weights
from unireid import load, views
from unireid.study import conflict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def watched(shared_study):
    frozen = shared_study.stage2(shared_study.stage1(), watches=4)
    return shared_study.trained({"frozen": frozen, "unfrozen": frozen.but(frozen=False, snapshots=4)})


def test_watching_within_an_epoch_changes_nothing(shared_study, watched):
    run = watched["unfrozen"]
    assert same_weights(run.model, shared_study.train(run.arm.but(watches=0, snapshots=0)).model)
    assert list(run.snapshots) == [0, 0.5, 1, 1.5] and run.validation.index.tolist() == [0, 0.5, 1, 1.5, 2]
    assert same_weights(load(run.snapshots[0]).image, run.start.model.image)


def test_the_curves_start_together_and_end_at_the_validation_scores(shared_study, watched):
    curves = conflict.forgetting(watched).set_index(["arm", "step"])
    assert (
        curves.loc["frozen"].index.tolist() == [0, 2, 4, 6, 8] and curves.loc["frozen", "i2i"].nunique() == 1
    )
    assert curves.loc["frozen", 0].equals(curves.loc["unfrozen", 0].rename(("frozen", 0)))
    final = shared_study.validated({"unfrozen": watched["unfrozen"].arm})
    assert np.allclose(curves.loc["unfrozen", 8], final[["i2i", "t2i"]].iloc[0])


@pytest.mark.parametrize(
    ("lost", "control", "words"),
    [
        (9, 0, "captions make"),
        (9, 10, "nothing here shows that captions"),
        (0, 0, "no clear harm"),
        (-9, 0, "helps photo"),
    ],
)
def test_the_words_follow_the_curves(lost, control, words):
    arms, ends = ["frozen", "unfrozen", "identity_loss"], [50, 50 - lost, 50 - control]
    curves = pd.DataFrame({"arm": arms, "step": 8, "i2i": ends, "t2i": np.nan})
    said, title = conflict.in_words(curves), views.forgetting(curves).get_suptitle()
    assert words in said and f"{abs(lost)}.0 mAP" in title and "nan" not in said + title


def test_the_slider_shows_each_snapshot(shared_study, watched):
    slider, picture = views.drift_slider(
        *conflict.trajectories(watched["unfrozen"], shared_study.data)
    ).children
    start, slider.value = picture.value, 8
    assert slider.options == (0, 2, 4, 6, 8) and picture.value != start


def test_a_cold_text_tower_gets_the_warm_ones_steps_and_goes_on(shared_study, build):
    first = shared_study.stage1(shared_dim=None, steps=9)
    caught_up = shared_study.train(
        shared_study.stage2(first).but(**conflict.same_steps(first, shared_study.data))
    )
    assert len(caught_up.history) == len(caught_up.start.history)
    cold = build(shared_study.stage2(first, heads={"branch": 1}).but(start=caught_up.arm, keep_text=True))
    assert same_weights(cold.model.text, caught_up.model.text) and cold.model.branch
