import json
import shutil
import socket

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from unireid.data.pictures import read_picture
from unireid.models.features import NOT_A_CANDIDATE, Features

import unireid
from conftest import golden
from unireid import UserError
from unireid.data.augment import PAD, TextAugmentation
from unireid.models.clip import ClipImage, ClipText, resize_positions
from unireid.models.heads import TokenHead
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec
from unireid.models.storage import save
from unireid.models.tokenizer import Tokenizer
from unireid.models.towers import ImageTower

MISC = golden("rde_misc")
CLIP = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": False, "width": 16, "layers": 2}
CAPTIONS = [
    "",
    "red " * 75,
    "red " * 76,
    "red " * 200,
    "a 🎒 and a ☂",
    "dr jekyll",
    "a <end_of_text> [SEP] coat",
]


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def official_head(case):
    names = {
        "fc": "skip",
        "linear": "skip",
        "mlp.layers.0": "mlp.0",
        "mlp.bns.0": "mlp.1",
        "mlp.layers.1": "mlp.3",
    }
    weights = {
        f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}": double(value)
        for key, value in case["weights"].items()
    }
    head = TokenHead(4, 6).double()
    head.load_state_dict(weights)
    return head


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_image_head_matches_the_official_code(mode):
    case = MISC["tse_image"]
    tokens, attention = double(case["tokens"]), double(case["class_attention_row"])
    selected = Features(tokens[:, 0], tokens[:, 1:], attention[:, 1:]).top(3)
    torch.testing.assert_close(
        official_head(case).train(mode == "train")(selected), double(case[f"output_{mode}"])
    )


def test_text_head_matches_the_official_code():
    case = MISC["tse_text"]
    tokens, ids = double(case["tokens"]), torch.tensor(case["token_ids"])
    attention = double(case["end_token_attention_row"]).masked_fill(
        (ids == 0) | (ids >= 49406), NOT_A_CANDIDATE
    )
    words = (attention != NOT_A_CANDIDATE).sum(dim=1)
    found = official_head(case).eval()(Features(tokens[:, 0], tokens, attention).top(4), words)
    torch.testing.assert_close(found, double(case["output_eval"]))


def test_position_resize_and_tokenizer_match_the_official_code():
    case = MISC["position_resize"]
    torch.testing.assert_close(
        resize_positions(double(case["input"]), tuple(case["new_grid"])), double(case["output"])
    )
    for case in MISC["tokenizer"]["cases"]:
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


def test_text_augmentation_has_rdes_rates_and_spares_the_ends():
    tokenizer = Tokenizer(TextSpec(**CLIP))
    ids = tokenizer(["red " * 50] * 400)
    changed = TextAugmentation()(ids.numpy(), tokenizer.vocabulary, np.random.default_rng(0))
    lengths = (changed != PAD).sum(dim=1)
    assert (changed[:, 0] == tokenizer.start).all() and (
        changed[range(400), lengths - 1] == tokenizer.end
    ).all()
    counts = [
        (changed == ids[0, 1]).sum(),
        (changed == tokenizer.vocabulary.mask).sum(),
        (52 - lengths).sum(),
    ]
    assert [count / 20000 for count in counts] == pytest.approx([0.8, 0.12, 0.04], abs=0.01)


def test_a_person_is_resized_whole(tmp_path):
    pixels = np.zeros((128, 64, 3), dtype=np.uint8)
    pixels[:8, :, 0] = pixels[-8:, :, 2] = 255
    Image.fromarray(pixels).save(tmp_path / "person.png")
    resized = read_picture(tmp_path / "person.png", (32, 32))
    assert resized[0, 0].tolist() == [255, 0, 0] and resized[-1, -1].tolist() == [0, 0, 255]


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


@pytest.mark.parametrize(("size", "patch"), [((384, 128), 16), ((256, 128), 16), ((96, 48), 12)])
def test_pretrained_clip_is_resized_and_comes_back_with_its_grid_and_activation(
    tmp_path, monkeypatch, size, patch
):
    shape = {"layers": 1, "width": 128, "patch_size": patch, "image_size": 14 * patch}
    source = open_clip.CLIP(128, shape, {"layers": 1, "width": 128, "heads": 2}, quick_gelu=True)
    monkeypatch.setattr(open_clip, "create_model", lambda *_, **__: source)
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
