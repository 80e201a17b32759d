"""The lab's instruments, turned on finished runs. What they measure is kept with the run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch

from unireid.data.benchmarks import Benchmark, caption_queries
from unireid.data.catalog import Catalog
from unireid.lab import gradients
from unireid.lab.probes import geometry, probes
from unireid.models.storage import load
from unireid.study.runs import Run
from unireid.training.arms import Stage1, Stage2, stages
from unireid.utils.digests import digest, source_digest
from unireid.utils.errors import UserError
from unireid.utils.files import read_json, write_json

__all__ = ["Measured", "geometry", "intervals", "measure", "probes", "through_training", "trend"]

TURNS = 8  # pairs of batches behind each interval
TASK_PAIRS = ("the two tasks", "same pictures")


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
    return _together([*earlier, (run.arm.parts[-1].epochs, run, None)], data)


def intervals(rows: pd.DataFrame, value: str, index: str, columns: str) -> pd.DataFrame:
    """A table of text: each mean, and half the width of its 95% interval over the batches."""

    def cell(values: pd.Series) -> str:
        return f"{values.mean():+.3f} ± {gradients.margin(values):.3f}"

    return rows.pivot_table(value, index, columns, aggfunc=cell, sort=False)


def trend(measured: Measured) -> pd.DataFrame:
    """Where `model` is a number: whether each sign of conflict grows with it, by a straight line."""
    from scipy import stats  # slow to import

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


def _measured(run: Run, epoch: int | None, data: Catalog) -> dict[str, Any]:
    """Computed once, and kept with the run."""
    first, second, held_out = stages(run.arm)[0], run.arm.parts[-1], _held_out(data, run)
    if not (isinstance(first, Stage1) and isinstance(second, Stage2)):
        raise UserError("The conflict is measured on a run that has had both stages.")
    state = [epoch, TURNS, source_digest("lab/gradients.py"), [each.fingerprint for each in held_out or ()]]
    file = run.folder / "scores" / f"conflict-{digest(state)}.json"
    if not file.exists():
        model = run.model if epoch is None else load(run.snapshots[epoch], run.device)
        tables = (
            data.training(first.multi_camera, first.keep_shared),
            data.training(second.datasets, second.keep_shared),
        )
        with torch.random.fork_rng():
            torch.manual_seed(0)
            probe = gradients.Probe(model, first, second, *tables)
            write_json(file, "scores", gradients.measure(probe, held_out, TURNS))
    return read_json(file, "scores")


def _together(models: Sequence[tuple[Any, Run, int | None]], data: Catalog) -> Measured:
    found = [
        ({"model": name, "seed": run.arm.seed}, _measured(run, epoch, data)) for name, run, epoch in models
    ]
    return Measured(
        *(
            pd.DataFrame([labels | row for labels, own in found for row in own[kind]])
            for kind in Measured._fields
        )
    )


def _held_out(data: Catalog, run: Run) -> tuple[Benchmark, Benchmark] | None:
    """The largest validation sets of photos and of captions, the run's target first."""
    targets = run.arm.parts[-1].datasets
    if targets[0] in data.dial:
        rows = data.rows(targets[0], "val")
        return (
            Benchmark(targets[0], "i2i", "val", rows, rows, ()),
            Benchmark(targets[0], "t2i", "val", caption_queries(rows), rows, ()),
        )
    ranked = sorted(data.benchmarks["val"], key=lambda each: (each.name in targets, len(each.gallery)))
    best = {each.task: each for each in ranked}
    return (best["i2i"], best["t2i"]) if len(best) == 2 else None
