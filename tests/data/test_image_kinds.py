"""A picture means what it shows, whatever its bit depth, transparency or container."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import ROOT
from unireid import UserError
from unireid.data.images import is_one_image, read_image

SIZE = (32, 16)
RAMP = np.linspace(0, 1, 32 * 16).reshape(SIZE)
COLOURS = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)


def read_saved(pixels, file, **options):
    Image.fromarray(pixels).save(file, **options)
    return read_image(file, SIZE)


def test_plain_rgb_is_only_resized(tmp_path):
    Image.fromarray(COLOURS).save(tmp_path / "a.png")
    expected = Image.fromarray(COLOURS).resize((5, 9), Image.Resampling.BILINEAR)
    assert np.array_equal(read_image(tmp_path / "a.png", (9, 5)), expected)


@pytest.mark.parametrize("levels", [(0, 255), (60, 180), (10, 20)])
@pytest.mark.parametrize(
    ("kind", "factor", "suffix"),
    [("u2", 257, "png"), (">u2", 257, "tif"), ("i4", 257, "tif"), ("f4", 1 / 255, "tif"), ("f4", 1, "tif")],
)
def test_a_deeper_copy_reads_as_its_8_bit_original(tmp_path, levels, kind, factor, suffix):
    grey = np.interp(RAMP, [0, 1], levels).round()
    assert (read_saved((grey * factor).astype(kind), tmp_path / f"a.{suffix}") == grey[..., None]).all()


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("u2", 7700, 7900), ("u2", 0, 4095), ("i4", 10**6, 10**6 + 999), ("f4", 20, 35), ("f4", -1, 1)],
)
def test_a_narrow_range_keeps_its_detail(tmp_path, kind, low, high):
    ramp = (low + RAMP * (high - low)).astype(kind)
    found = read_saved(ramp, tmp_path / ("a.png" if kind == "u2" else "a.tif"))
    assert np.abs(found - 255 * RAMP[..., None]).max() < 2


def test_a_missing_measurement_is_black():
    assert read_image(np.where(RAMP > 0.9, np.nan, RAMP), SIZE)[-1, -1].tolist() == [0, 0, 0]


def test_16_bit_colour_is_read_unless_its_detail_would_be_lost(tmp_path):
    def png(values):  # Pillow cannot write one.
        rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
        chunks = [b"IHDR" + struct.pack(">IIBBBBB", 16, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
        parts = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
        return tmp_path / "deep.png"

    assert np.abs(read_image(png(RAMP * 65535), SIZE) - 255 * RAMP[..., None]).max() <= 1
    with pytest.raises(UserError, match=r"deep\.png.*16-bit"):
        read_image(png(7700 + RAMP * 200), SIZE)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif"), ("P", "gif")])
def test_what_is_transparent_does_not_count(tmp_path, mode, suffix):
    is_person, found = RAMP > 0.5, []
    for hidden in (0, 255):
        picture = Image.fromarray(np.where(is_person, 90, hidden).astype(np.uint8)).convert(mode)
        if mode != "P":
            picture.putalpha(Image.fromarray(is_person))
        picture.save(tmp_path / f"a.{suffix}", **{"transparency": hidden} if mode == "P" else {})
        found.append(read_image(tmp_path / f"a.{suffix}", SIZE))
    assert np.array_equal(*found) and np.unique(found).tolist() == [90, 128]


def test_a_phone_photo_is_read_upright(tmp_path):
    photo = ROOT / "tests/golden/turned_ramp.HEIC"  # RAMP on its side, with a tag that turns it back
    found = read_image(photo, SIZE)
    assert np.abs(found - 255 * RAMP[..., None]).max() < 8
    (tmp_path / "cut.heic").write_bytes(photo.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"cut\.heic"):
        read_image(tmp_path / "cut.heic", SIZE)


def test_a_picture_in_memory_reads_as_its_file(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    assert np.array_equal(read_saved(np.rot90(COLOURS), tmp_path / "a.png", exif=turned), COLOURS)
    with Image.open(tmp_path / "a.png") as opened:
        for source in (opened, opened, COLOURS, COLOURS / 255, COLOURS.astype(int), torch.tensor(COLOURS)):
            assert is_one_image(source) and np.array_equal(read_image(source, SIZE), COLOURS)
    assert not is_one_image(COLOURS[None]) and not is_one_image(np.array(["a.png"]))
    with pytest.raises(UserError, match="height, width, channels"):
        read_image(COLOURS.transpose(2, 0, 1), SIZE)
