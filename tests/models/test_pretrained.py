"""`clip` and `siglip` as names. A tiny SigLIP with random weights stands in for the download."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch.nn.functional import normalize

import unireid
from tests.helpers import refused, same_weights
from unireid import UserError
from unireid.cli import main
from unireid.data.table import CAPTIONS
from unireid.finetune import arms
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import ImageSpec
from unireid.models.storage import locate, save
from unireid.models.towers import ImageTower
from unireid.study.profiles import load_profile


@pytest.fixture(autouse=True)
def named(siglip, monkeypatch, tmp_path):
    monkeypatch.setitem(PRETRAINED, "siglip", siglip)
    monkeypatch.chdir(tmp_path)


def test_siglip_embeds_as_transformers_does_and_is_saved_whole(siglip, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 16, 3), dtype=np.uint8)
    texts = ["a red coat", "a/ coat", "red " * 20]
    ids = torch.tensor([[3, 4, 5, 1, 1, 1, 1, 1], [3, 5, 1, 1, 1, 1, 1, 1], [4, 4, 4, 4, 4, 4, 4, 1]])
    with torch.no_grad():
        scaled = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        theirs = transformers.SiglipModel.from_pretrained(siglip.image.name)(
            ids, scaled, interpolate_pos_encoding=True
        )
    save(unireid.load("siglip"), tmp_path / "saved")
    for model in map(unireid.load, ["SigLIP", "saved"]):
        np.testing.assert_allclose(model.embed_images(pixels), normalize(theirs.image_embeds), atol=1e-5)
        np.testing.assert_allclose(model.embed_texts(texts), normalize(theirs.text_embeds), atol=1e-5)


def test_a_saved_model_of_that_name_wins_and_any_other_folder_does_not(tmp_path):
    (tmp_path / "clip").mkdir()
    assert locate("clip") == "clip"
    save(unireid.load("siglip"), tmp_path / "clip")
    assert locate("clip") == tmp_path / "clip"


@pytest.mark.slow
@pytest.mark.parametrize("blocks, still", [("2", 0), ("1", 1), ("all", 0)])
def test_finetuning_trains_the_last_blocks_and_saves_a_whole_model(shop, tmp_path, blocks, still):
    """This SigLIP has two blocks."""
    assert (
        main(["finetune", "siglip", str(shop()), "--out", "tuned", "--steps", "2", "--blocks", blocks]) == 0
    )
    old, new = unireid.load("siglip"), unireid.load("tuned")
    for tower in ("image", "text"):
        before, after = (getattr(model, tower).trunk for model in (old, new))
        assert sum(map(same_weights, before.blocks, after.blocks)) == still
    assert same_weights(old.image.trunk.patches, new.image.trunk.patches) == (blocks != "all")
    assert [each.name for each in tmp_path.glob("*tuned*")] == ["tuned"]  # The cache has gone.


@pytest.mark.parametrize("has_bf16, blocks, patch_dropout", [(True, None, 0.5), (False, 2, 0)])
def test_only_a_cpu_without_bf16_trains_the_last_blocks_alone(monkeypatch, has_bf16, blocks, patch_dropout):
    monkeypatch.setattr(arms, "has_fast_bf16", lambda device: has_bf16)
    table = pd.DataFrame({"person": ["a", "b"], "captions": pd.Series([["a coat"]] * 2, dtype=CAPTIONS)})
    first, second = arms.arms_for(unireid.load("siglip", "cpu"), table, 300, None, 0, "auto")
    assert (first.image_blocks, first.patch_dropout) == (blocks, patch_dropout)
    assert second.can_cache and second.image_augmentation.is_off


@pytest.mark.parametrize("blocks, cause", [("0", "above 0"), ("two", "above 0"), ("3", "has 2 that can")])
def test_blocks_that_cannot_be_trained_are_refused(shop, capsys, blocks, cause):
    assert cause in refused(capsys, "finetune", "siglip", shop(), "--out", "tuned", "--blocks", blocks)


def test_siglips_cached_captions_are_the_live_ones(tmp_path):
    model, texts = unireid.load("siglip"), ["a red coat", "a", "red " * 20]
    live = model.embed_texts(texts)
    model.train_last(1, 1)
    model.text.cache_early_blocks(tmp_path, 1, "auto")
    for some in (slice(1, 2), slice(3), slice(1)):
        np.testing.assert_allclose(model.embed_texts(texts[some]), live[some], atol=2e-3)


@pytest.mark.slow
def test_every_command_takes_the_name(shop, capsys):
    crops = (labels := shop()).parent
    assert main(["index", "siglip", str(crops), "--out", "index"]) == 0
    assert main(["finetune", "siglip", str(labels), "--out", "tuned", "--steps", "2"]) == 0
    for model, left_out in (("siglip", None), ("tuned", 14)):
        capsys.readouterr()
        assert main(["evaluate", model, str(labels), "--json"]) == 0
        assert [row["left_out"] for row in json.loads(capsys.readouterr().out)] == [left_out] * 2
    assert main(["search", "index", "--image", str(crops / "7/1.png"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["file"] == "7/1.png"
    assert "clip, siglip" in refused(capsys, "index", "siglop", crops, "--out", "index")


@pytest.mark.slow
def test_it_is_a_profiles_trunk_and_a_zero_shot_arm(open_study, tmp_path):
    towers = {"image": "siglip", "stage1.text": "siglip", "stage2.text": "siglip", "zero_shot": ["siglip"]}
    study = open_study(overrides=towers | {"stage1.epochs": 1, "stage2.epochs": 1}, seeds=[0, 1])
    run = study.train(study.stage2(study.stage1(), heads={"branch": 1}))
    assert np.isfinite(run.losses).all(axis=None) and run.model.branch
    scores = study.run(study.zero_shot()).scores.query("task == 't2i' and metric == 'map'")
    model, benchmark = unireid.load("siglip"), study.data.benchmark("t2i")
    rows = model.embed_texts(benchmark.query["caption"]), model.embed_images(benchmark.gallery["path"], "t2i")
    assert scores["value"].tolist() == pytest.approx([benchmark.evaluate(*rows).map] * 2, abs=1e-3)
    assert (
        scores["marks"].str.contains("zero-shot").all() and not scores["marks"].str.contains("overlap").any()
    )


def test_a_name_in_a_profile_inherits_nothing_but_can_be_changed(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: laptop\nimage: clip\nstage2: {text: clip}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nimage: {size: [192, 96]}")
    profile = load_profile("mine.yaml")
    assert (profile.image, profile.stage2.text) == (
        PRETRAINED["clip"].image.but(size=(192, 96)),
        PRETRAINED["clip"].text,
    )


def test_wrong_settings_are_refused_with_the_cure(siglip, tmp_path):
    with pytest.raises(UserError, match=r"need mean: \[0.5"):
        ImageTower(siglip.image.but(mean=(0.4, 0.4, 0.4)))
    transformers.CLIPConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(UserError, match="write `clip`"):
        ImageTower(ImageSpec(library="transformers", name="other", size=(32, 16)))
