import pandas as pd
import pytest

from tests.helpers import same_weights
from unireid.lab import gradients
from unireid.study import conflict


@pytest.mark.slow
def test_snapshots_change_nothing_and_start_at_the_first_encoder(shared_study):
    arm = shared_study.stage2(shared_study.stage1(), frozen=False)
    run = shared_study.train(arm.but(snapshots=2))
    angles, effects = conflict.through_training(run, shared_study.data)
    assert same_weights(run.model, shared_study.train(arm).model)
    assert same_weights(conflict.load(run.snapshots[0]).image, run.start.model.image)
    assert angles["model"].unique().tolist() == [0, 1, 2] and angles["cosine"].abs().max() <= 1
    assert angles["layer"].unique().tolist() == ["stem", "block 0", "block 1", "top", "all"]
    assert set(angles["comparison"]) == set(gradients.COMPARISONS) and effects["change"].notna().all()


@pytest.mark.slow
def test_only_the_shared_blocks_of_a_branched_model_are_measured(shared_study):
    run = shared_study.train(shared_study.stage2(shared_study.stage1(), heads={"branch": 1}))
    assert set(conflict.measure({"a": run}, shared_study.data).angles["layer"]) == {"stem", "block 0", "all"}


@pytest.mark.parametrize(("slope", "verdict"), [(-1, "grows"), (1, "shrinks"), (0.05, "no clear trend")])
def test_a_falling_cosine_is_a_growing_conflict(slope, verdict):
    noise = {0: 0.03, 0.3: -0.03, 0.7: -0.03, 1: 0.03}
    points = 50 * [(dial, slope * dial + noise[dial]) for dial in noise]
    angles = [(x, name, "all", y) for x, y in points for name in conflict.TASK_PAIRS]
    effects = [
        (x, *tasks, -y) for x, y in points for tasks in (("caption", "identity"), ("identity", "caption"))
    ]
    measured = conflict.Measured(
        pd.DataFrame(angles, columns=["model", "comparison", "layer", "cosine"]).assign(seed=0),
        pd.DataFrame(effects, columns=["model", "step on", "held-out loss", "change"]).assign(seed=0),
    )
    assert set(conflict.trend(measured)["the conflict"]) == {verdict}


def test_two_models_give_a_slope_and_no_interval():
    angles = [(x, name, "all", -x, 0) for x in (0, 1) for name in conflict.TASK_PAIRS]
    effects = [
        (x, *tasks, x, 0) for x in (0, 1) for tasks in (("caption", "identity"), ("identity", "caption"))
    ]
    measured = conflict.Measured(
        pd.DataFrame(angles, columns=["model", "comparison", "layer", "cosine", "seed"]),
        pd.DataFrame(effects, columns=["model", "step on", "held-out loss", "change", "seed"]),
    )
    assert conflict.trend(measured)["slope"].tolist() == ["-1.000", "-1.000", "+1.000", "+1.000"]
