import math

import pytest
import torch

from tests.helpers import VIT
from unireid import UserError
from unireid.study.profiles import load_profile
from unireid.training.loop import train
from unireid.training.recipes import Weights


@pytest.mark.parametrize("term", Weights.model_fields)
def test_each_term_alone_trains_the_encoder(shared_study, build, term):
    objective = build(shared_study.stage1(weights=dict.fromkeys(Weights.model_fields, 0) | {term: 1}))
    objective.start_epoch(0)
    terms = objective(objective.batches[0, 0])
    objective.backward(terms)
    assert list(terms) == [term]
    assert objective.online.trunk.stem[1].weight.grad.any()
    assert all(parameter.grad is None for parameter in objective.model.image.parameters())


def test_the_kept_encoder_is_the_moving_average(shared_study, build, tmp_path):
    objective = build(shared_study.stage1(epochs=1, steps=1, momentum=0.75))
    before = objective.online.trunk.top.maps.detach().clone()
    train(objective, tmp_path / "checkpoint")
    after = objective.online.trunk.top.maps
    assert not torch.equal(before, after)
    torch.testing.assert_close(
        objective.model.image.trunk.top.maps, 0.75 * before + 0.25 * after, atol=1e-7, rtol=0
    )


@pytest.mark.parametrize("name", ["smoke", "demo", "laptop", "laptop_clip", "paper"])
def test_every_profile_gives_rivals_equal_steps_and_equal_loss_sizes(shared_study, build, name):
    profile = load_profile(name)
    assert profile.unstarted_factor == 1
    balance = {"triplet_factor": profile.stage1.triplet_factor, "loss": profile.stage1.loss}
    iam, tal = (build(shared_study.stage1(**balance).but(loss={"name": loss})) for loss in ("iam", "tal"))
    assert tal.weight("matching") == pytest.approx(profile.stage1.loss.scale * iam.weight("matching"))


def test_reconstruction_can_skip_steps(shared_study):
    losses = shared_study.train(shared_study.stage1(reconstruction={"every": 2})).losses
    assert losses["reconstruction"].notna().tolist() == [True, False, True] * 2
    assert losses["matching"].notna().all()


def test_without_momentum_one_encoder_is_trained_on_some_patches_and_scored_on_all(shared_study, build):
    arm = shared_study.stage1(image=VIT, patch_dropout=0.5)
    with pytest.raises(UserError, match="judged by the momentum encoder"):
        arm.but(momentum=None)
    objective = build(arm.but(momentum=None, captioned=()))
    tower, [batch] = objective.model.image, objective.load([(0, 0)])
    assert tower is objective.online and all(weight.requires_grad for weight in tower.trunk.parameters())
    trained, scored = (tower.train(mode)(batch["pixels"]).tokens.shape[1] for mode in (True, False))
    assert scored == math.prod(arm.image.grid) == 2 * trained
    assert shared_study.joint(arm).second.patch_dropout == 0.5


def test_patches_are_dropped_though_batch_norm_is_fixed(shared_study, build):
    objective = build(shared_study.stage2(shared_study.stage1(image=VIT), frozen=False, patch_dropout=0.5))
    tower, [batch] = objective.train().model.image, objective.load([(0, 0)])
    assert not tower.neck.training and 2 * tower(batch["pixels"]).tokens.shape[1] == math.prod(
        tower.spec.grid
    )
