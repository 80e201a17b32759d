"""A run: one arm, trained with one seed, as a folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from pydantic import TypeAdapter

from unireid.models.model import ReidModel
from unireid.models.storage import load
from unireid.training.arms import Arm
from unireid.training.caching import cache_early_blocks
from unireid.training.loop import LOSS
from unireid.utils.devices import pick_device
from unireid.utils.digests import source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import read_csv, read_json

# Read at import, so that it is the digest of the code that is running. What the readers do shows in the data.
TRAINING_CODE = source_digest(
    *("training/*.py", "losses/*.py", "models/*.py", "models/*.safetensors"),
    *("data/augment.py", "data/images.py", "data/sampling.py", "data/loader.py"),
    *("lab/controls.py", "utils/precision.py", "utils/kernels.py", "utils/distributed.py"),
)
SCORING_CODE = source_digest("metrics.py", "evaluation.py", "data/benchmarks.py")
ARMS: TypeAdapter[Arm] = TypeAdapter(Arm)


def read_record(folder: Path) -> dict[str, Any]:
    keys = ["arm", "code", "revision", "start", "weights", "seconds", "resumed", "estimate", "before"]
    return read_json(folder / "run.json", "run", keys)


def records_in(runs: Path) -> dict[Path, dict[str, Any]]:
    """Of every finished run below this folder."""
    records = {}
    for file in sorted(runs.glob("*/run.json")):
        with suppress(UserError):  # A damaged run is trained again when an arm needs it.
            records[file.parent] = read_record(file.parent)
    return records


@dataclass(frozen=True)
class Run:
    arm: Arm
    folder: Path
    device: torch.device
    start: "Run | None"

    @classmethod
    def open(cls, folder: str | Path, device: str = "auto") -> Self:
        """Any finished run, whichever code trained it."""
        folder = Path(folder).expanduser().absolute()
        record = read_record(folder)
        others = records_in(folder.parent)
        start = next((other for other in others if others[other]["weights"] == record["start"]), None)
        arm = ARMS.validate_python(record["arm"])
        return cls(arm, folder, pick_device(device), cls.open(start, device) if start else None)

    @property
    def is_finished(self) -> bool:
        """It holds a sound `run.json`, and was built on the weights that its start has now."""
        try:
            built_on = self.record["start"]
        except UserError:
            return False
        return not self.start or (self.start.is_finished and built_on == self.start.fingerprint)

    @property
    def record(self) -> dict[str, Any]:
        return read_record(self.folder)

    @property
    def fingerprint(self) -> str:
        return self.record["weights"]

    @property
    def chain(self) -> list["Run"]:
        """The runs that this one builds on, first to last, and then itself."""
        return [*self.start.chain, self] if self.start else [self]

    @property
    def encoder(self) -> "Run":
        """The last run that changed the image encoder, and so decides every photo score."""
        return self.start.encoder if self.start and self.arm.keeps_encoder else self

    @cached_property
    def model(self) -> ReidModel:
        return self.load(self.folder / "model")

    def load(self, folder: Path) -> ReidModel:
        """Its model or one of its snapshots, with the study's feature cache if there is one."""
        model = load(folder, self.device)
        if self.cache.is_dir():
            cache_early_blocks(model, arm := self.arm.parts[-1], self.cache)
            if model.image.early_cache:  # Figures, and runs with the same encoder, embed the same images.
                model.image.freeze()
                model.image.cache_output(self.cache, arm.store_gib, arm.precision)
        return model

    @property
    def cache(self) -> Path:
        return self.folder.parents[1] / "cache"

    @property
    def snapshots(self) -> dict[float, Path]:
        """By epoch, the folders of the models that it kept on the way. Epoch 0 is before training."""
        folders = (file.parent for file in self.folder.glob("snapshots/*/model.json"))
        return dict(sorted((float(folder.name), folder) for folder in folders))

    @property
    def history(self) -> pd.DataFrame:
        """A row per step: each loss term, and what the epoch noted."""
        return read_csv(self.folder / "history.csv", ["step", "epoch"], as_text=False)

    @property
    def losses(self) -> pd.DataFrame:
        terms = self.history.set_index("step").filter(like=LOSS)
        return terms.rename(columns=lambda name: name.removeprefix(LOSS))

    @property
    def validation(self) -> pd.DataFrame:
        """Its validation mAP and drift, by epoch. Epoch 0 is before training."""
        before = self.record["before"]
        history = self.history
        epochs = history["step"] * self.arm.parts[-1].epochs / len(history)
        during = history.set_index(epochs)[list(before)].dropna(how="all")
        return pd.concat([pd.DataFrame([before]), during]).rename_axis("epoch")

    @property
    def trained_on(self) -> pd.DataFrame:
        """A row for each stage and person, over this run and those that it builds on."""
        columns = ["stage", "dataset", "example", "person"]
        tables = [read_csv(run.folder / "trained_on.csv", columns) for run in self.chain]
        return pd.concat(tables, ignore_index=True)
