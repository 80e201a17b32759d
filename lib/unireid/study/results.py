"""`results.csv`, and beside it each person's AP, from which intervals can be rebuilt without any weights."""

import platform
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch

from unireid.data import retext
from unireid.data.manifests import manifests
from unireid.data.table import fingerprint
from unireid.study import scorecard
from unireid.study.planning import Plan, plain_name
from unireid.study.profiles import load_profile
from unireid.study.runs import SCORING_CODE, TRAINING_CODE, Run
from unireid.study.scores import rows_of, seen_by
from unireid.study.workspace import StudyFolder, Workspace
from unireid.training.arms import Arm, Stage2, stages
from unireid.utils.devices import has_fast_bf16
from unireid.utils.digests import digest, revision, source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import read_csv, read_json, write_json

ARM = ["notebook", "arm", "seed"]  # Running it again replaces its rows.
KEY = ["notebook", "arm", "target", "seed", "task", "benchmark"]
COLUMNS = [*KEY, "metric", "value", "marks", "revision"]
PERSON_COLUMNS = [*KEY, "person", "queries", "ap", "setting"]
RUN_COLUMNS = ["notebook", "arm", "target", "seed", "run", "tasks", "inputs"]
NUMBERS = {"seed": int, "value": float, "queries": int, "ap": float}
STALE = "stale"
# All that can change a score, a verdict or one of the lab's figures.
CODE = digest([TRAINING_CODE, SCORING_CODE, source_digest("study/verdicts.py", "lab/*.py")])
LIBRARIES = ("torch", "timm", "open_clip_torch", "transformers", "numpy", "pillow")
Source = str | Mapping[int, str]  # an arm's name, or one for each seed
Composed = Mapping[str, tuple[Source, Source]]  # by name, the arm for I2I and the arm for T2I


@dataclass(frozen=True)
class Results:
    """One notebook's test scores, for every stored seed that has all of its arms as they are now."""

    scores: pd.DataFrame  # as in results.csv
    people: pd.DataFrame
    arms: list[str]
    not_run: dict[str, str]  # the reason, by arm
    budgets: dict[str, str] = field(default_factory=dict)  # steps and pictures seen, by arm
    seen: dict[str, set[tuple[str, str]]] = field(default_factory=dict)  # as `seen_by` gives them, by arm
    unsearched: Collection[str] = ()  # arms with a setting of their own that nobody chose on validation

    @property
    def seeds(self) -> list[int]:
        return sorted(self.scores["seed"].unique().tolist())

    @property
    def map(self) -> pd.DataFrame:
        return self.scores[self.scores["metric"] == "map"]

    @property
    def averages(self) -> pd.DataFrame:
        """mAP by arm and task: the mean over benchmarks, targets and seeds."""
        return self.map.pivot_table(index="arm", columns="task", values="value").reindex(self.arms)


def record(plan: Plan, notebook: str, composed: Composed) -> Results:
    """Scores the plan's finished runs on the test people, stores that, and pools it with earlier seeds."""
    workspace, data = plan.workspace, plan.workspace.data
    # Equal for two seeds of an arm only if all else is equal, the test data included.
    tests = [SCORING_CODE, *(benchmark.fingerprint for benchmark in data.benchmarks["test"])]
    settings = {
        name: digest([[run.folder.name for run in plan.runs_of(name, 0)], tests]) for name in plan.arms
    }
    settings |= dict.fromkeys(map(plain_name, composed), digest(settings))
    scores, people, runs, shared = [], [], [], _shared_inputs(workspace)
    budgets, seen = defaultdict[str, dict[str, None]](dict), defaultdict[str, set[Any]](set)
    for seed, name in ((seed, name) for seed in plan.seeds for name in settings):
        for source, tasks in _sources(composed.get(name, (name, name)), seed, plan.arms).items():
            for run in plan.runs_of(source, seed):
                labels = {"notebook": notebook, "arm": name, "target": run.arm.target, "seed": seed}
                rows, aps = rows_of(run, data, tasks, workspace.changes)
                scores.append(rows.assign(**labels))
                people.append(aps.assign(**labels, setting=settings[name]))
                inputs = " ".join(
                    f"{key}={value}" for key, value in (shared | _data_of(run, workspace)).items()
                )
                runs.append(labels | {"run": run.folder.name, "tasks": " ".join(tasks), "inputs": inputs})
                budgets[name][run.budget] = None
                seen[name] |= {each for each in seen_by(run, data) if each[0] in tasks}
    origins = pd.DataFrame(
        {"notebook": notebook, "seed": seed} | _provenance(plan, seed) for seed in plan.seeds
    )
    with workspace.folder.lock:
        mark_stale(workspace, {notebook: plan}, running=notebook)
        stored, aps = _store(
            workspace.folder, pd.concat(scores), pd.concat(people), pd.DataFrame(runs), origins
        )
    stored = stored[(stored["notebook"] == notebook) & stored["arm"].isin(settings) & ~is_stale(stored)]
    aps = aps[(aps["setting"] == aps["arm"].map(settings)) & _among(aps, stored, ARM)]
    aps = aps[aps.groupby("seed")["arm"].transform("nunique") == len(settings)]
    pooled = read_runs(workspace.folder.path).merge(aps[["notebook", "arm", "seed"]].drop_duplicates())
    for name, source, answered in _stored_sources(pooled, plan.arms):  # An earlier seed may have another.
        budgets[name] |= budgets[source]
        seen[name] |= {each for each in seen[source] if each[0] in answered}
    return Results(
        scores=stored[stored["seed"].isin(aps["seed"])],
        people=aps,
        arms=list(settings),
        not_run=plan.not_run,
        budgets={name: " or ".join(own) for name, own in budgets.items()},
        seen=dict(seen),
        unsearched=[
            name for name, arm in plan.arms.items() if _is_rival(arm) and not workspace.profile.searched
        ],
    )


