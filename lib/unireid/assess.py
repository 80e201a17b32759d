"""Any model on any labelled data, outside a study, under the study's rules."""

import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from unireid.data import trained_on
from unireid.data.audit import require_readable
from unireid.data.benchmarks import Benchmark, caption_queries, photo_tables
from unireid.data.own import OwnSet
from unireid.data.readers import read, warn_of
from unireid.data.table import has_captions, inspected
from unireid.metrics import METRICS, threshold
from unireid.models.model import Task
from unireid.models.storage import load, locate
from unireid.search import embed_pictures, say_if_simulated
from unireid.utils.errors import UserError

SEEN = {"i2i": "by_encoder", "t2i": "seen"}  # A photo query passes through the image encoder alone.


def assess(
    model: str | Path, data: str | Path, *, rerank: bool = False, device: str = "auto"
) -> pd.DataFrame:
    """A row of scores for each task that both the model and the data's test people can serve."""
    model, data = locate(model), Path(data)
    record = trained_on.read_record(model)
    table = _test_pictures(data, record)
    loaded = load(model, device)
    if isinstance(model, Path) and model.is_file():
        warnings.warn(
            "An official checkpoint does not say whom it trained on, so nobody is left out.", stacklevel=2
        )
    say_if_simulated(loaded)

    tasks = [task for task in loaded.tasks if task == "i2i" or has_captions(table)]
    seen = {task: trained_on.recognised(record, record[SEEN[task]], table, data) for task in tasks}
    benchmarks = [_benchmark(table[~table["person"].isin(seen[task])], task, data) for task in tasks]
    if not (usable := [each for each in benchmarks if each.is_scorable and _has_strangers(each)]):
        if seen["i2i"] and table["person"].nunique() - len(seen["i2i"]) < 2:
            raise UserError(
                f"The model was trained on {len(seen['i2i']):,} people of {data}. Too few are left to score."
            )
        benchmarks[0].require_scorable()
        raise UserError(f"{data} needs two or more test people, since one could not be mistaken for anyone.")

    for each in (each for each in benchmarks if each not in usable and seen[each.task]):
        cause = f"too few people are left once the {len(seen[each.task]):,} that the model has seen are out"
        warnings.warn(f"There is no {each.task.upper()} score: {cause}.", stacklevel=2)

    needed = table[table.index.isin(pd.concat(part for each in usable for part in _pictures(each)).index)]
    vectors, broken = embed_pictures(loaded, needed["path"].tolist(), "embedding", delay=5)
    if broken:
        raise UserError(next(iter(broken.values())))
    rows = []
    for each in usable:
        *query, gallery = (
            vectors[each.task][needed.index.get_indexer(part.index)] for part in _pictures(each)
        )
        query = query or [torch.from_numpy(loaded.embed_texts(each.query["caption"]))]
        rows.append(
            _row(each, query[0], gallery.to(loaded.device), rerank) | {"left_out": len(seen[each.task])}
        )
    return pd.DataFrame(rows)


def _test_pictures(data: Path, record: pd.DataFrame) -> pd.DataFrame:
    """Data with no split is all for testing, but for those on whom the model's settings were chosen."""
    table, _, left_out = read(data).checked()
    warn_of(left_out)
    has_split, own = table["split"].notna().any(), OwnSet(path=data)
    table = own.completed(table, "data", is_benchmark=False)
    table = (
        table[table["split"].isin(["test", "query", "gallery"])] if has_split else table.assign(split="test")
    )
    if table.empty:
        raise UserError(f"{data} has no split `test`, or `query` and `gallery`. Name one, or give no splits.")
    require_readable(table := inspected(table, "data", own.root), str(data))
    if not has_split and (
        chose := trained_on.recognised(record, record["split"].eq("val") & ~record["seen"], table, data)
    ):
        warnings.warn(f"Left out {len(chose):,} people who were the model's validation people.", stacklevel=3)
        return table[~table["person"].isin(chose)]
    return table


def _benchmark(table: pd.DataFrame, task: Task, data: Path) -> Benchmark:
    query, gallery = photo_tables(table) if task == "i2i" else (caption_queries(table), table)
    return Benchmark(str(data), task, "test", query, gallery, ())


def _has_strangers(benchmark: Benchmark) -> bool:
    return benchmark.gallery["person"].nunique() > 1


def _pictures(benchmark: Benchmark) -> list[pd.DataFrame]:
    return [benchmark.query, benchmark.gallery] if benchmark.task == "i2i" else [benchmark.gallery]


def _row(benchmark: Benchmark, query: torch.Tensor, gallery: torch.Tensor, rerank: bool) -> dict[str, Any]:
    rerank &= benchmark.task == "i2i"  # A caption's neighbours are other captions, which say nothing new.
    scores = benchmark.evaluate(query, gallery, rerank)
    min_score, true_matches = threshold(query, gallery, *benchmark.labels)
    has_cameras = pd.concat(_pictures(benchmark))["camera"].notna().all()
    return {
        "task": benchmark.task,
        **{metric: getattr(scores, metric) for metric in METRICS},
        "reranked": rerank,
        "min_score": min_score,
        "true_matches": true_matches,
        "queries": len(query),
        "gallery": len(gallery),
        "skipped": scores.skipped,
        "camera_rule": bool(benchmark.task == "i2i" and has_cameras),
    }


def as_text(rows: pd.DataFrame) -> str:
    titles = dict(zip(METRICS, ["Rank-1", "Rank-5", "Rank-10", "mAP", "mINP"], strict=True))
    names = rows["task"].str.upper() + rows["reranked"].map({True: ", re-ranked", False: ""})
    table = rows.set_axis(names.tolist())[[*METRICS, "queries", "gallery"]].rename(columns=titles)
    lines = [table.to_string(float_format="{:.1f}".format)]
    for row in rows.itertuples():
        notes = [
            f"Left out {row.left_out:,} people whom the model was trained on.",
            f"Skipped {row.skipped:,} queries that have no match." * bool(row.skipped),
            "Cameras are missing, which flatters this score." * (row.task == "i2i" and not row.camera_rule),
            f"With `search --min-score {row.min_score:.4f}`, 1% of the wrong images would pass, and "
            f"{row.true_matches:.1f}% of the right ones.",
        ]
        lines.append(f"{row.task.upper()}: {' '.join(filter(None, notes))}")
    return "\n".join(lines)
