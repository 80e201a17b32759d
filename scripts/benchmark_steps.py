"""Times a training step of each stage, and sets its FLOP/s beside those of a bare matrix product.

    python scripts/benchmark_steps.py --profile laptop_clip --data-root DIR [--threads 1]

One batch is repeated, so any feature cache is full.
"""

import argparse
from functools import partial

import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from unireid.study import Study
from unireid.study.planning import Plan
from unireid.training import build_objective
from unireid.training.arms import Arm
from unireid.training.caching import cache_features
from unireid.training.loop import take_step
from unireid.utils.devices import best_seconds
from unireid.utils.precision import computing, training_dtype

ROWS, WIDTH = 1576, 768  # of the bare product, which is four times as wide on its other side


def measure(study: Study, arm: Arm) -> dict:
    device = study.workspace.device
    objective = build_objective(Plan(study.runs, {}).instances(arm, 0)[0], study.data, None, device).train()
    cache_features(objective, study.folder / "cache")
    [batch] = objective.load([(0, 1)])
    step = partial(take_step, objective, objective.arm.optimiser.build(objective.parameter_groups()), batch)
    step()
    factors = torch.randn(ROWS, WIDTH, device=device), torch.randn(4 * WIDTH, WIDTH, device=device)

    @torch.no_grad()
    def product() -> None:
        with computing(device, training_dtype(device, objective.arm.precision), own_kernels=True):
            torch.nn.functional.linear(*factors)

    seconds = best_seconds({"step": step, "product": product}, 3, device)
    objective.own_kernels = False  # The counter does not know oneDNN's own operations.
    with FlopCounterMode(display=False) as counter:
        step()
    rate = counter.get_total_flops() / seconds["step"] / 1e9
    bare = 8 * ROWS * WIDTH**2 / seconds["product"] / 1e9
    images = len(batch["person"]) + len(batch.get("side_person", ()))
    return {"s": seconds["step"], "images/s": images / seconds["step"], "GFLOP/s": rate, "share": rate / bare}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="demo")
    parser.add_argument("--data-root")
    parser.add_argument("--out")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    study = Study("steps", profile=options.profile, data_root=options.data_root, out=options.out)
    arms = {"stage 1": study.stage1(), "frozen": study.stage2(), "unfrozen": study.stage2(frozen=False)}
    print(pd.DataFrame({name: measure(study, arm) for name, arm in arms.items()}).T.round(3).to_string())
