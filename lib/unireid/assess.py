"""The command `evaluate`: any model on any labelled data, under the study's rules."""

import warnings
from pathlib import Path

import pandas as pd

from unireid.data.audit import require_readable
from unireid.data.benchmarks import NO_CAMERAS, benchmark_of
from unireid.data.own import OwnSet
from unireid.data.reading import warn_of
from unireid.data.table import TESTED, has_captions
from unireid.data.trained_on import read_record, recognised
from unireid.evaluation import embed
from unireid.metrics import METRICS, threshold
from unireid.models.storage import load, locate
from unireid.search import say_if_simulated
from unireid.utils.errors import UserError

SEEN = {"i2i": "by_encoder", "t2i": "seen"}  # A photo query passes through the image encoder alone.
TITLES = ["Rank-1", "Rank-5", "Rank-10", "mAP", "mINP", "queries", "gallery"]


def assess(
    model: str | Path, data: str | Path, *, rerank: bool = False, device: str = "auto"
) -> pd.DataFrame:
    """A row of scores for each task that both the model and the data's test people can serve."""
    model = locate(model)
    record = read_record(model)
    table = _test_images(Path(data), record)
    loaded = load(model, device)
    if isinstance(model, Path) and model.is_file():
        warnings.warn(
            "An official checkpoint does not say whom it trained on, so nobody is left out.", stacklevel=2
        )
    say_if_simulated(loaded)

    left_out = {}
    causes = []
    for task in loaded.tasks if has_captions(table) else ["i2i"]:
        seen = recognised(record, record[SEEN[task]], table, Path(data))
        benchmark = benchmark_of(table[~table["person"].isin(seen)], str(data), task)
        try:
            benchmark.require_scorable()
            left_out[benchmark] = len(seen)
        except UserError as error:
            leak = (
                f"The model was trained on {len(seen):,} people of {data}, who are left out. " if seen else ""
            )
            causes.append(f"There is no {task.upper()} score. {leak}{error}")
    if not left_out:
        raise UserError("\n".join(causes))
    for cause in causes:
        warnings.warn(cause, stacklevel=2)

    rows = []
    for each, (query, gallery) in zip(left_out, embed(loaded, list(left_out), quiet=False), strict=True):
        is_photo = each.task == "i2i"
        reranked = rerank and is_photo  # A caption's neighbours are other captions, which say nothing new.
        scores = each.evaluate(query, gallery, reranked)
        min_score, true_matches = threshold(query, gallery, *each.labels)
        rows.append(
            {
                "task": each.task,
                **scores.metrics,
                "reranked": reranked,
                "min_score": min_score,
                "true_matches": true_matches,
                "queries": len(query),
                "gallery": len(gallery),
                "skipped": scores.skipped,
                "camera_rule": is_photo and NO_CAMERAS not in each.marks,
                "left_out": left_out[each],
            }
        )
    return pd.DataFrame(rows)


def _test_images(data: Path, record: pd.DataFrame) -> pd.DataFrame:
    """Data with no split is all for testing, but for those on whom the model's settings were chosen."""
    reading = OwnSet(path=data, val=0, test=1).read("data").checked()
    warn_of(reading.left_out)
    reading.table = reading.table[reading.table["split"].isin(TESTED)]
    if reading.table.empty:
        raise UserError(f"{data} has no split `test`, or `query` and `gallery`. Name one, or give no splits.")
    table = reading.inspect("data").table
    require_readable(table, str(data))
    validated = (record["split"] == "val") & ~record["seen"]
    if table["is_drawn"].any() and (people := recognised(record, validated, table, data)):
        warnings.warn(
            f"Left out {len(people):,} people who were the model's validation people.", stacklevel=3
        )
        return table[~table["person"].isin(people)]
    return table


def as_text(rows: pd.DataFrame) -> str:
    table = {}
    notes = []
    for row in rows.to_dict("records"):
        task = row["task"].upper()
        table[f"{task}, re-ranked" if row["reranked"] else task] = [
            row[key] for key in (*METRICS, "queries", "gallery")
        ]
        note = f"{task}: Left out {row['left_out']:,} people whom the model was trained on."
        if row["skipped"]:
            note += f" Skipped {row['skipped']:,} queries that have no match."
        if task == "I2I" and not row["camera_rule"]:
            note += " Cameras are missing, which flatters this score."
        notes.append(
            f"{note} With `search --min-score {row['min_score']:.4f}`, 1% of the wrong images would pass, "
            f"and {row['true_matches']:.1f}% of the right ones."
        )
    return "\n".join([pd.DataFrame(table.values(), list(table), TITLES).round(1).to_string(), *notes])