def mark_stale(workspace: Workspace, plans: Mapping[str, Plan], running: str | None = None) -> list[str]:
    """Marks the stored rows whose data, code, profile or arm has changed. Returns their notebooks.

    Those notebooks' verdicts are withdrawn, and their tables and figures set aside, unless one is `running`.
    """
    folder, shared = workspace.folder, _shared_inputs(workspace)
    if not (folder.path / "results.json").exists():
        return []

    def has_changed(row: dict[str, Any]) -> bool:
        then = dict(pair.partition("=")[::2] for pair in row["inputs"].split())
        is_set_alike, plan = then.pop("--set", "") == shared["--set"], plans.get(row["notebook"])
        datasets = [name for name in then if name not in shared and workspace.data.holds(name)]
        now = shared | {name: fingerprint(workspace.data.table(name)) for name in datasets}
        if not then or any(now.get(name, value) != value for name, value in then.items()):
            return True
        if plan and is_set_alike and row["arm"] in plan.arms:
            return row["run"] not in [run.folder.name for run in plan.runs_of(row["arm"], row["seed"])]
        return False

    with folder.lock:
        read_json(folder.path / "results.json", "results")  # It refuses a later format.
        runs, scores = read_runs(folder.path), read_rows(folder.path / "results.csv", COLUMNS)
        standing = runs[runs["inputs"] != STALE]
        changed = standing.loc[[has_changed(row) for row in standing.to_dict("records")]]
        if changed.empty:
            return []
        changed = runs[_among(runs, changed, ["notebook", "seed", "run", "inputs"])]  # composed arms too
        marks = (scores["marks"] + f"; {STALE}").str.removeprefix("; ")
        is_new = _among(scores, changed, ARM) & ~is_stale(scores)
        folder.write_csv("results.csv", scores.assign(marks=marks.where(is_new, scores["marks"])))
        for notebook in (notebooks := changed["notebook"].unique().tolist()):
            scorecard.withdraw(folder, notebook)
            if notebook != running:
                folder.set_aside(notebook)
        folder.write_csv(
            "runs.csv", runs.assign(inputs=runs["inputs"].mask(_among(runs, changed, ARM), STALE))
        )
    return notebooks


def is_stale(scores: pd.DataFrame) -> pd.Series:
    return scores["marks"].str.split("; ").map(lambda marks: STALE in marks).astype(bool)


def read_rows(file: Path, columns: list[str], optional: Collection[str] = ()) -> pd.DataFrame:
    """As text where it is not a number, so that notebook `00` keeps its name. No file is no rows."""
    numbers = {name: kind for name, kind in NUMBERS.items() if name in columns}
    if not file.exists():
        return pd.DataFrame(columns=columns, dtype=str).astype(numbers)
    rows = read_csv(file, [name for name in columns if name not in optional], numbers)
    return rows.assign(**{name: "" for name in optional if name not in rows})[columns]


def read_runs(folder: Path) -> pd.DataFrame:
    """Format 1 did not record what its runs were made from, so none of them can be shown to be current."""
    return read_rows(folder / "runs.csv", RUN_COLUMNS, optional=["tasks", "inputs"])


