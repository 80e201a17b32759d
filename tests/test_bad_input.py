"""A mistake gets one message and a non-zero status. Anything else would raise out of `main`."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import pandas as pd
import pytest
from conftest import put_captions
from PIL import Image
from unireid.data.pictures import read_picture

from unireid import UserError, cli, limits
from unireid.data import read_dataset
from unireid.speed import inputs
from unireid.study.profiles import load_profile

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 14))


def refused(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 1
    error = capsys.readouterr().err
    assert error.count("unireid: ") == 1
    return error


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
def test_a_refusal_takes_little_memory(tmp_path, kind):
    file = inputs._written(kind, inputs.PAST.get(kind), tmp_path)
    inputs._read("caption", inputs._written("caption", 1, tmp_path.parent))  # loads the vocabulary
    tracemalloc.start()
    is_read, (_, peak) = inputs._read(kind, file)["read"], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not is_read and peak < 32 * 2**20


def test_aliases_below_the_limit_work():
    assert load_profile("demo").world.sets["sim_change_50"].val == 50


def test_a_huge_picture_is_refused_from_its_header(tmp_path, monkeypatch):
    for side in (8001, 20_000):  # The second is past Pillow's own limit too.
        Image.new("1", (side, side)).save(tmp_path / "huge.png")
        with monkeypatch.context() as patch, pytest.raises(UserError, match="64,000,000 pixels"):
            patch.setattr("PIL.ImageFile.ImageFile.load", None)
            read_picture(tmp_path / "huge.png", (8, 8))


def test_postscript_under_a_pictures_name_is_not_run(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", "eps")
    with pytest.raises(UserError, match="not in a known format"):
        read_picture(tmp_path / "a.jpg", (8, 8))


def test_a_long_caption_is_refused_wherever_it_comes_in(tmp_path, two_stage):
    long, file = "a" * (limits.CAPTION_LETTERS + 1), tmp_path / "a.csv"
    file.write_text(f"path,identity,caption\na.jpg,1,{long[1:]}\nb.jpg,1,{long}")
    with pytest.raises(UserError, match=r"^[^\n]*line 3: .*10,000\.$"):
        read_dataset(file)
    with pytest.raises(UserError, match="10,000"):
        two_stage.model.embed_texts([long])
    put_captions(tmp_path / "CUHK-PEDES", "reid_raw.json", [(1, "train", "a.jpg")])
    file = tmp_path / "CUHK-PEDES/reid_raw.json"
    file.write_text(file.read_text().replace("A hat.", long))
    with pytest.raises(UserError, match=r"record 1 captions: .*10,000"):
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


def test_text_that_is_not_utf8_is_named_by_its_line(tmp_path):
    (tmp_path / "a.csv").write_bytes("path,identity\na.jpg,1\nb.jpg,Zoë".encode("cp1252"))
    with pytest.raises(UserError, match=r"a\.csv, line 3: .*CSV UTF-8"):
        read_dataset(tmp_path / "a.csv")


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "deep": lambda content: b"[" * 10**6,
    "hollow": lambda content: json.dumps(
        {key: json.loads(content)[key] for key in ("format", "version")}
    ).encode(),
    "newer": lambda content: content.replace(b'"version": 1', b'"version": 99'),
}


@pytest.mark.parametrize(
    ("file", "damage"), [*(("model.json", name) for name in DAMAGE), ("weights.safetensors", "cut")]
)
def test_a_damaged_model(two_stage, tmp_path, capsys, file, damage):
    model = shutil.copytree(two_stage.folder / "model", tmp_path / "model")
    (model / file).write_bytes(DAMAGE[damage]((model / file).read_bytes()))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert str(model) in refused(capsys, "index", model, tmp_path, "--out", tmp_path / "index")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run(two_stage, tmp_path, capsys, damage):
    file = (
        shutil.copytree(two_stage.start.folder, tmp_path / "smoke/runs" / two_stage.start.folder.name)
        / "run.json"
    )
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert str(file) in refused(capsys, "study", "--profile", "smoke", "--out", tmp_path)


def test_a_folder_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "where a folder is needed" in refused(
        capsys, "study", "--profile", "smoke", "--out", tmp_path / "file"
    )


def test_too_little_memory(monkeypatch, capsys, tmp_path):
    import torch

    monkeypatch.setattr(cli, "_audit", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "too little memory" in refused(capsys, "audit", tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        "image={library: timm, name: resnet18.a1_in1k, pretrained: true, width: null}",
        "stage2.text={library: transformers, name: a/b, pretrained: true}",
    ],
)
def test_no_network_for_pretrained_weights(tmp_path, change):
    command = [
        sys.executable,
        "-m",
        "unireid",
        "study",
        "--profile",
        "smoke",
        "--out",
        tmp_path,
        "--only",
        "00",
    ]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([*command, "--set", change], env=offline, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("connect to the network") == 1
    assert "Traceback" not in done.stderr


def test_names_stay_text_in_every_kind_of_table(open_study, capsys):
    study = open_study()
    study.show(pd.DataFrame({"=2+2": ["=1+1", "a_b 5%"]}, index=["@me", "<b>"]), "names", "50% of a_b")
    assert (study.folder / "tables/test_names.csv").read_text().startswith("index,'=2+2,source\n'@me,'=1+1,")
    latex = (study.folder / "tables/test_names.tex").read_text()
    assert r"a\_b 5\%" in latex and r"50\% of a\_b" in latex
