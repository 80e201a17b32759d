"""`index`, `search` and `finetune` on files that change, on a full disk, and through a chain of models."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from unireid import UserError, search
from unireid.cli import main
from unireid.models.model import ReidModel
from unireid.models.specs import ModelSpec
from unireid.models.storage import save
from unireid.study import Study, finetune
from unireid.training import loop

SMALL = {"library": "unireid", "name": "small", "pretrained": False, "width": 8, "dim": 8}
IMAGE = SMALL | {"size": [16, 12], "patch": 4}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(
        ReidModel(ModelSpec.parse({"image": IMAGE, "text": SMALL, "heads": {"token_dim": 4}})), Path("model")
    )


def shop(folder="shop", people=range(20), name=str, seed=0, split=None):
    """A picture depends on `seed` and the person's number alone."""
    Path(folder).mkdir(exist_ok=True)
    rows = []
    for who in people:
        for shot in range(2):
            pixels = np.random.default_rng([seed, who, shot]).integers(256, size=(16, 12, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"{folder}/{name(who)}_{shot}.png")
            row = {"path": f"{name(who)}_{shot}.png", "identity": name(who), "caption": f"a coat {who}"}
            rows.append(row | ({"split": split(who)} if split else {}))
    pd.DataFrame(rows).to_csv(f"{folder}/labels.csv", index=False)
    return f"{folder}/labels.csv"


def people(folder, *splits):
    table = pd.read_csv(f"{folder}/split.csv", dtype=str)
    return {int(who.removeprefix("p")) for who in table["identity"][table["split"].isin(splits)]}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.name[0] != "."}


def before_step(monkeypatch, actions):
    """Returns the steps that are taken. `actions` says what happens before some, by their number."""
    steps, take_step = [], loop.take_step

    def counted(*arguments):
        steps.append(len(steps) + 1)
        actions.get(len(steps), lambda: None)()
        return take_step(*arguments)

    monkeypatch.setattr(loop, "take_step", counted)
    return steps


def interrupt():
    raise KeyboardInterrupt


def fill_disk_at(patch, name):
    def failing(write):
        def written(file, *arguments, **options):
            if file.match(name):
                file.touch()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return write(file, *arguments, **options)

        return written

    for method in ("write_bytes", "write_text"):
        patch.setattr(Path, method, failing(getattr(Path, method)))


@pytest.mark.parametrize("version", [1, 2])
def test_a_hit_is_scored_as_its_file_is_now(version):
    shop(people=range(5))
    best = search.build_index("model", "shop", "index").search(image="shop/0_0.png")["file"]
    if version == 1:
        listing = json.loads(Path("index/index.json").read_text()) | {"version": 1}
        del listing["digests"]
        Path("index/index.json").write_text(json.dumps(listing))
    shutil.copy("shop/0_0.png", "query.png")
    shutil.copy(f"shop/{best[9]}", "shop/0_0.png")
    Path("shop", best[1]).unlink()
    with pytest.warns(UserWarning) as said:
        found = search.open_index("index").search(image="query.png", top=3)
    assert ["0_0.png" in str(said[0].message), best[1] in str(said[1].message)] == [True, True]
    fresh = search.build_index("model", "shop", "index").search(image="query.png", top=3)
    assert found["file"].tolist() == fresh["file"].tolist() == best[2:5].tolist()
    assert found["score"].tolist() == pytest.approx(fresh["score"].tolist(), abs=1e-5)
    Path("shop").rename("moved")
    with pytest.raises(UserError, match="gone"):
        search.open_index("index").search("a coat")


def test_a_picture_in_memory_finds_what_its_file_does():
    shop(people=range(3))
    index = search.build_index("model", "shop", "index")
    with Image.open("shop/1_0.png") as picture:
        for query in (picture, np.asarray(picture)):
            assert index.search(image=query).equals(index.search(image="shop/1_0.png"))


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems' names are always Unicode.")
def test_no_path_needs_to_be_unicode(capsys):
    shop(people=range(2))
    (place := Path(os.fsdecode(b"caf\xe9"))).mkdir()
    model, crops = (shutil.move(name, str(place)) for name in ("model", "shop"))
    assert main(["index", model, crops, "--out", f"{place}/index"]) == 0
    assert main(["search", f"{place}/index", "--text", str(place)]) == 0
    capsys.readouterr()
    assert main(["search", f"{place}/index", "--image", f"{crops}/1_0.png", "--json"]) == 0
    assert Path(json.loads(capsys.readouterr().out)[0]["path"]).samefile(f"{crops}/1_0.png")


@pytest.mark.parametrize("name", ["vectors-*", "index.json"])
def test_a_full_disk_leaves_the_earlier_index(monkeypatch, capsys, name):
    shop(people=range(2))
    search.build_index("model", "shop", "index")
    before = contents("index")
    fill_disk_at(monkeypatch, name)
    assert main(["index", "model", "shop", "--out", "index"]) == 1
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err and contents("index") == before


def test_an_index_replaces_only_its_own_files(monkeypatch):
    shop(people=range(2))
    search.build_index("model", "shop", "index")
    mine = [Path("index", name) for name in (".lock", f"vectors-{'0' * 32}.safetensors")]
    for file in mine:
        file.write_text("mine")
    search.build_index("model", "shop", "index")
    embed = search.index.embed_folder
    mine.append(Path("new/index.json"))
    monkeypatch.setattr(
        search.index, "embed_folder", lambda *given, **_: mine[-1].write_text("mine") and embed(*given)
    )
    with pytest.raises(UserError, match=r"index\.json"):
        search.build_index("model", "shop", "new")
    assert [file.read_text() for file in mine] == ["mine"] * 3


