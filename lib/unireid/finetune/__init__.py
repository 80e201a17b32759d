"""Both stages once more, briefly: a saved or pretrained model meets a user's own people."""

import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout

from unireid.data import trained_on
from unireid.data.catalog import Catalog
from unireid.data.own import remarks
from unireid.data.roles import Roles
from unireid.data.table import fingerprint
from unireid.evaluation import score
from unireid.finetune.arms import NAME, arms_for
from unireid.models.model import ReidModel
from unireid.models.specs import HeadSpec
from unireid.models.storage import load, locate, model_digest, save
from unireid.training.arms import Stage1, Stage2
from unireid.training.batches import with_captions
from unireid.training.caching import cache_early_blocks, cache_features
from unireid.training.loop import train
from unireid.training.stage1 import Stage1Objective
from unireid.training.stage2 import Stage2Objective
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError, require
from unireid.utils.files import atomic_write, flush, require_folder, require_new, write_csv

CHECKPOINT_SECONDS = 0.01  # as often as the loop finds it cheap
LEFT_OUT = "left out"  # the split of someone who was meant for testing, but whom the model has seen
GPU_WORKERS = 8


def finetune(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    steps: int = 300,
    rate: float | None = None,
    blocks: int | str = "auto",
    seed: int = 0,
    people: str | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Leaves the new model in `out`. Returns its scores on the people held out, beside the old model's.

    After an interruption, the same call carries on from the last checkpoint.
    """
    model = locate(model)
    out = Path(out).expanduser().resolve()
    require_new(out)
    require(
        steps > 0 and seed >= 0 and (rate is None or 0 < rate < math.inf),
        "The steps and the rate must be above 0, and the seed 0 or more.",
    )
    tuned = load(model, device)
    record = trained_on.read_record(model)
    with _work_folder(out) as work:
        catalog, seen = _catalog({"path": data, "seed": seed, "people": people}, record, work)
        table = catalog.training([NAME])
        learnt = trained_on.record_of(catalog, NAME, *[seen | set(table["person"])] * 2)
        first, second = arms_for(tuned, table, steps, rate, seed, blocks)
        # Checkpoints are named for all that decides them, so that those of other work are never taken.
        inputs = [model_digest(model), fingerprint(table), learnt["content"].tolist()]
        key = digest([inputs, repr([first, second]), source_digest("**/*.py")])
        cache_early_blocks(tuned, second, work / "cache")  # for the scores
        before = _scores(tuned, catalog)
        tuned = _trained(tuned, table, first, second, work / key)
        scores = pd.concat({"before": before, "after": _scores(tuned, catalog)}, axis=1)
        with atomic_write(out) as draft:
            save(tuned, draft)
            write_csv(catalog.own_split(), draft / "split.csv")
            trained_on.write_record([record, learnt], draft)
            flush(draft)
            require(
                not any((out / part.name).exists() for part in draft.iterdir()),
                f"Files have appeared in {out} that the model would replace. Move that folder away, and "
                "repeat this: it carries on from the last checkpoint.",
            )
    return scores


@contextmanager
def _work_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`. It stays only if the work stops short with something to carry on from."""
    require_folder(out.parent)
    work = out.with_name(f".{out.name}.unfinished")
    lock = FileLock(work / ".lock", blocking=False)
    with suppress(Timeout):
        lock.acquire()
    require(lock.is_locked, f"Another fine-tuning is making {out}. Give a new folder.")
    keep = False
    try:
        yield work
    except BaseException as error:
        worth_keeping = "*/*" if isinstance(error, KeyboardInterrupt) else "*/*.pt"  # the cache too, or not
        keep = any(work.glob(worth_keeping))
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
    seen = trained_on.recognised(record, record["seen"], table)
    notes = [catalog.dataset(NAME).summary()]
    if (is_leak := table["person"].isin(seen) & (table["split"] != "train")).any():
        count = table["person"][is_leak].nunique()
        notes += [
            f"{count:,} of its val and test people are left out of the scores: the model has seen them."
        ]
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


def _trained(model: ReidModel, table: pd.DataFrame, first: Stage1, second: Stage2, folder: Path) -> ReidModel:
    device = model.device
    workers = GPU_WORKERS if device.type == "cuda" and model.is_large else 0
    is_cheap = first.image_blocks or first.patch_dropout  # in memory
    recompute = first.image.library == "transformers" and not is_cheap

    def run(objective: Any, label: str) -> ReidModel:
        cache_features(objective.to(device), folder.with_name("cache"))
        checkpoint = folder / f"{objective.arm.kind}.pt"
        train(
            objective,
            checkpoint,
            label=label,
            save_after=CHECKPOINT_SECONDS,
            workers=workers,
            recompute=recompute,
        )
        return objective.model

    torch.manual_seed(first.seed)
    if with_captions(table)["person"].nunique() > 1:
        if not model.text:
            model = ReidModel(model.spec.but(text=second.text, heads=second.heads), model.image)
        # Now, before stage 1 has spent its time.
        model.text_tower.tokenizer.require_readable(table["captions"].list.flatten().tolist())
    else:
        if model.text:
            print(
                "Without captions of two training people, the text tower cannot follow the new encoder. The "
                "new model answers photo queries only; keep the old one for text.",
                file=sys.stderr,
            )
        model = ReidModel(model.spec.but(text=None, heads=HeadSpec(token_dim=0)), model.image)
    model.image = run(Stage1Objective(first, table, None, model.image), "stage 1, identity").image
    if model.text:
        run(Stage2Objective(second, table, model), "stage 2, captions")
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
