"""The same small search on validation people for each method: python scripts/tune.py --profile demo

Each setting is tried at the profile's value and one step to either side, and judged by the task that its arm
is trained for. Where methods share a setting, put the value with the best mean into the profile. No test
score is computed.
"""

import argparse
from collections.abc import Collection, Iterator
from typing import NamedTuple

import pandas as pd

from unireid.study import Study
from unireid.study.planning import Plan
from unireid.study.scheduler import side_by_side, train_ahead
from unireid.study.scores import benchmarks_of, score_of
from unireid.training.arms import Arm
from unireid.training.recipes import Optimiser
from unireid.utils.files import write_csv

STEPS = (-1, 0, 1)
FACTOR = 3.0  # one step of a rate or a weight
SHIFT = 0.1  # one step of a threshold or a decay


class Try(NamedTuple):
    setting: str
    method: str
    values: dict[str, float]
    arm: Arm
    tasks: tuple[str, ...]


def image_rate(optimiser: Optimiser, step: int) -> dict[str, float]:
    """With layer decay, a higher rate goes with a steeper decay, so that the early blocks stay slow."""
    values = {"image_rate": float(f"{FACTOR**step * optimiser.image_rate:.3g}")}
    if optimiser.layer_decay < 1:
        values["layer_decay"] = round(optimiser.layer_decay - SHIFT * step, 2)
    return values


def tries(study: Study, step: int) -> Iterator[Try]:
    factor = FACTOR**step
    encoder = study.stage1()
    dynamix = study.dynamix()
    frozen = study.stage2(encoder)
    rde = study.stage2(None, frozen=False)

    values = image_rate(encoder.optimiser, step)
    for method, arm in {"two stages": encoder, "DynaMix": dynamix}.items():
        yield Try("image rate", method, values, arm.but(optimiser=values), ("i2i",))
    values = image_rate(rde.optimiser, step)
    yield Try("image rate", "RDE", values, rde.but(optimiser=values), ("t2i",))

    for method, arm in {"two stages": frozen, "RDE": rde}.items():
        values = {name: factor * getattr(arm.optimiser, name) for name in ("text_rate", "new_rate")}
        yield Try("text rates", method, values, arm.but(optimiser=values), ("t2i",))
        if arm.text_blocks:
            values = {"text_blocks": max(int(2**step * arm.text_blocks), 1)}
            yield Try("text blocks", method, values, arm.but(**values), ("t2i",))

    names = "drop_below", "move_above", "merge_above"
    values = {name: round(getattr(dynamix.dynamix, name) + SHIFT * step, 2) for name in names}
    yield Try("thresholds", "DynaMix", values, dynamix.but(dynamix=values), ("i2i",))

    if "joint" not in study.profile.left_out:
        joint = study.joint(encoder)
        values = {"weight": factor * joint.weight}
        yield Try("weight", "joint training", values, joint.but(**values), ("i2i", "t2i"))


def validated(study: Study, tried: Try) -> float:
    """The mean mAP over its tasks, their benchmarks and the study's seeds."""
    plan = Plan(study.runs, {"tried": tried.arm})
    scores = pd.DataFrame(
        score_of(study.runs, run, benchmark)
        for seed in plan.seeds
        for run in plan.runs_of("tried", seed)
        for benchmark in benchmarks_of(run, study.data, "val")
        if benchmark.task in tried.tasks
    )
    return scores.groupby("task")["map"].mean().mean()


def search(study: Study, only: Collection[str] = ()) -> pd.DataFrame:
    every = [
        (step, each) for step in STEPS for each in tries(study, step) if not only or each.setting in only
    ]
    arms = {f"try {number}": each.arm for number, (_, each) in enumerate(every)}
    list(train_ahead(study.runs, Plan(study.runs, arms).jobs, "val", side_by_side(study.profile)))
    rows = [
        {
            "setting": each.setting,
            "method": each.method,
            "judged by": " and ".join(task.upper() for task in each.tasks),
            "step": step,
            "value": " / ".join(f"{value:.2g}" for value in each.values.values()),
            "mAP": validated(study, each),
        }
        for step, each in every
    ]
    return pd.DataFrame(rows).sort_values(["setting", "method", "step"]).set_index("setting")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--profile", "--data-root", "--out", "--device"):
        parser.add_argument(option, default=argparse.SUPPRESS)
    parser.add_argument("--overrides", default="{}", help='for shorter runs, such as "{stage1.epochs: 1}"')
    parser.add_argument("--only", nargs="+", default=(), help='some of the settings, such as "image rate"')
    options = vars(parser.parse_args())
    only = options.pop("only")
    study = Study("tune", **options)
    table = search(study, only)
    # It is no view, since it must outlast the change to the profile that it leads to.
    with study.workspace.folder.writing("tables/tuning.csv", is_view=False) as draft:
        write_csv(table.assign(source=study.source).reset_index(), draft)
    print(table.round(1).to_string())
