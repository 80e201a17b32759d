"""Both stages once more, briefly: a saved or pretrained model meets a user's own people."""

import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from filelock import FileLock, Timeout

from unireid.data import trained_on
from unireid.data.augment import ImageAugmentation, TextAugmentation
from unireid.data.catalog import Catalog
from unireid.data.own import remarks
from unireid.data.roles import Roles
from unireid.data.table import fingerprint
from unireid.evaluation import score
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec
from unireid.models.storage import load, locate, model_digest, save
from unireid.training.arms import Stage1, Stage2
from unireid.training.batches import steps_per_epoch, with_captions
from unireid.training.caching import cache_features, cache_images
from unireid.training.loop import train
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import PACKAGE, atomic_write, flush, require_folder, require_new, write_csv
from unireid.utils.settings import parse_settings

NAME = "data"
RECIPE = PACKAGE / "profiles/laptop.yaml"  # for its losses and batches
EPOCHS = 4
CHECKPOINT_SECONDS = 0.01  # as often as the loop finds it cheap
LEFT_OUT = "left out"  # the split of someone who was meant for testing, but whom the model has seen
RATES = {"timm": 2e-3, "unireid": 2e-3, "open_clip": 1e-5, "transformers": 1e-5}  # A CNN takes far more.
CPU_BLOCKS, LAST_BLOCKS_RATE, TOKEN_DROPOUT = 2, 1e-4, 0.6  # for CLIP and SigLIP
CACHE_GIB = 16
OFF_IMAGE, OFF_TEXT = (dict.fromkeys(kind.model_fields, 0) for kind in (ImageAugmentation, TextAugmentation))


