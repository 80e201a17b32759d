"""From a notebook's arms to the stored scores that they name, with what a reader must know about each."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from unireid.data.benchmarks import Benchmark
from unireid.data.market_attributes import TEMPLATED
from unireid.data.roles import NEW_CAMERAS, OWN_CAMERAS
from unireid.study.cache import RunCache
from unireid.study.planning import Plan, plain_name
from unireid.study.results import IMPORTED, SAW_TARGET, ZERO_SHOT, Question
from unireid.study.runs import Run
from unireid.study.scores import (
    Score,
    benchmarks_of,
    curve_of,
    scored_run,
    stored_curve,
    stored_score,
    weights_of,
)
from unireid.training.arms import Arm, Stage1, Stage2, stages
from unireid.utils.errors import UserError

Source = str | Mapping[int, str]  # an arm's name, or one for each seed
Composed = Mapping[str, tuple[Source, Source]]  # by name, the arm for I2I and the arm for T2I


class Scored(NamedTuple):
    arm: str
    run: Run
    benchmark: Benchmark
    score: Score


def collect(plan: Plan, split: str) -> dict[int, list[Scored]]:
    """By seed, the scores of every seed that has them for all of the plan's arms."""
    found = {seed: _of_seed(plan, seed, split) for seed in _known_seeds(plan)}
    return {seed: scores for seed, scores in found.items() if scores is not None}


def collect_curves(plan: Plan) -> pd.DataFrame:
    """On the first target, for the plan's seeds and any other that has a curve for all of its arms."""
    rows = []
    for seed in _known_seeds(plan):
        read = partial(curve_of, plan.runs) if seed in plan.seeds else stored_curve
        curves = {name: read(plan.runs_of(name, seed)[0]) for name in plan.arms}
        if all(curves.values()):
            rows += [
                {"arm": name, "seed": seed} | point
                for name, curve in curves.items()
                for point in curve["points"]  # type: ignore[index]
            ]
    apart = [OWN_CAMERAS, NEW_CAMERAS] if plan.workspace.data.roles.cameras else []
    return pd.DataFrame(rows, columns=["arm", "seed", "step", "epoch", "i2i", *apart, "t2i", "drift"])


def _known_seeds(plan: Plan) -> list[int]:
    folders = plan.workspace.folder.path.glob("scores/seed-*[0-9]")
    return sorted({*plan.seeds, *(int(folder.name.removeprefix("seed-")) for folder in folders)})


def scorings(plan: Plan, seed: int, split: str) -> Iterator[tuple[str, Run, Benchmark]]:
    """Each arm's name, with each of its runs and each benchmark on which that is scored."""
    for name in plan.arms:
        for run in plan.runs_of(name, seed):
            for benchmark in benchmarks_of(run, plan.workspace.data, split):
                yield name, run, benchmark


def _of_seed(plan: Plan, seed: int, split: str) -> list[Scored] | None:
    found = []
    trainings = set[tuple[str, str]]()
    for name, run, benchmark in scorings(plan, seed, split):
        score = stored_score(run, benchmark)
        if not score:
            return None
        found.append(Scored(name, run, benchmark, score))
        trainings.update(weights_of(score).items())
    # Arms that share a run must share one training of it, and not two from different machines.
    return found if len(trainings) == len(dict(trainings)) else None


