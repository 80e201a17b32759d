import pytest
import torch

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
