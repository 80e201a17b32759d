import numpy as np
import pandas as pd
import pytest
from PIL import Image

from unireid import views
from unireid.lab import Toy
from unireid.views.spaces import layout
from unireid.views.style import save_figure


@pytest.mark.slow
def test_the_controls_train_and_go_back(tmp_path):
    controls = views.ToyControls()
    start = controls.picture.value
    controls.play.value = 1
    assert controls.toy.steps and controls.picture.value != start
    controls.play.value = 0
    assert controls.picture.value == start
    views.toy_animation(Toy(), tmp_path / "toy.gif")
    assert Image.open(tmp_path / "toy.gif").n_frames > 10


@pytest.mark.xdist_group("explorer")  # where UMAP is loaded already
@pytest.mark.parametrize("points", [1, 2, 3, 4, 20])
@pytest.mark.slow
def test_any_number_of_points_has_a_layout(points):
    places = layout(np.random.default_rng(0).normal(size=(points, 8)).astype(np.float32))
    assert places.shape == (points, 2) and np.isfinite(places).all()
    assert len(np.unique(places, axis=0)) == points


def test_captions_are_not_read_as_mathematics(shared_study, tmp_path):
    table = shared_study.data.training(["sim_witness"])
    figure = views.people(table.assign(captions=[[r"$\frac$ <b>"]] * len(table)))
    save_figure(figure, tmp_path / "people.png", r"$\frac$")
    assert figure.axes[0].get_xlabel() == r"$\frac$ <b>"
    with Image.open(tmp_path / "people.png") as picture:
        assert picture.width > 500


def test_only_overlapping_scores_are_hatched(shared_study, two_stage):
    scores = shared_study.run({"ours": two_stage.arm}).map.assign(marks=["overlap: 2 people", "simulated"])
    assert [bool(bar.get_hatch()) for bar in views.bars(scores).axes[0].patches] == [True, False]


def test_a_lead_under_1_map_is_called_level():
    rows = pd.DataFrame({"arm": list("abab"), "task": ["i2i"] * 2 + ["t2i"] * 2, "value": [9, 9.5, 9, 11]})
    title = views.bars(rows.assign(benchmark="x", marks="")).get_suptitle()
    assert "2 arms are level in I2I and b leads in T2I" in title
