"""`Study`, the notebooks' front. It hands all work to the parts of this package."""

import json
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import pandas as pd
import torch

from unireid.data.attributes import labelled
from unireid.data.catalog import NO_VALIDATION
from unireid.evaluation import serving_costs
from unireid.models.model import ReidModel, Task
from unireid.study import explorable, paper, verdicts
from unireid.study.cache import WEIGHTS, RunCache
from unireid.study.collect import Composed, collect, collect_curves, question_of, scorings
from unireid.study.designs import Designs
from unireid.study.parameters import PLAN_FILE, Parameters, notebook_number
from unireid.study.planning import Arms, NotRun, Plan, cost, plain_name
from unireid.study.published import published_verdicts
from unireid.study.record import (
    Record,
    current_record,
    forget_if_edited,
    remove_outdated_views,
    stored_question,
    write_views,
)
from unireid.study.results import TITLES, Question, Results
from unireid.study.runs import SCORING_CODE, Run, records_in
from unireid.study.scheduler import train_here
from unireid.study.scores import benchmarks_of, score_of
from unireid.study.statistics import Claim
from unireid.study.workspace import Workspace
from unireid.training import check_arm
from unireid.training.arms import Arm
from unireid.utils.digests import digest, file_digest
from unireid.utils.errors import UserError
from unireid.utils.files import read_json, write_csv, write_json
from unireid.views import display

if TYPE_CHECKING:
    from unireid.views.explorer import Explorer