@pytest.mark.parametrize(
    "later",
    [{}, {"people": range(30)}, {"folder": "moved", "name": "p{}".format}, {"seed": 1}],
    ids=["another seed", "more people", "copied and renamed", "new pictures"],
)
def test_a_chain_never_tests_whom_it_trained_on(later, capsys):
    finetune("model", shop(), "first", steps=1)
    finetune("first", shop("other", seed=9), "second", steps=1, people="other")
    assert "left out of the scores" not in capsys.readouterr().err  # Its "7" is someone else.
    assert len(finetune("second", shop(**later), "third", steps=1, seed=1))
    assert "left out of the scores" in capsys.readouterr().err
    held_out = people("third", "val", "test")
    assert len(held_out) >= 6 and not held_out & people("first", "train")


def test_a_set_that_shares_a_labelled_picture_shares_its_identities(capsys):
    finetune("model", shop(split=lambda who: "train" if who < 16 else "test"), "first", steps=1)
    later = shop("later", seed=1, split=lambda who: "train" if who < 13 else "test")
    shutil.copy("shop/19_0.png", "later")
    finetune("first", later, "second", steps=1)
    assert people("second", "left out") == {13, 14, 15} and people("second", "test") == {16, 17, 18, 19}
    assert "3 of its val and test people are left out" in capsys.readouterr().err


@pytest.mark.parametrize("version", [1, 2])
def test_a_studys_model_knows_whom_it_trained_on(version):
    roles = {"own": {"shop": shop()}, "multi_camera": ["shop"], "i2i": ["shop"], "t2i": ["shop"]}
    stages = {"stage1": {"epochs": 1, "steps": 1, "text": SMALL, "batch": {"size": 4, "per_person": 2}}}
    stages["stage2"] = {"epochs": 1, "text": SMALL, "heads": {"token_dim": 4}}
    Path("mine.yaml").write_text(json.dumps({"data": roles, "image": IMAGE} | stages))
    study = Study("00", profile="mine.yaml", out="out", device="cpu")
    exported = study.export(study.train(study.stage2(study.stage1(captioned=()))))
    trained = set(study.data.training(["shop"])["identity"].astype(int))
    later = shop("moved", name=str if version == 1 else "p{}".format)
    if version == 1:
        (exported / "trained_on.parquet").unlink()
    finetune(exported, later, "first", steps=1, seed=1)
    if version == 1:
        Path("first/trained_on.parquet").unlink()
    finetune("first", later, "second", steps=1, seed=2)
    for tuned in ("first", "second"):
        assert people(tuned, "val", "test") == set(range(20)) - trained


@pytest.mark.parametrize("stop", [7, 14])
def test_finetuning_carries_on_to_the_same_model(monkeypatch, stop):
    monkeypatch.setattr("unireid.finetune.CHECKPOINT_SECONDS", 0)
    unbroken = finetune("model", shop(), "whole", steps=8)
    steps = before_step(monkeypatch, {stop: interrupt})
    assert main(["finetune", "model", "shop/labels.csv", "--out", "tuned", "--steps", "8"]) == 130
    assert finetune("model", "shop/labels.csv", "tuned", steps=8).equals(unbroken)
    assert contents("tuned") == contents("whole") and len(steps) == 16 + 1
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("change", [{"rate": 1e-3}, {"seed": 1}, "pictures"])
def test_a_checkpoint_of_other_work_is_not_taken(monkeypatch, change):
    monkeypatch.setattr("unireid.finetune.CHECKPOINT_SECONDS", 0)
    steps = before_step(monkeypatch, {4: interrupt})
    with pytest.raises(KeyboardInterrupt):
        finetune("model", shop(), "tuned", steps=2)
    data, options = (shop(seed=1), {}) if change == "pictures" else (shop(), change)
    finetune("model", data, "tuned", steps=2, **options)
    assert len(steps) == 4 + 4


@pytest.mark.parametrize("name", ["stage2.pt", "weights.safetensors"])
def test_finetuning_outlasts_a_full_disk(monkeypatch, capsys, name):
    monkeypatch.setattr("unireid.finetune.CHECKPOINT_SECONDS", 0)
    command = ["finetune", "model", shop(), "--out", "tuned", "--steps", "2"]
    with monkeypatch.context() as patch:
        fill_disk_at(patch, name)
        assert main(command) == 1
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err and not Path("tuned").exists()
    steps = before_step(monkeypatch, {})
    assert main(command) == 0 and len(steps) <= 2


@pytest.mark.parametrize("name", ["notes.txt", "split.csv"])
def test_finetuning_keeps_a_file_that_appears_while_it_runs(monkeypatch, name):
    Path("tuned").mkdir()
    before_step(monkeypatch, {1: lambda: Path("tuned", name).write_text("mine")})
    command = ["finetune", "model", shop(), "--out", "tuned", "--steps", "1"]
    assert main(command) == (name == "split.csv") and Path("tuned", name).read_text() == "mine"
    Path("tuned").rename("away")
    assert main(command) == 0
