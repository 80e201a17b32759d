import json
import shutil
import socket

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image

import unireid
from tests.helpers import CLIP, VIT, golden
from unireid import UserError
from unireid.data.augment import PAD
from unireid.data.simulation.people import Look, describe, invent_person
from unireid.models.clip import ClipImage, ClipText, resize_positions
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec
from unireid.models.storage import save
from unireid.models.tokenizer import Tokenizer, WordTokenizer
from unireid.models.towers import ImageTower, TextTower

CAPTIONS = [
    "",
    "red " * 75,
    "red " * 76,
    "red " * 200,
    "a 🎒 and a ☂",
    "dr jekyll",
    "a <end_of_text> [SEP] coat",
]


def test_position_resize_and_tokenizer_match_the_official_code():
    case = golden("rde_misc")["position_resize"]
    given, expected = (torch.tensor(case[name], dtype=torch.float64) for name in ("input", "output"))
    torch.testing.assert_close(resize_positions(given, tuple(case["new_grid"])), expected)
    for case in golden("rde_misc")["tokenizer"]["cases"]:
        assert Tokenizer(TextSpec(**CLIP)).words(case["text"]) == case["ids"]


def test_opened_clip_towers_agree_with_open_clip():
    image, pixels = ClipImage(ImageSpec(**CLIP, size=(48, 16), patch=8), False), torch.randn(2, 3, 48, 16)
    torch.testing.assert_close(image(pixels).pooled, image.net(pixels))
    text, ids = ClipText(TextSpec(**CLIP), False), open_clip.tokenize(["a red coat", "a man"])
    found = text(ids, ids != 0)
    torch.testing.assert_close(found.pooled, text.net(ids))

    last, seen = text.net.transformer.resblocks[-1], []
    last.ln_1.register_forward_hook(lambda _, __, output: seen.append(output))
    text.net(ids)
    reference = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    reference.load_state_dict(last.attn.state_dict())
    attention = reference(seen[0], seen[0], seen[0], attn_mask=text.net.attn_mask)[1]
    torch.testing.assert_close(found.attention, attention[[0, 1], ids.argmax(dim=1)])


