"""A copy is known after it was resized or saved again."""

import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from unireid.data.audit import audit
from unireid.data.copies import LOOK, image_numbers, look_of


def numbers(images):
    looks = [look_of(np.asarray(image.resize((64, 128)))) for image in images]
    return image_numbers(
        pd.DataFrame(looks, columns=LOOK).assign(pixels=[zlib.crc32(look) for look in looks])
    )


@pytest.mark.parametrize(("scale", "quality"), [(1, 60), (2, 75), (0.75, 90)])
def test_a_test_image_that_is_in_train_in_another_form_is_a_fault(shared_study, tmp_path, scale, quality):
    paths = shared_study.data.table("sim_mix").drop_duplicates("person")["path"]
    for who, path in enumerate(paths):
        for split in ("train", "gallery"):
            (tmp_path / f"{split}/{split}{who}").mkdir(parents=True)
        with Image.open(path) as image:
            image.save(tmp_path / f"gallery/gallery{who}/a.png")
            copy = image.resize((round(scale * image.width), round(scale * image.height)))
            copy.save(tmp_path / f"train/train{who}/a.jpg", quality=quality)
    report = audit(tmp_path)
    assert len(report["datasets"][0]["faults"]["duplicates"]) == report["overlaps"][0]["people"] == len(paths)


def test_no_two_simulated_images_are_copies(shared_study):
    data = shared_study.data
    rows = pd.concat(map(data.table, data.roles.names))
    assert len(set(image_numbers(rows))) == len(rows)


def test_one_shape_in_other_colours_is_another_image():
    def drawn(colour):
        image = Image.new("RGB", (64, 128), "white")
        ImageDraw.Draw(image).ellipse((9, 20, 50, 110), colour)
        return image

    assert numbers(map(drawn, ["red", "green", "blue", "red"])).tolist() == [0, 1, 2, 0]


def test_a_mirrored_image_is_a_copy():
    noise = np.random.default_rng(0).integers(256, size=(2, 32, 16, 3), dtype=np.uint8)
    assert numbers(map(Image.fromarray, [*noise, noise[0, :, ::-1]])).tolist() == [0, 1, 0]


def test_near_hashes_are_found_among_many():
    rng = np.random.default_rng(0)
    bits = rng.random((5000, 256)) < 0.5
    copies = bits[:200] ^ (rng.random((200, 256)).argsort() < 10)
    looks = np.pad(np.packbits(np.vstack([bits, copies]), axis=1), [(0, 0), (0, 24)]).view(np.uint64)
    found = image_numbers(pd.DataFrame(looks, columns=LOOK).assign(pixels=range(1, 5201)))
    assert found[5000:].tolist() == found[:200].tolist() and len(set(found)) == 5000
