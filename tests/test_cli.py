"""A mistake gets one message and a non-zero status. Anything else would raise out of `main`."""

import json
import shutil

import pytest
import torch
from PIL import Image

from tests.helpers import refused, run_study
from unireid import cli

DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "deep": lambda content: b"[" * 10**6,
    "hollow": lambda content: json.dumps(
        {key: json.loads(content)[key] for key in ("format", "version")}
    ).encode(),
    "newer": lambda content: content.replace(b'"version": ', b'"version": 9'),
}


@pytest.mark.parametrize(
    ("file", "damage"), [*(("model.json", name) for name in DAMAGE), ("weights.safetensors", "cut")]
)
def test_a_damaged_model(two_stage, tmp_path, capsys, file, damage):
    model = shutil.copytree(two_stage.folder / "model", tmp_path / "model")
    (model / file).write_bytes(DAMAGE[damage]((model / file).read_bytes()))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert str(model) in refused(capsys, "index", model, tmp_path, "--out", tmp_path / "index")


def test_a_folder_that_cannot_be_written(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "where a folder is needed" in refused(
        capsys, "study", "--profile", "smoke", "--out", tmp_path / "file"
    )


def test_too_little_memory(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cli, "_audit", lambda _: torch.empty(2**60, dtype=torch.uint8))
    assert "too little memory" in refused(capsys, "audit", tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        "image={library: timm, name: resnet18.a1_in1k, pretrained: true, width: null, "
        "mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}",
        "stage2.text={library: transformers, name: a/b, pretrained: true}",
    ],
)
@pytest.mark.slow
def test_no_network_for_pretrained_weights(tmp_path, monkeypatch, capfd, change):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("went to the network"))
    error = refused(capfd, "study", "--profile", "smoke", "--out", tmp_path, "--only", "00", "--set", change)
    assert "connect to the network" in error and "Traceback" not in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "42"], "no notebook 42"),
        (["--set", "epochs"], "KEY=VALUE"),
        (["--device", "cuda:99"], "no device"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, options, message):
    assert run_study(tmp_path, *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
