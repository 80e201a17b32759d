"""What the notebooks would train and judge. Each is executed as far as its first call that would train."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import pandas as pd

from unireid.batch.kernel import execute
from unireid.data.catalog import NO_CAPTIONS, NO_VALIDATION
from unireid.study.cache import RunCache
from unireid.study.parameters import PLAN_FILE, Parameters
from unireid.study.planning import Arms, Job, Plan, duration
from unireid.study.scheduler import side_by_side
from unireid.study.statistics import Claim
from unireid.utils.errors import UserError

AT_ONCE = 4  # kernels
NO_PHOTOS = "the profile has no benchmark for photo queries."


def asked_by(notebook: Path, parameters: Parameters) -> tuple[Arms, list[Claim]]:
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "plan")
        if b"Study" in notebook.read_bytes():  # Any other notebook would run to its end.
            execute(notebook, Path(scratch, "executed.ipynb"), parameters, {PLAN_FILE: str(file)})
        return pickle.loads(file.read_bytes()) if file.exists() else ({}, [])


class NotebookPlans:
    """A run that several notebooks need is charged to the first."""

    def __init__(self, notebooks: list[Path], runs: RunCache) -> None:
        self.runs = runs
        self.of: dict[Path, Plan] = {}
        self.needed: list[Job] = []
        self.fates: dict[tuple[str, str], str] = {}  # of the paper's claims, by id and task
        self.failures: list[str] = []
        self.left_out: dict[Path, str] = {}  # those that the profile's data cannot serve, with the reason
        pool = ThreadPoolExecutor(min(joblib.cpu_count(), AT_ONCE))
        asked = {
            notebook: pool.submit(asked_by, notebook, runs.workspace.parameters) for notebook in notebooks
        }
        try:
            for notebook in notebooks:
                try:
                    self._add(notebook, *asked[notebook].result())
                except UserError as error:  # Whatever one does wrong, the others should still run.
                    self.failures.append(str(error))
                    self._add(notebook, {}, [])
        finally:
            pool.shutdown(cancel_futures=True)

    def _add(self, notebook: Path, arms: Arms, claims: list[Claim]) -> None:
        plan = Plan(self.runs, arms, {job.arm for job in self.needed})
        # Missing data is a failure, which the notebook reports. These are facts about the data at hand.
        lacks = [reason for reason in (NO_CAPTIONS, NO_VALIDATION) if reason in plan.not_run.values()]
        if not self.runs.data.roles.i2i and any("i2i" in claim.tasks for claim in claims):
            lacks.append(NO_PHOTOS)
        if lacks:
            self.left_out[notebook] = lacks[0]
            return
        self.needed += plan.needed
        self.of[notebook] = plan
        for claim in claims:
            if claim.family == "paper":
                self.fates.setdefault((claim.id, claim.task), _fate(claim, plan))

    @property
    def jobs(self) -> list[Job]:
        return [job for job in self.needed if job.state == "to train"]

    def listed(self) -> list[dict[str, Any]]:
        """Each run once, after the one that it waits for."""
        if missing := self.runs.workspace.missing:
            raise UserError(
                "\n".join(["A run's id depends on its data, of which some is missing.", *missing.values()])
            )
        found: dict[str, dict[str, Any]] = {}
        for notebook, plan in self.of.items():
            for job in plan.needed:
                waits_for = [self.runs[job.arm.start].folder.name] if job.arm.start else []
                found.setdefault(job.id, job.row | {"notebook": notebook.name[:2], "waits_for": waits_for})
        return list(found.values())

    def job(self, id: str) -> Job:
        for job in self.needed:
            if job.id == id:
                return job
        raise UserError(
            f"This study has no run {id}. `--dry-run --json` lists them. Give both commands the same "
            "profile, notebooks, seeds, settings and data."
        )

    def duration(self, done: int = 0) -> str:
        """Of the notebooks that follow the first `done`."""
        profile = self.runs.workspace.profile
        plans = list(self.of.values())[done:]
        training = sum(job.seconds for plan in plans for job in plan.jobs)
        showing = sum(profile.pace.notebook * plan.slowness for plan in plans)  # They run one after another.
        time = duration(max((training + showing) / side_by_side(profile), showing))
        return time if profile.pace.measured else f"{time} (a guess, until some runs have finished)"

    def __str__(self) -> str:
        lines = [f"\n{notebook.stem}. {plan}" for notebook, plan in self.of.items()]
        if self.fates:
            fates = pd.Series(self.fates)
            lines.append(f"\nThe paper's claims, in {len(fates)} rows:")
            lines += [f"  {', '.join(rows.index.unique(0))} {fate}" for fate, rows in fates.groupby(fates)]
        if missing := self.runs.workspace.missing:
            count = len({job.arm for job in self.needed})
            lines.append(f"\nIn all: {count} runs, whose cost cannot be estimated without this data:")
        else:
            lines.append(f"\nIn all: {len(self.jobs)} runs to train, and about {self.duration()}.")
            if self.jobs and (in_parallel := side_by_side(self.runs.workspace.profile)) > 1:
                lines.append(f"Work is done in parallel, so that total divides the others by {in_parallel}.")
        return "\n".join([*lines, *missing.values()])


def _fate(claim: Claim, plan: Plan) -> str:
    reasons = [plan.not_run[arm].splitlines()[0] for arm in claim.weights if arm in plan.not_run]
    tested = claim.testable(plan.not_run)
    if not tested:
        return f"cannot be tested, because {reasons[0]}"
    if len({tuple(plan.instances(plan.arms[name], 0)) for name in tested.weights if name in plan.arms}) == 1:
        return "cannot be tested, because one set fills several roles, and the arms are then the same."
    return "can be tested on stand-in arms." if reasons else "can be tested."
