import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

LOSSES = ["IAM", "TAL", "pair-only"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_the_toy_conflicts_only_if_captions_speak_of_one_image(lesson, loss):
    assert lesson["Toy"](loss, detail=0).train().readings()["cosine"] > 0.9
    assert lesson["Toy"](loss, detail=0.8).train().readings()["cosine"] < -0.9


def test_a_frozen_toy_moves_only_its_words(lesson):
    start, end = lesson["Toy"](), lesson["Toy"](frozen=True).train(20)
    assert torch.equal(start.images, end.images) and not torch.equal(start.words, end.words)


@given(st.sampled_from(LOSSES), st.floats(0, 5), st.floats(0, 5), st.floats(0, 1))
@pytest.mark.slow
def test_no_slider_position_breaks_the_toy(lesson, loss, identity, caption, detail):
    toy = lesson["Toy"](loss, identity, caption, detail).train(5)
    assert np.isfinite(list(toy.readings().values())).all()