def question_of(plan: Plan, notebook: str, composed: Composed) -> Question:
    workspace = plan.workspace
    pairs = {name: (name, name) for name in plan.arms} | dict(composed)
    remarks = cache(partial(_remarks, plan.runs))  # They are slow to find, and the same for every seed.
    rows = []
    provenance = []
    for seed, scores in collect(plan, "test").items():
        sources = {plain_name(name): _sources(pair, seed) for name, pair in pairs.items()}
        unknown = {source for pair in sources.values() for source in pair.values()} - set(plan.arms)
        if unknown and seed in plan.seeds:
            choices = ", ".join(plan.arms)
            raise UserError(f"There is no arm {unknown.pop()} for seed {seed}. Choose from: {choices}.")
        if unknown:
            continue
        budgets = {each.run.folder: _budget(each.score) for each in scores}  # The last has the whole chain.
        for name, (source, run, benchmark, score) in product(sources, scores):
            if source == sources[name][benchmark.task]:
                marks, seen = remarks(run.arm.filled_in({}, seed=0), benchmark)
                row = {
                    "arm": name,
                    "target": run.arm.target,
                    "seed": seed,
                    "task": benchmark.task,
                    "benchmark": benchmark.name,
                    "run": run.folder.name,
                    "score": score["name"],
                    "marks": "; ".join(marks + _shortfalls(score)),
                    "revision": score["chain"][-1]["revision"],
                    "budget": budgets[run.folder],
                    "seen": seen,
                }
                rows.append(row)
        provenance.append({"seed": seed} | _provenance([each.score for each in scores]))
    rivals = sorted(name for name, arm in plan.arms.items() if _is_rival(arm))
    return Question(
        notebook=notebook,
        source=workspace.source,
        context=workspace.context(),
        arms=dict.fromkeys(pairs, "") | plan.hashes,
        not_run=plan.not_run,
        unsearched=[] if workspace.profile.searched else rivals,
        cameras=workspace.data.roles.cameras,
        aside=list(workspace.data.roles.aside),
        rows=rows,
        provenance=provenance,
    )


def _sources(pair: tuple[Source, Source], seed: int) -> dict[str, str | None]:
    """By task, the arm that answers it."""
    photo, text = (source if isinstance(source, str) else source.get(seed) for source in pair)
    return {"i2i": photo, "t2i": text}


def _shortfalls(score: Score) -> list[str]:
    marks = []
    if score["skipped"]:
        marks.append(f"{score['skipped']} queries skipped")
    if score.get("captions_cut"):
        marks.append(f"{score['captions_cut']:.1%} of captions cut")
    return marks


def _remarks(runs: RunCache, arm: Arm, benchmark: Benchmark) -> tuple[list[str], bool]:
    """The marks of this arm on this benchmark, and whether it has trained on the benchmark's domain."""
    data = runs.data
    behind = stages(scored_run(runs[arm], benchmark).arm)
    trained_on = runs.people(behind)
    marks = [*benchmark.marks, *data.overlap_marks(benchmark, trained_on), *runs.workspace.changes]
    first = behind[0]
    if first.imported:
        marks.append(IMPORTED if first.target else ZERO_SHOT)
    if isinstance(first, Stage1) and first.reads_captions:
        targets = set(data.roles.t2i) & set(arm.parts[-1].datasets) or set(data.roles.t2i)
        if not all(map(data.is_simulated, targets & set(first.captioned))):
            marks.append(SAW_TARGET)
    read = data.present(name for stage in behind if stage.reads_captions for name in stage.datasets)
    if any(TEMPLATED in data.dataset(name).marks for name in read):
        marks.append(TEMPLATED)
    return marks, bool(_domains(trained_on) & _domains(benchmark.query))


def _domains(rows: pd.DataFrame) -> set[str]:
    """A person's name starts with that of their domain."""
    return {person.partition("/")[0] for person in rows["person"].unique()}


def _budget(score: Score) -> str:
    steps = " + ".join(f"{run['steps']:,}" for run in score["chain"] if run["steps"]) or "0"
    return f"{steps} steps, {sum(run['images'] for run in score['chain']):,} images"


def _provenance(scores: list[Score]) -> dict[str, Any]:
    """The machine is the one that scored last. A run that several notebooks share counts in each."""
    runs = {run["run"]: run for score in scores for run in score["chain"]}.values()
    return max((score["made"] for score in scores), key=lambda made: made["date"]) | {
        "trained_by": " ".join(sorted({run["revision"] for run in runs})),
        "training_seconds": round(sum(run["seconds"] for run in runs)),
    }


def _is_rival(arm: Arm) -> bool:
    """Whether it has a setting that a frozen stage 2 after ReText lacks."""
    return any(
        not (stage.frozen or stage.imported) if isinstance(stage, Stage2) else stage.single_camera
        for stage in stages(arm)
    )
