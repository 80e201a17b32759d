import copy
import os
import shutil
import sqlite3

import numpy as np
import pytest
import torch

import unireid
from tests.helpers import CNN, LAST_BLOCKS, VIT, arm_of, same_weights
from unireid import UserError
from unireid.evaluation import serving_costs
from unireid.models.feature_cache import FeatureCache
from unireid.models.shortcuts import QuickImageTower
from unireid.training import Rehearsal, custom
from unireid.training.caching import cache_features
from unireid.training.loop import take_step, train

KINDS = ["retext", "dynamix", "frozen", "trained", "one head", "branch", "rehearsal", "joint"]


def rows_in(folder):
    counts = (
        sqlite3.connect(file).execute("SELECT count(*) FROM features") for file in folder.glob("*.sqlite")
    )
    return sorted(count.fetchone()[0] for count in counts)


def last_blocks_arm(study, kind):
    first = study.stage1(image=VIT | {"layers": 3}, weights={"reconstruction": 0}, **LAST_BLOCKS)
    arms = {
        "retext": first,
        "dynamix": first.but(captioned=(), single_camera=first.captioned),
        "frozen": study.stage2(first, **LAST_BLOCKS),
        "trained": study.stage2(first, frozen=False, **LAST_BLOCKS),
        "one head": study.stage2(first, frozen=False, heads={"token_dim": 0}, **LAST_BLOCKS),
        "branch": study.stage2(first, heads={"token_dim": 0, "branch": 2}, **LAST_BLOCKS),
        "rehearsal": study.stage2(first, frozen=False, objective=custom(Rehearsal), **LAST_BLOCKS),
        "joint": study.joint(first, **LAST_BLOCKS),
    }
    return arms[kind]


def gradients(objective):
    objective.train().start_epoch(0)
    optimiser = torch.optim.SGD(objective.parameter_groups())
    take_step(objective, optimiser, next(objective.load([(0, 0)])))
    return {name: weight.grad for name, weight in objective.named_parameters() if weight.grad is not None}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_update_is_that_of_the_whole_model_with_its_early_blocks_frozen(
    shared_study, build, tmp_path, kind
):
    cached = build(last_blocks_arm(shared_study, kind))
    live = copy.deepcopy(cached)
    for tower in (part for part in live.modules() if hasattr(part, "blocks") and hasattr(part, "spec")):
        tower.blocks = None  # Every token goes through every block, and the same weights stay frozen.
    cache_features(cached, tmp_path)
    # Rounding to half precision could change which tokens a head selects, and would hide a small fault.
    for cache in filter(None, (getattr(part, "early_cache", None) for part in cached.modules())):
        cache.dtype = "float32"
    found, expected = gradients(cached), gradients(live)
    assert rows_in(tmp_path) and found.keys() == expected.keys()
    assert not any("resblocks.0" in name or "embedding" in name or "conv1" in name for name in found)
    found, expected = (torch.cat([each.flatten() for each in by.values()]) for by in (found, expected))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_in_bf16_the_update_points_the_same_way(shared_study, build, tmp_path, kind):
    arm, half, updates = last_blocks_arm(shared_study, kind), {"precision": "bf16"}, []
    for each in (arm, arm.but(first=half, second=half) if kind == "joint" else arm.but(**half)):
        cache_features(objective := build(each), tmp_path)
        updates.append(torch.cat([gradient.flatten() for gradient in gradients(objective).values()]))
    # Rounding changes which tokens a head selects. Without such a head the cosine is over 0.999.
    assert not torch.equal(*updates) and torch.cosine_similarity(*updates, dim=0) > 0.8


