"""What the notebooks would train and judge, found without a kernel.

A notebook names its arms in one statement, `study.plan(ARMS)`. The code above that is run here, and ARMS is
evaluated. Of cells tagged `lesson`, only the imports and definitions are run.
"""

import ast
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.data.catalog import NO_CAPTIONS, NO_VALIDATION
from unireid.study import scorecard, tables
from unireid.study.planning import Arms, Job, Plan, slowness
from unireid.study.runs import RunCache
from unireid.study.scheduler import side_by_side
from unireid.study.verdicts import Claim
from unireid.training.arms import Arm, stages
from unireid.utils.errors import UserError

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def arms_of(notebook: Path, parameters: dict[str, Any], namespace: dict[str, Any] | None = None) -> Arms:
    """`namespace` is left with the notebook's variables."""
    (namespace := {} if namespace is None else namespace)["__name__"] = "__main__"
    cells = _code_cells(notebook)
    for source, tags in cells if any("study.plan(" in source for source, _ in cells) else ():
        for statement in ast.parse(source).body:
            if "lesson" in tags and not isinstance(statement, DEFINITIONS):
                continue
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name("study"), "plan"), [arms])):
                    return eval(compile(ast.Expression(arms), notebook.name, "eval"), namespace)
            if "study.plan(" in ast.unparse(statement):
                raise UserError("`study.plan(arms)` must be a statement of its own, in no block.")
            exec(compile(ast.Module([statement], []), notebook.name, "exec"), namespace)
        if "parameters" in tags:
            namespace |= parameters | {"plan_only": True}  # With that, a study trains and writes nothing.
    return {}


def claims_of(notebook: Path, namespace: dict[str, Any], plan: Plan) -> list[Claim]:
    """From the cells tagged `claims`. They may ask `results` what was not run, which the plan knows too."""
    namespace = namespace | {"results": plan}
    for statement in (
        each for source, tags in _code_cells(notebook) if "claims" in tags for each in ast.parse(source).body
    ):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("study"), "judge"), [_, *claims])):
                return eval(f"[{', '.join(map(ast.unparse, claims))}]", namespace)
        exec(ast.unparse(statement), namespace)
    return []


def _fate(claim: Claim, plan: Plan) -> str:
    reason = next((plan.not_run[arm].splitlines()[0] for arm in claim.weights if arm in plan.not_run), "")
    if not (tested := claim.testable(plan.not_run)):
        return f"cannot be tested, because {reason}"
    if len({tuple(plan.instances(plan.arms[name], 0)) for name in tested.weights}) == 1:
        return "cannot be tested, because one set fills several roles, and the arms are then the same."
    return "can be tested on stand-in arms." if reason else "can be tested."


@contextlib.contextmanager
def planning(notebook: Path) -> Iterator[None]:
    """For running a notebook's code here: it prints nothing, and its faults are the user's."""
    sys.path += {str(Path.cwd())} - set(sys.path)  # A kernel finds the user's own modules there too.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    except (Exception, SystemExit) as error:
        is_early = isinstance(error, SystemExit)
        cause = "it trains above `study.plan`." if is_early else f"{type(error).__name__}: {error}"
        raise UserError(f"{notebook.name} cannot be planned: {cause}") from None


def _code_cells(notebook: Path) -> list[tuple[str, list[str]]]:
    cells = (cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == "code")
    return [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in cells]


