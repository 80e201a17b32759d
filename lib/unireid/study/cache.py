"""The run cache: an arm is trained once, under a hash of its description, its data and the training code."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout

from unireid.data.benchmarks import Benchmark
from unireid.data.trained_on import record_of, write_record
from unireid.evaluation import score
from unireid.models.hub import key_of
from unireid.models.model import ReidModel
from unireid.models.official import import_official
from unireid.models.storage import load, save
from unireid.study.runs import SCORING_CODE, TRAINING_CODE, Run
from unireid.study.workspace import Workspace
from unireid.training import build_objective
from unireid.training.arms import Arm, Stage1, Stage2, stages
from unireid.training.caching import cache_features
from unireid.training.loop import train
from unireid.training.objective import Objective
from unireid.training.stage2 import new_model
from unireid.utils.curves import Curves
from unireid.utils.digests import digest, file_digest, revision
from unireid.utils.distributed import broadcast, is_main, world_size
from unireid.utils.errors import UserError
from unireid.utils.files import FORMULA, discard_drafts, flush, read_json, write_csv, write_json

CHECKPOINT_FILE = "checkpoint.pt"
CHECKPOINT_SECONDS = 10  # A tiny run would otherwise spend much of its time on checkpoints.
DRIFT_IMAGES = 64
WEIGHTS = "model/weights.safetensors"


class RunCache:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.data = workspace.data
        self.folder = workspace.folder.path / "runs"

    def __getitem__(self, arm: Arm) -> Run:
        data = [self._facts(stage)[0] for stage in stages(arm)]
        # Notebooks show a stage 2's validation curves as results. Stage 1's are only a log.
        validation = [(each.fingerprint, SCORING_CODE) for each in self._validation(arm) if arm.target]
        key = digest([key_of(arm), data, validation, TRAINING_CODE])
        start = self[arm.start] if arm.start else None
        return Run(arm, self.folder / f"{arm.kind}-{key}", self.workspace.device, start)

    def estimate(self, arm: Arm) -> float:
        """Seconds of training, at the profile's pace."""
        pace = self.workspace.profile.pace
        return pace.run + sum(pace.seconds(part, self._facts(part)[1]) for part in arm.parts)

    def train(self, arm: Arm, label: str = "training") -> Run:
        """Trains what is missing of `arm` and its starts. All processes of a launch call this together."""
        for run in self[arm].chain:
            if not broadcast(_is_whole(run)):
                with _locked(run):
                    if not broadcast(_is_whole(run)):  # Another study may have done it while we waited.
                        self._make(run, label)
        return run

    def people(self, stages: list[Stage1 | Stage2]) -> pd.DataFrame:
        """A row for each of these stages and each person that it trains on."""
        people = pd.concat(
            self.data.training(stage.datasets, stage.keep_shared)
            .drop_duplicates(["dataset", "person"])
            .assign(stage=stage.stage)
            for stage in stages
        )
        example = people["file"].str.replace(f"^({FORMULA})", r"./\1", regex=True)  # a path, and no formula
        return people.assign(example=example)[["stage", "dataset", "example", "person"]]

    def _make(self, run: Run, label: str) -> None:
        arm = run.arm
        began = time.monotonic()
        origin = broadcast(_begin(run) if is_main() else {})
        is_resumed = (run.folder / CHECKPOINT_FILE).exists()
        model, history, notes = self._trained(run, label)
        if not is_main():
            return
        simulated = any(self.data.is_simulated(name) for stage in stages(arm) for name in stage.datasets)
        model.spec = model.spec.but(simulated=simulated)
        save(model, run.folder / "model")
        write_csv(self.people(arm.parts), run.folder / "trained_on.csv")
        seen = self.people(stages(arm))
        by_encoder = self.people(stages(run.encoder.arm))
        names = dict.fromkeys([*seen["dataset"], *self.data.roles.own])
        images = [record_of(self.data, name, seen["person"], by_encoder["person"]) for name in names]
        is_imported = any(stage.imported and stage.target for stage in stages(arm))
        for folder in [run.folder / "model", *run.snapshots.values()]:
            write_record(images, folder, is_full=not is_imported)
        history.to_csv(run.folder / "history.csv", index=False)
        record = {
            "arm": arm.model_dump(mode="json"),
            "weights": file_digest(run.folder / WEIGHTS),
            "device": run.device.type,
            "processes": world_size(),
            "seconds": time.monotonic() - began,
            "resumed": is_resumed,  # If so, the seconds are those since the restart.
            "estimate": self.estimate(arm),
        }
        flush(run.folder / "model", run.folder / "trained_on.csv", run.folder / "history.csv")
        write_json(run.folder / "run.json", "run", record | origin | notes)  # With it, the run is finished.
        for file in (CHECKPOINT_FILE, "origin.json"):
            (run.folder / file).unlink(missing_ok=True)

    def _trained(self, run: Run, label: str) -> tuple[ReidModel, pd.DataFrame, dict[str, Any]]:
        arm, profile = run.arm, self.workspace.profile
        if isinstance(arm, Stage2) and arm.imported:
            torch.manual_seed(arm.seed)
            model = import_official(arm.imported.file, arm.image.size) if arm.target else new_model(arm)
            return model, pd.DataFrame(columns=["step", "epoch"]), {"before": {}}
        start = load(run.start.folder / "model", run.device) if run.start else None
        objective = build_objective(arm, self.data, start, run.device)
        cache_features(objective, run.cache)
        validate = _validation_points(run, objective, self._validation(arm), self.data.roles.cameras)
        before = validate[0]() if 0 in validate and is_main() else {}
        history = train(
            objective,
            run.folder / CHECKPOINT_FILE,
            label=label,
            save_after=CHECKPOINT_SECONDS,
            validate=validate,
            curves=Curves(run.folder, label, before) if is_main() else None,
            workers=profile.workers,
            compiled=profile.compile,
            recompute=profile.gradient_checkpointing,
        )
        waited = sum(loader.waited for loader in objective.loaders)
        return objective.saved_model(), history, {"before": before, "seconds_waiting_for_data": waited}

    def _validation(self, arm: Arm) -> list[Benchmark]:
        """What it is scored on as it trains."""
        if not arm.watches or arm.imported or arm.target not in ("", *self.data.roles.t2i):
            return []
        return [each for each in self.data.benchmarks["val"] if each.task == "i2i" or each.name == arm.target]

    def _facts(self, stage: Stage1 | Stage2) -> tuple[str, int]:
        return self.data.training_facts(stage.datasets, stage.keep_shared)


