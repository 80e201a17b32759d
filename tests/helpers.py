"""What several test files share. The process that only hands out tests imports this, so it needs no torch."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from unireid import cli


def golden(name):
    return json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


HOSTILE = r"<img src=x onerror=alert(1)> $\frac$"
HOSTILE_NAME = HOSTILE.replace("\\", "")  # In a list of pictures, a backslash starts a folder.
# As changes to smoke's image tower.
CNN = {"library": "timm", "name": "resnet10t", "width": 8, "layers": 3, "dim": 16}
VIT = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "layers": 2}
NO_AUGMENTATION = {
    "image_augmentation": dict.fromkeys(["flip", "shift", "erase", "blur", "grey"], 0),
    "text_augmentation": dict.fromkeys(["mask", "replace", "delete"], 0),
}
# As changes to either stage.
LAST_BLOCKS = {
    "text": VIT | {"layers": 3},
    "image_blocks": 2,
    "text_blocks": 2,
    "precision": "fp32",
    **NO_AUGMENTATION,
}
KINDS = ["retext", "dynamix", "frozen", "trained", "joint"]


def arm_of(study, kind):
    first = study.stage1()
    arms = [first, study.dynamix(), study.stage2(first), study.stage2(frozen=False), study.joint(first)]
    return instance(study, arms[KINDS.index(kind)])


def plan_of(study, arms):
    from unireid.study.planning import Plan

    return Plan(study.runs, arms)


def instance(study, arm):
    """With data sets in place of its placeholders."""
    return plan_of(study, {}).instances(arm, 0)[0]


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(one.equal(other) for one, other in pairs)


def put_pictures(folder, *names):
    for name in names:
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        seed = list(os.fsencode(f"{folder.name}/{name}"))  # Equal pictures would count as one person's.
        pixels = np.random.default_rng(seed).integers(256, size=(16, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file, format="png")


def put_captions(folder, file, records, pictures="imgs", key="file_path"):
    """`records` are (id, split, path)."""
    put_pictures(folder / pictures, *(path for _, _, path in records))
    rows = [
        {"id": who, "split": split, key: path, "captions": ["A coat.", "A hat."]}
        for who, split, path in records
    ]
    (folder / file).write_text(json.dumps(rows))


def put_notebook(file, *sources):
    import nbformat

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(metadata=kernel, cells=cells), file)
    return file


def refused(capsys, *arguments):
    assert cli.main(list(map(str, arguments))) == 1
    error = capsys.readouterr().err
    assert error.count("unireid: ") == 1
    return error


CLIP = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": False, "width": 16, "layers": 2}


PEOPLE = ["007", "7", "NA", "=1+1", "a_b%", *map(str, range(100, 115))]
COLUMNS = ["path", "identity", "camera", "caption"]


def saved_csv(table, file):
    table.to_csv(file, index=False)
    return file


def profile_for(file, own, **roles):
    roles = {
        "multi_camera": ["shop"],
        "captioned": [],
        "single_camera": [],
        "i2i": ["shop"],
        "t2i": ["shop"],
    } | roles
    file.write_text(json.dumps({"extends": "smoke", "data": {"own": own, **roles}}))
    return file


ROOT = Path(__file__).parents[1]
STUDIES = sorted((ROOT / "outputs/published").iterdir())  # `demo` is the first.


def labels(table):
    return [
        (row.identity, None if pd.isna(row.camera) else row.camera, row.split) for row in table.itertuples()
    ]


def run_study(out, *options):
    """The command's status."""
    return cli.main(["study", "--profile", "smoke", "--device", "cpu", "--out", str(out), *options])


def smoke_study(out, notebook="test", **given):
    from unireid.study import Study

    return Study(notebook, **{"profile": "smoke", "out": out, "device": "cpu", **given})


def objective_of(study, arm, start=None, device="cpu"):
    """What trains `arm`, from the model `start`."""
    import torch

    from unireid.training import build_objective

    return build_objective(arm, study.data, start, torch.device(device))
