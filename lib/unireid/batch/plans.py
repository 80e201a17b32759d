"""What the notebooks would train and judge. Each is executed as far as its first call that would train."""

import pickle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from unireid.batch.kernel import execute
from unireid.data.catalog import NO_CAPTIONS, NO_VALIDATION
from unireid.study.cache import RunCache
from unireid.study.parameters import PLAN_FILE, Parameters
from unireid.study.planning import Arms, Job, Plan, cost, duration, slowness
from unireid.study.scheduler import side_by_side
from unireid.study.statistics import Claim
from unireid.training.arms import Arm, stages
from unireid.utils.errors import UserError

NO_PHOTOS = "the profile has no benchmark for photo queries."


def asked_by(notebook: Path, parameters: Parameters) -> tuple[Arms, list[Claim]]:
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "plan")
        if b"Study" in notebook.read_bytes():  # Any other notebook would run to its end.
            execute(notebook, Path(scratch, "executed"), parameters.for_papermill(), {PLAN_FILE: str(file)})
        return pickle.loads(file.read_bytes()) if file.exists() else ({}, [])


class NotebookPlans:
    """A run that several notebooks need is charged to the first."""

    def __init__(self, notebooks: list[Path], runs: RunCache) -> None:
        self.runs = runs
        self.of: dict[Path, Plan] = {}
        self.new: dict[Path, list[Job]] = {}
        self.tables: dict[Path, pd.DataFrame] = {}
        self.claims: list[tuple[Claim, Plan]] = []
        self.failures: list[str] = []
        self.left_out: dict[Path, str] = {}  # those that the profile's data cannot serve, with the reason
        for notebook in notebooks:
            try:
                self._add(notebook, *asked_by(notebook, runs.workspace.parameters))
            except UserError as error:  # Whatever one does wrong, the others should still run.
                self.failures.append(str(error))
                self._add(notebook, {}, [])

    def _add(self, notebook: Path, arms: Arms, claims: list[Claim]) -> None:
        plan = Plan(self.runs, arms)
        # Missing data is a failure, which the notebook reports. These are facts about the data at hand.
        lacks = [reason for reason in (NO_CAPTIONS, NO_VALIDATION) if reason in plan.not_run.values()]
        if not self.runs.data.roles.i2i and any("i2i" in claim.tasks for claim in claims):
            lacks.append(NO_PHOTOS)
        if lacks:
            self.left_out[notebook] = lacks[0]
            return
        earlier: set[Arm] = {arm for other in self.of.values() for arm in other.needed}
        table = plan.table()
        is_shared = pd.Series([arm in earlier for arm in plan.needed], dtype=bool)
        table.loc[is_shared & (table["state"] != "cached"), ["state", "seconds"]] = "shared", 0.0
        # Those that others build on come first, so that no process waits.
        jobs = sorted(plan.jobs, key=lambda job: len(stages(job.arm)))
        self.of[notebook] = plan
        self.new[notebook] = [job for job in jobs if job.arm not in earlier]
        self.tables[notebook] = table
        self.claims += [(claim, plan) for claim in claims]

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.new.values() for job in jobs]

    def listed(self) -> list[dict[str, Any]]:
        """Each run once, after the one that it waits for."""
        if missing := self.runs.workspace.missing:
            raise UserError(
                "\n".join(["A run's id depends on its data, of which some is missing.", *missing.values()])
            )
        found: dict[str, dict[str, Any]] = {}
        for notebook, plan in self.of.items():
            for arm, row in zip(plan.needed, self.tables[notebook].round().to_dict("records"), strict=True):
                run = row.pop("run")
                waits_for = [self.runs[arm.start].folder.name] if arm.start else []
                found.setdefault(
                    run, {"id": run, "notebook": notebook.name[:2], **row, "waits_for": waits_for}
                )
        return list(found.values())

    def job(self, id: str) -> Job:
        """For a run that is cached too."""
        cached = [Job(arm, name, 0) for plan in self.of.values() for arm, name in plan.needed.items()]
        for job in self.jobs + cached:
            if self.runs[job.arm].folder.name == id:
                return job
        raise UserError(
            f"This study has no run {id}. `--dry-run --json` lists them. Give both commands the same "
            "profile, notebooks, seeds, settings and data."
        )

    def duration(self, notebooks: list[Path]) -> str:
        profile = self.runs.workspace.profile
        training = sum(job.seconds for notebook in notebooks for job in self.new[notebook])
        showing = len(notebooks) * profile.pace.notebook * slowness(self.runs)  # They run one after another.
        time = duration(max((training + showing) / side_by_side(profile), showing))
        return time if profile.pace.measured else f"{time} (a guess, until some runs have finished)"

    def __str__(self) -> str:
        lines = []
        count = 0
        for notebook, table in self.tables.items():
            lines.append(f"\n{notebook.stem}. {cost(table)}")
            if len(table):
                lines.append(table.to_string(index=False, na_rep="", float_format="{:.0f}".format))
            lines += [
                f"Not run: {arm}, because {reason}" for arm, reason in self.of[notebook].not_run.items()
            ]
            count += table["state"].isin(["to train", "data missing"]).sum()
        fates = pd.Series(
            {
                (claim.id, claim.task): _fate(claim, plan)
                for claim, plan in self.claims
                if claim.family == "paper"
            }
        )
        if len(fates):
            lines.append(f"\nThe paper's claims, in {len(fates)} rows:")
            lines += [f"  {', '.join(rows.index.unique(0))} {fate}" for fate, rows in fates.groupby(fates)]
        if missing := self.runs.workspace.missing:
            lines += [
                f"\nIn all: {count} runs, whose cost cannot be estimated without this data:",
                *missing.values(),
            ]
        else:
            lines.append(f"\nIn all: {count} runs to train, and about {self.duration(list(self.of))}.")
        return "\n".join(lines)


def _fate(claim: Claim, plan: Plan) -> str:
    reasons = [plan.not_run[arm].splitlines()[0] for arm in claim.weights if arm in plan.not_run]
    tested = claim.testable(plan.not_run)
    if not tested:
        return f"cannot be tested, because {reasons[0]}"
    if len({tuple(plan.instances(plan.arms[name], 0)) for name in tested.weights if name in plan.arms}) == 1:
        return "cannot be tested, because one set fills several roles, and the arms are then the same."
    return "can be tested on stand-in arms." if reasons else "can be tested."
