"""`unireid benchmark`: speed and memory, each beside a plain baseline in the same run. No network is used."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from unireid.data.table import CAPTIONS
from unireid.metrics import evaluate
from unireid.models.model import evaluating
from unireid.study.profiles import load_profile
from unireid.training.arms import Stage2
from unireid.training.caching import cache_features
from unireid.training.loop import take_step
from unireid.training.stage2 import Stage2Objective, new_model
from unireid.utils.devices import best_seconds

SIZES = 11_659, 82_161  # queries and gallery
PEOPLE = 3060
CAMERAS = 15
DIM = 768
SIGNALS = {"a trained model": 0.36, "an untrained model": 0}  # a person's part of an embedding, to noise of 1
# The plain ways run the image tower at every step, and pad every caption to the whole context.
WAYS: dict = {"plain": {"views": None, "length_groups": 1}, "ours": {"views": 4}}


def stage2(device: torch.device, tiny: bool) -> pd.DataFrame:
    """Stage 2 at ViT-B/16 with random weights: milliseconds for a batch, and the speed of a whole epoch."""
    profile = load_profile("smoke" if tiny else "paper")
    on_gpu = device.type == "cuda"
    arm = Stage2(**dict(profile.stage2), image=profile.image, target="generated")
    arm = arm.but(image={"pretrained": False}, text={"pretrained": False}, batch=64 if on_gpu else 32)
    works = {}
    with TemporaryDirectory() as folder:
        table = generated_pairs(Path(folder), arm.batch)
        for way, changes in WAYS.items():
            for encoder in "trained", "frozen":
                chosen = arm.but(frozen=encoder == "frozen", **changes)
                objective = Stage2Objective(chosen, table, new_model(chosen)).to(device).train()
                for part, work in _passes(objective, Path(folder)).items():
                    works[f"{way}, encoder {encoder}", part] = work
        seconds = pd.Series(best_seconds(works, 20 if on_gpu else 2, device))
    # pandas 2.2 mixes up the cells with `sort=False`.
    times = 1000 * seconds.unstack().loc[seconds.index.unique(0), seconds.index.unique(1)]
    filling = times.reindex(columns=["filling"])["filling"].fillna(0)  # A fast GPU has no cache to fill.
    times["epoch"] = times["step"] + times["noise pass"] + filling / arm.epochs
    times["times the first"] = times["epoch"].iloc[0] / times["epoch"]
    return times


def _passes(objective: Stage2Objective, folder: Path) -> dict:
    arm = objective.arm
    optimiser = arm.optimiser.build(objective.parameter_groups())
    scaler = objective.gradient_scaler()
    cache_features(objective, folder)
    [batch] = objective.load([(0, 0)])
    if not arm.views:  # Padding then counts as words.
        batch["captions"].clamp_(min=0)

    def fill() -> None:
        objective.model.image.cache_output(Path(mkdtemp(dir=folder)), arm.store_gib, arm.precision)
        for _ in range(2):  # Four views of each image are as many as two batches hold.
            objective.see({"pixels": torch.randint_like(batch["pixels"], 256)})

    def noise_pass() -> None:
        with evaluating(objective):
            objective.pair_losses(batch)

    works = {"step": lambda: take_step(objective, optimiser, batch, scaler=scaler), "noise pass": noise_pass}
    return works | {"filling": fill} if objective.model.image.output_cache else works


def generated_pairs(folder: Path, pairs: int) -> pd.DataFrame:
    """Two captions an image, as long as CUHK-PEDES has them: 30 tokens on average, 95% within 50."""
    rng = np.random.default_rng(0)
    paths = [f"{folder}/{number}.jpg" for number in range(pairs // 2)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(128, 48, 3), dtype="uint8")).save(path)
    tokens = rng.permutation(np.quantile(rng.lognormal(3.34, 0.35, 9999), (np.arange(pairs) + 0.5) / pairs))
    captions = np.reshape(["coat " * (round(count) - 2) for count in tokens], (-1, 2)).tolist()
    return pd.DataFrame({"path": paths, "person": paths, "captions": pd.array(captions, CAPTIONS)})


def scoring(device: torch.device, tiny: bool) -> pd.DataFrame:
    """Scoring 11,659 queries against 82,161 images, the size of MSMT17, with 768 dimensions."""
    shrink = 50 if tiny else 1
    return pd.DataFrame({case: in_fresh_process(_scoring, SIGNALS[case], device, shrink) for case in SIGNALS})


def generated(signal: float, shrink: int = 1) -> list:
    """The arguments of `evaluate`."""
    torch.manual_seed(0)
    centres = signal * torch.randn(PEOPLE // shrink, DIM)
    people = [torch.randint(len(centres), [size // shrink]) for size in SIZES]
    rows = [centres[who].add_(torch.randn(len(who), DIM)) for who in people]
    return rows + people + [torch.randint_like(who, CAMERAS) for who in people]


def _scoring(signal: float, device: torch.device, shrink: int) -> dict:
    query, gallery, *labels = (part.to(device) for part in generated(signal, shrink))
    result = {}

    def product() -> None:
        block = gallery.new_empty(512, len(gallery))
        for rows in query.split(len(block)):
            torch.mm(rows, gallery.T, out=block[: len(rows)])

    def score() -> None:
        result["mAP"] = evaluate(query, gallery, *labels).map

    plain, ours = best_seconds({"product": product, "scoring": score}, 2, device).values()
    return result | {
        "the product alone, ms": 1000 * plain,
        "scoring, ms": 1000 * ours,
        "times the product": ours / plain,
    }


def in_fresh_process(work: Callable, *arguments: Any) -> dict:
    """The dict that `work` returns, with the most memory that its process held."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, arguments).result()


def _with_peak(work: Callable, arguments: tuple) -> dict:
    result = work(*arguments)
    status = Path("/proc/self/status")
    if status.exists():  # Linux only. getrusage would count the parent's peak too.
        result["peak of the process, GiB"] = int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**20
    if torch.cuda.is_initialized():
        result["peak on the GPU, GiB"] = torch.cuda.max_memory_allocated() / 2**30
    return result
