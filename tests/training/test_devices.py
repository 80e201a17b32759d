"""What training needs on a GPU, as far as a CPU can show it."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import unireid
from tests.helpers import KINDS, VIT, arm_of, same_weights
from unireid.data.loader import AHEAD, read_ahead
from unireid.training import Stage1Objective, custom
from unireid.training.loop import take_step, train
from unireid.training.progress import Progress
from unireid.utils.devices import pick_device
from unireid.utils.precision import computing, training_dtype


@pytest.mark.parametrize("kind", ["dynamix", "frozen"])
@pytest.mark.slow
def test_spawned_workers_change_nothing(shared_study, build, tmp_path, kind):
    alone, helped = (build(arm_of(shared_study, kind)) for _ in range(2))
    train(alone, tmp_path / "alone")
    train(helped, tmp_path / "helped", workers=1)
    assert same_weights(helped.model, alone.model)


@pytest.mark.parametrize("kind", [*KINDS, "bert", "clip"])
@pytest.mark.slow
def test_a_step_reads_nothing_back_from_the_device(shared_study, build, bert, tmp_path, monkeypatch, kind):
    """Tensors on the meta device have no values, so any step that looks at one fails."""
    towers = {"bert": {"text": bert}, "clip": {"image": VIT, "text": VIT}}
    objective = build(shared_study.stage1(**towers[kind]) if kind in towers else arm_of(shared_study, kind))
    objective.train()
    objective.start_epoch(0)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    optimiser = torch.optim.SGD(objective.to("meta").parameter_groups())
    terms = take_step(objective, optimiser, next(objective.load([(0, 0)])))
    assert terms and all(term.is_meta for term in terms.values())


@pytest.mark.slow
def test_gradient_checkpointing_keeps_less_and_changes_nothing(shared_study, build, bert, tmp_path):
    objectives, kept = {}, {False: 0, True: 0}
    for recompute in kept:

        def count(tensor, recompute=recompute):
            kept[recompute] += tensor.numel()
            return tensor

        objectives[recompute] = build(shared_study.stage1(image=VIT, text=bert, epochs=1))
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            train(objectives[recompute], tmp_path / str(recompute), recompute=recompute)
    assert same_weights(objectives[True], objectives[False]) and kept[True] < 0.7 * kept[False]


@pytest.mark.slow
def test_fp16_scales_its_gradients_and_resumes_with_its_scale(shared_study, build, tmp_path):
    whole, half = (build(shared_study.stage1(precision=each, steps=10)) for each in ("fp32", "fp16"))
    expected, found = train(whole, tmp_path / "whole"), train(half, tmp_path / "half")
    assert found["loss_instance"][0] == pytest.approx(expected["loss_instance"][0], rel=0.05)
    assert not same_weights(half.online, build(half.arm).online)
    scale = torch.load(tmp_path / "half")["scaler"]["scale"]
    resumed = Progress(tmp_path / "half", half, half.arm.optimiser.build(half.parameter_groups()))
    assert 1 < resumed.scaler.get_scale() == scale < 2**16  # The first steps overflowed, and were skipped.


def test_a_gpu_without_bf16_takes_fp16_unless_the_objective_has_its_own_backward(
    shared_study, build, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    as_on_a_gpu = lambda _, precision: training_dtype(torch.device("cuda"), precision)  # noqa: E731
    for module in ("unireid.training", "unireid.training.objective"):
        monkeypatch.setattr(f"{module}.training_dtype", as_on_a_gpu)
    own = custom(type("Clipped", (Stage1Objective,), {"backward": lambda self, terms: None}))
    assert build(shared_study.stage1()).gradient_scaler().is_enabled()
    clipped = build(shared_study.stage1(objective=own))
    assert not clipped.gradient_scaler().is_enabled() and clipped.arm.precision == "fp32"


def test_the_gpu_that_was_chosen_is_asked_about_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 0)][device.index])
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    found = [training_dtype(torch.device("cuda", index), "auto") for index in (0, 1)]
    assert found == [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("cause", ["driver on your system is too old", "capability 7.0"])
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(monkeypatch, cause):
    def capability():
        if "driver" in cause:
            raise RuntimeError(f"The NVIDIA {cause}")
        return 7, 0

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "driver" not in cause)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    with pytest.warns(UserWarning, match=cause):
        assert pick_device().type == "cpu"
    with pytest.raises(unireid.UserError, match=cause):
        pick_device("cuda")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    assert pick_device().type == "cuda"


def test_a_weight_that_was_first_used_without_gradients_still_gets_one():
    layer = torch.nn.Linear(2, 2)
    with computing(torch.device("cpu"), torch.bfloat16):
        with torch.no_grad():
            layer(torch.ones(1, 2))
        layer(torch.ones(1, 2, requires_grad=True)).sum().backward()
    assert layer.weight.grad is not None


@pytest.mark.slow
def test_a_run_with_gradient_checkpointing_is_freed_at_once(shared_study, build, tmp_path):
    arm = shared_study.stage1(image=VIT, epochs=1, steps=1)
    train(build(arm), tmp_path / "first", recompute=True)  # Its imports hold on to their callers.
    gc.disable()
    try:
        objective = build(arm)
        train(objective, tmp_path / "second", recompute=True)
        weights = [weakref.ref(weight) for weight in objective.parameters()]
        del objective
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def test_scoring_switches_tf32_off_and_then_back(two_stage):
    def is_on():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    model, during = unireid.load(two_stage.folder / "model", "cpu"), []
    model.image.register_forward_hook(lambda *_: during.append(is_on()))
    model.embed_images(np.zeros((8, 8, 3), np.uint8))
    assert during == [False] and is_on() and torch.backends.cudnn.allow_tf32


def test_for_a_gpu_threads_decode_in_order_and_only_so_far_ahead():
    def read(number):
        return number, threading.get_ident()

    numbers = iter(range(1000))
    found = read_ahead(read, numbers, torch.device("cuda"))
    assert next(found)[0] == 0 and next(numbers) == AHEAD + 1
    rest = dict(found)
    assert list(rest) == sorted(rest) and len(rest) == 998 and threading.get_ident() not in rest.values()
