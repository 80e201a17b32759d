import re
import shlex

import pytest
import yaml

from tests.helpers import ROOT, put_captions, put_pictures
from unireid import UserError
from unireid.study import LARGE
from unireid.study.parameters import Parameters
from unireid.study.profiles import load_profile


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


@pytest.mark.slow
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


def test_part_of_a_nested_setting_leaves_the_rest(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: smoke\nstage1: {loss: {scale: 14}}")
    mine = load_profile(tmp_path / "mine.yaml").stage1
    assert mine.loss.name == "iam" and mine == load_profile("smoke", {"stage1.loss.scale": 14}).stage1


@pytest.mark.parametrize(("given", "meant"), [("[0,1]", (0, 1)), (3, (3,)), ("0 2", (0, 2)), ([4], (4,))])
def test_parameters_as_papermill_passes_them(given, meant):
    parameters = Parameters.of_notebook(
        {"seeds": given, "interactive": "false", "overrides": "{stage1.epochs: 2}"}
    )
    assert (parameters.seeds, parameters.interactive, parameters.overrides) == (
        meant,
        False,
        {"stage1.epochs": 2},
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stage1.epoch": 2}, "no setting stage1.epoch"),
        ({"stage2.loss.name": "TAL+id"}, "'tal', 'trl'"),
        ({"pretraining.epoch": 1}, "no setting epoch"),
        ({"image.name": "resnet18"}, "give another `library`"),
        ({"stage1.batch.size": 7}, "multiple of 2"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_profile("smoke", overrides)


def test_the_changelog_leads_back_to_the_profile_that_trains_two_blocks():
    (command,) = re.findall(r"(?s)```bash\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    pairs = [word.split("=") for word in shlex.split(command) if "=" in word]
    profile = load_profile("laptop_clip", {key: yaml.safe_load(value) for key, value in pairs})
    assert (profile.stage1.image_blocks, profile.stage2.image_blocks, profile.data.cameras) == (2, 2, {})
