"""Against the official RDE code, whose outputs for `official_weights` are in golden/rde_model.json."""

import zlib

import numpy as np
import pytest
import torch

import unireid
from tests.helpers import golden, put_pictures, same_weights
from unireid import UserError
from unireid.assess import assess
from unireid.data.augment import PAD
from unireid.data.trained_on import read_record
from unireid.models.official import SAFE_TORCH, import_official, official_spec
from unireid.study import Claim
from unireid.training.recipes import Matching

SIZE = (96, 32)
pytestmark = pytest.mark.skipif(torch.__version__ < SAFE_TORCH, reason="this torch is refused such files")


def official_weights(layout):
    def drawn(name, shape):
        values = torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()
        is_gain = len(shape) == 1 and name.endswith(("weight", "running_var"))
        return 1 + 0.1 * values if is_gain else 0.1 * values

    return {name: drawn(name, shape) for name, shape in layout.items()}


def inputs(lengths):
    rng = np.random.RandomState(0)
    pixels = torch.tensor(rng.randint(256, size=(len(lengths), 3, *SIZE)), dtype=torch.uint8)
    ids = torch.full((len(lengths), 77), PAD)
    for row, words in zip(ids, lengths, strict=True):
        row[: words + 2] = torch.tensor([49406, *rng.randint(1, 49405, words), 49407])
    return pixels, ids, torch.tensor([0, 0, 1, 2])


@pytest.fixture(scope="module")
def weights():
    return official_weights(golden("rde_model")["layout"])


@pytest.fixture(scope="module")
def checkpoint(weights, tmp_path_factory):
    torch.save({"model": weights, "epoch": 60}, file := tmp_path_factory.mktemp("rde") / "best.pth")
    return file


@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.slow
def test_tokens_heads_and_losses_are_the_official_ones(checkpoint, mode):
    case, model = golden("rde_model")[mode], import_official(checkpoint, SIZE).train(mode == "train")
    pixels, ids, people = inputs(case["words"])
    image, text = model.image_heads(model.image_tokens(pixels)), model.text_heads(ids)
    found = {
        "image tokens": model.image(pixels).tokens[:, :3, :8],
        "text tokens": model.text(ids).tokens[:, :3, :8],
    }
    for head in image:
        found |= {f"image {head} head": image[head][:, :8], f"text {head} head": text[head][:, :8]}
        found[f"{head} loss"] = Matching()(image[head], text[head], people).sum()
    expected = {name: torch.tensor(values) for name, values in case["outputs"].items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_irra_from_several_gpus_in_half_precision_has_the_global_head_alone(weights, tmp_path):
    own = {name: each.half() for name, each in weights.items() if name.startswith("base_model")}
    own |= {
        "base_model.visual.positional_embedding": torch.zeros(193, 128),
        "ln_post.weight": torch.zeros(512),
    }
    torch.save({"model": {f"module.{name}": each for name, each in own.items()}}, tmp_path / "best.pth")
    model = unireid.load(tmp_path / "best.pth", "cpu")
    assert model.embed_texts(["a red coat"]).shape == (1, 512) and model.spec.image.size == (384, 128)
    assert model.image.trunk.net.ln_post.weight.equal(own["base_model.visual.ln_post.weight"].float())
    put_pictures(tmp_path / "people", *(f"{who}/{shot}.png" for who in "ab" for shot in "12"))
    with pytest.warns(UserWarning, match="nobody is left out"):
        assert assess(tmp_path / "best.pth", tmp_path / "people")[
            ["task", "queries"]
        ].to_numpy().tolist() == [["i2i", 4]]


@pytest.mark.parametrize("size", [(256, 128), (224, 224), (256, 192)])
def test_a_checkpoint_of_another_size_opens_at_that_size(weights, tmp_path, size):
    positions = {"base_model.visual.positional_embedding": torch.zeros(size[0] * size[1] // 256 + 1, 128)}
    torch.save(weights | positions, tmp_path / "best.pth")
    if size == (256, 192):  # It has as many patches as 384 x 128.
        (tmp_path / "configs.yaml").write_text("img_aug: true\nimg_size: !!python/tuple\n- 256\n- 192\nlr: 1")
    assert official_spec(tmp_path / "best.pth").image.size == size


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file's code was run",)


def test_other_files_are_refused_with_the_reason(checkpoint, tmp_path):
    file = tmp_path / "other.pth"
    for content, reason in (
        ({"model": Trap()}, "could run code"),
        ({"a": torch.ones(1)}, "not an RDE"),
        ([], "no weights"),
    ):
        torch.save(content, file)
        with pytest.raises(UserError, match=reason):
            unireid.load(file)
    for content in (b"", b"text", checkpoint.read_bytes()[:9999]):
        file.write_bytes(content)
        with pytest.raises(UserError, match="not a whole file"):
            unireid.load(file)
    with pytest.raises(UserError, match=r"12 patches of 16 pixels.*configs.yaml"):
        unireid.load(checkpoint)


@pytest.mark.slow
def test_a_checkpoint_is_an_arm_that_needs_no_training_and_a_start(open_study, checkpoint):
    given = {"rde": {"file": str(checkpoint), "target": "sim_witness", "size": SIZE}}
    study = open_study(seeds=[0, 1], overrides={"checkpoints": given})
    arms = study.or_checkpoints({"rde": study.stage2(frozen=False), "ours": study.stage1()})
    results = study.run(arms)
    study.judge(results, Claim(id="1", claim="Ours is better", task="i2i", better="ours", worse="rde"))
    assert list(results.not_run) == ["ours"] and len(list(study.runs.folder.glob("stage*"))) == 1
    photo = results.map.query("task == 'i2i'")
    assert photo["marks"].str.contains("overlap.*imported weights").tolist() == [True, True]

    tuned = study.train(study.stage2(arms["rde"], epochs=1))
    assert same_weights(tuned.model.image, import_official(checkpoint, SIZE).image)
    assert not same_weights(tuned.model.text, tuned.start.model.text)
    with pytest.warns(UserWarning, match="no full record"):
        read_record(tuned.folder / "model")
    cached = open_study(overrides={"checkpoints": given}).or_checkpoints({"ours": tuned.arm})
    assert cached["ours"] == tuned.arm


def test_a_checkpoint_is_refused_where_torch_could_run_its_code(checkpoint, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))
    with pytest.raises(UserError, match="Upgrade torch"):
        unireid.load(checkpoint)
