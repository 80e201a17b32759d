"""A model on a benchmark: its embeddings, their scores, and what it costs to serve."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import pandas as pd
import torch
from torch import nn
from tqdm import tqdm

from unireid.data.benchmarks import Benchmark
from unireid.data.images import read_image
from unireid.data.loader import read_ahead
from unireid.metrics import Scores
from unireid.models.model import ReidModel, whole
from unireid.utils.devices import best_seconds
from unireid.utils.errors import UserError


def embed(model: ReidModel, benchmarks: Sequence[Benchmark], quiet: bool = True) -> Iterable[tuple]:
    """The query rows and the gallery rows of benchmarks of different tasks. Each image is encoded once."""
    paths = pd.Index(
        pd.concat(side["path"] for each in benchmarks for side in (each.gallery, each.query))
    ).unique()
    images = read_ahead(partial(read_image, size=model.spec.image.size), paths, model.device)
    with tqdm(None, "embedding", len(paths), unit="image", delay=5, disable=quiet) as progress:
        by_task = model.embed_pixels(images, [each.task for each in benchmarks], progress.update)
    for each in benchmarks:
        rows = by_task[each.task]
        if each.task == "i2i":
            query = rows[paths.get_indexer(each.query["path"])]
        else:
            query = model.embed_texts(each.query["caption"])
        yield query, torch.from_numpy(rows[paths.get_indexer(each.gallery["path"])]).to(model.device)


def score(model: ReidModel, benchmark: Benchmark, in_detail: bool = True) -> dict:
    """The metrics and each person's mean AP. The details are per camera for photos, and by head for text."""
    [(query, gallery)] = embed(model, [benchmark])
    found = _summary(benchmark, benchmark.evaluate(query, gallery))
    if benchmark.task == "i2i" and in_detail:
        with suppress(UserError):  # The cameras are unknown, or one has too few images.
            found["per_camera"] = _summary(benchmark, benchmark.evaluate(query, gallery, per_camera=True))
    if benchmark.task == "t2i":
        found["captions_cut"] = model.text_tower.tokenizer.share_cut(benchmark.query["caption"].tolist())
        found["heads"] = {
            head: benchmark.evaluate(query[:, columns], gallery[:, columns]).metrics
            for head, columns in model.head_columns().items()
            if in_detail
        }
    return found


def _summary(benchmark: Benchmark, scores: Scores) -> dict:
    aps = pd.Series(scores.ap, index=benchmark.query["person"]).dropna()
    people = aps.groupby(level=0).agg(ap="mean", queries="size").reset_index()
    return scores.metrics | {"skipped": scores.skipped, "people": people.to_dict("list")}


def serving_costs(systems: Mapping[str, Sequence[ReidModel]], paths: Iterable[str]) -> pd.DataFrame:
    """To index a gallery. In each system the first model answers photo queries, and the last text queries."""
    paths = list(paths)
    models = [model for system in systems.values() for model in system]
    images = {model: [read_image(path, model.spec.image.size) for path in paths] for model in models}

    def stored_numbers(system: Sequence[ReidModel]) -> int:
        *others, last = system
        vectors = [model.embed_pixels(images[model], ["i2i"]) for model in others]
        # Without a projection or a branch, the vector for text queries starts with the photo vector.
        needs_both = not others and (last.spec.heads.shared_dim or last.branch)
        vectors.append(last.embed_pixels(images[last], ["i2i", "t2i"] if needs_both else ["t2i"]))
        return sum(rows.shape[1] for by_task in vectors for rows in by_task.values())

    works = {name: partial(stored_numbers, system) for name, system in systems.items()}
    with whole(models):
        seconds = pd.Series(best_seconds(works, 5, models[0].device))
        rows = [
            {
                "image encoders": len(system),
                "their parameters, millions": _millions(
                    part for each in system for part in (each.image, each.branch)
                ),
                "all parameters, millions": _millions([system[-1], *(each.image for each in system[:-1])]),
                "numbers stored per picture": stored_numbers(system),
                "time to embed, %": 100 * seconds[name] / seconds.iloc[0],
            }
            for name, system in systems.items()
        ]
    return pd.DataFrame(rows, list(systems)).rename_axis("system")


def _millions(modules: Iterable[nn.Module | None]) -> float:
    return sum(parameter.numel() for module in modules if module for parameter in module.parameters()) / 1e6
