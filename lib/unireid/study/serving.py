"""What it costs to index a gallery for both kinds of query."""

import time
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd
import torch
from torch import Tensor, nn

from unireid.data.pictures import read_pictures
from unireid.models.model import ReidModel, evaluating

ROUNDS = 5


def serving_costs(systems: Mapping[str, Sequence[ReidModel]], paths: Iterable[str]) -> pd.DataFrame:
    """In each system the first model answers photo queries, and the last one text queries."""
    paths = list(paths)
    pixels = {
        model: read_pictures(paths, model.spec.image.size).to(model.device)
        for models in systems.values()
        for model in models
    }
    seconds, rows = dict.fromkeys(systems, float("inf")), {}
    for _ in range(ROUNDS):  # In turn, and the best round counts, so that a busy moment favours neither.
        for name, models in systems.items():
            began = time.perf_counter()
            vectors = _vectors(models, pixels)
            seconds[name] = min(seconds[name], time.perf_counter() - began)
            rows[name] = {
                "image encoders": len(models),
                "their parameters, millions": sum(
                    _millions(part) for model in models for part in (model.image, model.branch) if part
                ),
                "all parameters, millions": _millions(models[-1])
                + sum(_millions(each.image) for each in models[:-1]),
                "numbers stored per picture": vectors.shape[1],
            }
    relative = 100 * pd.Series(seconds) / next(iter(seconds.values()))
    return (
        pd.DataFrame.from_dict(rows, orient="index")
        .assign(**{"time to embed, %": relative})
        .rename_axis("system")
    )


def _vectors(models: Sequence[ReidModel], pixels: Mapping[ReidModel, Tensor]) -> Tensor:
    first, last = models[0], models[-1]
    rows = last.embed_pixels(pixels[last])
    if len(models) > 1:
        with evaluating(first):
            rows["i2i"] = first.image(pixels[first]).pooled.cpu()
    holds_photo_vector = len(models) == 1 and not (last.spec.heads.shared_dim or last.branch)
    return rows["t2i"] if holds_photo_vector else torch.cat(list(rows.values()), dim=1)


def _millions(module: nn.Module) -> float:
    return sum(parameter.numel() for parameter in module.parameters()) / 1e6
