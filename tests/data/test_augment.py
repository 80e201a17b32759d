import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import CLIP
from unireid.data.augment import ERASED, PAD, ImageAugmentation, TextAugmentation, draw
from unireid.models.specs import TextSpec
from unireid.models.tokenizer import Tokenizer


@given(st.integers(0, 999), st.integers(0, 12))
def test_augmentation_flips_and_crops_as_pillow_does(seed, shift):
    rng = np.random.default_rng(seed)
    pixels, draws = rng.integers(100, size=(1, 16, 8, 3), dtype=np.uint8), draw(1, rng)
    found = ImageAugmentation(shift=shift, erase=0.5)(pixels, draws)[0].permute(1, 2, 0).numpy()
    picture = Image.fromarray(pixels[0, :, ::-1] if draws[0, 0] < 0.5 else pixels[0])
    left, top = (int(share * (2 * shift + 1)) - shift for share in draws[0, 3:5])
    expected = np.asarray(picture.crop((left, top, left + 8, top + 16)))
    is_erased = (found == ERASED).all(axis=2)
    assert (found == expected)[~is_erased].all() and (draws[0, 5] < 0.5 or not is_erased.any())


def test_text_augmentation_has_rdes_rates_and_spares_the_ends():
    tokenizer = Tokenizer(TextSpec(**CLIP))
    ids = tokenizer(["red " * 50] * 400)
    changed = TextAugmentation()(ids.numpy(), tokenizer.vocabulary, np.random.default_rng(0))
    lengths = (changed != PAD).sum(dim=1)
    assert (changed[:, 0] == tokenizer.start).all() and (
        changed[range(400), lengths - 1] == tokenizer.end
    ).all()
    counts = [
        (changed == ids[0, 1]).sum(),
        (changed == tokenizer.vocabulary.mask).sum(),
        (52 - lengths).sum(),
    ]
    assert [count / 20000 for count in counts] == pytest.approx([0.8, 0.12, 0.04], abs=0.01)
