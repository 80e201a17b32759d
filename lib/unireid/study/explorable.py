"""The saved models that the explorer offers, and what it calls them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from unireid.models.model import ReidModel, Task
from unireid.study.cache import RunCache
from unireid.study.planning import Arms, Plan
from unireid.study.record import current_record
from unireid.study.results import Results
from unireid.study.runs import ARMS, Run, read_record, records_in
from unireid.utils.errors import UserError


class SavedModel(NamedTuple):
    arm: str  # its name, or its description if no notebook has named it
    target: str
    seed: int
    runs: tuple[Path, Path]  # for I2I and for T2I, which differ only in a composed arm
    is_stale: bool = False

    @property
    def folders(self) -> dict[Task, Path]:
        return {"i2i": self.runs[0] / "model", "t2i": self.runs[1] / "model"}


def saved_models(
    cache: RunCache, notebook: str, arms: Arms | None, first: Sequence[str] = ()
) -> dict[str, SavedModel]:
    """By label: those of `arms` and of the arms composed of them, or else all. Stale ones come last.

    Among all, a model that has several names stands once: under one of `first`, or else under its earliest.
    """
    if arms is None:
        distinct: dict[tuple, SavedModel] = {}
        for model in _of_study(cache):
            # Runs that differ only in how often they were scored end in the same weights.
            key = model.is_stale, *(read_record(run)["weights"] for run in model.runs)
            if key not in distinct or (model.arm in first and distinct[key].arm not in first):
                distinct[key] = model
        found = list(distinct.values())
    else:
        found = list(dict.fromkeys(_of_arms(cache, notebook, arms)))
    models = sorted(found, key=lambda model: model.is_stale)
    has_seeds = len({model.seed for model in models}) > 1
    labelled = {}
    uses = Counter[str]()
    for model in models:
        label = model.arm
        if model.target and len(cache.data.roles.t2i) > 1:
            label += f", tuned on {model.target}"
        if has_seeds:
            label += f", seed {model.seed}"
        if model.is_stale:
            label += " (stale)"
        uses[label] += 1
        labelled[label if uses[label] == 1 else f"{label} #{uses[label]}"] = model
    return labelled


def load(folder: Path, device: torch.device) -> ReidModel:
    """One of a `SavedModel`'s folders, with the feature cache that its run had."""
    arm = ARMS.validate_python(read_record(folder.parent)["arm"])
    return Run(arm, folder.parent, device, None).model


def opening_pair(models: Mapping[str, SavedModel], wanted: Sequence[str], benchmark: str) -> list[str]:
    """Two different models' labels: the wanted arms first, and each as it was tuned for the benchmark."""
    arms = [*wanted, *(model.arm for model in models.values())]
    first, *rest = sorted(
        models, key=lambda label: (arms.index(models[label].arm), models[label].target != benchmark)
    )
    others = [label for label in rest if models[label].runs != models[first].runs]
    others.sort(key=lambda label: models[label].arm == models[first].arm)
    return [first, *others[:1]]


def _of_study(cache: RunCache) -> Iterator[SavedModel]:
    finished = records_in(cache.folder)
    named = set[Path]()
    for results in current_record(cache.workspace).results.values():
        for model in _scored(results, cache.folder):
            if finished.keys() >= set(model.runs):
                named.update(model.runs)
                yield model
    # A start is only a step on the way to a named model. It is offered if there is no other to compare with.
    starts = {finished[folder]["start"] for folder in named if len(named) > 1}
    for folder, record in finished.items():
        if folder not in named and record["weights"] not in starts:
            arm = ARMS.validate_python(record["arm"])
            try:
                is_stale = cache[arm].folder != folder or not cache[arm].is_finished
            except UserError:  # Its data has gone.
                is_stale = True
            yield SavedModel(str(arm), "", arm.seed, (folder, folder), is_stale)


def _of_arms(cache: RunCache, notebook: str, arms: Arms) -> Iterator[SavedModel]:
    plan = Plan(cache, arms)
    finished = set()
    for seed in plan.seeds:
        for name in plan.arms:
            for run in plan.runs_of(name, seed):
                if run.is_finished:
                    finished.add(run.folder)
                    yield SavedModel(name, run.arm.target, run.arm.seed, (run.folder, run.folder))
    results = current_record(cache.workspace).results.get(notebook)
    if results:
        models = _scored(results, cache.folder)
        yield from (model for model in models if model.arm not in arms and finished >= set(model.runs))


def _scored(results: Results, runs: Path) -> Iterator[SavedModel]:
    for (arm, seed), rows in results.rows.groupby(["arm", "seed"], sort=False):
        by_task = {
            task: dict(zip(own["target"], own["run"], strict=True)) for task, own in rows.groupby("task")
        }
        photo = by_task.get("i2i") or by_task["t2i"]
        for target, run in by_task.get("t2i", photo).items():
            photo_run = photo.get(target) or next(iter(photo.values()))
            yield SavedModel(arm, target, int(seed), (runs / photo_run, runs / run))
