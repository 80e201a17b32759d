"""`Study`, the notebooks' front. It writes arms from the profile, and hands all other work to its parts."""

import shlex
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
import torch

from unireid.data.catalog import NO_VALIDATION
from unireid.models.model import ReidModel, Task
from unireid.models.official import official_spec
from unireid.models.pretrained import PRETRAINED
from unireid.models.specs import HeadSpec, ModelSpec
from unireid.study import explorable, paper, scorecard, tables
from unireid.study.planning import LARGE, TARGET, Arms, NotRun, Plan, plain_name
from unireid.study.profiles import Parameters
from unireid.study.results import Composed, Results, record
from unireid.study.runs import Run, RunCache
from unireid.study.scheduler import schedule
from unireid.study.scores import benchmarks_of, scores_of
from unireid.study.verdicts import Claim, judge
from unireid.study.workspace import Workspace
from unireid.training.arms import Arm, Joint, Stage1, Stage2
from unireid.utils.digests import file_digest
from unireid.utils.errors import UserError
from unireid.utils.files import write_csv
from unireid.views import display

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from unireid.views.explorer import Explorer


class Study:
    """`Study("02", profile="demo", seeds=[0, 1])`. The keywords are a notebook's parameters."""

    def __init__(self, notebook: str, **parameters: Any) -> None:
        self.notebook, self.parameters = plain_name(notebook), Parameters.parse(parameters, "parameters")
        self.workspace = workspace = Workspace(self.parameters)
        self.profile, self.data, self.source = workspace.profile, workspace.data, workspace.source
        self.folder, self.runs = workspace.folder.path, RunCache(workspace)

    @classmethod
    def from_notebook(cls, notebook: str, namespace: Mapping[str, Any]) -> Self:
        """Takes the parameters from the notebook's `globals()`, and refuses a mistyped one."""
        return cls(notebook, **dict(Parameters.of_notebook(namespace)))

    @property
    def fingerprint(self) -> str:
        return self.profile.fingerprint

    # Writing arms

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
        profile, factor = self.profile, 1 if start else self.profile.unstarted_factor
        recipe = profile.stage2.but(**profile.pretraining) if target == LARGE else profile.stage2
        fields: dict[str, Any] = {"image": (start or profile).image, "start": start, "target": target}
        if isinstance(start, Stage2):
            fields |= {"text": start.text, "heads": start.heads}
        is_official = profile.data.official_stage2 and target in (TARGET, *profile.data.t2i)
        shared = (target,) if is_official else ()
        return Stage2.parse({**dict(recipe.lengthened(factor)), **fields, "keep_shared": shared}).but(
            **changes
        )

    def joint(self, first: Stage1, **changes: Any) -> Joint:
        """`first`, and the stage 2 that would have followed it, at once on one trained encoder."""
        second = self.stage2(first, frozen=False, **changes).but(start=None)
        return Joint(first=first, second=second, weight=self.profile.joint_weight)

    def imported(self, file: str | Path, target: str, size: tuple[int, int] | None = None) -> Stage2:
        """An official RDE or IRRA checkpoint, trained on the whole of `target`: an arm, or a start."""
        spec = official_spec(file := Path(file).expanduser().absolute(), size)
        fields = {"image": spec.image, "text": spec.text, "heads": spec.heads, "frozen": False}
        source = {"file": file, "sha256": file_digest(file)}
        return Stage2.parse(fields | {"imported": source, "target": target, "keep_shared": [target]})

    def zero_shot(self) -> dict[str, Stage2]:
        """An arm for each of the profile's `zero_shot` models, which is scored with no training."""
        own = ModelSpec(image=self.profile.image, text=self.profile.stage2.text, heads=HeadSpec(token_dim=0))
        untrained = {"imported": {}, "target": "", "frozen": False}
        blocks = {
            "own": self.profile.stage2.model_dump(include={"image_blocks", "text_blocks"})
        }  # for the cache
        return {
            f"zero_shot_{name}".removesuffix("_own"): Stage2.parse(
                PRETRAINED.get(name, own).model_dump(exclude={"simulated"}) | untrained | blocks.get(name, {})
            )
            for name in self.profile.zero_shot
        }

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

    def plan(self, arms: Arms) -> None:
        """List the arms and their cost. With `plan_only`, list the runs too, and end the notebook here."""
        table = (plan := Plan(self.runs, arms)).table()
        display.table(tables.arms(plan), "The arms.", self.source)
        print(tables.cost(table))
        if self.parameters.plan_only:
            print(table.round().to_string(index=False), *self.workspace.missing.values(), sep="\n")
            raise SystemExit(0)  # papermill's way to end a notebook early

    def train(self, arm: Arm | NotRun, seed: int | None = None) -> Run:
        """The finished run of this arm for the first target, and by default the first seed."""
        plan = self._ready({"arm": arm}, "This arm cannot run:")
        return self.runs.train(plan.instances(plan.arms["arm"], plan.seeds[0] if seed is None else seed)[0])

    def trained(self, arms: Arms, *names: str) -> dict[str, Run]:
        """`train` for each arm that can run, or for those of them that are named."""
        plan = self._ready({name: arms[name] for name in names or arms})
        return {name: self.runs.train(plan.runs_of(name, plan.seeds[0])[0].arm) for name in plan.arms}

    def models(self, arms: Arms, *names: str) -> dict[str, ReidModel]:
        return {name: run.model for name, run in self.trained(arms, *names).items()}

    def validated(self, arms: Arms) -> pd.DataFrame:
        """Train what is not cached. By seed and arm, each task's mAP on the validation people."""
        if lack := self.lacks_validation:
            raise UserError(f"Cannot validate: {lack.reason}")
        return tables.validated(self._finished(arms, "val"))

    def validation(self, run: Run) -> pd.DataFrame:
        """The scores to choose settings by."""
        return tables.by_head({each: scores_of(run, each) for each in benchmarks_of(run, self.data, "val")})

    def run(self, arms: Arms, composed: Composed | None = None) -> Results:
        """Train what is not cached, for every seed and target, and write the test scores to `results.csv`.

        A `composed` arm takes its I2I rows from one of `arms`, and its T2I rows from another.
        """
        return record(self._finished(arms, "test"), self.notebook, composed or {})

    def before_stage2(self, run: Run) -> ReidModel:
        """The encoder that `run` started from, with a text tower and heads that have not been trained."""
        if not run.start:
            raise UserError("Only a stage-2 run that starts from another run has a model before it.")
        torch.manual_seed(run.arm.seed)
        return ReidModel(run.model.spec, run.start.model.image).to(run.device)

    def export(self, run: Run, name: str = "") -> Path:
        """Copy the run's model to `model/` or `model_NAME/`, with the list of those it was trained on."""
        with self.workspace.folder.writing(name := f"model_{plain_name(name)}" if name else "model") as draft:
            shutil.copytree(run.folder / "model", draft)
            write_csv(run.trained_on[["stage", "dataset", "example"]], draft / "trained_on.csv")
        return self.folder / name

    def _ready(self, arms: Arms, refusal: str = "") -> Plan:
        if self.parameters.plan_only:
            self.plan(arms)
        self.data.refresh()
        if not (plan := Plan(self.runs, arms)).arms and refusal:
            raise UserError(" ".join([refusal, *dict.fromkeys(plan.not_run.values() or ["there are none."])]))
        return plan

    def _finished(self, arms: Arms, split: str) -> Plan:
        plan = self._ready(arms, "None of these arms can run:")
        if error := next(filter(None, schedule(self.runs, plan.jobs, split)), None):
            raise error
        return plan

    # Showing

    @property
    def is_interactive(self) -> bool:
        """Whether to show widgets."""
        return display.is_attended() if self.parameters.interactive is None else self.parameters.interactive

    def show(
        self,
        exhibit: "Figure | pd.DataFrame",
        name: str,
        caption: str,
        *,
        source: str | None = None,
        spread: pd.DataFrame | None = None,
    ) -> None:
        """Display a figure or a table, and save it under `figures/` or `tables/`.

        `spread` says that the table holds scores, and gives what stands after their ± in LaTeX.
        """
        stem, source = f"{self.notebook}_{plain_name(name)}", source or self.source
        if not self.parameters.plan_only:
            display.show(exhibit, stem, caption, source, self.workspace.folder.writing, spread)

    def compare(self, results: Results, table: int | None = None) -> None:
        """Our scores, and below them the rows of the paper's table that hold the same arms."""
        self.show(tables.scores(results), "scores", tables.about(results), spread=tables.spread(results))
        if table and not (rows := paper.table(table, [*results.arms, *results.not_run])).empty:
            self.show(
                rows,
                f"paper_table{table}",
                f"The paper's Table {table}.",
                source=paper.SOURCE,
                spread=rows[[]],
            )

    def judge(self, results: Results, *claims: Claim) -> None:
        """Compute the verdicts, and write them to `tables/scorecard.csv`."""
        rows = [judge(claim, results, paper.averages()) | {"source": self.source} for claim in claims]
        card = scorecard.update(self.workspace.folder, self.notebook, rows)
        caption = f"{scorecard.caveats(card, self.folder)} {scorecard.PROVISIONAL}"
        display.table(scorecard.for_reading(card), caption, self.source)

    def verdict(self, id: str, task: str = "", about: str = "") -> scorecard.Verdict:
        """One that this notebook has judged. `task`, and words that its claim holds, tell equal ids apart."""
        return scorecard.verdict(self.folder, self.notebook, id, task, about)

    def conclude(self, *findings: object, limit: str) -> None:
        """Show what the notebook found, a paragraph for each, and then what limits that."""
        card = scorecard.read(self.folder).query("notebook == @self.notebook")
        limits = ["The limit.", limit, scorecard.scope(self.profile.trial, self.source)]
        limits += [scorecard.dagger_note(card), scorecard.seeds_note(card)]
        display.paragraphs([*map(str, filter(None, findings)), " ".join(filter(None, limits))])

    def explore(
        self, arms: Arms | None = None, *first: str, task: Task = "t2i", benchmark: str | None = None
    ) -> "Explorer | None":
        """The explorer, on the finished runs of `arms` or of the whole study. It trains nothing.

        It opens on the arms named `first`, or else on others. Headless, a static figure stands in.
        """
        from unireid.views.explorer import EmbeddingCache, Explorer  # slow to import

        if self.parameters.plan_only:
            self.plan({})
        models = explorable.saved_models(self.runs, self.notebook, arms)
        choices = dict.fromkeys([*(arms or ()), *(model.arm for model in models.values() if model.arm)])
        # Notebook 09 asks for arms of the paper, which may not have been trained yet.
        known = [*choices, *(paper.averages().index if arms is None else ())]
        if unknown := ", ".join(name for name in first if name not in known):
            raise UserError(f"There is no arm {unknown}. Choose from: {', '.join(choices) or 'none yet'}.")
        if not models:
            given = {name: getattr(self.parameters, name) for name in ("profile", "data_root", "out")}
            options = (f"--{name.replace('_', '-')}={value}" for name, value in given.items() if value)
            command = shlex.join(["unireid", "study", *options, "--only", "00"])
            display.paragraphs([f"{self.folder} holds no finished run to explore. First run: {command}"])
            return None
        chosen = self.data.benchmark(task if self.profile.data.t2i else "i2i", benchmark)
        folders = {label: model.folders for label, model in models.items()}
        opened = partial(explorable.load, device=self.workspace.device)
        cache = EmbeddingCache(folders, self.data, self.folder / "explorer", opened)
        pair = explorable.opening_pair(models, first, chosen.name)
        explorer = Explorer(cache, pair, chosen, self.source, self.is_interactive)
        self.show(explorer.figure(), "umap_explorer", explorer.caption)
        return explorer
