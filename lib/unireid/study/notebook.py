"""What a notebook talks to: it plans arms, trains or reuses them, scores them and judges claims."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from filelock import FileLock
from matplotlib.figure import Figure

from unireid.data.catalog import NO_VALIDATION
from unireid.errors import UserError
from unireid.files import digest, replacing
from unireid.models.model import ReidModel, Task
from unireid.study import exhibits, paper, scorecard, tables
from unireid.study.bench import Arms, Bench, NotRun
from unireid.study.exploring import Explorer, finished_runs, is_attended, opening_pair
from unireid.study.parameters import Parameters
from unireid.study.provenance import provenance
from unireid.study.results import TASKS, Results, benchmarks_of, rows_of, scores_of, seen_by, store
from unireid.study.run import Run
from unireid.study.sheets import write_csv
from unireid.study.verdicts import Claim, judge
from unireid.training.arms import Arm, Stage2, lineage, parts, seed_of, target_of
from unireid.views.explorer.scene import Atlas

Source = str | Mapping[int, str]  # an arm's name, or one for each seed


class Study(Bench):
    """`Study("02", profile="demo", seeds=[0, 1])`. The keywords are a notebook's parameters."""

    def __init__(self, notebook: str, **parameters: Any) -> None:
        self.notebook = _plain(notebook)
        super().__init__(Parameters.parse(parameters, "parameters"))
        self.planned, self.obstacles = self.plan_of({}), dict[str, str]()
        self.planned_runs: dict[Arm, str] = {}

    @classmethod
    def from_notebook(cls, notebook: str, namespace: Mapping[str, Any]) -> Self:
        """Takes the parameters from the notebook's `globals()`, and refuses a mistyped one."""
        return cls(notebook, **dict(Parameters.of_notebook(namespace)))

    @property
    def source(self) -> str:
        """Stands on every table and figure."""
        kinds = {"simulated" if self.data.is_simulated(name) else "real" for name in self.profile.data.names}
        return "; ".join([f"{self.profile.name} profile, {' and '.join(sorted(kinds))} data", *self._changes])

    @property
    def lacks_validation(self) -> NotRun | None:
        """What stands in for an arm that needs validation people, if a task has none."""
        if self.missing:
            return None
        test, val = ({each.task for each in self.data.benchmarks[split]} for split in ("test", "val"))
        return NotRun(NO_VALIDATION) if test - val else None

    @property
    def is_interactive(self) -> bool:
        """Whether to show widgets."""
        return is_attended() if self.parameters.interactive is None else self.parameters.interactive

    def plan(self, arms: Arms) -> None:
        """List the arms and their cost. With `plan_only`, list the runs too, and end the notebook here."""
        self.planned = self.plan_of({_plain(name): arm for name, arm in arms.items()})
        self.obstacles, self.planned_runs = self.not_run(arms), self.needed(arms)
        exhibits.display_table(tables.arms(arms, self.obstacles), "The arms.", self.source)
        print(tables.cost(self.planned))
        if self.parameters.plan_only:
            print(self.planned.round().to_string(index=False), *self.missing.values(), sep="\n")
            raise SystemExit(0)

    def train(self, arm: Arm | NotRun, seed: int | None = None) -> Run:
        """The finished run of this arm for the first target, and by default the first seed."""
        if self.parameters.plan_only:
            self.plan({"arm": arm})
        if (reason := self.obstacle(arm)) or isinstance(arm, NotRun):
            raise UserError(f"This arm cannot run: {reason}")
        return self.runs.finished(self.instances(arm, self.parameters.seeds[0] if seed is None else seed)[0])

    def trained(self, arms: Arms, *names: str) -> dict[str, Run]:
        """`train` for each arm that can run, or for those of them that are named."""
        return {
            name: self.train(arm)
            for name, arm in self.runnable({name: arms[name] for name in names or arms}).items()
        }

    def models(self, arms: Arms, *names: str) -> dict[str, ReidModel]:
        return {name: run.model for name, run in self.trained(arms, *names).items()}

    def validated(self, arms: Arms) -> pd.DataFrame:
        """Train what is not cached. By seed and arm, each task's mAP on the validation people."""
        if lack := self.lacks_validation:
            raise UserError(f"Cannot validate: {lack.reason}")
        rows = [
            {"seed": seed, "arm": name, "task": benchmark.task, "map": scores_of(run, benchmark)["map"]}
            for name, arm in self._trained_all(arms, "val").items()
            for seed in self.parameters.seeds
            for run in (self.runs[each] for each in self.instances(arm, seed))
            for benchmark in benchmarks_of(run, self.data, "val")
        ]
        return pd.DataFrame(rows).pivot_table("map", ["seed", "arm"], "task", sort=False)

    def run(self, arms: Arms, composed: Mapping[str, tuple[Source, Source]] = {}) -> Results:
        """Train what is not cached, for every seed and target, and write the test scores to `results.csv`.

        A `composed` arm takes its I2I rows from one of `arms`, and its T2I rows from another.
        """
        runnable = self._trained_all(arms, "test")
        settings = {name: self._setting(arm) for name, arm in runnable.items()}
        settings |= dict.fromkeys(map(_plain, composed), digest(settings))
        scores, people, origins = [], [], []
        budgets, seen = (
            {name: dict[str, None]() for name in settings},
            {name: set[Any]() for name in settings},
        )
        for seed in dict.fromkeys(self.parameters.seeds):
            needed = (
                each
                for arm in runnable.values()
                for last in self.instances(arm, seed)
                for each in lineage(last)
            )
            made = provenance((self.runs[each] for each in needed), self.runs.device)
            origins.append({"notebook": self.notebook, "seed": seed} | made)
            for name in settings:
                for source, tasks in _sources(composed.get(name, (name, name)), seed, runnable).items():
                    for run in (self.runs[each] for each in self.instances(runnable[source], seed)):
                        target = target_of(run.arm) or ""
                        labels = {"notebook": self.notebook, "arm": name, "target": target, "seed": seed}
                        rows, aps = rows_of(run, self.data, self._changes, tasks)
                        scores.append(rows.assign(**labels, run=run.folder.name))
                        people.append(aps.assign(**labels, setting=settings[name]))
                        budgets[name][run.budget] = None
                        seen[name] |= {each for each in seen_by(run, self.data) if each[0] in tasks}
        stored = store(self.folder, pd.concat(scores), pd.concat(people), pd.DataFrame(origins))
        results = Results.pooled(*stored, settings, self.not_run(arms))
        unsearched = [name for name, arm in runnable.items() if not self.profile.searched and _is_rival(arm)]
        trained = {name: " or ".join(own) for name, own in budgets.items()}
        return replace(results, budgets=trained, seen=seen, unsearched=unsearched)

    def show(
        self, exhibit: Figure | pd.DataFrame, name: str, caption: str, *, source: str | None = None
    ) -> None:
        """Display a figure or a table, and save it under `figures/` or `tables/`."""
        name = f"{self.notebook}_{_plain(name)}"
        if self.parameters.plan_only:
            return
        if isinstance(exhibit, Figure):
            exhibits.show_figure(exhibit, self.folder / "figures" / name, caption, source or self.source)
        else:
            exhibits.show_table(exhibit, self.folder / "tables" / name, caption, source or self.source)

    def compare(self, results: Results, table: int | None = None) -> None:
        """Our scores, and below them the rows of the paper's table that hold the same arms."""
        self.show(tables.scores(results), "scores", tables.about(results))
        if table and not (rows := paper.table(table, [*results.arms, *results.not_run])).empty:
            self.show(rows, f"paper_table{table}", f"The paper's Table {table}.", source=paper.SOURCE)

    def judge(self, results: Results, *claims: Claim) -> None:
        """Compute the verdicts, and write them to `tables/scorecard.csv`."""
        labels = {"notebook": self.notebook, "source": self.source}
        rows = [judge(claim, results, paper.averages()) | labels for claim in claims]
        with FileLock(self.folder / ".lock"):
            whole = scorecard.update(self.folder, rows)
            file = self.folder / "tables" / "scorecard.tex"
            exhibits.write_latex(scorecard.for_reading(whole), file, "Scorecard.", self.source)
        card = whole[whole["notebook"] == self.notebook]
        caption = f"{scorecard.caveats(card, self.folder)} {scorecard.PROVISIONAL}"
        exhibits.display_table(scorecard.for_reading(card), caption, self.source)

    def explore(
        self, arms: Arms | None = None, *first: str, task: Task = "t2i", benchmark: str | None = None
    ) -> Explorer | None:
        """The explorer, on the finished runs of `arms` or of the whole study. It trains nothing.

        It opens on the arms named `first`, or else on others. Headless, a static figure stands in.
        """
        if self.parameters.plan_only:
            self.plan({})
        if arms is not None and (unknown := set(first) - set(arms)):
            raise UserError(f"There is no arm {', '.join(unknown)}. Choose from: {', '.join(arms)}.")
        if (runs := finished_runs(self, arms)).empty:
            exhibits.display_text(
                f"{self.folder} holds no finished run to explore. First run: {self._command}"
            )
            return None
        task = task if self.profile.data.t2i else "i2i"
        chosen = self.data.benchmark(task, benchmark)
        models = dict(zip(runs["label"], runs["model"], strict=True))
        atlas = Atlas(models, self.data, self.folder / "explorer", self.runs.device)
        names = opening_pair(runs, first, chosen)
        explorer = Explorer(atlas, names, chosen, self.source, self.is_interactive)
        caption = f"Test people of {chosen.name} by colour." + " Crosses are captions." * (task == "t2i")
        self.show(explorer.figure(), "umap_explorer", f"{caption} In JupyterLab, a widget stands here.")
        return explorer

    def validation(self, run: Run) -> pd.DataFrame:
        """The scores to choose settings by."""
        return tables.by_head({each: scores_of(run, each) for each in benchmarks_of(run, self.data, "val")})

    def before_stage2(self, run: Run) -> ReidModel:
        """The encoder that `run` started from, with a text tower and heads that have not been trained."""
        if not (isinstance(run.arm, Stage2) and run.start):
            raise UserError("Only a stage-2 run that starts from another run has a model before it.")
        torch.manual_seed(run.arm.seed)
        return ReidModel(run.model.spec, run.start.model.image).to(run.device)

    def export(self, run: Run, name: str = "") -> Path:
        """Copy the run's model to `model/` or `model_NAME/`, with the list of those it was trained on."""
        folder = self.folder / (f"model_{_plain(name)}" if name else "model")
        with replacing(folder) as draft:
            shutil.copytree(run.folder / "model", draft)
            write_csv(run.trained_on[["stage", "dataset", "example"]], draft / "trained_on.csv")
        return folder

    @property
    def _command(self) -> str:
        given = {name: getattr(self.parameters, name) for name in ("profile", "data_root", "out")}
        options = (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
        return shlex.join(["unireid", "study", *options, "--only", "00"])

    @property
    def _changes(self) -> list[str]:
        return [f"set {key}={value}" for key, value in self.parameters.overrides.items()]

    def _setting(self, arm: Arm) -> str:
        """Equal for two seeds of an arm only if all else is equal, the test data included."""
        runs = [self.runs.key(each) for each in self.instances(arm, 0)]
        return digest([runs, [benchmark.fingerprint for benchmark in self.data.benchmarks["test"]]])

    def _trained_all(self, given: Arms, split: str) -> dict[str, Arm]:
        """Trains the arms that can run, and returns them."""
        if self.parameters.plan_only:
            self.plan(given)
        if not (arms := self.runnable({_plain(name): arm for name, arm in given.items()})):
            reasons = dict.fromkeys(self.not_run(given).values())
            raise UserError("\n".join(["None of these arms can run.", *reasons]))
        plan = self.plan_of(arms).assign(value=list(self.needed(arms))).query("state == 'to train'")
        for done, row in enumerate(plan.to_dict("records")):
            arm, left = row["value"], tables.duration(plan["seconds"].iloc[done:].sum())
            print(f"Run {done + 1} of {len(plan)}, about {left} left in this notebook", file=sys.stderr)
            run = self.runs.finished(arm, row["arm"])
            if arm in (each for wanted in arms.values() for each in self.instances(wanted, seed_of(arm))):
                for benchmark in benchmarks_of(run, self.data, split):
                    scores_of(run, benchmark)  # now, so that the time left stays true
        return arms


def _sources(pair: tuple[Source, Source], seed: int, arms: Arms) -> dict[str, list[str]]:
    """By arm, the tasks that it answers."""
    found: dict[str, list[str]] = {}
    for task, source in zip(TASKS, pair, strict=True):
        if (name := source if isinstance(source, str) else source.get(seed)) is None or name not in arms:
            raise UserError(f"There is no arm {name} for seed {seed}. Choose from: {', '.join(arms)}.")
        found.setdefault(name, []).append(task)
    return found


def _is_rival(arm: Arm) -> bool:
    """Whether it has a setting that the two-stage arm lacks: DynaMix's, or a trained stage 2's."""
    stages = (part for run in lineage(arm) for part in parts(run))
    return any(
        not (part.frozen or part.imported) if isinstance(part, Stage2) else part.single_camera
        for part in stages
    )


def _plain(name: str) -> str:
    """Names become file names and spreadsheet cells."""
    if not re.fullmatch(r"\w[\w .+-]*", str(name)):
        raise UserError(
            f"The name {name!r} must start with a letter or digit, and hold only those, spaces and _.+-"
        )
    return str(name)
