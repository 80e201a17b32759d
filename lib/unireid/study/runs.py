"""The run cache: an arm is trained once, under a hash of its description and its data."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch
from filelock import BaseFileLock, FileLock, Timeout

from unireid.data.catalog import Catalog
from unireid.data.index import fingerprint
from unireid.files import digest, discard_drafts, flush, read_json, revision, write_json
from unireid.models.model import ReidModel
from unireid.models.official import import_official
from unireid.models.storage import load, save
from unireid.study.profiles import Profile
from unireid.study.run import TRAINING_CODE, Run, code_of, read_record
from unireid.study.sheets import FORMULA, write_csv
from unireid.study.timing import yardstick
from unireid.study.watching import watcher
from unireid.training.arms import (
    Arm,
    Joint,
    Stage1,
    Stage2,
    can_store,
    datasets_of,
    imported_of,
    lineage,
    parts,
    seed_of,
    target_of,
)
from unireid.training.batches import steps_per_epoch
from unireid.training.building import build_objective, training_table
from unireid.training.loop import train
from unireid.training.store import STORE_FILE
from unireid.training.team import Team, current_team

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_SECONDS = 10  # A tiny run would otherwise spend much of its time on checkpoints.


def kind_of(arm: Arm) -> str:
    return "joint" if isinstance(arm, Joint) else f"stage{arm.stage}"


def label_of(arm: Arm, name: str) -> str:
    return " ".join(filter(None, [name, kind_of(arm), target_of(arm), f"seed {seed_of(arm)}"]))


def _is_redefined(part: Stage1 | Stage2) -> bool:
    """Format 1's first runs of these arms were confounded: by batch norm and views, or by TAL's weight."""
    if isinstance(part, Stage1):
        return part.loss.is_triplet and part.triplet_factor is None
    return not (part.frozen or part.imported)


class Runs:
    def __init__(self, folder: Path, profile: Profile, catalog: Catalog, device: torch.device) -> None:
        self.folder, self.profile, self.catalog, self.device = folder, profile, catalog, device
        self._facts: dict[Any, tuple[str, int]] = {}

    def __getitem__(self, arm: Arm) -> Run:
        start = self[arm.start] if isinstance(arm, Stage2) and arm.start else None
        return Run(arm, self.folder / f"{kind_of(arm)}-{self.key(arm)}", self.device, start)

    def key(self, arm: Arm) -> str:
        # Without defaults, so that a field added in a later release leaves the old runs in use.
        data = [self._data(part)[0] for run in lineage(arm) for part in parts(run)]
        redefined = ["fair"] * any(_is_redefined(part) for run in lineage(arm) for part in parts(run))
        return digest([kind_of(arm), arm.model_dump(mode="json", exclude_defaults=True), data, *redefined])

    def estimate(self, arm: Arm) -> float:
        """Seconds of training, at the profile's pace."""
        pace = self.profile.pace
        if imported_of(arm):
            return pace.run

        def seconds(part: Stage1 | Stage2) -> float:
            if isinstance(part, Stage1):
                return part.epochs * part.steps * pace.stage1_step
            steps = part.epochs * steps_per_epoch(part, self._data(part)[1])
            is_stored = can_store(part) and part.store_gib
            # A custom objective may do anything. Notebook 08's do about half a step more.
            return (
                steps
                * (pace.frozen_step if is_stored else pace.trained_step)
                * (1.5 if part.objective else 1)
            )

        return pace.run + sum(map(seconds, parts(arm)))

    def slowness(self) -> float:
        """This machine against the profile's pace: by its finished runs, or else by a short trial."""
        profile, today = self.profile, TRAINING_CODE.values()  # Older estimates were made at another pace.
        records = [record for record in self.records() if record["code"] in today and not record["resumed"]]
        if estimated := sum(record["estimate"] for record in records):
            return sum(record["seconds"] for record in records) / estimated
        if not profile.pace.yardstick:
            return 1.0
        return yardstick(profile.image, profile.stage1.precision, self.device) / profile.pace.yardstick

    def records(self) -> list[dict[str, Any]]:
        return [read_record(file) for file in self.folder.glob("*/run.json")]

    def finished(self, arm: Arm, name: str = "") -> Run:
        """Train `arm` and what it builds on, as far as that has not been done. A team calls this together."""
        team = current_team()
        for run in (self[step] for step in lineage(arm)):
            if not team.agreed(run.is_finished):
                with _locked(run, team):
                    if not team.agreed(run.is_finished):  # Another study may have done it while we waited.
                        self._make(run, team, name)
        return run

    def _make(self, run: Run, team: Team, name: str) -> None:
        arm, began = run.arm, time.monotonic()
        origin = team.agreed(_origin(run) if team.leads else {})
        is_resumed = (run.folder / CHECKPOINT_FILE).exists()
        if isinstance(arm, Stage2) and arm.imported:
            model, history = (
                import_official(arm.imported.file, arm.image.size),
                pd.DataFrame(columns=["step", "epoch"]),
            )
            notes: dict[str, Any] = {"before": {}}
        else:
            model, history, notes = self._train(run, team, label_of(arm, name))
        if not team.leads:
            return
        people = pd.concat(self._people(part) for part in parts(arm))
        simulated = any(map(self.catalog.is_simulated, people["dataset"].unique()))
        model.spec = model.spec.but(simulated=simulated or model.spec.simulated)
        save(model, run.folder / "model")
        write_csv(people, run.folder / "trained_on.csv")
        history.to_csv(run.folder / "history.csv", index=False)
        record = {
            "arm": arm.model_dump(mode="json"),
            **origin,
            "weights": hashlib.sha256((run.folder / "model/weights.safetensors").read_bytes()).hexdigest(),
            "device": self.device.type,
            "processes": team.size,
            "seconds": time.monotonic() - began,
            "resumed": is_resumed,  # If so, the seconds are those since the restart.
            "estimate": self.estimate(arm),
            **notes,
        }
        flush(run.folder / "model", run.folder / "trained_on.csv", run.folder / "history.csv")
        write_json(run.folder / "run.json", "run", record)  # Last, because with it the run is finished.
        for file in (CHECKPOINT_FILE, STORE_FILE, "origin.json"):
            (run.folder / file).unlink(missing_ok=True)

    def _train(self, run: Run, team: Team, label: str) -> tuple[ReidModel, pd.DataFrame, dict[str, Any]]:
        start = load(run.start.folder / "model", self.device) if run.start else None
        objective = build_objective(run.arm, self.catalog, start, self.device)
        model = objective.model
        model.spec = model.spec.but(simulated=bool(start and start.spec.simulated))
        watch = watcher(run, model, self.catalog) if team.leads else None
        before = watch(0) if watch else {}
        spare_cores = joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
        history = train(
            objective,
            run.folder / CHECKPOINT_FILE,
            label=label,
            save_after=CHECKPOINT_SECONDS,
            watch=watch,
            workers=max(min(self.profile.workers, spare_cores), 0),
            compiled=self.profile.compile,
        )
        waited = sum(loader.waited for loader in objective.loaders)
        return model, history, {"before": before, "seconds_waiting_for_data": waited}

    def _people(self, part: Stage1 | Stage2) -> pd.DataFrame:
        people = training_table(part, self.catalog).drop_duplicates(["dataset", "person"])
        example = people["file"].str.replace(
            f"^({FORMULA})", r"./\1", regex=True
        )  # a path still, and no formula
        return people.assign(stage=part.stage, example=example)[["stage", "dataset", "example", "person"]]

    def _data(self, part: Stage1 | Stage2) -> tuple[str, int]:
        """The fingerprint of a stage's training data, and its number of captions."""
        key = datasets_of(part), part.keep_shared
        if key not in self._facts:
            table = training_table(part, self.catalog)
            self._facts[key] = fingerprint(table), int(table["captions"].list.len().sum())
        return self._facts[key]


@contextmanager
def _locked(run: Run, team: Team) -> Iterator[None]:
    """The leader holds the lock for all. The system frees it if the process dies."""
    lock, is_first_try = FileLock(run.folder / ".lock"), True
    while not team.agreed(team.leads and _took(lock)):
        if team.leads and is_first_try:
            print(f"Waiting for another study, which is training {run.folder.name}.", file=sys.stderr)
        is_first_try = False
        time.sleep(0.2)
    try:
        if team.leads and not run.is_finished:
            discard_drafts(run.folder)
        yield
    finally:
        lock.release()


def _took(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _origin(run: Run) -> dict[str, Any]:
    """The code and the start that this run began with. What was built on another start is thrown away."""
    file, start = run.folder / "origin.json", run.start and run.start.record["weights"]
    if not file.exists() or read_json(file, "run")["start"] != start:
        for name in ("run.json", CHECKPOINT_FILE, STORE_FILE):
            (run.folder / name).unlink(missing_ok=True)
        shutil.rmtree(run.folder / "scores", ignore_errors=True)
        write_json(file, "run", {"code": code_of(run.arm), "revision": revision(), "start": start})
    return read_json(file, "run")