@pytest.mark.slow
def test_arms_and_seeds_share_one_cache_and_save_whole_models(open_study, monkeypatch):
    study = open_study()
    arm = last_blocks_arm(study, "retext")
    start = study.train(study.stage2(None, image=arm.image, **LAST_BLOCKS))  # Its weights are random.
    later = study.stage2(start.arm, **LAST_BLOCKS).but(frozen=False)
    before, run = rows_in(study.folder / "cache"), study.train(later.but(loss={"name": "sdm"}))
    assert rows_in(study.folder / "cache") == before
    saved, benchmark = unireid.load(run.folder / "model", "cpu"), study.data.benchmark("t2i")
    assert saved.image.blocks is saved.image.early_cache is None
    for task in ("i2i", "t2i"):
        paths = benchmark.gallery["path"]
        np.testing.assert_allclose(
            run.model.embed_images(paths, task), saved.embed_images(paths, task), atol=2e-3
        )
    captions = benchmark.query["caption"]
    np.testing.assert_allclose(run.model.embed_texts(captions), saved.embed_texts(captions), atol=2e-3)

    monkeypatch.setattr(FeatureCache, "__call__", lambda *_: pytest.fail("a cache is no part of serving"))
    with pytest.raises(pytest.fail.Exception):
        run.model.embed_images(paths)
    assert len(serving_costs({"one": [run.model]}, paths[:2])) == 1


def test_a_frozen_encoder_runs_once_for_each_view(shared_study, build, tmp_path):
    arm = shared_study.stage2(shared_study.stage1(), precision="fp32")
    first, second, live = build(arm), build(arm), build(arm.but(store_gib=0))
    for objective in (first, second, live):
        cache_features(objective, tmp_path)
    batch = first.batches[0, 0]
    torch.testing.assert_close(first(batch), expected := live(batch))
    second.model.image.trunk.register_forward_hook(lambda *_: pytest.fail("computed again"))
    torch.testing.assert_close(second(batch), expected)


def test_fresh_augmentation_is_never_cached(shared_study, build, tmp_path):
    arm = shared_study.stage1(image_blocks=1)
    for changes, files in (({}, 0), ({"views": 2}, 1)):
        cache_features(objective := build(arm.but(**changes)), tmp_path)
        gradients(objective)
        assert len(rows_in(tmp_path)) == files


def test_it_says_its_size_and_refuses_what_the_disk_cannot_hold(shared_study, build, tmp_path, capsys):
    arm = shared_study.stage2(views=10**5)
    cache_features(objective := build(arm), tmp_path)
    size = 10**5 * len(objective.batches.images) * objective.see(objective.batches[0, 0])[0].nbytes
    assert f"up to {size / 2**30:.1f} GiB" in capsys.readouterr().out
    with pytest.raises(UserError, match="Make room"):
        cache_features(build(arm.but(views=10**12, store_gib=1e12)), tmp_path)
    cache_features(objective := build(arm.but(store_gib=0.001)), tmp_path)
    assert "no cache" in capsys.readouterr().out and not objective.model.image.output_cache


@pytest.fixture
def doubling(tmp_path):
    """A cache of one weight, and a function that gives what it says and what was computed for it."""
    weight = torch.tensor(2.0)
    cache = FeatureCache(tmp_path, [weight], "settings", "float16", "auto", 1)

    def ask(*numbers):
        computed = []

        def encode(places):
            for place in places:
                if numbers[place] < 0:
                    raise KeyboardInterrupt
                computed.append(numbers[place])
                yield weight * torch.ones(1) * numbers[place]

        found = cache([torch.tensor(number) for number in numbers], encode)
        return [each.item() for each in found], list(dict.fromkeys(computed))

    return cache, ask


def test_an_interruption_loses_only_its_own_batch(doubling):
    _, ask = doubling
    assert ask(1, 2, 1) == ([2, 4, 2], [1, 2])
    with pytest.raises(KeyboardInterrupt):
        ask(3, -1)
    assert ask(3, 2, 1) == ([6, 4, 2], [3])


def test_changed_weights_are_never_served_old_features(doubling):
    cache, ask = doubling
    ask(1)
    cache.weights[0].mul_(5)
    assert ask(1) == ([10], [1])
    assert (
        cache.applies
        and not FeatureCache(cache.folder, [torch.ones(1, requires_grad=True)], "", "half", "auto", 1).applies
    )


def test_a_full_cache_still_answers(doubling):
    cache, ask = doubling
    cache.gib = 1e-9
    assert ask(1) == ask(1) == ([2], [1])
    with pytest.raises(UserError, match="too large"):
        ask(10**6)


