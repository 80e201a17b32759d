"""Stage 2 at ViT-B/16 with random weights: milliseconds for a batch, and the speed of a whole epoch."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from unireid.data.index import CAPTIONS
from unireid.models.model import evaluating
from unireid.speed.clock import best_seconds
from unireid.study.profiles import load_profile
from unireid.training.arms import Stage2
from unireid.training.loop import take_step
from unireid.training.stage2 import Stage2Objective

# The plain ways run the image tower at every step, and pad every caption to the whole context.
WAYS = {
    "plain, encoder trained": (False, True),
    "plain, encoder frozen": (True, True),
    "ours, encoder trained": (False, False),
    "ours, encoder frozen": (True, False),
}


def measure(device: torch.device, tiny: bool) -> pd.DataFrame:
    profile, on_gpu = load_profile("smoke" if tiny else "paper"), device.type == "cuda"
    towers = {"image": profile.image.but(pretrained=False), "text": profile.stage2.text.but(pretrained=False)}
    arm = Stage2.parse(dict(profile.stage2) | towers | {"target": "generated", "batch": 64 if on_gpu else 32})
    works: dict[str, Callable[[], Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        table = generated_pairs(Path(folder), arm.batch)
        for way, (frozen, plain) in WAYS.items():
            chosen = arm.but(
                frozen=frozen, **({"views": None, "length_groups": 1} if plain else {"views": 4})
            )
            works |= {f"{way}/{part}": work for part, work in passes(chosen, table, device, plain).items()}
        times = 1000 * best_seconds(works, 20 if on_gpu else 2, device)
    result = times.set_axis(times.index.str.split("/", expand=True)).unstack().reindex(list(WAYS))
    result["epoch"] = result["step"] + result["noise pass"] + result["filling"].fillna(0) / arm.epochs
    return result.assign(**{"times the first": result["epoch"].iloc[0] / result["epoch"]})


def passes(
    arm: Stage2, table: pd.DataFrame, device: torch.device, padded: bool
) -> dict[str, Callable[[], Any]]:
    objective, folder = Stage2Objective(arm, table, None, device).train(), Path(table["path"][0]).parent
    optimiser = arm.optimiser.build(objective.parameter_groups())

    def fill() -> None:
        objective.prepare(Path(tempfile.mkdtemp(dir=folder)))

    def noise_pass() -> None:
        with evaluating(objective):
            objective.pair_losses(batch)

    fill()
    (batch,) = objective.load([(0, 0)])
    if padded:
        batch["captions"].clamp_(min=0)
    works = {"step": lambda: take_step(objective, optimiser, batch), "noise pass": noise_pass}
    return works | ({"filling": fill} if objective.batches.store else {})


def generated_pairs(folder: Path, pairs: int) -> pd.DataFrame:
    """Two captions a picture, as long as CUHK-PEDES has them: 30 tokens on average, 95% within 50."""
    rng, paths = np.random.default_rng(0), [str(folder / f"{number}.jpg") for number in range(pairs // 2)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(128, 48, 3), dtype=np.uint8)).save(path)
    tokens = rng.permutation(np.quantile(rng.lognormal(3.34, 0.35, 9999), (np.arange(pairs) + 0.5) / pairs))
    captions = np.reshape(["coat " * (round(count) - 2) for count in tokens], (-1, 2)).tolist()
    return pd.DataFrame({"path": paths, "person": paths, "captions": pd.array(captions, CAPTIONS)})
