"""Towers are built as their libraries describe them, and say what text they cannot read."""

import json
import os
import sys

import numpy as np
import open_clip
import pytest
import torch
import transformers

from unireid import UserError
from unireid.models.model import ReidModel
from unireid.models.specs import ImageSpec, ModelSpec, TextSpec
from unireid.models.storage import load, save
from unireid.models.tokenizer import Tokenizer
from unireid.models.towers import ImageTower, TextTower

PICTURE = np.random.default_rng(0).integers(256, size=(28, 14, 3), dtype=np.uint8)
TINY = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 3}
CLIP = {"library": "open_clip", "pretrained": False, "layers": 1}
SHAPE = {"size": (28, 14), "patch": 14}


def model_of(image, text=None):
    return ReidModel(ModelSpec.parse({"image": image | SHAPE, "text": text, "heads": {"token_dim": 4}}))


@pytest.fixture
def hub_model(tmp_path):
    transformers.Dinov2Config(**TINY, image_size=28).save_pretrained(tmp_path / "dino")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "shirt", "cafe", "色"]
    transformers.BertTokenizer(
        {word: at for at, word in enumerate(words)}, do_lower_case=True
    ).save_pretrained(tmp_path / "bert")
    transformers.BertConfig(**TINY, vocab_size=10, intermediate_size=8).save_pretrained(tmp_path / "bert")
    tower = {"library": "transformers", "pretrained": False, "layers": 2}
    return model_of(*(tower | {"name": str(tmp_path / name)} for name in ("dino", "bert")))


def test_a_shortened_dinov2_and_bert_load_as_they_were_saved(hub_model, tmp_path):
    folder = tmp_path / (os.fsdecode(b"caf\xe9") if sys.platform == "linux" else "café")
    save(hub_model, folder)
    config = json.loads((folder / "image/config.json").read_text())
    (folder / "image/config.json").write_text(json.dumps(config | {"out_features": ["stage3"]}))  # format 1
    loaded, texts = load(folder, "cpu"), ["A red Café shirt", "a [SEP] hat"]
    assert np.array_equal(loaded.embed_images(PICTURE, "t2i"), hub_model.embed_images(PICTURE, "t2i"))
    assert np.array_equal(loaded.embed_texts(texts), hub_model.embed_texts(texts))


def test_text_that_becomes_unk_is_refused_or_named(hub_model):
    with pytest.raises(UserError, match="cannot read '红色'"):
        hub_model.embed_texts("红色")
    with pytest.warns(UserWarning, match="'蓝'.* 1 of 3 texts"):
        hub_model.embed_texts(["a shirt", "蓝 shirt", "café 色"])
    with pytest.warns(UserWarning, match="🔴"):
        assert np.isfinite(hub_model.embed_texts("a 🔴 shirt")).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fields", [{"library": "unireid", "name": "small"}, CLIP | {"name": "ViT-B-16"}])
def test_an_english_tokenizer_names_another_script(fields):
    tokenizer = Tokenizer(TextSpec.parse(fields))
    tokenizer(["a café-au-lait coat\N{EM DASH}long"])
    for texts in (["红色衬衫", "蓝色衬衫"], ["красная", "синяя"]):
        with pytest.warns(UserWarning, match=texts[0]):
            assert not torch.equal(*tokenizer(texts))


@pytest.mark.parametrize("name", ["ViT-B-16", "ViT-H-14", "ViT-g-14", "ViT-S-32-alt"])
def test_clip_towers_have_the_heads_and_mlp_that_open_clip_gives_them(name):
    with torch.device("meta"):
        theirs = open_clip.CLIP(**open_clip.get_model_config(name))
        image = ImageTower(ImageSpec.parse(CLIP | SHAPE | {"name": name})).trunk.net
        text = TextTower(TextSpec.parse(CLIP | {"name": name}), 8).trunk.net
    for pair in ((image, theirs.visual), (text, theirs)):
        ours, expected = (tower.transformer.resblocks[0] for tower in pair)
        assert ours.attn.num_heads == expected.attn.num_heads
        assert ours.mlp.c_fc.out_features == expected.mlp.c_fc.out_features


@pytest.mark.parametrize(
    ("name", "cause"),
    [("RN50", "layers"), ("ViT-B-16-SigLIP", "timm_model"), ("ViT-L-14-CLIPA", "pool_type")],
)
def test_another_kind_of_clip_tower_is_refused_with_the_cause(name, cause):
    with pytest.raises(UserError, match=cause):
        model_of(CLIP | {"name": name})


def test_a_model_of_format_1_keeps_the_heads_that_it_was_trained_with(tmp_path):
    old = model_of(CLIP | {"name": "ViT-B-16-plus-240", "head_width": 64})
    save(old, tmp_path)
    fields = json.loads((tmp_path / "model.json").read_text()) | {"version": 1}
    del fields["image"]["head_width"], fields["image"]["mlp_ratio"]
    fields["image"] |= {"name": "ViT-g-14", "width": 896, "dim": 640}
    (tmp_path / "model.json").write_text(json.dumps(fields))
    assert np.array_equal(load(tmp_path, "cpu").embed_images(PICTURE), old.embed_images(PICTURE))
