"""What the notebooks would train, found without a kernel.

A notebook names its arms in one statement, `study.plan(ARMS)`. The code above that is run here, and ARMS is
evaluated. Of cells tagged `lesson`, only the imports and definitions are run.
"""

import ast
import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.study import tables
from unireid.study.planning import Arms, Job, Plan, slowness
from unireid.study.runs import RunCache
from unireid.study.scheduler import side_by_side
from unireid.training.arms import Arm, stages
from unireid.utils.errors import UserError

DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def arms_of(notebook: Path, parameters: dict[str, Any]) -> Arms:
    namespace: dict[str, Any] = {"__name__": "__main__"}
    cells = [cell for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == "code"]
    sources = ["".join(cell["source"]) for cell in cells]
    for cell, source in zip(cells, sources, strict=True) if "study.plan(" in "".join(sources) else ():
        tags = cell["metadata"].get("tags", ())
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


class NotebookPlans:
    """A run that several notebooks need is charged to the first."""

    def __init__(self, notebooks: list[Path], runs: RunCache) -> None:
        self.runs, self.failures = runs, list[str]()
        self.of: dict[Path, Plan] = {}
        sys.path += {str(Path.cwd())} - set(sys.path)  # A kernel finds the user's own modules there too.
        for notebook in notebooks:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    arms = arms_of(notebook, runs.workspace.parameters.for_papermill())
                self.of[notebook] = Plan(runs, arms)
                self.of[notebook].table()
            except (Exception, SystemExit) as error:  # Whatever one does wrong, the others should still run.
                is_early = isinstance(error, SystemExit)
                cause = "it trains above `study.plan`." if is_early else f"{type(error).__name__}: {error}"
                self.failures.append(f"{notebook.name} cannot be planned: {cause}")
                self.of[notebook] = Plan(runs, {})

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
        if missing := self.runs.workspace.missing:
            lines += [
                f"\nIn all: {count} runs, whose cost cannot be estimated without this data:",
                *missing.values(),
            ]
        else:
            lines.append(f"\nIn all: {count} runs to train, and about {self.duration(list(self.of))}.")
        return "\n".join(lines)

    def _before(self, notebook: Path) -> set[Arm]:
        return {arm for other, plan in self.of.items() if other < notebook for arm in plan.needed}
