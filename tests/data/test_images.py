import struct

import numpy as np
import pytest
from PIL import Image

from unireid import UserError
from unireid.data.images import read_image, read_images


def test_postscript_under_a_pictures_name_is_not_run(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", "eps")
    with pytest.raises(UserError, match="not in a known format"):
        read_image(tmp_path / "a.jpg", (8, 8))


def test_a_tiny_picture_is_read_again_once_its_file_changes(tmp_path):
    for shade in (10, 200):
        Image.new("RGB", (8, 16), (shade,) * 3).save(tmp_path / "new.bmp")
        (tmp_path / "new.bmp").replace(tmp_path / "a.bmp")
        assert (read_images([tmp_path / "a.bmp"], (16, 8)) == shade).all()


def test_a_person_is_resized_whole(tmp_path):
    pixels = np.zeros((128, 64, 3), dtype=np.uint8)
    pixels[:8, :, 0] = pixels[-8:, :, 2] = 255
    Image.fromarray(pixels).save(tmp_path / "person.png")
    resized = read_image(tmp_path / "person.png", (32, 32))
    assert resized[0, 0].tolist() == [255, 0, 0] and resized[-1, -1].tolist() == [0, 0, 255]


def test_every_usual_kind_of_file_reads_as_the_same_picture(tmp_path):
    grey = Image.fromarray(np.linspace(0, 255, 32 * 16).reshape(32, 16).astype(np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=turned, quality=98)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    kinds = {"L": "png", "LA": "png", "RGBA": "png", "P": "gif", "CMYK": "jpg", "RGB": "webp"}
    for mode, suffix in kinds.items():
        grey.convert(mode).save(tmp_path / f"{mode}.{suffix}", quality=98)
    for file in tmp_path.iterdir():
        assert np.abs(read_image(file, (32, 16)) - np.asarray(grey, int)[..., None]).max() < 8, file.name


def test_a_turned_image_is_read_despite_a_bad_tag(tmp_path):
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHII", 0x11A, 10, 1, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + struct.pack("<Iii", 0, -1, 0)
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:, :16] = 255
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg", (32, 16))[[0, -1], 0, 0].tolist() == [255, 0]


def test_any_failure_of_a_decoder_names_the_file_and_the_cause(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image.Image, "getexif", lambda _: 1 / 0)
    with pytest.raises(UserError, match=r"a\.png: division by zero"):
        read_image(tmp_path / "a.png", (8, 8))


@pytest.mark.parametrize("size", [(1920, 1080), (640, 480), (352, 288)])
def test_a_whole_frame_is_no_crop(size):
    with pytest.raises(UserError, match="crops of one person"):
        read_image(Image.new("RGB", size), (8, 8))
    assert read_image(Image.new("RGB", size[::-1]), (8, 8)).shape == (8, 8, 3)
