"""A profile, its data and its run cache, opened: the place where arms are written and trained."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.data.catalog import NO_CAPTIONS, Catalog
from unireid.errors import UserError
from unireid.hardware import pick_device
from unireid.models.official import OFFICIAL_SIZE, official_spec
from unireid.study.parameters import Parameters
from unireid.study.profiles import load_profile
from unireid.study.roles import LARGE, TARGET, datasets_behind, filled_in
from unireid.study.runs import Runs, kind_of
from unireid.training.arms import Arm, Joint, Stage1, Stage2, is_frozen, lineage, reseeded, seed_of, target_of


@dataclass(frozen=True)
class NotRun:
    """Stands for an arm that this profile cannot train."""

    reason: str


Arms = Mapping[str, Arm | NotRun]
PLAN = ["arm", "seed", "stage", "target", "run", "state", "seconds"]


class Bench:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        profile = load_profile(parameters.profile, parameters.overrides)
        self.folder = parameters.out_folder / profile.name
        self.data = Catalog(profile.data, parameters.data_root, profile.world, self.folder / "data")
        self.profile = profile = profile.model_copy(update={"data": self.data.roles})
        self.runs = Runs(self.folder / "runs", profile, self.data, pick_device(parameters.device))
        # The benchmarks say who is held out, so even an arm that is not trained needs them all.
        roles = profile.data
        self.missing = self.data.missing(
            roles.i2i + roles.t2i + (() if profile.checkpoints else roles.multi_camera)
        )
        if not parameters.plan_only:
            self._require(self.missing)
        if self.missing:  # Nothing can run yet, so a plan shows every arm, and all the data that they need.
            self.missing = self.data.missing(profile.data.names)

    def stage1(self, **changes: Any) -> Stage1:
        """ReText. Without a large captioned set, it takes the targets' training captions."""
        roles = self.profile.data
        data = {"multi_camera": roles.multi_camera, "captioned": roles.captioned or roles.t2i}
        image = self.profile.image.but(**self.profile.stage1_image)
        return Stage1.parse({**dict(self.profile.stage1), "image": image, **data}).but(**changes)

    def dynamix(self, **changes: Any) -> Stage1:
        """Stage 1 without text. If there is no single-camera set, it takes ReText's pictures."""
        pictures = self.profile.data.single_camera or self.stage1().captioned
        return self.stage1(captioned=(), single_camera=pictures).but(**changes)

    def stage2(self, start: Stage1 | Stage2 | None = None, target: str = TARGET, **changes: Any) -> Stage2:
        """RDE on each target in turn, or on the one that is named. It is frozen unless `frozen=False`."""
        profile = self.profile
        recipe = profile.stage2.but(**profile.pretraining) if target == LARGE else profile.stage2
        if start is None:
            recipe = recipe.lengthened(profile.unstarted_factor)
        fields: dict[str, Any] = {"image": (start or profile).image, "start": start, "target": target}
        if isinstance(start, Stage2):
            fields |= {"text": start.text, "heads": start.heads}
        shared = (target,) if profile.data.official_stage2 and "+" not in target else ()
        return Stage2.parse({**dict(recipe), **fields, "keep_shared": shared}).but(**changes)

    def joint(self, first: Stage1, **changes: Any) -> Joint:
        """`first`, and the stage 2 that would have followed it, at once on one trained encoder."""
        second = self.stage2(first, frozen=False, **changes).but(start=None)
        return Joint(first=first, second=second, weight=self.profile.joint_weight)

    def imported(self, file: str | Path, target: str, size: tuple[int, int] = OFFICIAL_SIZE) -> Stage2:
        """An official RDE or IRRA checkpoint, trained on the whole of `target`: an arm, or a start."""
        file = Path(file).expanduser().absolute()
        spec = official_spec(file, size)
        with file.open("rb") as content:
            source = {"file": file, "sha256": hashlib.file_digest(content, "sha256").hexdigest()}
        parts = {"image": spec.image, "text": spec.text, "heads": spec.heads}
        return Stage2.parse(
            parts | {"imported": source, "target": target, "keep_shared": [target], "frozen": False}
        )

    def or_checkpoints(self, arms: Arms) -> Arms:
        """If the profile lists checkpoints: those, and of `arms` only the ones that need no training."""
        given = {name: self.imported(**dict(each)) for name, each in self.profile.checkpoints.items()}
        untrained = {
            name: NotRun("it is not cached, and with checkpoints given nothing is trained.")
            for name, arm in self.runnable(arms).items()
            if given and not self.plan_of({name: arm})["state"].str.startswith("cached").all()
        }
        return {**arms, **untrained, **given}

    def obstacle(self, arm: Arm | NotRun) -> str | None:
        """Why this arm cannot run, if it cannot."""
        if isinstance(arm, NotRun):
            return arm.reason
        if (target_of(arm) is not None or TARGET in datasets_behind(arm)) and not self.profile.data.t2i:
            return NO_CAPTIONS
        if LARGE in datasets_behind(arm) and not self.profile.data.captioned:
            return f"the {self.profile.name} profile has no large captioned set."
        names = {name for each in filled_in(arm, self.profile.data) for name in datasets_behind(each)}
        return "\n".join(self.data.missing(sorted(names - set(self.missing))).values()) or None

    def not_run(self, arms: Arms) -> dict[str, str]:
        return {name: reason for name, arm in arms.items() if (reason := self.obstacle(arm))}

    def instances(self, arm: Arm, seed: int) -> list[Arm]:
        """The arm for each of its targets, with this seed."""
        return [reseeded(each, seed) for each in filled_in(arm, self.profile.data)]

    def needed(self, arms: Arms) -> dict[Arm, str]:
        """Each distinct run that these arms need, in order, with the first arm that needs it."""
        runs: dict[Arm, str] = {}
        for seed in self.parameters.seeds:
            for name, arm in self.runnable(arms).items():
                for run in (run for each in self.instances(arm, seed) for run in lineage(each)):
                    runs.setdefault(run, name)
        return runs

    def runnable(self, arms: Arms) -> dict[str, Arm]:
        return {
            name: arm for name, arm in arms.items() if not (isinstance(arm, NotRun) or self.obstacle(arm))
        }

    def plan_of(self, arms: Arms) -> pd.DataFrame:
        """A row for each run: whether it is cached, and what it would cost."""
        rows, slowness = [], cache(self.runs.slowness)
        for arm, name in self.needed(arms).items():
            row = {"arm": name, "seed": seed_of(arm), "stage": kind_of(arm), "target": target_of(arm) or ""}
            if self.missing:
                rows.append(row | {"run": "", "state": "data missing"})
            elif (run := self.runs[arm]).is_finished:
                state = "cached" if run.is_current else "cached, older code"
                rows.append(row | {"run": run.folder.name, "state": state, "seconds": 0.0})
            else:
                seconds = self.runs.estimate(arm) + (0 if is_frozen(arm) else self.profile.pace.photo_scores)
                rows.append(
                    row | {"run": run.folder.name, "state": "to train", "seconds": slowness() * seconds}
                )
        return pd.DataFrame(rows, columns=PLAN)

    def _require(self, missing: dict[str, str]) -> None:
        if missing:
            raise UserError("\n".join([f"The {self.profile.name} profile lacks data.", *missing.values()]))
        for benchmark in self.data.benchmarks["test"]:
            benchmark.require_scorable()
