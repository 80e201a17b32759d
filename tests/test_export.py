"""The exported graphs, used as a program without unireid would use them."""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import unireid
from tests.helpers import CLIP, CNN, put_pictures, refused
from unireid.cli import main
from unireid.export import _portable
from unireid.models.model import ReidModel
from unireid.models.specs import ModelSpec, TextSpec
from unireid.models.storage import save
from unireid.models.tokenizer import Tokenizer

TEXTS = ["A red coat.", "", "a coat, " * 60, "red", "A RED  coat, a red coat"]
TEXTS += [
    "a woman\u2019s \u201cscarlet\u201d hat\uff0c",
    "a [SEP] red </s> <end_of_text> <|endoftext|> coat &amp;",
]
SMALL = {"library": "unireid", "name": "small", "pretrained": False}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model cannot read")
@pytest.mark.parametrize("kind", ["small", "clip", "siglip", "cnn and bert"])
def test_onnx_runtime_gives_our_embeddings_at_any_batch_size(kind, siglip, bert, tmp_path):
    image, text = {
        "small": (SMALL, SMALL),
        "clip": [CLIP | {"layers": 1}] * 2,
        "siglip": (dict(siglip.image), siglip.text),
        "cnn and bert": (
            CNN | {"pretrained": False, "layers": 1},
            bert.but(pooling="max", neck=True, layers=1),
        ),
    }[kind]
    heads = {"token_dim": 8, "branch": kind == "small"}
    spec = ModelSpec.parse({"image": image | {"size": [32, 16], "patch": 8}, "text": text, "heads": heads})
    save(ReidModel(spec), tmp_path / "model")
    out = tmp_path / "onnx"
    assert main(["export", str(tmp_path / "model"), "--out", str(out)]) == 0
    model, recipe = (
        unireid.load(tmp_path / "model", "cpu"),
        json.loads((out / "preprocessing.json").read_text()),
    )
    put_pictures(tmp_path, *(names := [f"{number}.png" for number in range(len(TEXTS))]))
    size = recipe["image"]["width"], recipe["image"]["height"]
    pixels = np.stack([Image.open(tmp_path / name).resize(size, Image.Resampling.BILINEAR) for name in names])
    captions = TEXTS[:-1] if kind == "small" else TEXTS  # The last has words too rare for its list.
    encoded = tokenizers.Tokenizer.from_file(str(out / recipe["text"]["tokenizer"])).encode_batch(captions)
    ids, mask = np.array([[each.ids, each.attention_mask] for each in encoded]).swapaxes(0, 1)
    images, texts = (onnxruntime.InferenceSession(out / recipe[side]["file"]) for side in ("image", "text"))
    for count in (1, len(captions)):
        for task in recipe["image"]["outputs"]:
            expected = model.embed_images([tmp_path / name for name in names[:count]], task)
            np.testing.assert_allclose(images.run([task], {"pixels": pixels[:count]})[0], expected, atol=1e-4)
        (found,) = texts.run(None, {"input_ids": ids[:count], "attention_mask": mask[:count]})
        np.testing.assert_allclose(found, model.embed_texts(captions[:count]), atol=1e-4)
    assert unireid.__file__.removesuffix("__init__.py").encode() not in (out / "image.onnx").read_bytes()


PIECES = [
    "red",
    "Woman",
    "'s",
    " ",
    "&",
    "amp;",
    "&#39;",
    "<",
    "end_of_text>",
    "\u00c3\u00a9",
    "\ufb01",
    "\u2019",
    "2",
]


@pytest.fixture(scope="module")
def clip_tokenizers():
    ours = Tokenizer(TextSpec(**CLIP))
    return ours, _portable(ours)


@given(st.lists(st.sampled_from(PIECES) | st.characters(max_codepoint=0xFFFF, codec="utf-8"), max_size=9))
def test_an_exported_clip_reads_any_text_as_we_do(clip_tokenizers, pieces):
    ours, exported = clip_tokenizers
    encoded = exported.encode(text := "".join(pieces))
    assert encoded.ids[1 : sum(encoded.attention_mask) - 1] == ours.words(text)


@pytest.mark.slow
def test_an_export_that_reads_other_words_is_not_written(tmp_path, monkeypatch, capsys):
    image = SMALL | {"size": [16, 12], "patch": 4}
    save(
        ReidModel(ModelSpec.parse({"image": image, "text": SMALL, "heads": {"token_dim": 0}})),
        tmp_path / "model",
    )
    monkeypatch.setattr("unireid.export._word_ids", lambda encoder: encoder.KNOWN | {"[UNK]": 255})
    assert "Nothing was written" in refused(capsys, "export", tmp_path / "model", "--out", tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


def test_a_folder_in_use_is_refused(tmp_path, capsys):
    (tmp_path / "image.onnx").write_text("mine")
    assert "would be lost" in refused(capsys, "export", "siglip", "--out", tmp_path)
