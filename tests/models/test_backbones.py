"""A backbone is the one that it names, with the weights that it names, or it is refused in a dry run."""

import json
import shutil

import huggingface_hub
import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
import transformers

from tests.helpers import CLIP, CNN, run_study
from unireid import UserError
from unireid.models import hub
from unireid.models.backbones import IMAGE_KINDS, TEXT_KINDS
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import ImageSpec, TextSpec
from unireid.models.tokenizer import Tokenizer
from unireid.models.towers import ImageTower, TextTower
from unireid.models.trunks import TransformersText, hub_config
from unireid.study.profiles import load_profile
from unireid.training import check_arm

TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def published(folder, kind, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **TINY, **fields)
    net = transformers.AutoModel.from_config(config).eval()
    net.save_pretrained(folder)
    return net


def image_spec(name, **fields):
    return ImageSpec(library="transformers", name=str(name), size=(32, 16), patch=8).but(**fields)


@pytest.mark.parametrize("kind", IMAGE_KINDS.split()[:-1])  # SigLIP has a test of its own.
def test_each_kind_of_image_backbone_gives_its_librarys_embeddings(tmp_path, kind):
    theirs = published(tmp_path, kind, patch_size=8, image_size=32)
    tower, pixels = ImageTower(image_spec(tmp_path)).eval(), 255 * torch.rand(2, 3, 32, 16)
    expected = theirs(tower.normalised(pixels), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(tower(pixels).pooled, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", TEXT_KINDS.split()[:-1])
def test_each_kind_of_text_backbone_gives_its_librarys_embeddings(tmp_path, kind):
    theirs = published(tmp_path, kind, vocab_size=20, pad_token_id=1)
    spec = TextSpec(library="transformers", name=str(tmp_path))
    ours = TransformersText(spec, hub_config(spec, None), True).eval()
    ids = torch.tensor([[2, 5, 6, 7, 3], [2, 8, 3, 0, 0]])
    expected = theirs(ids[1:, :3]).last_hidden_state[:, 0]
    torch.testing.assert_close(ours(ids, ids != 0).pooled[1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pretrained": "no_such_file.pth"}, "names weights"),
        (CNN | {"pretrained": "no_such_file.pth"}, "names weights"),
        (CLIP | {"pretrained": "no_such_file.pth"}, "is no file, and no tag"),
        (CLIP | {"name": "ViT-B-32", "pretrained": "openai"}, "need patch: 32"),
        (CNN | {"name": "resnet200", "pretrained": True}, "no pretrained weights"),
        (CNN | {"name": "vit_tiny_patch16_224"}, "only CNNs"),
        (CNN | {"name": "resnet18.a1_in1k", "pretrained": True}, r"need mean: \[0.485"),
        (CNN | {"layers": 9}, "does not run"),
        ({"pretrained": True}, "does not fit"),
    ],
)
def test_a_dry_run_refuses_a_tower_that_would_not_be_what_it_says(shared_study, changes, cause):
    with pytest.raises(UserError, match=cause):
        check_arm(shared_study.stage2(shared_study.stage1(image=changes)))


def test_a_dry_run_takes_sound_arms_and_leaves_the_random_state(shared_study):
    before = torch.get_rng_state()
    check_arm(shared_study.joint(shared_study.stage1(image=CNN)))
    assert torch.get_rng_state().equal(before)
    with pytest.raises(UserError, match="has 2 that can"):
        check_arm(shared_study.stage2(heads={"branch": 3}))


def test_weights_are_refused_with_another_normalisation_or_with_parts_missing(tmp_path, tmp_path_factory):
    published(tmp_path, "dinov2", patch_size=8, image_size=32)
    settings = {f"image_{name}": values for name, values in IMAGENET.items()}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=r"need mean: \[0.485, 0.456, 0.406\], std: \[0.229"):
        ImageTower(image_spec(tmp_path))
    spec = image_spec(tmp_path, **IMAGENET)
    ImageTower(spec)
    key, file = hub.key_of(spec), tmp_path / "model.safetensors"
    assert (
        hub.key_of(image_spec(shutil.copytree(tmp_path, tmp_path_factory.mktemp("a") / "moved"), **IMAGENET))
        == key
    )
    weights = safetensors.torch.load(file.read_bytes())
    del weights["layernorm.weight"]
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    assert hub.key_of(spec) != key
    with pytest.raises(UserError, match="lack 1 tensors"):
        ImageTower(spec)


@pytest.mark.slow
def test_the_dry_run_refuses_a_backbone_that_would_not_run(tmp_path, capsys):
    image = "image={library: timm, name: vit_tiny_patch16_224, pretrained: false}"
    assert run_study(tmp_path, "--dry-run", "--only", "02", "--set", image) == 1
    assert "only CNNs that take any size" in capsys.readouterr().err


def test_other_kinds_of_model_are_refused(tmp_path, siglip):
    transformers.SwinConfig().save_pretrained(tmp_path / "swin")
    with pytest.raises(UserError, match="is a swin"):
        ImageTower(image_spec(tmp_path / "swin"))
    file = shutil.copytree(siglip.text.name, tmp_path / "siglip2") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": "<pad>"}))
    with pytest.raises(UserError, match="unlike the first SigLIP"):
        TextTower(siglip.text.but(name=str(file.parent)), 16)


def test_a_hub_model_is_keyed_and_loaded_by_its_commit_offline(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--dino"
    nets = {
        commit: published(repository / "snapshots" / commit, "dinov2", patch_size=8, layerscale_value=scale)
        for commit, scale in (("a" * 40, 1.0), ("b" * 40, 2.0))
    }
    for commit in nets:
        (repository / "snapshots" / commit / "preprocessor_config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    spec = image_spec("some/dino")
    keys = set()
    for commit, pinned in (("b" * 40, {}), ("a" * 40, {"some/dino": "a" * 40})):
        monkeypatch.setattr(hub, "REVISIONS", pinned)
        keys.add(hub.key_of(spec))
        pixels = torch.ones(1, 3, 32, 16)
        found = ImageTower(spec).trunk.eval()(pixels).pooled
        torch.testing.assert_close(found, nets[commit](pixels).pooler_output, atol=1e-4, rtol=0)
    assert len(keys) == 2


def test_every_shipped_backbone_is_pinned():
    towers = [tower for spec in PRETRAINED.values() for tower in (spec.image, spec.text)]
    for profile in map(load_profile, ["laptop", "laptop_clip", "workstation", "paper"]):
        towers += profile.image, profile.stage1.text, profile.stage2.text
    assert set(map(hub.source, towers)) == set(hub.REVISIONS)


@pytest.mark.parametrize(
    "text",
    [
        "A WOMAN\u2019S \u201cred\u201d coat\uff0c a \ufb01ne one\u2026",
        "black &amp;amp; white, it&#39;s&nbsp;a caf&eacute;",
        "caf\u00c3\u00a9, woman\u00e2\u20ac\u2122s",
        "\ufeffa\tred\r\ncoat\x00 \u7ea2\u8272 \U0001f392",
    ],
)
def test_we_read_text_as_open_clip_does(text):
    ids = open_clip.tokenize(text)[0]
    assert Tokenizer(TextSpec(**CLIP)).words(text) == ids[1 : ids.argmax()].tolist()


def test_a_normalised_array_is_refused(two_stage):
    colours = np.random.default_rng(0).random((32, 16, 3))
    for image in (colours, 255 * colours):
        assert two_stage.model.embed_images(image).shape == (1, 16)
    normalised = (colours - IMAGENET["mean"]) / IMAGENET["std"]
    for image in (normalised, normalised.clip(0), torch.tensor(2 * colours - 1), [255 * colours - 120]):
        with pytest.raises(UserError, match="normalised"):
            two_stage.model.embed_images(image)
