import pytest
import torch

from tests.helpers import arm_of
from unireid.training.loop import train
from unireid.training.recipes import Weights
from unireid.utils.errors import DivergedError


def test_smoke_logs_every_term_apart(two_stage):
    assert list(two_stage.start.losses) == list(Weights.model_fields)
    assert list(two_stage.losses) == ["global", "tokens"]


@pytest.mark.parametrize("kind", ["retext", "frozen", "joint"])
@pytest.mark.slow
def test_a_feature_that_all_captions_share_is_not_blown_up_at_test_time(open_study, build, tmp_path, kind):
    study = open_study(overrides={"stage1.text.neck": True, "stage2.text.neck": True})
    objective = build(arm_of(study, kind))
    neck = objective.model.text.neck
    neck.register_forward_pre_hook(lambda _, given: given[0].index_fill(1, torch.tensor(0), 1.0))
    neck.running_mean[0], neck.running_var[0] = 1, 0  # as after many steps
    train(objective, tmp_path / "checkpoint")
    neck.running_mean[0] -= 0.1  # the lag
    assert neck.eval()(neck.running_mean[None])[0, 0].abs() < 3


@pytest.mark.slow
def test_a_nan_term_is_named_and_the_checkpoint_kept(shared_study, build, tmp_path):
    objective, calls = build(shared_study.stage1(steps=2)), []

    def spoil(_, __, terms):
        calls.append(1)
        return terms | {"camera": terms["camera"] * (torch.nan if len(calls) == 3 else 1)}

    objective.register_forward_hook(spoil)
    with pytest.raises(DivergedError, match=r"step 3: camera\. The last good checkpoint"):
        train(objective, tmp_path / "checkpoint")
    saved = torch.load(tmp_path / "checkpoint", weights_only=True)
    assert len(saved["history"]) == 2 and all(
        weight.isfinite().all() for weight in saved["objective"].values()
    )


@pytest.mark.slow
def test_joint_training_has_the_batches_of_both_stages(shared_study):
    first = shared_study.stage1(steps=8)
    joint, apart = (
        shared_study.train(shared_study.joint(first)),
        shared_study.train(shared_study.stage2(first)),
    )
    assert (
        joint.losses.count().to_dict()
        == apart.start.losses.count().to_dict() | apart.losses.count().to_dict()
    )
