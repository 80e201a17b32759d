"""Each kind of arm, trained on a device that is not the CPU: no mismatch, and no wait within a step."""

import pytest
import torch

import unireid
from tests.helpers import KINDS, VIT, arm_of, instance, objective_of, smoke_study
from tests.processes import forks, status_of
from tests.training import remote
from tests.training.test_caching import last_blocks_arm
from unireid.models import storage
from unireid.training import loop

pytestmark = [forks, pytest.mark.slow, pytest.mark.skipif(not remote.IS_POSSIBLE, reason="needs torch 2.9")]


def arms_of(study):
    arms = {kind: arm_of(study, kind) for kind in KINDS}
    arms |= {kind: instance(study, last_blocks_arm(study, kind)) for kind in ("branch", "rehearsal")}
    arms["patch dropout"] = study.stage1(
        image=VIT, text=VIT, patch_dropout=0.5, momentum=None, weights={"reconstruction": 0}
    )
    return arms


def train_every_kind(out, scratch):
    study = smoke_study(out)
    arms = arms_of(study)
    starts = {
        kind: arm.start and unireid.load(study.train(arm.start).folder / "model")
        for kind, arm in arms.items()
    }
    take_step = loop.take_step
    steps = []

    def watched(*given):
        remote.WAITS.clear()
        terms = take_step(*given)
        assert not remote.WAITS, remote.WAITS
        steps.append(all(term.device.type == remote.NAME for term in terms.values()))
        return terms

    loop.take_step = watched
    storage.pick_device = torch.device
    with remote.install():
        for kind, arm in arms.items():
            steps.clear()
            objective = objective_of(study, arm, starts[kind], remote.NAME)
            history = loop.train(objective, scratch / kind, save_after=1000)
            assert steps == [True] * len(history) and len(history) > 1, kind
        the_device_notices_faults()


def the_device_notices_faults():
    values = torch.ones(2, device=remote.NAME)
    with pytest.raises(AssertionError, match="mixes"):
        values + torch.ones(2)
    for fault in values.sum().item, values.cpu, lambda: values[values > 0], lambda: torch.ones(2).to(values):
        remote.WAITS.clear()
        fault()
        assert remote.WAITS


def test_no_step_mixes_devices_or_waits(shared_study, tmp_path):
    assert status_of(train_every_kind, shared_study.folder.parent, tmp_path) == 0
