import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unireid.lab import Toy
from unireid.lab.toy import LOSSES

COSINE = "cosine of the pulls"


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_the_toy_conflicts_only_if_captions_speak_of_one_picture(loss):
    assert Toy(loss, detail=0).train().readings()[COSINE] > 0.9
    assert Toy(loss, detail=0.8).train().readings()[COSINE] < -0.9


def test_a_frozen_toy_moves_only_its_words():
    start, end = Toy(), Toy(frozen=True).train(20)
    assert torch.equal(start.pictures, end.pictures) and not torch.equal(start.words, end.words)


@given(st.sampled_from(list(LOSSES)), st.floats(0, 5), st.floats(0, 5), st.floats(0, 1))
@pytest.mark.slow
def test_no_slider_position_breaks_the_toy(loss, identity, caption, detail):
    assert np.isfinite(list(Toy(loss, identity, caption, detail).train(5).readings().values())).all()