def finetune(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    steps: int = 300,
    rate: float | None = None,
    blocks: int | Literal["auto", "all"] = "auto",
    seed: int = 0,
    people: str | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Leaves the new model in `out`. Returns its scores on the people held out, beside the old model's.

    After an interruption, the same call carries on from the last checkpoint.
    """
    model, out = locate(model), Path(out).expanduser().resolve()
    require_new(out)
    if steps < 1 or seed < 0 or not (rate is None or 0 < rate < math.inf):
        raise UserError("The steps and the rate must be above 0, and the seed 0 or more.")
    tuned, record = load(model, device), trained_on.read_record(model)
    last = _blocks(tuned, blocks)
    rate = rate or (LAST_BLOCKS_RATE if last and _is_large_clip(tuned) else RATES[tuned.spec.image.library])
    with _work_folder(out) as work:
        catalog, seen = _catalog({"path": data, "seed": seed, "people": people}, record, work)
        table = catalog.training([NAME])
        learnt = trained_on.record_of(catalog, NAME, *[seen | set(table["person"])] * 2)
        first, second = _arms(tuned, table, steps, rate, seed, last)
        # Checkpoints are named for all that decides them, so that those of other work are never taken.
        inputs = [model_digest(model), fingerprint(table), learnt["content"].tolist()]
        key = digest([inputs, steps, rate, seed, last, source_digest("**/*.py", "profiles/laptop.yaml")])
        tuned.train_last(second.image_blocks, second.text_blocks)  # The scores need the early blocks too.
        cache_images([tuned.image], len(catalog.dataset(NAME).table), second.store_gib, work / "cache")
        before = _scores(tuned, catalog)
        tuned = _trained(tuned, table, first, second, work / key)
        scores = pd.concat({"before": before, "after": _scores(tuned, catalog)}, axis=1)
        with atomic_write(out) as draft:
            save(tuned, draft)
            write_csv(catalog.own_split(), draft / "split.csv")
            trained_on.write_record([record, learnt], draft)
            flush(draft)
            if any((out / part.name).exists() for part in draft.iterdir()):
                raise UserError(
                    f"Files have appeared in {out} that the model would replace. Move that folder away, and "
                    "repeat this: it carries on from the last checkpoint."
                )
    return scores


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`. It stays only if the work stops short with something to carry on from."""
    require_folder(out.parent)
    work, keep = out.with_name(f".{out.name}.unfinished"), False
    try:
        (lock := FileLock(work / ".lock")).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another fine-tuning is making {out}. Give a new folder.") from None
    try:
        yield work
    except BaseException as error:
        keep = any(work.glob("*/*.pt")) or (
            isinstance(error, KeyboardInterrupt) and any(work.glob("cache/*"))
        )
        raise
    finally:
        lock.release()
        if not keep:
            shutil.rmtree(work, ignore_errors=True)


def _catalog(spec: dict, record: pd.DataFrame, folder: Path) -> tuple[Catalog, set[str]]:
    """The data, with nobody held out whom the model has seen; and those whom it has seen."""
    roles = {role: [NAME] for role in ("multi_camera", "i2i", "t2i")}
    own, data = {NAME: spec}, spec["path"]
    catalog = Catalog(Roles.parse(roles | {"own": own}, "options"), None, None, folder)
    table = catalog.dataset(NAME).table
    seen, notes = trained_on.recognised(record, record["seen"], table), []
    if (is_leak := table["person"].isin(seen) & (table["split"] != "train")).any():
        count = table["person"][is_leak].nunique()
        notes = [f"{count:,} of its val and test people are left out of the scores: the model has seen them."]
        if table["is_drawn"].any():
            table["split"] = _redrawn(table, seen)
        else:
            table.loc[is_leak, "split"] = LEFT_OUT
    if len(catalog.people([NAME], "train") - catalog.held_out) < 2:
        raise UserError(f"{data} leaves fewer than two people to train on. Add some to the split `train`.")
    sys.stderr.writelines(f"{data}: {line}\n" for line in notes + remarks(table))
    return catalog, seen


def _redrawn(table: pd.DataFrame, seen: set[str]) -> pd.Series:
    """The drawn split, with people whom the model has not seen in the test and val places."""
    drawn = table.groupby("person")["split"].first()
    unseen = drawn.drop(list(seen)).map({"test": 0, "val": 1, "train": 2}).sort_values(kind="stable").index
    splits: dict[str, str] = {}
    for split in ("test", "val"):
        if len(people := unseen[len(splits) :][: (drawn == split).sum()]) > 1:
            splits |= dict.fromkeys(people, split)
    return table["person"].map(lambda person: splits.get(person, "train"))


def _blocks(model: ReidModel, blocks: int | Literal["auto", "all"]) -> int | None:
    """A CPU would take many hours over all the blocks of CLIP or SigLIP."""
    if blocks == "auto":
        return CPU_BLOCKS if model.device.type == "cpu" and _is_large_clip(model) else None
    if blocks != "all" and not (isinstance(blocks, int) and blocks > 0):
        raise UserError(f"blocks must be auto, all, or a number above 0, not {blocks!r}.")
    return None if blocks == "all" else blocks


def _is_large_clip(model: ReidModel) -> bool:
    image = model.spec.image
    return image.is_clip_like and image.library != "unireid" and (image.layers or math.inf) > CPU_BLOCKS


def _arms(
    model: ReidModel, table: pd.DataFrame, steps: int, rate: float, seed: int, blocks: int | None
) -> tuple[Stage1, Stage2]:
    spec, epochs = model.spec, min(EPOCHS, steps)
    recipes = parse_settings(RECIPE.read_bytes(), str(RECIPE))
    shared: dict[str, Any] = {"image": spec.image, "seed": seed}
    changes: dict[str, Any] = {"image_augmentation": {"shift": spec.image.size[0] // 24}}
    if blocks:  # Each view would be one more pass through the early blocks.
        changes = {"image_blocks": blocks, "image_augmentation": OFF_IMAGE, "store_gib": CACHE_GIB}
    first = Stage1.parse(recipes["stage1"] | shared | {"multi_camera": [NAME]}, "options")
    people = first.batch.people // (2 if blocks else 1)
    first = first.but(
        epochs=epochs,
        steps=math.ceil(steps / epochs),
        batch={"size": min(people, table["person"].nunique()) * first.batch.per_person},
        optimiser={"image_rate": rate, "new_rate": rate},
        centroid_pictures=2 if blocks else None,
        token_dropout=TOKEN_DROPOUT if blocks and _is_large_clip(model) else 0,
        **changes,
    )
    second = Stage2.parse(recipes["stage2"] | shared | {"target": NAME, "divide_from": None}).but(**changes)
    second = second.but(pairs=steps * second.batch)
    in_epoch = steps_per_epoch(second, int(table["captions"].list.len().sum()))
    second = second.but(epochs=max(round(steps / max(in_epoch, 1)), 1))
    if spec.text:
        gentle = {"image_rate": rate / 4, "text_rate": min(rate, 2e-4), "new_rate": min(10 * rate, 5e-4)}
        second = second.but(text=spec.text, heads=spec.heads, optimiser=gentle)
    if blocks and model.text and hasattr(model.text.trunk, "cut"):
        second = second.but(text_blocks=blocks, text_augmentation=OFF_TEXT)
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
    if can_align:  # before stage 1 has spent its time
        model.text_tower.tokenizer.require_readable(table["captions"].list.flatten().tolist())
    is_large = model.spec.image.library in ("open_clip", "transformers")
    how: dict[str, Any] = {"save_after": CHECKPOINT_SECONDS, "recompute": is_large and not first.image_blocks}
    identity = Stage1Objective(first, table, None, model.image).to(model.device)
    cache_features(identity, folder.with_name("cache"))
    train(identity, folder / "stage1.pt", label="stage 1, identity", **how)
    model.image = identity.model.image
    if can_align:
        matching = Stage2Objective(second, table, model).to(model.device)
        cache_features(matching, folder.with_name("cache"))
        train(matching, folder / "stage2.pt", label="stage 2, captions", **how)
    return model


def _scores(model: ReidModel, catalog: Catalog) -> pd.DataFrame:
    rows = [
        score(model, each) | {"query": "photo" if each.task == "i2i" else "text", "people": split}
        for split in ("val", "test")
        for each in catalog.benchmarks[split]
        if each.is_scorable and (each.task == "i2i" or model.text)
        if each.gallery["person"].nunique() > 1  # One person alone could not be mistaken for anyone.
    ]
    table = pd.DataFrame(rows, columns=["query", "people", "rank1", "map"]).set_index(["query", "people"])
    return table.rename(columns={"rank1": "Rank-1", "map": "mAP"})
