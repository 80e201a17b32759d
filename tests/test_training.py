import copy

import numpy as np
import pytest
import torch
from unireid.data.pictures import read_pictures
from unireid.errors import DivergedError
from unireid.study.scoring import score
from unireid.training.division import clean_pairs

from conftest import CNN, arm_of, golden, same_weights
from unireid.study.profiles import load_profile
from unireid.training.arms import Stage2Recipe, Weights
from unireid.training.loop import train


def test_schedule_and_rates_are_rdes(shared_study, build):
    optimiser = Stage2Recipe.model_fields["optimiser"].default
    factors = [optimiser.rate_factor(epoch + 0.5, 60) for epoch in range(60)]
    assert factors == pytest.approx(golden("rde_misc")["lr_factor_for_epochs_1_to_60"])
    objective = build(shared_study.stage2(frozen=False, optimiser=optimiser))
    groups = objective.parameter_groups()
    assert {(group["lr"], group["weight_decay"]) for group in groups} == {
        (1e-5, 4e-5),
        (2e-5, 0),
        (1e-3, 4e-5),
        (1e-3, 0),
    }
    assert sum(len(group["params"]) for group in groups) == sum(
        each.requires_grad for each in objective.parameters()
    )


def test_smoke_logs_every_term_apart(two_stage):
    assert list(two_stage.start.losses) == list(Weights.model_fields)
    assert list(two_stage.losses) == ["global", "tokens"]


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


@pytest.mark.parametrize("store_gib", [1, 0])
def test_frozen_photo_embeddings_stay_bit_for_bit(open_study, store_gib):
    cnn = {"library": "timm", "name": "resnet18", "width": None, "layers": 1}
    study = open_study(overrides={"image": cnn})
    frozen = study.train(study.stage2(study.stage1(), store_gib=store_gib, heads={"shared_dim": 8}))
    trained = study.train(study.stage2(study.stage1(), frozen=False))
    paths = study.data.benchmark("i2i").gallery["path"]
    assert any("running_mean" in name for name in frozen.model.image.trunk.state_dict())
    assert same_weights(frozen.model.image, frozen.start.model.image)
    np.testing.assert_array_equal(frozen.model.embed_images(paths), frozen.start.model.embed_images(paths))
    assert not frozen.validation["drift"].any() and trained.validation["drift"].iloc[-1] > 0


def test_unfreezing_changes_gradients_only(shared_study):
    first, paths = shared_study.stage1(image=CNN), shared_study.data.benchmark("i2i").gallery["path"]
    before = shared_study.train(first).model.embed_images(paths)
    still = {"image_rate": 1e-12}
    unfrozen = shared_study.train(shared_study.stage2(first, frozen=False, optimiser=still)).model
    assert unfrozen.spec.image.neck
    np.testing.assert_allclose(unfrozen.embed_images(paths), before, atol=1e-5)

    branched = shared_study.train(shared_study.stage2(first, heads={"branch": 2}, optimiser=still)).model
    for_text, for_photos = branched.look(read_pictures(paths, first.image.size), True)
    torch.testing.assert_close(for_text.pooled, for_photos.pooled, atol=1e-4, rtol=1e-4)


def test_the_statistics_only_control_moves_no_weight_and_is_scored_itself(shared_study):
    run = shared_study.train(shared_study.stage2(shared_study.stage1(image=CNN), adapt_statistics=True))
    after, before = run.model.image, run.start.model.image
    assert all(map(torch.equal, after.parameters(), before.parameters()))
    assert not torch.equal(after.neck.running_mean, before.neck.running_mean)
    assert run.encoder is run and run.validation["drift"].iloc[-1] > 1e-3


def test_rde_with_no_start_learns_its_statistics(shared_study):
    assert shared_study.train(shared_study.stage2(frozen=False)).model.image.neck.running_mean.any()


@pytest.mark.parametrize("views", [2, None])
def test_frozen_and_trained_encoders_see_the_same_pictures(shared_study, build, views):
    arm = shared_study.stage2(shared_study.stage1(), views=views)
    frozen, trained = (build(arm.but(frozen=each)).batches for each in (True, False))
    versions = set()
    for key in ((epoch, step) for epoch in range(8) for step in range(len(frozen))):
        batch = trained[key]
        assert torch.equal(batch["pixels"], frozen[key]["pixels"])
        versions |= {each.numpy().tobytes() for each in batch["pixels"][trained.picture[batch["pairs"]] == 0]}
    assert len(versions) == 2 if views else len(versions) > 2


