import re
from itertools import pairwise

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import same_weights
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from unireid.shelf import chosen_notebooks

from unireid import UserError, views
from unireid.lab import Toy, check, gradients, spaces
from unireid.lab.toy import LOSSES
from unireid.study import conflict
from unireid.training.loop import train

COSINE = "cosine of the pulls"


@pytest.mark.parametrize("loss", LOSSES)
def test_the_toy_conflicts_only_if_captions_speak_of_one_picture(loss):
    assert Toy(loss, detail=0).train().readings()[COSINE] > 0.9
    assert Toy(loss, detail=0.8).train().readings()[COSINE] < -0.9


def test_a_frozen_toy_moves_only_its_words():
    start, end = Toy(), Toy(frozen=True).train(20)
    assert torch.equal(start.pictures, end.pictures) and not torch.equal(start.words, end.words)


@given(st.sampled_from(list(LOSSES)), st.floats(0, 5), st.floats(0, 5), st.floats(0, 1))
def test_no_slider_position_breaks_the_toy(loss, identity, caption, detail):
    assert np.isfinite(list(Toy(loss, identity, caption, detail).train(5).readings().values())).all()


def test_the_controls_train_and_go_back(tmp_path):
    controls = views.ToyControls()
    start = controls.picture.value
    controls.play.value = 1
    assert controls.toy.steps and controls.picture.value != start
    controls.play.value = 0
    assert controls.picture.value == start
    views.toy_animation(Toy(), tmp_path / "toy.gif")
    assert Image.open(tmp_path / "toy.gif").n_frames > 10


def test_each_exercise_is_open_at_first_and_solved_by_its_solution(capsys):
    cells, solved = nbformat.read(chosen_notebooks(["08"])[0], 4).cells, 0
    for start, after in pairwise(cells):
        if solution := re.search(r"(?s)<details>.*```python(.*?)```", after.source):
            names = {"check": check, "Toy": Toy}
            exec(start.source, names)
            assert "still open" in capsys.readouterr().out
            exec(f"{solution[1]}\n{start.source.splitlines()[-1]}", names)
            solved += "right" in capsys.readouterr().out
    assert solved == 5


@pytest.mark.parametrize(
    ("number", "answer"),
    [
        (1, torch.dot),
        (2, Toy()),
        (2, Toy(caption_weight=0)),
        (3, 1),
        (3, 500),
        (4, lambda n: 1 / n),
        (5, torch.sub),
    ],
)
def test_a_wrong_answer_gets_a_hint(number, answer, capsys):
    assert not check(number, answer) and "not yet" in capsys.readouterr().out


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
    train(probed, tmp_path / "probed.pt", watch=watch)
    assert found[0] != found[1] and same_weights(plain, probed)


def test_snapshots_change_nothing_and_start_at_the_first_encoder(shared_study):
    arm = shared_study.stage2(shared_study.stage1(), frozen=False)
    run = shared_study.train(arm.but(snapshots=2))
    angles, effects = conflict.through_training(run, shared_study.data)
    assert same_weights(run.model, shared_study.train(arm).model)
    assert same_weights(conflict.load(run.snapshots[0]).image, run.start.model.image)
    assert angles["model"].unique().tolist() == [0, 1, 2] and angles["cosine"].abs().max() <= 1
    assert angles["layer"].unique().tolist() == ["stem", "block 0", "block 1", "top", "all"]
    assert set(angles["comparison"]) == set(gradients.COMPARISONS) and effects["change"].notna().all()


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


def test_only_the_shared_blocks_of_a_branched_model_are_measured(shared_study):
    run = shared_study.train(shared_study.stage2(shared_study.stage1(), heads={"branch": 1}))
    assert set(conflict.measure({"a": run}, shared_study.data).angles["layer"]) == {"stem", "block 0", "all"}


def test_cosines_and_ratios_by_layer():
    first = {"a": torch.tensor([1.0, 0]), "b": torch.tensor([0.0, 1])}
    second = {"a": torch.tensor([-2.0, 0]), "b": torch.tensor([2.0, 0])}
    found = pd.DataFrame(gradients.compared(first, second))
    assert np.allclose(found[["cosine", "ratio"]], [[-1, 2], [0, 2], [-0.5, 2]])


