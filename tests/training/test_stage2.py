import copy

import numpy as np
import pytest
import torch

import unireid
from tests.helpers import CNN, VIT, golden, same_weights
from unireid import UserError
from unireid.data.images import read_images
from unireid.evaluation import score, serving_costs
from unireid.search import build_index, open_index
from unireid.study.profiles import load_profile
from unireid.training.recipes import Stage2Recipe
from unireid.training.stage2 import clean_pairs

BOTH = ["t2i", "i2i"]


@pytest.mark.parametrize("image", [{}, VIT, CNN], ids=["small", "transformer", "cnn"])
@pytest.mark.slow
def test_a_branch_learns_for_text_and_leaves_photo_queries_bit_for_bit(shared_study, image, tmp_path):
    run = shared_study.train(shared_study.stage2(shared_study.stage1(image=image), heads={"branch": 1}))
    model, paths = run.model, shared_study.data.benchmark("t2i").gallery["path"].tolist()
    assert np.array_equal(model.embed_images(paths), run.start.model.embed_images(paths))

    pixels, fresh = read_images(paths, model.spec.image.size), shared_study.before_stage2(run).eval()
    torch.testing.assert_close(*(each.pooled for each in fresh.image_features(pixels, BOTH).values()))
    assert not torch.allclose(*(features.pooled for features in model.image_features(pixels, BOTH).values()))

    passes = []
    first = next(
        part for part in model.image.modules() if isinstance(part, torch.nn.Conv2d | torch.nn.Linear)
    )
    first.register_forward_hook(lambda *_: passes.append(1))
    both = model.embed_pixels(pixels.permute(0, 2, 3, 1).numpy(), BOTH)
    assert len(passes) == 1 and np.array_equal(both["i2i"], run.start.model.embed_images(paths))

    folder = shared_study.export(run, "branch")
    with pytest.warns(match="simulated"):
        build_index(
            folder, shared_study.data.world.labels("sim_witness", shared_study.data.folder).parent, tmp_path
        )
        found = open_index(tmp_path).search("a red coat", top=3)
    again = unireid.load(folder)
    cosines = again.embed_images(found["path"], "t2i") @ again.embed_texts(["a red coat"])[0]
    assert np.allclose(found["score"], cosines, atol=1e-5)
    assert serving_costs({"branch": [model]}, paths)["numbers stored per picture"].item() == 3 * 16


def test_a_branch_cannot_be_longer_than_its_trunk(shared_study):
    with pytest.raises(UserError, match="has 2 that"):
        shared_study.train(shared_study.stage2(shared_study.stage1(), heads={"branch": 3}))


@pytest.mark.slow
def test_stage_2_can_carry_on_with_stage_1s_text_tower(shared_study, build):
    first = shared_study.stage1(shared_dim=None)
    warm, cold = (build(shared_study.stage2(first, keep_text=keep)).model.text for keep in (True, False))
    taught = shared_study.train(first).model.text
    assert same_weights(warm, taught) and not same_weights(cold, taught)
    with pytest.raises(UserError, match="keep_text"):
        shared_study.stage2(shared_study.dynamix(), keep_text=True)


def test_schedule_and_rates_are_rdes(shared_study, build):
    optimiser = Stage2Recipe.model_fields["optimiser"].default
    factors = [optimiser.lr_factor(epoch + 0.5, 60) for epoch in range(60)]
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


@pytest.mark.parametrize("store_gib", [1, 0])
@pytest.mark.slow
def test_frozen_photo_embeddings_stay_bit_for_bit(shared_study, store_gib):
    study, first = shared_study, shared_study.stage1(image=CNN)
    frozen = study.train(study.stage2(first, store_gib=store_gib, heads={"shared_dim": 8}))
    trained = study.train(study.stage2(first, frozen=False))
    paths = study.data.benchmark("i2i").gallery["path"]
    assert any("running_mean" in name for name in frozen.model.image.trunk.state_dict())
    assert same_weights(frozen.model.image, frozen.start.model.image)
    np.testing.assert_array_equal(frozen.model.embed_images(paths), frozen.start.model.embed_images(paths))
    assert not frozen.validation["drift"].any() and trained.validation["drift"].iloc[-1] > 0


@pytest.mark.slow
def test_unfreezing_changes_gradients_only(shared_study):
    first, paths = shared_study.stage1(image=CNN), shared_study.data.benchmark("i2i").gallery["path"]
    before = shared_study.train(first).model.embed_images(paths)
    still = {"image_rate": 1e-12}
    unfrozen = shared_study.train(shared_study.stage2(first, frozen=False, optimiser=still)).model
    assert unfrozen.spec.image.neck
    np.testing.assert_allclose(unfrozen.embed_images(paths), before, atol=1e-5)

    branched = shared_study.train(shared_study.stage2(first, heads={"branch": 2}, optimiser=still)).model
    for_text, for_photos = branched.image_features(read_images(paths, first.image.size), BOTH).values()
    torch.testing.assert_close(for_text.pooled, for_photos.pooled, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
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
        versions |= {each.numpy().tobytes() for each in batch["pixels"][trained.image[batch["pairs"]] == 0]}
    assert len(versions) == 2 if views else len(versions) > 2


@pytest.mark.slow
def test_stage_2_learns_text_retrieval_well_above_chance(open_study):
    target = {"people": {"plaza": 260}, "val": 60, "detail": 0.9}
    study = open_study(overrides={"world.sets.sim_witness": target})
    demo = load_profile("demo")
    recipe = demo.stage2.but(text={"pretrained": False}, epochs=8, watches=1)
    arm = study.stage2(image=demo.image.model_dump(), **recipe.model_dump())
    untrained, trained = study.train(arm).validation["val_t2i"]
    assert untrained < 10 and trained > 25  # A random ranking of 60 people scores about 5.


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


def test_a_lengthened_arm_divides_its_pairs_from_the_same_share_of_its_epochs(shared_study):
    longer = shared_study.stage2(epochs=4, divide_from=3).lengthened(2)
    assert (longer.epochs, longer.divide_from) == (8, 6)


@pytest.mark.slow
def test_layer_decay_slows_each_earlier_block_of_the_image_encoder_and_of_a_branch(shared_study, build):
    first = shared_study.stage1(image=VIT | {"layers": 3})
    optimiser = {"image_rate": 8, "layer_decay": 0.5, "text_rate": 7, "bias_factor": 1}
    objective = build(shared_study.stage2(first, frozen=False, optimiser=optimiser, heads={"branch": 2}))
    lr = {weight: group["lr"] for group in objective.parameter_groups() for weight in group["params"]}
    model = objective.model
    net = model.image.trunk.net
    parts = [net.conv1, *model.image.trunk.blocks, net.ln_post, *model.branch.trunk.blocks, model.text.trunk]
    found = [{lr[weight] for weight in part.parameters()} for part in parts]
    assert found == [{1}, {2}, {4}, {8}, {8}, {4}, {8}, {7}]
    with pytest.raises(UserError, match="layer_decay"):
        shared_study.stage1(optimiser=optimiser)
