"""The conflict, measured on finished runs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy import stats

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark, caption_queries
from unireid.data.catalog import Catalog
from unireid.errors import UserError
from unireid.files import digest, read_json, source_digest, write_json
from unireid.lab import gradients, spaces
from unireid.models.model import ReidModel, Task
from unireid.models.storage import load
from unireid.study.run import Run
from unireid.training.arms import Stage1, Stage2, datasets_of, lineage, parts, seed_of
from unireid.training.building import training_table

__all__ = ["Measured", "geometry", "intervals", "measure", "probes", "through_training", "trend"]

TURNS = 8  # pairs of batches behind each interval
PASSING = ("umbrella", "bag", "open jacket", "backpack", "handbag", "hat")  # what can come and go
TASK_PAIRS = ("the two tasks", "same pictures")
MOST = 1200  # pictures for a probe, or captions for the geometry


class Measured(NamedTuple):
    """A row for each pair of batches. The column `model` tells the models apart."""

    angles: pd.DataFrame  # comparison, layer, cosine, ratio
    effects: pd.DataFrame  # step on, held-out loss, change (in percent)


def measure(runs: Mapping[Any, Run | list[Run]], data: Catalog) -> Measured:
    """Of each run's finished model. A list of runs, such as an arm's seeds, counts as one `model`."""
    listed = ((name, run) for name, own in runs.items() for run in (own if isinstance(own, list) else [own]))
    return _together([(name, run, None) for name, run in listed], data)


def through_training(run: Run, data: Catalog) -> Measured:
    """Of a run's snapshots and its finished model. `model` is then the epoch."""
    earlier = [(epoch, run, epoch) for epoch in run.snapshots]
    return _together([*earlier, (parts(run.arm)[-1].epochs, run, None)], data)


def intervals(rows: pd.DataFrame, value: str, index: str, columns: str) -> pd.DataFrame:
    """A table of text: each mean, and half the width of its 95% interval over the batches."""

    def cell(values: pd.Series) -> str:
        return f"{values.mean():+.3f} ± {gradients.margin(values):.3f}"

    return rows.pivot_table(value, index, columns, aggfunc=cell, sort=False)


def trend(measured: Measured) -> pd.DataFrame:
    """Where `model` is a number: whether each sign of conflict grows with it, by a straight line."""
    whole, rises = (
        measured.angles.query("layer == 'all'"),
        measured.effects.set_index(["step on", "held-out loss"]),
    )
    signs = {  # each with the direction in which a growing conflict would move it
        **{f"cosine: {name}": (whole[whole["comparison"] == name], "cosine", -1) for name in TASK_PAIRS},
        "identity loss after a step on captions, %": (rises.loc[[("caption", "identity")]], "change", 1),
        "caption loss after a step on identity, %": (rises.loc[[("identity", "caption")]], "change", 1),
    }
    rows = {}
    for name, (table, column, worse) in signs.items():
        means = table.groupby(["model", "seed"])[column].mean()  # Batches of one model are no replicates.
        line = stats.linregress(means.index.get_level_values("model"), means)
        if len(means) < 3:
            rows[name] = f"{line.slope:+.3f}", "too few models to tell"
            continue
        half = stats.t.ppf(0.975, len(means) - 2) * line.stderr
        way = "grows" if worse * line.slope > 0 else "shrinks"
        rows[name] = f"{line.slope:+.3f} ± {half:.3f}", way if abs(line.slope) > half else "no clear trend"
    return pd.DataFrame(rows, ["slope", "the conflict"]).T.rename_axis("sign of conflict")


def probes(models: Mapping[str, tuple[ReidModel, Task]], data: Catalog) -> pd.DataFrame:
    """What a linear classifier reads from each model's vectors for a task, in the largest test gallery."""
    benchmark = max(
        (data.benchmark("i2i", name) for name in data.roles.i2i), key=lambda each: len(each.gallery)
    )
    gallery = benchmark.gallery[benchmark.gallery["person"].isin(benchmark.query["person"])]
    pictures = gallery.sample(frac=1, random_state=0).groupby("person").head(8).sort_values("person")[:MOST]
    labels = pictures[["person", "camera"]].join(attributes(data, benchmark.name, pictures).filter(PASSING))
    rows = {}
    for name, (model, task) in models.items():
        vectors = model.embed_images(pictures["path"], task)
        found = {
            label: spaces.linear_probe(vectors, values, None if label == "person" else pictures["person"])
            for label, values in labels.items()
        }
        rows[name] = {label: accuracy for label, (accuracy, _) in found.items()}
    rows["chance"] = {label: chance for label, (_, chance) in found.items()}
    return pd.DataFrame(rows).T.dropna(axis=1).rename_axis("vectors")


def geometry(models: Mapping[str, ReidModel], data: Catalog) -> pd.DataFrame:
    """Of the validation captions and their pictures, in the space that text queries use."""
    pairs = _required(data)[1].query[:MOST]
    picture_of, paths = pd.factorize(pairs["path"])
    rows = {
        name: spaces.geometry(
            model.embed_images(paths, "t2i"), model.embed_texts(pairs["caption"]), picture_of
        )
        for name, model in models.items()
    }
    return pd.DataFrame(rows).T.rename_axis("arm")


def _measured(run: Run, epoch: int | None, data: Catalog) -> dict[str, Any]:
    """Computed once, and kept with the run."""
    first, second, held_out = parts(lineage(run.arm)[0])[0], parts(run.arm)[-1], _held_out(data, run)
    if not (isinstance(first, Stage1) and isinstance(second, Stage2)):
        raise UserError("The conflict is measured on a run that has had both stages.")
    state = [epoch, TURNS, source_digest("lab/gradients.py"), [each.fingerprint for each in held_out or ()]]
    file = run.folder / "scores" / f"conflict-{digest(state)}.json"
    if not file.exists():
        model = run.model if epoch is None else load(run.snapshots[epoch], run.device)
        tables = data.training(first.multi_camera, first.keep_shared), training_table(second, data)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            probe = gradients.Probe(model, first, second, *tables)
            write_json(file, "scores", gradients.measure(probe, held_out, TURNS))
    return read_json(file, "scores")


def _together(models: Sequence[tuple[Any, Run, int | None]], data: Catalog) -> Measured:
    found = [
        ({"model": name, "seed": seed_of(run.arm)}, _measured(run, epoch, data))
        for name, run, epoch in models
    ]
    return Measured(
        *(
            pd.DataFrame([labels | row for labels, own in found for row in own[kind]])
            for kind in Measured._fields
        )
    )


def _held_out(data: Catalog, run: Run | None = None) -> tuple[Benchmark, Benchmark] | None:
    """The largest validation sets of photos and of captions, the run's target first."""
    targets = datasets_of(parts(run.arm)[-1]) if run else ()
    if targets and targets[0] in data.dial:
        rows = data.rows(targets[0], "val")
        return (
            Benchmark(targets[0], "i2i", "val", rows, rows, ()),
            Benchmark(targets[0], "t2i", "val", caption_queries(rows), rows, ()),
        )
    ranked = sorted(data.benchmarks["val"], key=lambda each: (each.name in targets, len(each.gallery)))
    best = {each.task: each for each in ranked}
    return (best["i2i"], best["t2i"]) if len(best) == 2 else None


def _required(data: Catalog) -> tuple[Benchmark, Benchmark]:
    if not (found := _held_out(data)):
        raise UserError("This needs validation people for both tasks: a `val` split.")
    return found