@pytest.mark.parametrize(("slope", "verdict"), [(-1, "grows"), (1, "shrinks"), (0.05, "no clear trend")])
def test_a_falling_cosine_is_a_growing_conflict(slope, verdict):
    noise = {0: 0.03, 0.3: -0.03, 0.7: -0.03, 1: 0.03}
    points = 50 * [(dial, slope * dial + noise[dial]) for dial in noise]
    angles = [(x, name, "all", y) for x, y in points for name in conflict.TASK_PAIRS]
    effects = [
        (x, *tasks, -y) for x, y in points for tasks in (("caption", "identity"), ("identity", "caption"))
    ]
    measured = conflict.Measured(
        pd.DataFrame(angles, columns=["model", "comparison", "layer", "cosine"]).assign(seed=0),
        pd.DataFrame(effects, columns=["model", "step on", "held-out loss", "change"]).assign(seed=0),
    )
    assert set(conflict.trend(measured)["the conflict"]) == {verdict}


def test_two_models_give_a_slope_and_no_interval():
    angles = [(x, name, "all", -x, 0) for x in (0, 1) for name in conflict.TASK_PAIRS]
    effects = [
        (x, *tasks, x, 0) for x in (0, 1) for tasks in (("caption", "identity"), ("identity", "caption"))
    ]
    measured = conflict.Measured(
        pd.DataFrame(angles, columns=["model", "comparison", "layer", "cosine", "seed"]),
        pd.DataFrame(effects, columns=["model", "step on", "held-out loss", "change", "seed"]),
    )
    assert conflict.trend(measured)["slope"].tolist() == ["-1.000", "-1.000", "+1.000", "+1.000"]


def test_a_probe_cannot_pass_by_knowing_the_person():
    rng = np.random.default_rng(0)
    person = pd.Series(np.arange(120).repeat(6))
    rows = rng.normal(size=(120, 200))[person] + 0.1 * rng.normal(size=(720, 200))
    assert spaces.linear_probe(rows, person)[0] > 95
    assert spaces.linear_probe(rows, person % 2, person)[0] == pytest.approx(50, abs=15)
    rows[:, 0] += 20 * (person % 2)
    assert spaces.linear_probe(rows, person % 2, person)[0] > 90


def test_the_geometry_of_four_points():
    pictures, captions = np.array([[1.0, 0], [-1, 0]]), np.array([[0.0, 1], [0, 1]])
    assert list(spaces.geometry(pictures, captions, np.arange(2)).values()) == pytest.approx([1, 2, -8, 0])


def test_the_dial_changes_appearance_and_nothing_else(shared_study):
    world, folder = shared_study.profile.world, shared_study.data.folder
    still, lively = (pd.read_csv(world.labels(name, folder)).groupby("identity") for name in world.dial)
    assert still["bag"].nunique().max() == 1 and lively["bag"].nunique().max() == 2
    assert all(
        still[name].agg(list).equals(lively[name].agg(list)) for name in ("top colour", "split", "camera")
    )


def test_a_composed_arm_takes_each_task_from_its_source(open_study):
    study = open_study(seeds=[0, 1])
    arms = {"a": study.stage2(study.stage1()), "b": study.stage2(study.stage1(), frozen=False)}
    assert study.validated(arms).shape == (4, 2) and not list(study.folder.glob("runs/*/scores/test-*"))
    by_seed = {0: "a", 1: "b"}
    scores = study.run(arms, composed={"two": ("a", "b"), "best": (by_seed, by_seed)}).map
    value = scores.set_index(["arm", "seed", "task"])["value"]
    assert value["two", 0, "i2i"] == value["a", 0, "i2i"] and value["two", 0, "t2i"] == value["b", 0, "t2i"]
    assert value["best", 0, "i2i"] == value["a", 0, "i2i"] and value["best", 1, "i2i"] == value["b", 1, "i2i"]
    with pytest.raises(UserError, match="no arm c"):
        study.run(arms, composed={"two": ("a", "c")})
