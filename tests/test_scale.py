"""The `paper` profile, and what it needs for large data and for GPUs, as far as a CPU can show it."""

import contextlib
import os
import pickle
import re
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import KINDS, VIT, arm_of, put_captions, put_pictures, same_weights
from hypothesis import given
from hypothesis import strategies as st
from unireid.data.shared import Decoded
from unireid.training.loader import on_device

from unireid import UserError, metrics
from unireid.cli import main
from unireid.data import catalog, index
from unireid.data.sampling import BatchShape, PersonSampler, a_few_of_each
from unireid.models.specs import TextSpec
from unireid.models.towers import ImageTower
from unireid.models.trunks import TransformersText
from unireid.speed import inputs, scale, scoring, stage2
from unireid.study import LARGE
from unireid.training.loop import take_step, train

CPU = torch.device("cpu")


def put_all_thirteen(root, people=4):
    def named(pattern, first=1):
        numbers = range(first, first + people)
        return [pattern.format(who=who, camera=camera) for who in numbers for camera in (1, 2)]

    for folder, pattern in {
        "Market-1501": "{who:04d}_c{camera}s1_000001_01.jpg",
        "cuhk03-np/detected": "{who:04d}_c{camera}_1.png",
        "ENTIRe-ID": "{who:05d}_c00{camera}s0_1.jpg",
        "IUSTPersonReID": "{who:04d}_c{camera}_s1_1.jpg",
    }.items():
        for split, first in (("bounding_box_train", 1), ("query", 101), ("bounding_box_test", 101)):
            put_pictures(root / folder / split, *named(pattern, first))
    put_pictures(root / "cuhksysu/cropped_images", *named("p{who}_s{camera}_1.jpg"))
    put_pictures(root / "LUPerson-NL/peru/lima/a video", *named("{who:06d}_000000{camera}_00.jpg"))
    for folder in ("PANDA", "OWD"):
        put_pictures(root / folder, *named("{who}/{camera}.jpg"))
    names = named("{who:04d}/{who:04d}_001_0{camera}_0303noon_0456_1.jpg")
    for split, place in (("train", "train"), ("val", "train"), ("query", "test"), ("gallery", "test")):
        put_pictures(root / "MSMT17_V1" / place, *names)
        (root / f"MSMT17_V1/list_{split}.txt").write_text("".join(f"{name} 0\n" for name in names))
    for folder, file, pictures, pattern in (
        ("CUHK-PEDES", "reid_raw.json", "imgs", "Market/{who:04d}_{camera}.jpg"),
        ("ICFG-PEDES", "ICFG-PEDES.json", "imgs", "test/{who:04d}/{who:04d}_001_0{camera}_a.jpg"),
        ("RSTPReid", "data_captions.json", "imgs", "{who:04d}_c{camera}_1.jpg"),
        ("SYNTH-PEDES", "synthpedes-dataset.json", "", "Part1/{who}/{camera}.jpg"),
    ):
        records = [
            (first + number // 2, split, name)
            for split, first in (("train", 101), ("test", 201))[: 2 if pictures else 1]
            for number, name in enumerate(named(pattern, first))
        ]
        put_captions(root / folder, file, records, pictures)


def test_the_paper_profile_plans_without_data(tmp_path, capsys):
    assert main(["study", "--profile", "paper", "--out", str(tmp_path), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert "07_comparison" in printed and re.findall(r"Not run: (\w+)", printed) == ["warm", "branch_warm"]
    assert printed.count("Expected layout") == 13 and not list(tmp_path.iterdir())


def test_the_paper_profile_runs_on_all_thirteen_layouts(open_study, tmp_path):
    put_all_thirteen(tmp_path / "data")
    small = {"pretrained": False, "width": 16, "layers": 1}
    text, batch = small | {"library": "open_clip", "name": "ViT-B-16-quickgelu"}, {"size": 4, "per_person": 2}
    first = {"epochs": 1, "steps": 1, "batch": batch, "captioned_batch": batch, "text": text}
    changes = {"image": small, "stage1": first | {"reconstruction": {"width": 16, "layers": 1}}, "workers": 0}
    changes |= {"stage2": {"epochs": 1, "text": text, "heads": {"token_dim": 16}}, "pretraining.epochs": 1}
    study = open_study(profile="paper", data_root=tmp_path / "data", overrides=changes)
    arms = {"ours": study.stage2(study.stage2(study.stage1(), LARGE)), "dynamix": study.dynamix()}
    scores = study.run(arms | {"rde": study.stage2(frozen=False)}).map
    assert scores.groupby("arm")["benchmark"].nunique().to_dict() == {"ours": 6, "rde": 6, "dynamix": 3}
    marked = scores[scores["marks"].str.contains("overlap") & (scores["task"] == "i2i")]
    assert marked[["arm", "target", "benchmark"]].to_numpy().tolist() == [
        ["rde", "cuhk_pedes", "market1501"],
        ["rde", "rstpreid", "msmt17"],
    ]


def test_a_large_set_is_read_once_until_its_folder_changes(open_study, real_root, real_profile, monkeypatch):
    def tables():
        study = open_study(profile=real_profile, data_root=real_root)
        return pd.concat([study.data.dataset(name).table for name in ("market1501", "cuhk_pedes")])

    monkeypatch.setattr(index, "MANY", 5)
    monkeypatch.setattr(index, "CHUNK", 7)
    first = tables()
    monkeypatch.setattr(catalog, "read_folder", lambda *_: 1 / 0)
    pd.testing.assert_frame_equal(tables(), first)
    os.utime(real_root / "CUHK-PEDES/reid_raw.json", (0, 0))
    with pytest.raises(ZeroDivisionError):
        tables()


def test_a_sample_takes_whole_people_and_leaves_the_test_split(open_study):
    whole, part = (open_study(overrides={"data.at_most.sim_witness": most}).data for most in (None, 11))
    assert part.rows("sim_witness", "train")["person"].value_counts().tolist() == [2] * 5
    assert part.benchmark("t2i").fingerprint == whole.benchmark("t2i").fingerprint


def test_a_set_without_its_training_split_is_not_passed_over(open_study, real_root, real_profile):
    put_pictures(real_root / "ENTIRe-ID/query", "00001_c001s0_1.jpg")
    study = open_study(profile=real_profile, data_root=real_root)
    with pytest.raises(UserError, match="entire_id has no training split"):
        study.train(study.stage1(multi_camera=["market1501", "entire_id"]))


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 3))
def test_a_few_of_each_group(groups, most):
    group = np.array(groups)
    rows = a_few_of_each(group, most, np.random.default_rng(0))
    assert (
        len(set(rows)) == len(rows) and (np.bincount(group[rows]) == np.bincount(group).clip(max=most)).all()
    )


def test_a_worker_gets_handles_and_no_copies():
    table = pd.DataFrame({"person": np.arange(50_000) // 5, "camera": 0, "dataset": "set"})
    texts = Decoded(pd.Series([f"é{number}" for number in range(50_001)])[1:], np.array, keep=True)
    sent = ForkingPickler.dumps([PersonSampler(table, BatchShape(size=4, per_person=2)), texts])
    assert len(sent) < 10_000
    assert pickle.loads(sent)[1][np.array([0, 49_999])].tolist() == ["é1", "é50000"]


@pytest.mark.parametrize("kind", ["dynamix", "frozen"])
def test_spawned_workers_change_nothing(shared_study, build, tmp_path, kind):
    alone, helped = (build(arm_of(shared_study, kind)) for _ in range(2))
    train(alone, tmp_path / "alone")
    train(helped, tmp_path / "helped", workers=1)
    assert same_weights(helped.model, alone.model)


@pytest.fixture
def bert(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "red", "coat"]
    transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertConfig(vocab_size=8, **shape).save_pretrained(tmp_path)
    return TextSpec(library="transformers", name=str(tmp_path), pretrained=False)


@pytest.mark.parametrize("kind", [*KINDS, "bert", "clip"])
def test_a_step_reads_nothing_back_from_the_device(shared_study, build, bert, tmp_path, monkeypatch, kind):
    """Tensors on the meta device have no values, so any step that looks at one fails."""
    towers = {"bert": {"text": bert}, "clip": {"image": VIT, "text": VIT}}
    objective = build(shared_study.stage1(**towers[kind]) if kind in towers else arm_of(shared_study, kind))
    objective.train()
    objective.prepare(tmp_path)
    objective.start_epoch(0)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    optimiser = torch.optim.SGD(objective.to("meta").parameter_groups())
    terms = take_step(objective, optimiser, on_device(objective.batches[0, 0], torch.device("meta")))
    assert terms and all(term.is_meta for term in terms.values())


def test_attention_is_fused_wherever_it_is_not_read(bert, shared_study, monkeypatch):
    fused, calls = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or fused(*a, **k)
    )
    ImageTower(shared_study.profile.image.but(**VIT)).eval()(torch.zeros(1, 3, 32, 16))
    assert len(calls) == 2
    tower, ids = TransformersText(bert, False, None).eval(), torch.tensor([[2, 5, 6, 3], [2, 7, 3, 0]])
    found = tower(ids, ids != 0)
    assert len(calls) == 2 + 2
    tower.net.set_attn_implementation("eager")
    plain = tower.net(input_ids=ids, attention_mask=ids != 0, output_attentions=True)
    torch.testing.assert_close(found.tokens, plain.last_hidden_state)
    torch.testing.assert_close(found.attention, plain.attentions[2][:, :, 0].mean(dim=1))


@given(st.integers(0, 999))
def test_the_device_counts_ranks_as_the_host_does_ties_included(seed):
    rng = np.random.default_rng(seed)
    block = torch.tensor(rng.integers(-3, 4, size=(6, 20))).float()
    own = [rng.permutation(20)[: rng.integers(6)] for _ in block]
    matches = [rows[rng.random(len(rows)) < 0.7] for rows in own]
    host, device = (
        [ranks.tolist() for ranks in count(block.clone(), matches, own)]
        for count in (metrics._ranks_on_host, metrics._ranks_on_device)
    )
    assert host == device


def test_scoring_never_holds_the_whole_matrix():
    given = scoring.generated(0.3, shrink=20)
    with torch.profiler.profile(profile_memory=True) as profile:
        metrics.evaluate(given[0][:, :8], given[1][:, :8], *given[2:], chunk=16)
    assert max(event.cpu_memory_usage for event in profile.events()) == 16 * len(given[1]) * 4


def test_the_benchmarks_run(monkeypatch):
    for module in (scale, scoring):
        monkeypatch.setattr(module, "in_fresh_process", lambda work, *given: work(*given))
    monkeypatch.setattr(scale, "WORKERS", 1)
    monkeypatch.setattr(scale, "STEPS", 2)
    assert stage2.measure(CPU, tiny=True)["filling"].notna().tolist() == [False, False, False, True]
    assert scoring.measure(CPU, tiny=True).loc["mAP"].is_monotonic_decreasing
    assert scale.measure(CPU, tiny=True).notna().all(axis=None)
    assert inputs.measure(CPU, tiny=True)["read"].tolist() == 5 * [True, True, False]
