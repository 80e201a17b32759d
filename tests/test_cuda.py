"""These need a GPU, and are skipped without one."""

import numpy as np
import pytest
import torch

import unireid
from tests.helpers import KINDS, VIT, arm_of
from tests.training.test_caching import last_blocks_arm
from tests.training.test_distributed import assert_same_update, updates, updates_of_two
from unireid.metrics import evaluate
from unireid.speed import generated
from unireid.training.caching import cache_features
from unireid.training.loop import take_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("kind", [*KINDS, "last blocks"])
def test_a_step_never_waits_for_the_gpu(open_study, build, tmp_path, kind):
    study = open_study()
    arm = arm_of(study, kind) if kind in KINDS else last_blocks_arm(study, "retext")
    objective = build(arm, "cuda").train()
    optimiser = objective.arm.optimiser.build(objective.parameter_groups())
    cache_features(objective, tmp_path)
    objective.start_epoch(0)
    batches = objective.load([(0, 0), (0, 0)])  # The second time, a feature cache has nothing to fetch back.
    take_step(objective, optimiser, next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = take_step(objective, optimiser, next(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.is_cuda and term.isfinite() for term in terms.values())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["retext", "dynamix", "frozen", "branch", "rehearsal", "joint"])
def test_the_last_blocks_train_from_a_cache_in_half_precision(open_study, kind, precision):
    study = open_study(device="cuda")
    arm = last_blocks_arm(study, kind)
    half = {"precision": precision}
    run = study.train(arm.but(first=half, second=half) if kind == "joint" else arm.but(**half))
    on_cpu, paths = unireid.load(run.folder / "model", "cpu"), study.data.benchmark("i2i").query["path"]
    np.testing.assert_allclose(run.model.embed_images(paths), on_cpu.embed_images(paths), atol=1e-2)


def test_a_compiled_run_with_workers_leaves_a_model_for_the_cpu(open_study):
    study = open_study(device="cuda", overrides={"compile": True, "workers": 1})
    run, paths = study.train(study.stage2(study.stage1())), study.data.benchmark("i2i").query["path"]
    on_cpu = unireid.load(run.folder / "model", "cpu")
    np.testing.assert_allclose(run.model.embed_images(paths), on_cpu.embed_images(paths), atol=1e-2)


def test_the_gpu_scores_as_the_cpu_does():
    given = generated(0.3, shrink=20)
    np.testing.assert_allclose(
        evaluate(*(part.cuda() for part in given)).map, evaluate(*given).map, atol=1e-2
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_make_the_update_of_one_with_batch_norm(tmp_path):
    found = updates(tmp_path / "one", "cuda"), *updates_of_two(tmp_path / "two", "cuda")
    for kind in KINDS:
        assert_same_update(*(each[kind] for each in found))


@pytest.mark.parametrize("recompute", [False, True])
def test_no_attention_is_compiled_for_each_length_of_caption(open_study, recompute):
    study = open_study(device="cuda", overrides={"gradient_checkpointing": recompute})
    tower = VIT | {"width": 64, "head_width": 64}
    arm = study.stage2(None, frozen=False, image=tower, text=tower, precision="bf16", watches=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        study.train(arm)
    kernels = {event.key for event in profile.key_averages() if "aten::_scaled_dot_product" in event.key}
    assert kernels and not any("cudnn" in name for name in kernels)
