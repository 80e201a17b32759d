"""A model on a benchmark."""

from typing import Any

import pandas as pd
import torch

from unireid.data.benchmarks import Benchmark, viewpoints
from unireid.metrics import METRICS, Scores, evaluate
from unireid.models.model import ReidModel


def score(model: ReidModel, benchmark: Benchmark, by_head: bool = True) -> dict[str, Any]:
    """The metrics of the fused embedding and of each head, and each person's mean AP."""
    query, gallery = benchmark.query, benchmark.gallery
    labels = [query["identity"], gallery["identity"]]
    gallery_rows = torch.from_numpy(model.embed_images(gallery["path"], benchmark.task)).to(model.device)
    if benchmark.task == "i2i":
        query_rows: Any = gallery_rows if query is gallery else model.embed_images(query["path"])
        labels += [viewpoints(query), viewpoints(gallery)]
        details = {}
    else:
        query_rows = model.embed_texts(query["caption"])
        heads = {
            head: _metrics(evaluate(query_rows[:, columns], gallery_rows[:, columns], *labels))
            for head, columns in model.head_columns().items()
            if by_head
        }
        details = {
            "heads": heads,
            "captions_cut": model.text_tower.tokenizer.share_cut(query["caption"].tolist()),
        }
    scores = evaluate(query_rows, gallery_rows, *labels)
    people = (
        pd.Series(scores.ap, index=query["person"]).dropna().groupby(level=0).agg(ap="mean", queries="size")
    )
    return (
        _metrics(scores)
        | details
        | {"skipped": scores.skipped, "people": people.reset_index().to_dict("list")}
    )


def _metrics(scores: Scores) -> dict[str, Any]:
    return {metric: getattr(scores, metric) for metric in METRICS}