def _validation_points(
    run: Run, objective: Objective, benchmarks: list[Benchmark], cameras: dict[str, str]
) -> dict[int, Callable[[], dict[str, float]]]:
    """By step, what is due then: a snapshot, the validation scores, or both."""
    arm = run.arm
    model = objective.model
    epoch_steps = len(objective.batches)
    steps = arm.parts[-1].epochs * epoch_steps
    snapshots = {steps * number // arm.snapshots for number in range(arm.snapshots)}
    scored = {steps * number // arm.watches for number in range(arm.watches + 1)} if benchmarks else set()
    probe = benchmarks[0].gallery["path"].sample(frac=1, random_state=0)[:DRIFT_IMAGES] if scored else []
    origin = model.embed_images(probe)
    latest = {}

    def validate(step: int) -> dict[str, float]:
        if step in snapshots:
            save(objective.saved_model(), run.folder / "snapshots" / f"{step / epoch_steps:g}")
        if step not in scored:
            return {}
        # For unit rows this is 1 - cosine, but exactly 0 if nothing moved.
        latest["drift"] = float(np.square(model.embed_images(probe) - origin).sum(axis=1).mean() / 2)
        tasks = ["i2i", "t2i"] if step == 0 or latest["drift"] else ["t2i"]
        found = defaultdict(list)
        for each in benchmarks:
            if each.task in tasks:
                value = score(model, each, in_detail=False)["map"]
                found[f"val_{each.task}"].append(value)
                if each.task == "i2i" and each.name in cameras:
                    found[f"val_{cameras[each.name]}"].append(value)
        latest.update({name: float(np.mean(values)) for name, values in found.items()})
        return dict(latest)

    return {step: partial(validate, step) for step in snapshots | scored}


def _is_whole(run: Run) -> bool:
    try:
        _ = run.history, run.trained_on
        return run.is_finished and file_digest(run.folder / WEIGHTS) == run.fingerprint
    except (OSError, UserError):
        return False


@contextmanager
def _locked(run: Run) -> Iterator[None]:
    """The main process holds the lock for all. The system frees it if the process dies."""
    lock = FileLock(run.folder.with_name(f".{run.folder.name}.lock"))
    is_first_try = True
    while not broadcast(lock.is_locked):
        if is_main():
            with suppress(Timeout):
                lock.acquire(timeout=1)
            if is_first_try and not lock.is_locked:
                print(f"Waiting for another study, which is training {run.folder.name}.", file=sys.stderr)
        is_first_try = False
    try:
        yield
    finally:
        lock.release()


def _begin(run: Run) -> dict[str, Any]:
    """The code and the start that this run began with. What is damaged, or has another start, moves aside."""
    file = run.folder / "origin.json"
    start = run.start and run.start.fingerprint
    with suppress(UserError):
        origin = read_json(file, "run", ["start"])
        if origin["start"] == start and not (run.folder / "run.json").exists():
            discard_drafts(run.folder)
            return origin
    if run.folder.exists():
        run.folder.rename(f"{run.folder}-until-{time.time_ns()}")
    write_json(file, "run", {"code": TRAINING_CODE, "revision": revision(), "start": start})
    return read_json(file, "run")
