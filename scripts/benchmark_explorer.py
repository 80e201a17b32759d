"""The explorer on Market-1501 and on ten jittered copies, with two models. Times are the kernel's."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from unireid.data.attributes import labelled
from unireid.data.benchmarks import Benchmark
from unireid.models.model import ReidModel
from unireid.speed import in_fresh_process
from unireid.study import Study, explorable
from unireid.utils.errors import UserError
from unireid.views.explorer import EmbeddingCache, Explorer, embeddings
from unireid.views.explorer.embeddings import embed

ROUNDS = 20
TEXT = "A woman with long dark hair walks by in a red coat, blue jeans and white shoes, with {} bags."


def measure(tiny: bool, data_root: Path | None, out: Path | None, device: str) -> pd.DataFrame:
    results = {}
    with tempfile.TemporaryDirectory() as cache:
        given = {"profile": "laptop", "data_root": data_root, "out": out, "device": device}
        if tiny:
            study = Study("speed", **(given := given | {"profile": "smoke", "out": cache}))
            study.run({"two_stage": study.stage2(study.stage1())})
        for copies in (1, 10):
            first, again = (in_fresh_process(_measure, given, Path(cache), copies) for _ in range(2))
            results[f"{copies}x"] = {"first opening, s": first["opening, s"], **again}
    return pd.DataFrame(results).rename(index={"opening, s": "opening again in a new process, s"})


def _measure(given: dict[str, Any], cache: Path, copies: int) -> dict[str, float]:
    import_module("unireid.views.explorer.widget")  # Imports are left out of the times.
    began = time.perf_counter()
    study = Study("speed", **given)
    models = explorable.saved_models(study.runs, study.notebook, None)
    if not models:
        raise UserError(f"{study.folder} holds no finished run. Run notebook 00 on laptop first.")
    benchmark = original = study.data.benchmark("i2i")
    if copies > 1:
        query, gallery = (_repeated(rows, copies) for rows in (original.query, original.gallery))
        benchmark = study.data.benchmarks["test"][0] = replace(original, query=query, gallery=gallery)

    def embedded(model: ReidModel, wanted: Benchmark, *how: Callable) -> dict[str, Tensor]:
        is_copied = wanted is benchmark and copies > 1
        return _jittered(model, original, copies) if is_copied else embed(model, wanted, *how)

    # As `study.explore` does, but nothing is written to the study.
    folders = {label: model.folders for label, model in models.items()}
    load = partial(explorable.load, device=study.workspace.device)
    label = partial(labelled, study.data)
    opened = EmbeddingCache(folders, study.data.benchmarks["test"], cache, load, label, cache)
    pair = explorable.opening_pair(models, ["two_stage"], benchmark.name)
    with mock.patch.object(embeddings, "embed", embedded):
        explorer = Explorer(opened, pair, benchmark, study.source, live=True)
        explorer.figure()
    assert explorer._controls
    controls = explorer._controls
    result = {"gallery": len(benchmark.gallery), "opening, s": time.perf_counter() - began}
    points = np.random.default_rng(0).permutation(len(controls.spaces[0].xy))
    actions: dict[str, Callable[[int], None]] = {
        "a click": lambda turn: setattr(controls.plots[0], "selection", points[turn : turn + 1]),
        "a typed query": lambda turn: setattr(controls.text, "value", TEXT.format(turn)),
    }
    for name, action in actions.items():
        times = []
        for turn in range(ROUNDS):
            began = time.perf_counter()
            action(turn)
            times.append(1000 * (time.perf_counter() - began))
        result |= {f"{name}, median ms": float(np.median(times)), f"{name}, slowest ms": max(times)}
    return result


def _repeated(rows: pd.DataFrame, copies: int) -> pd.DataFrame:
    return pd.concat([rows.assign(person=rows["person"] + f".{n}") for n in range(copies)], ignore_index=True)


def _jittered(model: ReidModel, original: Benchmark, copies: int) -> dict[str, Tensor]:
    """Spares embedding each image ten times."""
    vectors = {}
    for name, rows in embed(model, original, embeddings.image_vectors).items():
        gallery, query = rows.split([len(original.gallery), len(original.query)])
        rows = torch.cat([gallery] * copies + [query] * copies)
        vectors[name] = rows if name == "ap" else normalize(rows + 0.2 * rows.std() * torch.randn_like(rows))
    return vectors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, help="laptop's data")
    parser.add_argument("--out", type=Path, help="where notebook 00 has run on laptop")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tiny", action="store_true", help="try the script; its figures mean nothing")
    print(measure(**vars(parser.parse_args())).round(2).to_string(na_rep=""))
