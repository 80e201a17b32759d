"""The command `evaluate`: any model on any labelled data, under the study's rules."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from unireid.data.audit import require_readable
from unireid.data.benchmarks import NO_CAMERAS, benchmark_of
from unireid.data.own import OwnSet
from unireid.data.reading import Reading, warn_of
from unireid.data.table import TESTED, has_captions
from unireid.data.trained_on import read_record, recognised, sources
from unireid.evaluation import embed
from unireid.metrics import METRICS, threshold
from unireid.models.storage import load, locate
from unireid.search.index import say_if_simulated
from unireid.utils.errors import UserError, printable

SEEN = {"i2i": "by_encoder", "t2i": "seen"}  # A photo query passes through the image encoder alone.
WAYS = {"per_camera": "per camera", "reranked": "re-ranked"}
TITLES = ["Rank-1", "Rank-5", "Rank-10", "mAP", "mINP", "queries", "gallery"]


def assess(
    model: str | Path,
    data: str | Path,
    *,
    rerank: bool = False,
    per_camera: bool = False,
    people: str | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """A row of scores for each task that both the model and the data's test people can serve."""
    model = locate(model)
    record = read_record(model)
    reading = _test_images(
        OwnSet.parse({"path": data, "people": people, "val": 0, "test": 1}, "options"), record
    )
    table = reading.table
    is_known = len(record) and not record["alias"].hasnans
    if sources(record).isin(reading.unmatched).any():
        is_known = False
        warnings.warn(
            f"The model's training set shares people with {data}, who cannot be matched.", stacklevel=2
        )
    loaded = load(model, device)
    say_if_simulated(loaded)

    left_out = {}
    causes = []
    for task in loaded.tasks if has_captions(table) else ["i2i"]:
        seen = recognised(record, record[SEEN[task]], table)
        benchmark = benchmark_of(table[~table["person"].isin(seen)], str(data), task)
        try:
            benchmark.require_scorable()
            left_out[benchmark] = len(seen)
        except UserError as error:
            too_few = f"The model was trained on {len(seen):,} people of {data}, and too few are left."
            causes.append(f"There is no {task.upper()} score. {too_few if seen else error}")
    if not left_out:
        raise UserError("\n".join(causes))
    for cause in causes:
        warnings.warn(cause, stacklevel=2)

    for each in left_out:
        if per_camera and each.task == "i2i":  # Its cameras are refused now, and not after the embedding.
            each.evaluate(np.ones((len(each.query), 1)), np.ones((len(each.gallery), 1)), per_camera=True)

    rows = []
    for each, (query, gallery) in zip(left_out, embed(loaded, list(left_out), quiet=False), strict=True):
        is_photo = each.task == "i2i"
        reranked = rerank and is_photo  # A caption's neighbours are other captions, which say nothing new.
        standardised = per_camera and is_photo
        scores = each.evaluate(query, gallery, reranked, standardised)
        min_score, true_matches = threshold(query, gallery, *each.labels)
        rows.append(
            {
                "task": each.task,
                **scores.metrics,
                "reranked": reranked,
                "per_camera": standardised,
                "plain": each.evaluate(query, gallery).metrics if reranked or standardised else None,
                "min_score": min_score,
                "true_matches": true_matches,
                "queries": len(query),
                "gallery": len(gallery),
                "skipped": scores.skipped,
                "camera_rule": is_photo and NO_CAMERAS not in each.marks,
                "left_out": left_out[each] or (0 if is_known else None),
            }
        )
    return pd.DataFrame(rows).astype({"left_out": "Int64"})


def _test_images(data: OwnSet, record: pd.DataFrame) -> Reading:
    """Data with no split is all for testing, but for those on whom the model's settings were chosen."""
    reading = data.read("data").checked()
    warn_of(reading.left_out)
    print(printable(f"{data.path}: {reading.summary()}"), file=sys.stderr)
    reading.table = reading.table[reading.table["split"].isin(TESTED)]
    if reading.table.empty:
        raise UserError(
            f"{data.path} has no split `test`, or `query` and `gallery`. Name one, or give no splits."
        )
    table = reading.inspect("data").table
    require_readable(table, str(data.path))
    validated = (record["split"] == "val") & ~record["seen"]
    if table["is_drawn"].any() and (people := recognised(record, validated, table)):
        warnings.warn(
            f"Left out {len(people):,} people who were the model's validation people.", stacklevel=3
        )
        reading.table = table[~table["person"].isin(people)]
    return reading


def as_text(rows: pd.DataFrame) -> str:
    table = {}
    notes = []
    for row in rows.to_dict("records"):
        task = row["task"].upper()
        table[task] = row | (row["plain"] or {})
        ways = [words for key, words in WAYS.items() if row[key]]
        if ways:
            table[", ".join([task, *ways])] = row
        if row["left_out"] is None:
            note = f"{task}: It is not known whether the model was trained on any of these people."
        else:
            note = f"{task}: Left out {row['left_out']:,} people whom the model was trained on."
        if row["skipped"]:
            note += f" Skipped {row['skipped']:,} queries that have no match."
        if task == "I2I" and not row["camera_rule"]:
            note += " Cameras are missing, which flatters this score."
        notes.append(
            f"{note} With `search --min-score {row['min_score']:.4f}`, 1% of the wrong images would pass, "
            f"and {row['true_matches']:.1f}% of the right ones."
        )
    shown = pd.DataFrame(table.values(), list(table), [*METRICS, "queries", "gallery"])
    return "\n".join([shown.round(1).to_string(header=TITLES, col_space=7), *notes])