@pytest.mark.parametrize("name", ["smoke", "demo", "laptop", "paper"])
def test_every_profile_gives_rivals_equal_steps_and_equal_loss_sizes(shared_study, build, name):
    profile = load_profile(name)
    assert profile.unstarted_factor == 1
    balance = {"triplet_factor": profile.stage1.triplet_factor, "loss": profile.stage1.loss}
    iam, tal = (build(shared_study.stage1(**balance).but(loss={"name": loss})) for loss in ("iam", "tal"))
    assert tal.weight("matching") == pytest.approx(profile.stage1.loss.scale * iam.weight("matching"))


def test_stage_2_learns_text_retrieval_well_above_chance(open_study):
    target = {"people": {"plaza": 260}, "val": 60, "detail": 0.9}
    study = open_study(overrides={"world.sets.sim_witness": target})
    demo = load_profile("demo")
    recipe = demo.stage2.but(text={"pretrained": False}, epochs=8, watches=1)
    arm = study.stage2(image=demo.image.model_dump(), **recipe.model_dump())
    untrained, trained = study.train(arm).validation["val_t2i"]
    assert untrained < 10 and trained > 25  # A random ranking of 60 people scores about 5.


def test_reconstruction_can_skip_steps(shared_study):
    losses = shared_study.train(shared_study.stage1(reconstruction={"every": 2})).losses
    assert losses["reconstruction"].notna().tolist() == [True, False, True] * 2
    assert losses["matching"].notna().all()


def test_scoring_and_the_noise_pass_leave_modes_and_buffers_alone(shared_study, build):
    objective = build(shared_study.stage2(shared_study.stage1())).train()
    before = copy.deepcopy(objective.model)
    objective.start_epoch(0)
    score(objective.model, shared_study.data.benchmark("t2i"))
    assert objective.model.text_head.training and not objective.model.image.training
    assert [part.training for part in objective.model.modules()] == [
        part.training for part in before.modules()
    ]
    assert same_weights(objective.model, before)


@pytest.mark.parametrize("kind", ["retext", "frozen", "joint"])
def test_a_feature_that_all_captions_share_is_not_blown_up_at_test_time(open_study, build, tmp_path, kind):
    study = open_study(overrides={"stage1.text.neck": True, "stage2.text.neck": True})
    objective = build(arm_of(study, kind))
    neck = objective.model.text.neck
    neck.register_forward_pre_hook(lambda _, given: given[0].index_fill(1, torch.tensor(0), 1.0))
    neck.running_mean[0], neck.running_var[0] = 1, 0  # as after many steps
    train(objective, tmp_path / "checkpoint")
    neck.running_mean[0] -= 0.1  # the lag
    assert neck.eval()(neck.running_mean[None])[0, 0].abs() < 3


def test_the_store_gives_the_live_encoders_losses(shared_study, build, tmp_path):
    arm = shared_study.stage2(shared_study.stage1(), precision="fp32")
    stored, live = build(arm), build(arm.but(store_gib=0))
    for objective in (stored, live):
        objective.prepare(tmp_path)
    assert "pixels" not in stored.batches[0, 0] and "pixels" in live.batches[0, 0]
    torch.testing.assert_close(stored(stored.batches[0, 0]), live(live.batches[0, 0]), rtol=1e-2, atol=1e-3)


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


def test_the_division_trusts_low_losses_and_tosses_a_coin_where_heads_differ():
    rng = np.random.default_rng(0)
    first, second = (np.repeat(means, 200) + rng.normal(0, 0.02, 600) for means in ([0, 1, 1], [0, 0, 1]))
    assert clean_pairs([first, second], rng).reshape(3, 200).mean(axis=1) == pytest.approx(
        [1, 0.5, 0], abs=0.1
    )
    assert clean_pairs([np.zeros(9), np.full(9, 0.3)], rng).all()


def test_second_positives_are_counted(shared_study, build):
    batches = build(shared_study.stage2(frozen=False, batch=4)).batches
    people = [batches[0, step]["person"].tolist() for step in range(len(batches))]
    expected = np.mean([len(set(batch)) < len(batch) for batch in people])
    assert 0 < batches.second_positives(0)["batches_with_second_positive"] == expected
