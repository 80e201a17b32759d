"""The exported graphs, used as a program without unireid would use them."""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers
from PIL import Image

import unireid
from tests.helpers import CLIP, CNN, put_pictures, refused
from unireid.cli import main
from unireid.models.model import ReidModel
from unireid.models.specs import ModelSpec
from unireid.models.storage import save

TEXTS = ["A red coat.", "", "a coat, " * 60, "red", "A RED  coat, a red coat"]
SMALL = {"library": "unireid", "name": "small", "pretrained": False}


@pytest.mark.slow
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
    put_pictures(tmp_path, *(names := [f"{number}.png" for number in range(5)]))
    size = recipe["image"]["width"], recipe["image"]["height"]
    pixels = np.stack([Image.open(tmp_path / name).resize(size, Image.Resampling.BILINEAR) for name in names])
    encoded = tokenizers.Tokenizer.from_file(str(out / recipe["text"]["tokenizer"])).encode_batch(TEXTS)
    ids, mask = np.array([[each.ids, each.attention_mask] for each in encoded]).swapaxes(0, 1)
    images, texts = (onnxruntime.InferenceSession(out / recipe[side]["file"]) for side in ("image", "text"))
    for count in (1, 5):
        for task in recipe["image"]["outputs"]:
            expected = model.embed_images([tmp_path / name for name in names[:count]], task)
            np.testing.assert_allclose(images.run([task], {"pixels": pixels[:count]})[0], expected, atol=1e-4)
        (found,) = texts.run(None, {"input_ids": ids[:count], "attention_mask": mask[:count]})
        np.testing.assert_allclose(found, model.embed_texts(TEXTS[:count]), atol=1e-4)
    assert unireid.__file__.removesuffix("__init__.py").encode() not in (out / "image.onnx").read_bytes()


def test_a_folder_in_use_is_refused(tmp_path, capsys):
    (tmp_path / "image.onnx").write_text("mine")
    assert "would be lost" in refused(capsys, "export", "siglip", "--out", tmp_path)
