"""Both stages once more, briefly: a saved model meets a user's own people."""

import math
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from unireid.data.audit import require_sound
from unireid.data.catalog import Catalog, Roles
from unireid.data.own import remarks
from unireid.evaluation import score
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec
from unireid.models.storage import load, save
from unireid.training.arms import Stage1, Stage2
from unireid.training.batches import steps_per_epoch, with_captions
from unireid.training.loop import train
from unireid.training.objective import Objective
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.errors import UserError
from unireid.utils.files import PACKAGE, atomic_write, require_folder, write_csv
from unireid.utils.settings import parse_settings

NAME = "data"
RECIPE = PACKAGE / "profiles/laptop.yaml"  # for its losses and batches
EPOCHS = 4
RATES = {"timm": 2e-3, "unireid": 2e-3, "open_clip": 1e-5, "transformers": 1e-5}  # A CNN takes far more.


def finetune(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    steps: int = 300,
    rate: float | None = None,
    seed: int = 0,
    device: str = "auto",
) -> pd.DataFrame:
    """Leaves the new model in `out`. Returns its scores on the people held out, beside the old model's."""
    out = Path(out).expanduser().absolute()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is there already, and would be lost. Give a new folder.")
    if steps < 1 or seed < 0 or not (rate is None or 0 < rate < math.inf):
        raise UserError("The steps and the rate must be above 0, and the seed 0 or more.")
    require_folder(out.parent)
    roles = {
        "own": {NAME: {"path": data, "seed": seed}},
        "multi_camera": [NAME],
        "i2i": [NAME],
        "t2i": [NAME],
    }
    catalog, tuned = Catalog(Roles.parse(roles, "options"), None, None, out), load(model, device)
    require_sound(catalog.dataset(NAME).table, str(data))
    if len(catalog.people([NAME], "train") - catalog.held_out) < 2:
        raise UserError(
            f"{data} leaves fewer than two people to train on. Add people, or split them otherwise."
        )
    sys.stderr.writelines(f"{data}: {line}\n" for line in remarks(catalog.dataset(NAME).table))
    table = catalog.training([NAME])
    rate = RATES[tuned.spec.image.library] if rate is None else rate
    with atomic_write(out) as draft:
        stages = _arms(tuned, table, steps, rate, seed)
        before = _scores(tuned, catalog)
        tuned = _trained(tuned, table, *stages, draft.parent)
        scores = pd.concat({"before": before, "after": _scores(tuned, catalog)}, axis=1)
        save(tuned, draft)
        write_csv(catalog.own_split(), draft / "split.csv")
    return scores


def _arms(model: ReidModel, table: pd.DataFrame, steps: int, rate: float, seed: int) -> tuple[Stage1, Stage2]:
    spec, epochs = model.spec, min(EPOCHS, steps)
    recipes = parse_settings(RECIPE.read_bytes(), str(RECIPE))
    shared: dict[str, Any] = {"image": spec.image, "seed": seed}
    changes = {"image_augmentation": {"shift": spec.image.size[0] // 24}}
    first = Stage1.parse(recipes["stage1"] | shared | {"multi_camera": [NAME]}, "options")
    first = first.but(
        epochs=epochs,
        steps=math.ceil(steps / epochs),
        batch={"size": min(first.batch.people, table["person"].nunique()) * first.batch.per_person},
        optimiser={"image_rate": rate, "new_rate": rate},
        **changes,
    )
    second = Stage2.parse(recipes["stage2"] | shared | {"target": NAME, "divide_from": None}).but(**changes)
    second = second.but(pairs=steps * second.batch)
    in_epoch = steps_per_epoch(second, int(table["captions"].list.len().sum()))
    second = second.but(epochs=max(round(steps / max(in_epoch, 1)), 1))
    if spec.text:
        gentle = {"image_rate": rate / 4, "text_rate": min(rate, 2e-4), "new_rate": min(10 * rate, 5e-4)}
        second = second.but(text=spec.text, heads=spec.heads, optimiser=gentle)
    return first, second


def _trained(model: ReidModel, table: pd.DataFrame, first: Stage1, second: Stage2, folder: Path) -> ReidModel:
    torch.manual_seed(first.seed)
    can_align = with_captions(table)["person"].nunique() > 1
    if model.text and not can_align:
        print(
            "Without captions of two training people, the text tower cannot follow the new encoder. The "
            "new model answers photo queries only; keep the old one for text.",
            file=sys.stderr,
        )
    if not (model.text and can_align):
        text, heads = (second.text, second.heads) if can_align else (None, HeadSpec(token_dim=0))
        model = ReidModel(model.spec.but(text=text, heads=heads), model.image).to(model.device)
    identity = Stage1Objective(first, table, None, model.image).to(model.device)
    model.image = _run(identity, "stage 1, identity", folder).image
    if can_align:
        _run(Stage2Objective(second, table, model).to(model.device), "stage 2, captions", folder)
    return model


def _run(objective: Objective, label: str, folder: Path) -> ReidModel:
    train(objective, folder / f"{label}.pt", label=label, save_after=math.inf)
    return objective.model


def _scores(model: ReidModel, catalog: Catalog) -> pd.DataFrame:
    rows = [
        score(model, each) | {"query": "photo" if each.task == "i2i" else "text", "people": split}
        for split in ("val", "test")
        for each in catalog.benchmarks[split]
        if each.is_scorable and (each.task == "i2i" or model.text)
    ]
    table = pd.DataFrame(rows, columns=["query", "people", "rank1", "map"]).set_index(["query", "people"])
    return table.rename(columns={"rank1": "Rank-1", "map": "mAP"})
