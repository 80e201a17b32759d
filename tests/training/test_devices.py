"""What training needs on a GPU, as far as a CPU can show it."""

import contextlib

import pytest
import torch

from tests.helpers import KINDS, VIT, arm_of, same_weights
from unireid.data.loader import on_device
from unireid.training.loop import take_step, train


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
    objective.prepare(tmp_path)
    objective.start_epoch(0)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    optimiser = torch.optim.SGD(objective.to("meta").parameter_groups())
    terms = take_step(objective, optimiser, on_device(objective.batches[0, 0], torch.device("meta")))
    assert terms and all(term.is_meta for term in terms.values())
