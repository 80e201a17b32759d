import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from unireid.training.building import build_objective

from unireid.study import Study

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def golden(name):
    return json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


HOSTILE = r"<img src=x onerror=alert(1)> $\frac$"
HOSTILE_NAME = HOSTILE.replace("\\", "")  # In a list of pictures, a backslash starts a folder.
# As changes to smoke's image tower.
CNN = {"library": "timm", "name": "resnet10t", "width": 8, "layers": 3, "dim": 16}
VIT = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "layers": 2}
KINDS = ["retext", "dynamix", "frozen", "trained", "joint"]


def arm_of(study, kind):
    first = study.stage1()
    arms = [first, study.dynamix(), study.stage2(first), study.stage2(frozen=False), study.joint(first)]
    return study.instances(arms[KINDS.index(kind)], 0)[0]


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def put_pictures(folder, *names):
    for number, name in enumerate(names):
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(16, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file, format="png")


def put_captions(folder, file, records, pictures="imgs", key="file_path"):
    """`records` are (id, split, path)."""
    put_pictures(folder / pictures, *(path for _, _, path in records))
    rows = [
        {"id": who, "split": split, key: path, "captions": ["A coat.", "A hat."]}
        for who, split, path in records
    ]
    (folder / file).write_text(json.dumps(rows))


@pytest.fixture(scope="session")
def shared_study(tmp_path_factory):
    """For tests that only add runs to the cache."""
    return Study("test", profile="smoke", out=tmp_path_factory.mktemp("shared"), device="cpu")


@pytest.fixture(scope="session")
def two_stage(shared_study):
    return shared_study.train(shared_study.stage2(shared_study.stage1()))


@pytest.fixture
def build(shared_study):
    def built(arm, device="cpu"):
        arm = shared_study.instances(arm, 0)[0]
        start = getattr(arm, "start", None)
        model = start and shared_study.train(start).model
        return build_objective(arm, shared_study.data, model, torch.device(device))

    return built


@pytest.fixture
def open_study(tmp_path):
    return lambda notebook="test", **given: Study(
        notebook, **{"profile": "smoke", "out": tmp_path, "device": "cpu", **given}
    )


@pytest.fixture
def real_root(tmp_path):
    """Market-1501 and CUHK-PEDES in miniature. They share Market's people 1, 2, 3, 21, 22 and 23."""
    root = tmp_path / "data"

    def names(folder, people, cameras):
        return [f"{folder}/{who:04d}_c{camera}s1_000001_01.jpg" for who in people for camera in cameras]

    market = names("bounding_box_train", range(1, 11), (1, 2, 3)) + names("query", range(21, 25), (1,))
    put_pictures(
        root / "Market-1501-v15.09.15", *market, *names("bounding_box_test", (0, 21, 22, 23, 24), (1, 2))
    )
    sources = {
        "train": [
            "Market/0001_",
            "Market/0021_",
            "Market/0022_",
            *(f"CUHK01/{who:04d}" for who in range(1, 6)),
        ],
        "val": ["Market/0002_", "Market/0023_", "CUHK01/0006"],
        "test": ["Market/0003_", "CUHK01/0007", "CUHK01/0008"],
    }
    people = [(split, start) for split in sources for start in sources[split]]
    records = [
        (who, split, f"{start}00{n}.jpg") for who, (split, start) in enumerate(people, 1) for n in (1, 2)
    ]
    put_captions(root / "CUHK-PEDES", "reid_raw.json", records)
    return root


@pytest.fixture
def real_profile(tmp_path):
    file = tmp_path / "mine.yaml"
    roles = {
        "multi_camera": ["market1501"],
        "captioned": [],
        "single_camera": [],
        "i2i": ["market1501"],
        "t2i": ["cuhk_pedes"],
    }
    file.write_text(json.dumps({"extends": "smoke", "world": None, "data": roles}))
    return file


@pytest.fixture
def hostile_study(open_study, real_root, real_profile):
    """With two finished runs, and with markup in every caption and every captioned picture's name."""
    file = real_root / "CUHK-PEDES/reid_raw.json"
    records = json.loads(file.read_text())
    for number, record in enumerate(records):
        picture = file.parent / "imgs" / record["file_path"]
        record["file_path"] = record["file_path"].replace(".jpg", f"{HOSTILE_NAME}.jpg")
        record["captions"] = [f"{HOSTILE} {number} coats", f"{HOSTILE} {number} hats"]
        picture.rename(file.parent / "imgs" / record["file_path"])
    file.write_text(json.dumps(records))
    study = open_study(profile=real_profile, data_root=real_root, interactive=True)
    study.run({"two_stage": study.stage2(study.stage1())})
    return study
