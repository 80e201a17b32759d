"""The same small search on validation people for each method: python scripts/tune.py --profile demo

Each setting is tried at the profile's value and one step to either side, and judged by the task that its arms
are trained for. Put the winners into the profile. No test score is computed.
"""

import argparse

import pandas as pd

from unireid.study import Study
from unireid.study.planning import Plan
from unireid.study.scheduler import side_by_side, train_ahead
from unireid.training.arms import Arm
from unireid.utils.files import write_csv

STEPS = (-1, 0, 1)
FACTOR, COSINE = 3.0, 0.1  # one step of a rate or a weight, and of a threshold


def candidates(study: Study, step: int) -> dict[str, tuple[str, list[Arm], list[str]]]:
    """By setting: its value at this step, the arms that it is tried on, and the tasks that judge them."""
    encoder, factor = study.stage1(), FACTOR**step
    first, second = encoder.optimiser, study.profile.stage2.optimiser
    rates = {"text_rate": factor * second.text_rate, "new_rate": factor * second.new_rate}
    names = ("drop_below", "move_above", "merge_above")
    thresholds = {name: round(getattr(encoder.dynamix, name) + COSINE * step, 2) for name in names}
    joint, own_rate = study.joint(encoder), {"image_rate": factor * first.image_rate}
    tuned_rate = {"image_rate": factor * second.image_rate}
    tuned = [study.stage2(start, frozen=False, optimiser=tuned_rate) for start in (None, encoder)]

    def listed(values: dict[str, float]) -> str:
        return " / ".join(f"{value:.2g}" for value in values.values())

    found: dict[str, tuple[str, list[Arm], list[str]]] = {
        "stage 1's image rate": (listed(own_rate), [encoder.but(optimiser=own_rate)], ["i2i"]),
        "stage 2's text and head rates": (listed(rates), [study.stage2(encoder, optimiser=rates)], ["t2i"]),
        "a trained stage 2's image rate": (listed(tuned_rate), tuned, ["t2i"]),
        "DynaMix's thresholds": (listed(thresholds), [study.dynamix(dynamix=thresholds)], ["i2i"]),
        "joint training's weight": (
            f"{factor * joint.weight:.2g}",
            [joint.but(weight=factor * joint.weight)],
            ["i2i", "t2i"],
        ),
    }
    if "joint" in study.profile.left_out:
        del found["joint training's weight"]
    return found


def search(study: Study) -> pd.DataFrame:
    tried = [(setting, step, *rest) for step in STEPS for setting, rest in candidates(study, step).items()]
    every = {f"candidate {number}": arm for number, arm in enumerate(arm for row in tried for arm in row[3])}
    list(train_ahead(study.runs, Plan(study.runs, every).jobs, "val", side_by_side(study.profile)))
    rows = []
    for setting, step, value, arms, tasks in tried:
        scores = study.validated({f"candidate {number}": arm for number, arm in enumerate(arms)})
        scores = scores.loc[list(study.parameters.seeds)]  # Other stored seeds may differ between the steps.
        judge = " and ".join(tasks).upper().replace("AND", "and")
        rows.append((setting, judge, step, value, scores[tasks].mean(axis=None)))
    table = pd.DataFrame(rows, columns=["setting", "judged by", "step", "value", "mAP"])
    return table.sort_values(["setting", "step"]).set_index("setting")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--profile", "--data-root", "--out", "--device"):
        parser.add_argument(option, default=argparse.SUPPRESS)
    parser.add_argument("--overrides", default="{}", help='for shorter runs, such as "{stage1.epochs: 1}"')
    study = Study("tune", **vars(parser.parse_args()))
    table = search(study)
    # It is no view, since it must outlast the change to the profile that it leads to.
    with study.workspace.folder.writing("tables/tuning.csv", is_view=False) as draft:
        write_csv(table.assign(source=study.source).reset_index(), draft)
    print(table.round(1).to_string())