@pytest.mark.filterwarnings("ignore:The feature cache")
def test_damage_anywhere_in_the_file_is_mended_and_gives_no_other_features(tmp_path):
    cache = FeatureCache(tmp_path, [torch.ones(1)], "", "float32", "auto", 1)
    inputs, computed = torch.arange(1.0, 1201).view(3, 400), []

    def ask():
        return torch.stack(cache(inputs, lambda places: computed.append(places) or inputs[places]))

    ask()
    sound = cache.file.read_bytes()
    for start in range(0, len(sound), 512):
        for filler in (b"\0", b"\xa5"):
            cache.file.write_bytes(sound[:start] + 512 * filler + sound[start + 512 :])
            assert ask().equal(inputs) and ask().equal(inputs)
            computed.clear()
            assert ask().equal(inputs) and not computed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The feature cache")
@pytest.mark.parametrize("kind", ["small", "frozen"])
def test_a_cache_that_is_deleted_during_a_run_changes_no_loss(shared_study, build, tmp_path, kind):
    arm = arm_of(shared_study, "frozen") if kind == "small" else last_blocks_arm(shared_study, kind)
    kept, robbed = build(arm), build(arm)
    cache_features(kept, tmp_path / "kept")
    cache_features(robbed, tmp_path / "robbed")
    for part in robbed.model.modules():  # also while features are being computed
        if isinstance(part, torch.nn.LayerNorm):
            part.register_forward_hook(lambda *_: shutil.rmtree(tmp_path / "robbed", ignore_errors=True))
    expected, found = train(kept, tmp_path / "kept.pt"), train(robbed, tmp_path / "robbed.pt")
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert kind == "frozen" or same_weights(kept, robbed)  # A caption's last bits depend on its padding.


def test_the_caches_that_were_used_longest_ago_make_room(doubling, tmp_path):
    cache, ask = doubling
    ask(1)
    for age, name in enumerate(["features-new.sqlite", "features-old.sqlite", "notes.txt"], 1):
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 10**6 - age))
    cache.evict_others(150)
    assert {file.name for file in tmp_path.iterdir()} == {cache.file.name, "features-new.sqlite", "notes.txt"}


@pytest.mark.slow
def test_a_run_resumes_exactly_from_a_checkpoint_without_the_early_blocks(shared_study, build, tmp_path):
    def trained(name, stop=False):
        objective = build(last_blocks_arm(shared_study, "retext").but(token_dropout=0.5))
        cache_features(objective, tmp_path / f"{name} cache")
        train(objective, tmp_path / name, validate={4: interrupt} if stop else {})
        return objective.model

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained("stopped", stop=True)
    saved = " ".join(torch.load(tmp_path / "stopped")["objective"])
    assert "resblocks.1" in saved and "resblocks.0" not in saved
    assert same_weights(trained("stopped"), trained("whole"))


def test_early_batch_norm_keeps_its_statistics_and_dropout_is_for_training_alone(shared_study):
    torch.manual_seed(0)
    pixels, tower = 255 * torch.rand(4, 3, 32, 16), QuickImageTower(shared_study.profile.image.but(**CNN))
    tower.train_last(1)
    before = copy.deepcopy(tower.trunk.state_dict())
    tower.train()(pixels)
    changed = {name for name, now in tower.trunk.state_dict().items() if not now.equal(before[name])}
    assert changed and all(name.startswith(("net.layer3", "widen")) for name in changed)

    tower = QuickImageTower(shared_study.profile.image.but(**VIT))
    tower.train_last(1)
    tower.token_dropout = 0.5
    assert [tower.train(mode)(pixels).tokens.shape[1] for mode in (True, False)] == [4, 8]


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"image_blocks": 3}, "has 2 that can"),
        ({"text_blocks": 1}, "CLIP and SigLIP"),
        ({"token_dropout": 0.5}, "needs a transformer"),
    ],
)
def test_blocks_that_a_tower_lacks_are_refused(shared_study, build, changes, cause):
    with pytest.raises(UserError, match=cause):
        build(arm_of(shared_study, "retext").but(**changes))