class NotebookPlans:
    """A run that several notebooks need is charged to the first."""

    def __init__(self, notebooks: list[Path], runs: RunCache) -> None:
        self.runs, self.failures = runs, list[str]()
        self.of: dict[Path, Plan] = {}
        self.left_out: dict[Path, str] = {}  # those that the profile's data cannot serve, with the reason
        self._variables: dict[Path, dict[str, Any]] = {}
        for notebook in notebooks:
            if "01" <= notebook.name[:2] <= "08" and not runs.data.roles.i2i:
                self.left_out[notebook] = "the profile has no benchmark for photo queries."
                continue
            try:
                with planning(notebook):
                    variables = self._variables[notebook] = {}
                    plan = Plan(runs, arms_of(notebook, runs.workspace.parameters.for_papermill(), variables))
                    plan.table()
            except UserError as error:  # Whatever one does wrong, the others should still run.
                self.failures.append(str(error))
                plan = Plan(runs, {})
            # Missing data is a failure, which the notebook reports. These are facts about the data at hand.
            if lacks := [each for each in (NO_CAPTIONS, NO_VALIDATION) if each in plan.not_run.values()]:
                self.left_out[notebook] = lacks[0]
            else:
                self.of[notebook] = plan

    @property
    def new(self) -> dict[Path, list[Job]]:
        """Within a notebook, those that others build on come first, so that no process waits."""
        return {
            notebook: sorted(
                (job for job in plan.jobs if job.arm not in earlier), key=lambda job: len(stages(job.arm))
            )
            for notebook, plan in self.of.items()
            for earlier in [self._before(notebook)]
        }

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self.new.values() for job in jobs]

    def table(self, notebook: Path) -> pd.DataFrame:
        table, earlier = self.of[notebook].table(), self._before(notebook)
        is_shared = pd.Series([arm in earlier for arm in self.of[notebook].needed], dtype=bool)
        table.loc[is_shared & (table["state"] != "cached"), ["state", "seconds"]] = "shared", 0.0
        return table

    def listed(self) -> list[dict[str, Any]]:
        """Each run once, after the one that it waits for."""
        if missing := self.runs.workspace.missing:
            raise UserError(
                "\n".join(["A run's id depends on its data, of which some is missing.", *missing.values()])
            )
        found: dict[str, dict[str, Any]] = {}
        for notebook, plan in self.of.items():
            for arm, row in zip(plan.needed, plan.table().round().to_dict("records"), strict=True):
                run, waits_for = row.pop("run"), [self.runs[arm.start].folder.name] if arm.start else []
                found.setdefault(
                    run, {"id": run, "notebook": notebook.name[:2], **row, "waits_for": waits_for}
                )
        return list(found.values())

    def job(self, id: str) -> Job:
        """For a run that is cached too."""
        for plan in self.of.values():
            for arm, name in plan.needed.items():
                if self.runs[arm].folder.name == id:
                    return next((job for job in plan.jobs if job.arm == arm), Job(arm, name, 0))
        raise UserError(
            f"This study has no run {id}. `--dry-run --json` lists them. Give both commands the same "
            "profile, notebooks, seeds, settings and data."
        )

    def duration(self, notebooks: list[Path]) -> str:
        profile, new = self.runs.workspace.profile, self.new
        training = sum(job.seconds for notebook in notebooks for job in new[notebook])
        showing = len(notebooks) * profile.pace.notebook * slowness(self.runs)  # They run one after another.
        seconds = max((training + showing) / side_by_side(profile), showing)
        return tables.duration(seconds) + " (a guess, until some runs have finished)" * (
            not profile.pace.measured
        )

    def __str__(self) -> str:
        lines, count = [], 0
        for notebook, plan in self.of.items():
            lines.append(f"\n{notebook.stem}. {tables.cost(table := self.table(notebook))}")
            lines += [table.to_string(index=False, na_rep="", float_format="{:.0f}".format)] * bool(
                len(table)
            )
            lines += [f"Not run: {arm}, because {reason}" for arm, reason in plan.not_run.items()]
            count += table["state"].isin(["to train", "data missing"]).sum()
        lines += self._claims()
        if missing := self.runs.workspace.missing:
            lines += [
                f"\nIn all: {count} runs, whose cost cannot be estimated without this data:",
                *missing.values(),
            ]
        else:
            lines.append(f"\nIn all: {count} runs to train, and about {self.duration(list(self.of))}.")
        return "\n".join(lines)

    def _claims(self) -> list[str]:
        ids: dict[str, dict[str, None]] = {}
        for notebook, plan in self.of.items():
            with contextlib.suppress(UserError), planning(notebook):  # An edited cell may need the scores.
                for claim in claims_of(notebook, self._variables[notebook], plan):
                    if scorecard.family_of(claim.id) == "paper":
                        ids.setdefault(_fate(claim, plan), {})[claim.id] = None
        lines = [f"  {', '.join(ids[fate])} {fate}" for fate in sorted(ids)]
        lines += ["  Those of the notebooks that are left out cannot be tested."] * bool(self.left_out)
        return ["\nThe paper's claims:", *lines] if lines else []

    def _before(self, notebook: Path) -> set[Arm]:
        return {arm for other, plan in self.of.items() if other < notebook for arm in plan.needed}
