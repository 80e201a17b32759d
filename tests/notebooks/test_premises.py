"""How notebook 00 measures its premises."""

import pytest

from tests.notebooks.cells import run_cells
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.study.profiles import load_profile


@pytest.mark.slow
def test_the_shipped_start_is_aligned_and_can_learn_to_see_what_comes_and_goes(open_study):
    target = {"people": {"plaza": 400}, "captions": 1, "val": 100}
    data = open_study(overrides={"world.sets.sim_witness": target}).data
    names = run_cells("00", "def train_detector", "def visibility", "def times_chance", data=data)
    demo, captions = load_profile("demo"), data.benchmarks["val"][-1]
    spec = ModelSpec(image=demo.image, text=demo.stage2.text, heads=HeadSpec(token_dim=0))
    untrained = spec.but(text={"pretrained": False})
    assert names["times_chance"](spec, captions) > 5 > 2 > names["times_chance"](untrained, captions)
    assert (names["visibility"](demo.image, captions, steps=200) > 75).tolist() == [True] * 3