class Study(Designs):
    """`Study("mine", profile="demo", seeds=[0, 1])`. The keywords are a notebook's parameters."""

    def __init__(self, notebook: str, **parameters: Any) -> None:
        if PLAN_FILE in os.environ:
            parameters["plan_only"] = True
        self.notebook = plain_name(notebook)
        self.parameters = Parameters.parse(parameters, "parameters")
        self.workspace = Workspace(self.parameters)
        self.profile = self.workspace.profile
        self.data = self.workspace.data
        self.source = self.workspace.source
        self.folder = self.workspace.folder.path
        self.runs = RunCache(self.workspace)
        self._question = Question(notebook=self.notebook)  # the arms that it has run so far
        self._claims: dict[str, list[Any]] = {}  # by id
        self._stated: dict[str, Any] = {}  # its claims, caution and curves, once it has given them

    @classmethod
    def from_notebook(cls, notebook: str, namespace: Mapping[str, Any]) -> Self:
        """Takes the parameters from `globals()`. The number in the file's name wins, so a copy is its own."""
        if notebook.isdecimal():
            notebook = notebook_number() or notebook
        return cls(notebook, **dict(Parameters.of_notebook(namespace)))

    # Planning

    def plan(self, arms: Arms, *claims: Claim) -> None:
        """List the arms and their cost. With `plan_only`, list the runs too, and end the notebook here."""
        if PLAN_FILE in os.environ:
            Path(os.environ[PLAN_FILE]).write_bytes(cloudpickle.dumps((dict(arms), claims)))
            raise SystemExit(0)  # papermill's way to end a notebook early
        plan = Plan(self.runs, arms)
        described = {name: str(arm) for name, arm in arms.items()}
        described |= {name: f"Not run: {reason}" for name, reason in plan.not_run.items()}
        table = pd.DataFrame({"training": described}).rename_axis("arm")
        display.table(table, "The arms.", self.source)
        if self.parameters.plan_only:
            for job in plan.jobs:
                check_arm(job.arm)
            print(plan, *self.workspace.missing.values(), sep="\n")
            raise SystemExit(0)
        print(cost(plan.needed))
        forget_if_edited(self.notebook, plan)

    def not_run(self, arms: Arms) -> dict[str, str]:
        """Those of the arms that this profile cannot train, each with the reason."""
        return Plan(self.runs, arms).not_run

    def or_checkpoints(self, arms: Arms) -> Arms:
        """If the profile lists checkpoints: those, and of `arms` only the ones that need no training."""
        given = {name: self.imported(**dict(each)) for name, each in self.profile.checkpoints.items()}
        untrained = [name for name in arms if given and Plan(self.runs, {name: arms[name]}).jobs]
        reason = NotRun("it is not cached, and with checkpoints given nothing is trained.")
        return {**arms, **dict.fromkeys(untrained, reason), **given}

    @property
    def lacks_validation(self) -> NotRun | None:
        """What stands in for an arm that needs validation people, if a task has none."""
        if self.workspace.missing:
            return None
        test, val = ({each.task for each in self.data.benchmarks[split]} for split in ("test", "val"))
        return NotRun(NO_VALIDATION) if test - val else None

    # Training and scoring

    def train(self, arm: Arm | NotRun, seed: int | None = None) -> Run:
        """The finished run of this arm for the first target, and by default the first seed."""
        plan = self._ready({"arm": arm}, "This arm cannot run:")
        if seed is None:
            seed = plan.seeds[0]
        return self.runs.train(plan.runs_of("arm", seed)[0].arm)

    def trained(self, arms: Arms, *names: str) -> dict[str, Run]:
        """`train` for each arm that can run, or for those of them that are named."""
        plan = self._ready({name: arms[name] for name in names or arms})
        return {name: self.train(arm) for name, arm in plan.arms.items()}

    def models(self, arms: Arms, *names: str) -> dict[str, ReidModel]:
        return {name: run.model for name, run in self.trained(arms, *names).items()}

    def curves(self, arms: Arms, every_seed: bool = False) -> pd.DataFrame:
        """The validation scores during training, for the arms that have `watches`."""
        plan = self._ready(arms)
        if not every_seed:
            plan.seeds = plan.seeds[:1]
        curves = collect_curves(plan)
        if every_seed:
            self._state(curves=json.loads(curves.to_json(orient="records")))
            return curves
        return curves[curves["seed"] == plan.seeds[0]].drop(columns="seed").reset_index(drop=True)

    def validated(self, arms: Arms, by_benchmark: bool = False) -> pd.DataFrame:
        """Train what is not scored. By seed and arm, each task's mAP on the validation people."""
        if self.lacks_validation:
            raise UserError(f"Cannot validate: {NO_VALIDATION}")
        rows = [
            (seed, each.arm, each.benchmark.task, each.benchmark.name, each.score["map"])
            for seed, scores in collect(self._scored(arms, "val"), "val").items()
            for each in scores
        ]
        table = pd.DataFrame(rows, columns=["seed", "arm", "task", "benchmark", "map"])
        columns = ["task", "benchmark"] if by_benchmark else "task"
        return table.pivot_table("map", ["seed", "arm"], columns, sort=False)

    def validation(self, run: Run) -> pd.DataFrame:
        """The scores to choose settings by."""
        rows = []
        for benchmark in benchmarks_of(run, self.data, "val"):
            score = score_of(self.runs, run, benchmark)
            heads = {"fused" if benchmark.task == "t2i" else "global": score, **score.get("heads", {})}
            rows += [score | metrics | {"embedding": head} for head, metrics in heads.items()]
        index = ["task", "benchmark", "embedding"]
        return pd.DataFrame(rows, columns=[*index, *TITLES]).set_index(index).rename(columns=TITLES)

    def run(self, arms: Arms, composed: Composed | None = None) -> Results:
        """Train what is not scored, for every seed and target, and give the test scores of all stored seeds.

        A `composed` arm takes its I2I rows from one of `arms`, and its T2I rows from another.
        """
        question = question_of(self._scored(arms, "test"), self.notebook, composed or {})
        self._store(question)
        return Results(question, self.record.score)

    def costs(self, systems: Mapping[str, Sequence[Run]], count: int) -> pd.DataFrame:
        """What each system takes to index so many images. Like a score, that is measured once."""
        weights = [(name, [run.fingerprint for run in runs]) for name, runs in systems.items()]
        key = digest([weights, count, str(self.workspace.device), SCORING_CODE])
        file = self.folder / f"scores/costs-{key}.json"
        with suppress(UserError):
            return pd.DataFrame.from_dict(read_json(file, "scores"), "tight")
        models = {name: [run.model for run in runs] for name, runs in systems.items()}
        costs = serving_costs(models, self.data.benchmarks["test"][-1].gallery["path"][:count])
        write_json(file, "scores", costs.to_dict("tight"))
        return costs

    def before_stage2(self, run: Run) -> ReidModel:
        """The encoder that `run` started from, with a text encoder and heads that have not been trained."""
        if not run.start:
            raise UserError("Only a stage-2 run that starts from another run has a model before it.")
        torch.manual_seed(run.arm.seed)
        return ReidModel(run.model.spec, run.start.model.image).to(run.device)

    def export(self, run: Run, name: str = "") -> Path:
        """Copy the run's model to `model/` or `model_NAME/`. The last copy of another model is kept."""
        name = f"model_{plain_name(name)}" if name else "model"
        earlier = self.folder / name / Path(WEIGHTS).name
        cached = {record["weights"] for record in records_in(self.runs.folder).values()}
        is_last_copy = earlier.exists() and file_digest(earlier) not in cached
        with self.workspace.folder.writing(name, is_view=False, keep_old=is_last_copy) as draft:
            shutil.copytree(run.folder / "model", draft)
            write_csv(run.trained_on[["stage", "dataset", "example"]], draft / "trained_on.csv")
        return self.folder / name

    def _ready(self, arms: Arms, refusal: str = "") -> Plan:
        if self.parameters.plan_only:
            self.plan(arms)
        self.workspace.refresh()
        plan = Plan(self.runs, arms)
        if refusal and not plan.arms:
            raise UserError(" ".join([refusal, *dict.fromkeys(plan.not_run.values() or ["there are none."])]))
        return plan

    def _scored(self, arms: Arms, split: str) -> Plan:
        plan = self._ready(arms, "None of these arms can run:")
        remove_outdated_views(self.workspace)
        scored = collect(plan, split)
        for error in train_here(self.runs, [job for job in plan.jobs if job.arm.seed not in scored], split):
            raise error
        for seed in set(plan.seeds) - set(scored):
            for _, run, benchmark in scorings(plan, seed, split):
                score_of(self.runs, run, benchmark)
        return plan

    def _store(self, question: Question) -> None:
        """Adds these arms to the notebook's, and brings the study's tables up to date."""
        self._question = self._question.joined(question)
        content = self._question.model_dump()
        stored = stored_question(self.workspace, self.notebook)
        if stored.arms == self._question.arms:  # What it said of these arms stands, until it says it anew.
            content |= stored.model_dump(include={"claims", "caution", "curves"})
        with self.workspace.folder.writing(f"questions/{self.notebook}.json", is_view=False) as draft:
            write_json(draft, "results", content | self._stated)
        self.record = write_views(self.workspace, self.notebook)

    # Judging

    def judge(self, results: Results, *claims: Claim) -> None:
        """Show the verdicts. They are corrected together with those of other calls and other notebooks.

        A claim takes the place of those that this notebook has stated under the same id.
        """
        for claim in claims:
            verdicts.judge(claim, results)  # A claim about unknown arms is refused before it is stored.
        for claim in claims:
            self._claims[claim.id] = [each.model_dump() for each in claims if each.id == claim.id]
        self._stated["claims"] = list(chain(*self._claims.values()))
        self._store(results.question)
        card = self.record.verdicts_of(self.notebook)
        caption = f"{self.record.caveats(card)} The correction can change as other notebooks finish."
        caption += f" {verdicts.notes(card)}"
        display.table(verdicts.for_reading(card), caption, self.source, role="verdicts")

    def show_published(self, notebook: str) -> None:
        """Show the verdicts that this project published for that notebook, from real people."""
        card = published_verdicts(notebook)
        caption = "The published verdicts on real people, with CLIP's whole image encoder trained."
        caption += f" {verdicts.limits(card)}"
        display.table(verdicts.for_reading(card), caption.strip(), "published, real data")

    def caution(self, sentence: str) -> None:
        """Say this beside every verdict of the study."""
        self._state(caution=sentence)

    def _state(self, **said: Any) -> None:
        self._stated |= said
        if self._question.rows:
            self._store(self._question)

    def verdict(self, id: str, task: str = "", about: str = "") -> verdicts.Verdict:
        """One that this notebook has judged. `task`, and words that its claim holds, tell equal ids apart."""
        return self.record.verdict(self.notebook, id, task, about)

    def conclude(self, *findings: object, limit: str, headline: str = "") -> None:
        """Show what the notebook found, a paragraph for each, and then what limits that.

        The `headline` comes first, and goes into the first paragraph of the report.
        """
        if headline:
            display.paragraphs([headline], role="headline")
        card = self.record.verdicts_of(self.notebook)
        limits = f"The limit. {limit} {self.workspace.scope} {verdicts.limits(card)}"
        display.paragraphs([*map(str, filter(None, findings)), limits.strip()])

    @cached_property
    def record(self) -> Record:
        """The results of every notebook that has run with today's code, profile and data."""
        return current_record(self.workspace)

    # Showing

    @property
    def is_interactive(self) -> bool:
        """Whether to show widgets."""
        return display.is_attended() if self.parameters.interactive is None else self.parameters.interactive

    def show(
        self,
        exhibit: Any,
        name: str,
        caption: str,
        *,
        source: str | None = None,
        spread: pd.DataFrame | None = None,
        lead: bool = False,
    ) -> None:
        """Display a table or a figure, and save it under `tables/` or `figures/`.

        `spread` says that the table holds scores, and gives what stands after their ± in LaTeX.
        `lead` puts the figure at the top of the report.
        """
        stem = f"{self.notebook}_{plain_name(name)}"
        source = source or self.source
        folder = self.workspace.folder
        if self.parameters.plan_only:
            return
        if isinstance(exhibit, pd.DataFrame):
            folder.write_csv(f"tables/{stem}.csv", display.flat(exhibit, source))
            folder.write_text(
                f"tables/{stem}.tex", display.as_latex(exhibit, caption, source, spread, f"tab:{stem}")
            )
            display.table(exhibit, caption, source, role=name)
        else:
            display.figure(exhibit, stem, caption, source, folder.writing, role="lead" if lead else name)

    def compare(self, results: Results, table: int | None = None) -> None:
        """Our scores, and below them the rows of the paper's table that hold the same arms."""
        self.show(results.table, "scores", results.caption, spread=results.spread)
        rows = paper.table(table or 0, [*results.arms, *results.not_run])
        if not rows.empty:
            caption = f"The paper's Table {table}."
            self.show(rows, f"paper_table{table}", caption, source=paper.SOURCE, spread=rows[[]])

    def explore(
        self, arms: Arms | None = None, *first: str, task: Task = "t2i", benchmark: str | None = None
    ) -> "Explorer | None":
        """The explorer, on the finished runs of `arms` or of the whole study. It trains nothing.

        It opens on the arms named `first`, or else on others. Headless, a static figure stands in.
        """
        if self.parameters.plan_only:
            self.plan({})
        from unireid.views.explorer import EmbeddingCache, Explorer  # slow to import

        models = explorable.saved_models(self.runs, self.notebook, arms, first)
        choices = dict.fromkeys([*(arms or ()), *(model.arm for model in models.values())])
        known = [*choices, *paper.arms()] if arms is None else choices  # They may not be trained yet.
        for name in first:
            if name not in known:
                raise UserError(f"There is no arm {name}. Choose from: {', '.join(choices) or 'none yet'}.")
        if not models:
            given = {name: getattr(self.parameters, name) for name in ("profile", "data_root", "out")}
            options = [f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value]
            command = shlex.join(["unireid", "study", *options])
            display.paragraphs([f"{self.folder} holds no finished run to explore. First run: {command}"])
            return None
        chosen = self.data.benchmark(task if self.profile.data.t2i else "i2i", benchmark)
        folders = {label: model.folders for label, model in models.items()}
        opened = partial(explorable.load, device=self.workspace.device)
        benchmarks = self.data.benchmarks["test"]
        label = partial(labelled, self.data)
        cache = EmbeddingCache(folders, benchmarks, self.folder / "explorer", opened, label, self.folder)
        pair = explorable.opening_pair(models, first, chosen.name)
        explorer = Explorer(cache, pair, chosen, self.source, self.is_interactive)
        self.show(explorer.figure(), "umap_explorer", explorer.caption)
        return explorer
