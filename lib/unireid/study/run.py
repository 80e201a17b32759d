"""A run in the cache: what it has left in its folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from unireid.files import read_json, source_digest
from unireid.models.model import ReidModel
from unireid.models.storage import load
from unireid.study.sheets import read_csv
from unireid.training.arms import Arm, Stage1, Stage2, imported_of, is_frozen, lineage, parts
from unireid.training.progress import LOSS

_TRAINING = ("training/**/*.py", "models/**/*.py", "losses/**/*.py", "data/**/*.py")
# Read at import, so that they are digests of the code that is running. Only DynaMix runs its two files.
TRAINING_CODE = {
    "dynamix": source_digest(*_TRAINING),
    "other": source_digest(*_TRAINING, without=("training/dynamix.py", "training/tracks.py")),
}


def code_of(arm: Arm) -> str:
    """The digest of the code that this run depends on, through its starts too."""
    first = parts(lineage(arm)[0])[0]
    return TRAINING_CODE["dynamix" if isinstance(first, Stage1) and first.single_camera else "other"]


def read_record(file: Path) -> dict[str, Any]:
    return read_json(
        file, "run", ["code", "revision", "start", "weights", "seconds", "resumed", "estimate", "before"]
    )


@dataclass(frozen=True)
class Run:
    """A folder in the cache."""

    arm: Arm
    folder: Path
    device: torch.device
    start: "Run | None"

    @property
    def is_finished(self) -> bool:
        """It holds `run.json`, and was built on the weights that its start has now."""
        if not (self.folder / "run.json").is_file():
            return False
        return not self.start or (
            self.start.is_finished and self.record["start"] == self.start.record["weights"]
        )

    @property
    def record(self) -> dict[str, Any]:
        return read_record(self.folder / "run.json")

    @cached_property
    def model(self) -> ReidModel:
        return load(self.folder / "model", self.device)

    @property
    def snapshots(self) -> dict[int, Path]:
        """By epoch, the folders of the models that it keeps on the way. Epoch 0 is before training."""
        if not isinstance(arm := self.arm, Stage2):
            return {}
        epochs = (number * arm.epochs // arm.snapshots for number in range(arm.snapshots))
        return {epoch: self.folder / "snapshots" / str(epoch) for epoch in epochs}

    @property
    def history(self) -> pd.DataFrame:
        """A row per step: each loss term, and what the epoch noted."""
        return read_csv(self.folder / "history.csv", ["step", "epoch"], as_text=False)

    @property
    def losses(self) -> pd.DataFrame:
        return (
            self.history.set_index("step")
            .filter(like=LOSS)
            .rename(columns=lambda name: name.removeprefix(LOSS))
        )

    @property
    def validation(self) -> pd.DataFrame:
        """Stage 2's validation mAP and drift, by epoch. Epoch 0 is before training."""
        before = self.record["before"]
        during = self.history.set_index("epoch")[list(before)].dropna(how="all")
        return pd.concat([pd.DataFrame([before]), during]).rename_axis("epoch")

    @cached_property
    def trained_on(self) -> pd.DataFrame:
        """A row for each stage and person, over this run and those that it builds on."""
        own = read_csv(self.folder / "trained_on.csv", ["stage", "dataset", "example", "person"])
        return pd.concat([self.start.trained_on, own], ignore_index=True) if self.start else own

    @property
    def chain(self) -> list["Run"]:
        """The runs that this one builds on, first to last, and then itself."""
        return [*self.start.chain, self] if self.start else [self]

    @property
    def budget(self) -> str:
        """The steps of each run in the chain, and the pictures that they saw in all."""
        histories = [run.history for run in self.chain if not imported_of(run.arm)]
        steps = " + ".join(f"{len(history):,}" for history in histories) or "0"
        pictures = sum(each.reindex(columns=["pictures"])["pictures"].sum(skipna=False) for each in histories)
        return f"{steps} steps" + ("" if pd.isna(pictures) else f", {pictures:,.0f} pictures")

    @property
    def encoder(self) -> "Run":
        """The last run that changed the image tower, and so decides every photo score."""
        return self.start.encoder if self.start and is_frozen(self.arm) else self

    @property
    def is_current(self) -> bool:
        return self.record["code"] == code_of(self.arm) and (not self.start or self.start.is_current)