def _store(
    folder: StudyFolder, scores: pd.DataFrame, people: pd.DataFrame, runs: pd.DataFrame, origins: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Replaces the rows of these arms and seeds. Stale ones that give way are kept in `stale/`."""

    def merge(name: str, rows: pd.DataFrame, key: list[str]) -> pd.DataFrame:
        earlier = read_rows(folder.path / name, list(rows), optional=["tasks", "inputs"])
        rows = pd.concat([earlier[~_among(earlier, rows, key)], rows], ignore_index=True)
        folder.write_csv(name, rows := rows.sort_values("notebook", kind="stable"))
        return rows

    with folder.writing("results.json") as draft:
        files = ["results.csv", "runs.csv", "provenance.csv", "person_ap/*.csv", "tables/scorecard.csv"]
        write_json(draft, "results", {"files": files})
    earlier = read_rows(folder.path / "results.csv", COLUMNS)
    if len(outdated := earlier[is_stale(earlier) & _among(earlier, scores, ARM)]):
        merge("stale/results.csv", outdated, COLUMNS)
    merge("provenance.csv", origins, ["notebook", "seed"])
    people = merge(f"person_ap/{origins['notebook'][0]}.csv", people[PERSON_COLUMNS].round(4), ARM)
    scores = merge("results.csv", scores[COLUMNS].round(4), ARM)
    merge("runs.csv", runs, ARM)  # Last, since it vouches for the others.
    return scores, people


def _among(rows: pd.DataFrame, others: pd.DataFrame, key: list[str]) -> Any:
    return rows.set_index(key).index.isin(others.set_index(key).index)


def _shared_inputs(workspace: Workspace) -> dict[str, str]:
    """Other `--set` values make a score stale only if they change its data. Its marks name them."""
    profile, data = load_profile(workspace.parameters.profile), workspace.data
    optional = [
        (name, retext.locate(manifests()[name], data.root) is None)
        for name in data.present(profile.data.optional)
        if name in manifests()
    ]
    return {
        "--code": CODE,
        "--profile": digest([profile.fingerprint, optional]),  # A set that arrives changes who is trained on.
        "--set": digest(ascii(workspace.changes)),
    }


def _data_of(run: Run, workspace: Workspace) -> dict[str, str]:
    """The benchmarks count for every run, since they say who is held out."""
    roles = workspace.profile.data
    names = {*roles.i2i, *roles.t2i, *(name for stage in stages(run.arm) for name in stage.datasets)}
    return {name: fingerprint(workspace.data.table(name)) for name in sorted(names)}


def _sources(pair: tuple[Source, Source], seed: int, arms: Collection[str]) -> dict[str, list[str]]:
    """By arm, the tasks that it answers."""
    found: dict[str, list[str]] = {}
    for task, source in zip(("i2i", "t2i"), pair, strict=True):
        if (name := source if isinstance(source, str) else source.get(seed)) is None or name not in arms:
            raise UserError(f"There is no arm {name} for seed {seed}. Choose from: {', '.join(arms)}.")
        found.setdefault(name, []).append(task)
    return found


def _stored_sources(runs: pd.DataFrame, arms: Collection[str]) -> Any:
    """Each composed arm, with one of `arms` whose run it took, and the tasks that it took it for."""
    is_plain = runs["arm"].isin(list(arms))
    pairs = runs[~is_plain].merge(runs[is_plain], on=["seed", "run"], suffixes=("", "_source"))
    return pairs[["arm", "arm_source", "tasks"]].drop_duplicates().to_numpy()


def _is_rival(arm: Arm) -> bool:
    """Whether it has a setting that the two-stage arm lacks: DynaMix's, or a trained stage 2's."""
    return any(
        not (stage.frozen or stage.imported) if isinstance(stage, Stage2) else stage.single_camera
        for stage in stages(arm)
    )


def _provenance(plan: Plan, seed: int) -> dict[str, Any]:
    """The machine is the one that scores the runs. A run that several notebooks share counts in each."""
    runs = (run for name in plan.arms for last in plan.runs_of(name, seed) for run in last.chain)
    records, device = {run.folder: run.record for run in runs}.values(), plan.workspace.device
    known: Any = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch does not name the CPU.
    cpu = f"{known.get('cpu_name', platform.machine())}, {joblib.cpu_count()} cores"
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "revision": revision(),
        "trained_by": " ".join(sorted({record["revision"] for record in records})),
        "training_seconds": round(sum(record["seconds"] for record in records)),
        "hardware": f"{machine}, {'with' if has_fast_bf16(device) else 'no'} bf16",
        "versions": ", ".join(
            [f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in LIBRARIES)]
        ),
    }