@pytest.fixture(params=["open_clip", "timm", "transformers", "unireid"])
def model(request, tmp_path):
    """Tiny towers of each library. The transformers ones come from folders that stand for the hub."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "coat"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(
        tmp_path / "hub/bert"
    )
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertConfig(vocab_size=8, intermediate_size=16, **shape).save_pretrained(
        tmp_path / "hub/bert"
    )
    transformers.Dinov2Config(patch_size=8, image_size=32, **shape).save_pretrained(tmp_path / "hub/dino")
    bert = {"library": "transformers", "name": str(tmp_path / "hub/bert")}
    image, text = {
        "open_clip": (CLIP, CLIP),
        "unireid": 2 * ({"library": "unireid", "name": "small"},),
        "timm": (
            {"library": "timm", "name": "resnet18", "layers": 1, "dim": 8, "neck": True},
            bert | {"pooling": "max"},
        ),
        "transformers": ({"library": "transformers", "name": str(tmp_path / "hub/dino")}, bert),
    }[request.param]
    image = ImageSpec(**image | {"pretrained": False}, size=(48, 16), patch=8)
    return ReidModel(
        ModelSpec(image=image, text=TextSpec(**text | {"pretrained": False}), heads=HeadSpec(token_dim=8))
    )


@pytest.mark.slow
def test_a_saved_model_embeds_a_loose_picture_offline(model, tmp_path, monkeypatch):
    Image.effect_noise((64, 128), 50).save(picture := tmp_path / "loose.png")
    save(model, tmp_path / "model")
    shutil.rmtree(tmp_path / "hub")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("went to the network"))
    loaded = unireid.load(tmp_path / "model", "cpu")
    for task in ("i2i", "t2i"):
        np.testing.assert_array_equal(
            loaded.embed_images([picture], task), model.embed_images([picture], task)
        )
    np.testing.assert_array_equal(loaded.embed_texts(CAPTIONS), model.embed_texts(CAPTIONS))


def test_odd_captions_give_unit_rows_whatever_shares_their_batch(model):
    together = model.embed_texts(CAPTIONS)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, rtol=1e-5)
    np.testing.assert_allclose(
        together, np.concatenate([model.embed_texts([text]) for text in CAPTIONS]), atol=1e-5
    )
    tokenizer = model.text.tokenizer
    for ids in tokenizer(CAPTIONS):
        assert (ids == tokenizer.end).sum() == 1 and ids[ids != PAD][-1] == tokenizer.end
    assert tokenizer.share_cut(CAPTIONS) == 2 / 7


def test_a_letter_of_several_tokens_is_spelt_once():
    assert "".join(Tokenizer(TextSpec(**CLIP)).spelt("红色 née")) == "红色née"


def test_the_pretrained_small_towers_name_a_cure_that_works():
    spec = ImageSpec(library="unireid", name="small", size=(96, 48))
    with pytest.raises(UserError, match="pretrained: false"):
        ImageTower(spec)
    assert ImageTower(spec.but(pretrained=False))(torch.zeros(1, 3, 96, 48)).tokens.shape == (1, 12, 64)


def test_a_missing_damaged_or_newer_model_is_named(two_stage, tmp_path):
    with pytest.raises(UserError, match="holds no model"):
        unireid.load(tmp_path)
    folder = shutil.copytree(two_stage.folder / "model", tmp_path / "model")
    (folder / "weights.safetensors").write_bytes(b"broken")
    with pytest.raises(UserError, match="damaged"):
        unireid.load(folder)
    (folder / "model.json").write_text(json.dumps({"format": "model", "version": 99}))
    with pytest.raises(UserError, match="newer"):
        unireid.load(folder)


def test_openais_weights_get_quick_gelu_under_either_name():
    tower = ClipText(TextSpec(**CLIP | {"name": "ViT-B-16", "pretrained": True}), False)
    assert any(isinstance(part, open_clip.transformer.QuickGELU) for part in tower.modules())


@pytest.mark.parametrize(("size", "patch"), [((384, 128), 16), ((256, 128), 16)])
@pytest.mark.slow
def test_pretrained_clip_is_resized_and_comes_back_with_its_grid_and_activation(
    tmp_path, monkeypatch, size, patch
):
    shape = {"layers": 1, "width": 128, "patch_size": patch, "image_size": 14 * patch}
    source = open_clip.CLIP(128, shape, {"layers": 1, "width": 128, "heads": 2}, quick_gelu=True)
    monkeypatch.setattr(open_clip, "create_model", lambda *_, **__: source)
    monkeypatch.setattr("unireid.models.clip.download_pretrained_from_hf", lambda *_, **__: "file")
    tower = CLIP | {"name": "ViT-B-16", "pretrained": "openai", "width": 128, "layers": 1}
    model = ReidModel(
        ModelSpec(image=ImageSpec(**tower, size=size, patch=patch), text=TextSpec(**tower), heads={})
    )
    expected = resize_positions(source.visual.positional_embedding, (size[0] // patch, size[1] // patch))
    assert model.image.trunk.net.positional_embedding.equal(expected)
    save(model, tmp_path / "model")
    monkeypatch.setattr(open_clip, "create_model", lambda *_, **__: pytest.fail("went for the weights again"))
    loaded, ids = unireid.load(tmp_path / "model", "cpu"), open_clip.tokenize(["a red coat"])
    torch.testing.assert_close(loaded.text.trunk(ids, ids != 0).pooled, source.encode_text(ids))
    Image.effect_noise((64, 128), 50).save(picture := tmp_path / "loose.png")
    np.testing.assert_array_equal(loaded.embed_images([picture]), model.embed_images([picture]))


@pytest.mark.slow
def test_the_small_tower_knows_every_simulated_word_and_tells_others_apart():
    rng, tokenizer = np.random.default_rng(0), WordTokenizer()
    captions = (describe(invent_person(rng), Look(True, True, True), 0.9, rng) for _ in range(2000))
    assert set(tokenizer.split(" ".join(captions))) == set(tokenizer.KNOWN)
    others = tokenizer.encode("scarlet hat 红色")
    assert (
        len(set(others)) == 3 and max(tokenizer.KNOWN.values()) < min(others) <= max(others) < tokenizer.SIZE
    )


def test_attention_is_fused_wherever_it_is_not_read(bert, shared_study, monkeypatch):
    fused, calls = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    ImageTower(shared_study.profile.image.but(**VIT)).eval()(torch.zeros(1, 3, 32, 16))
    assert len(calls) == 2
    tower, ids = TextTower(bert, 16).trunk.eval(), torch.tensor([[2, 5, 6, 3], [2, 7, 3, 0]])
    found = tower(ids, ids != 0)
    assert len(calls) == 2 + 2
    tower.net.set_attn_implementation("eager")
    plain = tower.net(input_ids=ids, attention_mask=ids != 0, output_attentions=True)
    torch.testing.assert_close(found.tokens, plain.last_hidden_state)
    torch.testing.assert_close(found.attention, plain.attentions[2][:, :, 0].mean(dim=1))
