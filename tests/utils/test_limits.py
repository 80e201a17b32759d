import runpy
import struct
import tracemalloc
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.helpers import ROOT, put_captions, refused
from unireid import UserError
from unireid.data import read_dataset
from unireid.data.images import read_image
from unireid.study.profiles import load_profile
from unireid.utils import errors as limits

inputs = SimpleNamespace(**runpy.run_path(ROOT / "scripts/benchmark_inputs.py"))
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 14))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "10,000 values"),
        ("a: &a [*a]", "10,000 values"),
        ("a: " + "[" * 5000 + "]" * 5000, "16 levels"),
        ("#" * 2**20 + "\n", "past the limit of 1 "),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: 2026-99-99", "not valid YAML"),
        ("extends: smoke\nstage2: {epoch: 3}", "no setting stage2.epoch"),
        ("extends: smoke\nimage: {size: [80000, 80000]}", "2048"),
        ("extends: smoke\ndata: {i2i: [people.csv]}", "own: "),
        ("extends: smoke\ndata: {own: {shop: gone.csv}, i2i: [shop]}", "gone.csv does not exist"),
        ("extends: smoke\ndata: {own: {shop: gone.csv}}", "shop has no role"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_profile(tmp_path, capsys, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in refused(capsys, "study", "--profile", tmp_path / "mine.yaml", "--out", tmp_path)


@pytest.mark.parametrize("kind", inputs.USUAL)
@pytest.mark.slow
def test_a_refusal_takes_little_memory(tmp_path, kind):
    file = inputs._written(kind, inputs.PAST.get(kind), tmp_path)
    inputs._read("caption", inputs._written("caption", 1, tmp_path.parent))  # loads the vocabulary
    tracemalloc.start()
    is_read, (_, peak) = inputs._read(kind, file)["read"], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not is_read and peak < 32 * 2**20


def test_aliases_below_the_limit_work():
    assert load_profile("demo").world.sets["sim_far"].val == 120


def test_a_huge_picture_is_refused_from_its_header(tmp_path, monkeypatch):
    for side in (8001, 20_000):  # The second is past Pillow's own limit too.
        Image.new("1", (8, 8)).save(file := tmp_path / "huge.bmp")
        content = file.read_bytes()
        file.write_bytes(content[:18] + struct.pack("<ii", side, side) + content[26:])
        with monkeypatch.context() as patch, pytest.raises(UserError, match="64,000,000 pixels"):
            patch.setattr("PIL.ImageFile.ImageFile.load", None)
            read_image(file, (8, 8))


def test_a_long_caption_is_refused_wherever_it_comes_in(tmp_path, two_stage):
    long, file = "a" * (limits.CAPTION_LETTERS + 1), tmp_path / "a.csv"
    file.write_text(f"path,identity,caption\na.jpg,1,{long[1:]}\nb.jpg,1,{long}")
    with pytest.raises(UserError, match=r"used: 1\n.*line 3: .*10,000\.$"):
        read_dataset(file)
    with pytest.raises(UserError, match="10,000"):
        two_stage.model.embed_texts([long])
    put_captions(tmp_path / "CUHK-PEDES", "reid_raw.json", [(1, "train", "a.jpg")])
    file = tmp_path / "CUHK-PEDES/reid_raw.json"
    file.write_text(file.read_text().replace("A hat.", long))
    with pytest.raises(UserError, match=r"record 1: .*10,000"):
        read_dataset(file.parent)


def test_huge_or_deep_annotations(tmp_path, monkeypatch):
    put_captions(tmp_path / "CUHK-PEDES", "reid_raw.json", [(1, "train", "a.jpg")])
    (tmp_path / "CUHK-PEDES/reid_raw.json").write_text("[" * 2**21)
    with pytest.raises(UserError, match="nested past"):
        read_dataset(tmp_path / "CUHK-PEDES")
    for kind, path in (("annotation file", "CUHK-PEDES"), ("CSV", "CUHK-PEDES/reid_raw.json")):
        monkeypatch.setitem(limits.MEBIBYTES, kind, 1)
        with pytest.raises(UserError, match=r"2\.0 MiB, past the limit"):
            read_dataset(tmp_path / path)
