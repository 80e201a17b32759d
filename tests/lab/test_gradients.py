import numpy as np
import pandas as pd
import pytest
import torch

from tests.helpers import same_weights
from unireid.lab import gradients
from unireid.training.loop import train


@pytest.mark.slow
def test_probing_at_every_epoch_leaves_a_run_unchanged(shared_study, build, tmp_path):
    first, data = shared_study.stage1(), shared_study.data
    arm = shared_study.stage2(first, frozen=False)
    shared_study.train(first)
    plain, probed, found = build(arm), build(arm), []

    def watch(epoch):
        tables = data.training(first.multi_camera), data.training([probed.arm.target])
        probe = gradients.Probe(probed.model, first, probed.arm, *tables)
        found.append(gradients.measure(probe, tuple(data.benchmarks["val"]), turns=1))
        return {}

    train(plain, tmp_path / "plain.pt")
    train(probed, tmp_path / "probed.pt", validate=watch)
    assert found[0] != found[1] and same_weights(plain, probed)


@pytest.mark.slow
def test_a_step_on_a_batch_lowers_that_batchs_own_loss(shared_study, two_stage):
    data, first = shared_study.data, two_stage.arm.start
    tables = data.training(first.multi_camera), data.training([two_stage.arm.target])
    probe = gradients.Probe(
        two_stage.model, first, two_stage.arm.but(optimiser={"image_rate": 1e-4}), *tables
    )
    batch, before = probe.held_out(*data.benchmarks["val"], 0), [each.clone() for each in probe.weights]
    own = next(probe._caption_gradients(batch, 0))
    uphill = {layer: -part for layer, part in own.items()}
    rows = probe.effects({"caption": own, "identity": uphill}, batch)
    changes = {row["step on"]: row["change"] for row in rows if row["held-out loss"] == "caption"}
    assert changes["caption"] < 0 < changes["identity"]
    assert all(map(torch.equal, before, probe.weights))


def test_cosines_and_ratios_by_layer():
    first = {"a": torch.tensor([1.0, 0]), "b": torch.tensor([0.0, 1])}
    second = {"a": torch.tensor([-2.0, 0]), "b": torch.tensor([2.0, 0])}
    found = pd.DataFrame(gradients.compared(first, second))
    assert np.allclose(found[["cosine", "ratio"]], [[-1, 2], [0, 2], [-0.5, 2]])
