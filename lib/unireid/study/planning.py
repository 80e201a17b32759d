"""From named arms to the runs that they need: which can run, which are cached, and what the rest cost."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from math import nan
from typing import Any, NamedTuple

import pandas as pd
import torch

from unireid.data.catalog import NO_CAPTIONS
from unireid.models.hub import key_of
from unireid.models.specs import ImageSpec
from unireid.models.towers import ImageTower
from unireid.study.cache import RunCache
from unireid.study.runs import TRAINING_CODE, Run, records_in
from unireid.training.arms import Arm, stages
from unireid.utils.devices import best_seconds
from unireid.utils.errors import UserError
from unireid.utils.precision import Precision, computing, is_large, training_dtype

TARGET = "<target>"  # each T2I benchmark in turn
LARGE = "<large>"  # the large captioned set


@dataclass(frozen=True)
class NotRun:
    """Stands for an arm that this profile cannot train."""

    reason: str


Arms = Mapping[str, Arm | NotRun]


class Job(NamedTuple):
    """A run that a plan needs."""

    arm: Arm
    name: str  # of the first arm that needs it
    id: str  # the name of its folder
    state: str  # cached, to train, shared with an earlier notebook, or data missing
    seconds: float = 0

    @property
    def row(self) -> dict[str, Any]:
        arm = self.arm
        about = {"arm": self.name, "seed": arm.seed, "stage": arm.kind, "target": arm.target}
        return about | {"id": self.id, "state": self.state, "seconds": round(self.seconds, 0)}

    def __str__(self) -> str:
        return " ".join(filter(None, [self.name, self.arm.kind, self.arm.target, f"seed {self.arm.seed}"]))


class Plan:
    def __init__(self, runs: RunCache, arms: Arms, earlier: Collection[Arm] = ()) -> None:
        """`earlier` has the runs that other plans will have trained by then."""
        self.runs = runs
        self.workspace = runs.workspace
        self.earlier = earlier
        self.seeds = self.workspace.parameters.seeds
        self.arms: dict[str, Arm] = {}  # those that can run
        self.not_run: dict[str, str] = {}  # the others, each with the reason
        for name, arm in zip(map(plain_name, arms), arms.values(), strict=True):
            if isinstance(arm, NotRun):
                self.not_run[name] = arm.reason
            elif reason := self._obstacle(name, arm):
                self.not_run[name] = reason
            else:
                self.arms[name] = arm

    @property
    def hashes(self) -> dict[str, str]:
        return {name: key_of(arm) for name, arm in self.arms.items()}

    def instances(self, arm: Arm, seed: int) -> list[Arm]:
        """The arm for each of its targets, with this seed."""
        roles = self.workspace.profile.data
        targets = roles.t2i if TARGET in _datasets(arm) else [TARGET]
        return [arm.filled_in({TARGET: (target,), LARGE: roles.captioned}, seed) for target in targets]

    def runs_of(self, name: str, seed: int) -> list[Run]:
        return [self.runs[each] for each in self.instances(self.arms[name], seed)]

    @cached_property
    def needed(self) -> list[Job]:
        """Each distinct run, after those that it starts from."""
        jobs = {}

        def add(arm: Arm, name: str) -> None:
            if arm.start:
                add(arm.start, name)
            if arm not in jobs:
                jobs[arm] = self._job(arm, name)

        for seed in self.seeds:
            for name, arm in self.arms.items():
                for instance in self.instances(arm, seed):
                    add(instance, name)
        return list(jobs.values())

    @property
    def jobs(self) -> list[Job]:
        return [job for job in self.needed if job.state == "to train"]

    def __str__(self) -> str:
        lines = [cost(self.needed)]
        if self.needed:
            table = pd.DataFrame(job.row for job in self.needed)
            lines.append(table.to_string(index=False, na_rep="", float_format="{:.0f}".format))
        lines += [f"Not run: {name}, because {reason}" for name, reason in self.not_run.items()]
        return "\n".join(lines)

    def _job(self, arm: Arm, name: str) -> Job:
        if self.workspace.missing:
            return Job(arm, name, "", "shared" if arm in self.earlier else "data missing", nan)
        run = self.runs[arm]
        if run.is_finished:
            return Job(arm, name, run.folder.name, "cached")
        if arm in self.earlier:
            return Job(arm, name, run.folder.name, "shared")
        seconds = self.runs.estimate(arm)
        if not arm.keeps_encoder:
            seconds += self.workspace.profile.pace.photo_scores
        return Job(arm, name, run.folder.name, "to train", seconds * self.slowness)

    @cached_property
    def slowness(self) -> float:
        """This machine against the profile's pace: by its finished runs, or else by a short trial."""
        profile = self.workspace.profile
        device = self.workspace.device
        records = [
            record
            for record in records_in(self.runs.folder).values()
            if record["code"] == TRAINING_CODE and not (record["resumed"] or record["arm"].get("imported"))
        ]
        if estimated := sum(record["estimate"] for record in records):
            return sum(record["seconds"] for record in records) / estimated
        if not profile.pace.yardstick or (device.type == "cuda" and not torch.cuda.is_available()):
            return 1.0
        return yardstick(profile.image, profile.stage1.precision, device) / profile.pace.yardstick

    def _obstacle(self, name: str, arm: Arm) -> str:
        profile = self.workspace.profile
        names = _datasets(arm)
        if any(fnmatchcase(name, pattern) for pattern in profile.left_out):
            return f"the {profile.name} profile lists it under `left_out`."
        if (arm.kind != "stage1" or TARGET in names) and not profile.data.t2i:
            return NO_CAPTIONS
        if LARGE in names and not profile.data.captioned:
            return f"the {profile.name} profile has no pretraining set."
        names = {name for each in self.instances(arm, 0) for name in _datasets(each)}
        return "\n".join(self.workspace.data.missing(sorted(names - set(self.workspace.missing))).values())


def plain_name(name: str) -> str:
    """Names become file names and spreadsheet cells."""
    if not re.fullmatch(r"\w[\w .+-]*", str(name)):
        raise UserError(
            f"The name {name!r} must start with a letter or digit, and hold only those, spaces and _.+-"
        )
    return str(name)


@cache
def yardstick(spec: ImageSpec, precision: Precision, device: torch.device) -> float:
    """Seconds for the image encoder to go forward and back over 64 images. A slow one is timed on fewer."""

    def step() -> None:
        with computing(device, training_dtype(device, precision), is_large(tower.parameters())):
            tower(pixels).pooled.sum().backward()

    with torch.random.fork_rng(devices=[]):
        tower = ImageTower(spec.but(pretrained=False)).to(device)
        for count in (4, 16, 64):
            pixels = torch.rand(count, *spec.size, 3, device=device).permute(0, 3, 1, 2)
            seconds = best_seconds({"step": step}, 3, device)["step"]
            if seconds > 0.2:
                break
    return seconds * 64 / count


def _datasets(arm: Arm) -> set[str]:
    return {name for stage in stages(arm) for name in stage.datasets}


def cost(jobs: Collection[Job], in_parallel: int = 1) -> str:
    counts = Counter(job.state for job in jobs)
    states = ", ".join(f"{count} {state}" for state, count in counts.items()) or "none"
    seconds = sum(job.seconds for job in jobs if job.state == "to train") / in_parallel
    return f"Runs: {states}. About {duration(seconds)}." if seconds else f"Runs: {states}."


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3 * 3600 else f"{seconds / 3600:.0f} h"
