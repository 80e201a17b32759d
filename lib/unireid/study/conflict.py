"""The lab's instruments, turned on finished runs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from unireid.data.attributes import attributes
from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.evaluation import score
from unireid.lab import linear
from unireid.lab.probes import sample_of, what_is_kept
from unireid.models.model import ReidModel
from unireid.study.notebook import Study
from unireid.study.runs import Run
from unireid.training.arms import Stage1, Stage2
from unireid.utils.digests import digest, source_digest
from unireid.utils.files import read_json, write_json

PROBES = {"unnamed": "cues that no caption names", "passing": "things that come and go"}
CLEAR = 1.0  # mAP. Two curves of one seed that end closer than this are not told apart.


def watched(arm: Stage2, data: Catalog) -> Stage2:
    """Scored and saved as it trains, which changes nothing that it learns. On real data both are costly."""
    watches, snapshots = (8, 8) if data.is_all_simulated else (4, 2)
    return arm.but(watches=watches, snapshots=0 if arm.frozen else snapshots)


def forgetting(runs: Mapping[str, Run]) -> pd.DataFrame:
    """Validation mAP through stage 2: `arm`, `step`, `i2i` and `t2i`."""
    curves = [
        run.validation.assign(arm=name, step=_steps(run, run.validation.index)) for name, run in runs.items()
    ]
    table = pd.concat(curves, ignore_index=True).rename(columns={"val_i2i": "i2i", "val_t2i": "t2i"})
    return table.reindex(columns=["arm", "step", "i2i", "t2i"])


def kept(runs: Mapping[str, Run], data: Catalog) -> pd.DataFrame:
    """What the photo embedding keeps at each snapshot: `arm`, `step`, `unnamed` and `passing`."""
    benchmark = _validation_pictures(data)
    pictures = sample_of(benchmark)
    traits = attributes(data, benchmark.name, pictures)
    return pd.DataFrame(
        {"arm": name, "step": step}
        | what_is_kept(model.embed_images(pictures["path"]), pictures["person"], traits)
        for name, run in runs.items()
        for step, model in _through_training(run)
    )


def trajectories(run: Run, data: Catalog) -> tuple[pd.DataFrame, dict[int, np.ndarray]]:
    """Some validation pictures, and by step their photo embeddings."""
    pictures = sample_of(_validation_pictures(data))
    return pictures, {step: model.embed_images(pictures["path"]) for step, model in _through_training(run)}


def in_words(curves: pd.DataFrame, probed: pd.DataFrame | None = None) -> str:
    """What `forgetting` and `kept` found for the second arm, with the first as its reference."""
    ends = curves.groupby("arm", sort=False)[["i2i", "t2i"]].last()
    (reference, arm, *controls), gains = ends.index, ends - ends.iloc[0]
    i2i, t2i = gains.loc[arm]
    said = [f"On the validation people, `{arm}` ends {i2i:+.1f} I2I mAP from `{reference}`."]
    said += [f"In T2I it ends {t2i:+.1f}."] * pd.notna(t2i)
    said += [f"The control `{name}` ends {gains.loc[name, 'i2i']:+.1f} in I2I." for name in controls]
    if i2i > CLEAR:
        said.append("So here unfreezing helps photo queries. Whatever the encoder forgets, it learns more.")
    elif i2i >= -CLEAR:
        said.append("So here captions do photo queries no clear harm.")
    elif gains["i2i"].get("identity_loss", i2i) > i2i + CLEAR:
        said.append("So here captions make the encoder forget identity.")
    else:
        said.append("So the encoder forgets identity, but nothing here shows that captions are the cause.")
    for column, what in PROBES.items() if probed is not None else ():
        if len(own := probed.loc[probed["arm"] == arm, column].dropna()):  # type: ignore[union-attr, index]
            said.append(
                f"In `{arm}`, the accuracy on {what} goes from {own.iloc[0]:.0f}% to {own.iloc[-1]:.0f}%."
            )
    return " ".join(said)


def checked(unfrozen: Mapping[str, Run], data: Catalog) -> pd.DataFrame:
    """Each target's I2I mAP before and after its unfrozen run. The first target has stage 1's cameras."""
    return _transfer({name: (run, data.rows(name, "val")) for name, run in unfrozen.items()})


def by_cameras(unfrozen: Run, data: Catalog) -> pd.DataFrame:
    """As `checked`, for one run: on stage 1's own cameras, and then on each photo benchmark's.

    Every gallery has as many validation people, each with two pictures from each of two cameras.
    """
    validating = {person for each in data.benchmarks["val"] for person in each.gallery["person"]}
    galleries, own = {}, data.roles.multi_camera[0]
    for name in dict.fromkeys([own, *data.roles.i2i]):
        rows = data.dataset(name).table[lambda rows: rows["person"].isin(validating)]
        pairs = rows.sample(frac=1, random_state=0).groupby(["person", "camera"]).head(2)
        pairs = pairs[pairs.duplicated(["person", "camera"], keep=False)].sort_values(["person", "camera"])
        if len(
            people := pairs.groupby("person").head(4).groupby("person").filter(lambda rows: len(rows) == 4)
        ):
            galleries[name] = people
    size = min(map(len, galleries.values()), default=0)
    return _transfer({name: (unfrozen, rows[:size]) for name, rows in galleries.items() if own in galleries})


def _transfer(cases: Mapping[str, tuple[Run, pd.DataFrame]]) -> pd.DataFrame:
    rows = {}
    for name, (run, pictures) in cases.items():
        photos = Benchmark(name, "i2i", "val", pictures, pictures, ())
        rows[name] = [score(each.model, photos)["map"] for each in (run.chain[0], run)]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["frozen", "unfrozen"]).rename_axis("target")
    gains = {"freezing gains": table["frozen"] - table["unfrozen"]}
    return table.assign(**gains, **{"transfer, %": 100 * table["frozen"] / table["frozen"][:1].sum()})


def place(cell: Mapping[str, float]) -> str:
    return ", ".join(f"`{knob}` {value:g}" for knob, value in cell.items())


def same_steps(first: Stage1, data: Catalog) -> dict[str, Any]:
    """The fields of a stage 2 that gives a text tower the steps, batch size and captions that `first` did."""
    batch = first.captioned_batch.size
    is_there = not data.missing([*first.captioned, *data.roles.i2i, *data.roles.t2i])
    pairs = first.epochs * first.steps * batch
    epochs = (
        math.ceil(pairs / data.training_facts(first.captioned, ())[1]) if first.captioned and is_there else 1
    )
    schedule = {"epochs": epochs, "pairs": pairs // epochs, "batch": batch, "divide_from": None, "watches": 0}
    return schedule | {"target": "+".join(first.captioned), "keep_shared": ()}


def freezing_map(study: Study, **grid: Any) -> pd.DataFrame:
    """`lab.linear.sweep`, computed once and kept in the study's `data/` folder."""
    file = study.data.folder / f"linear-{digest([grid, source_digest('lab/linear.py', 'losses/*.py')])}.json"
    if not file.exists():
        write_json(file, "scores", linear.sweep(**grid).to_dict("list"))
    return pd.DataFrame(read_json(file, "scores"))


def _through_training(run: Run) -> Iterator[tuple[int, ReidModel]]:
    if run.arm.keeps_encoder and not run.snapshots:
        yield 0, run.model
    for epoch, folder in run.snapshots.items():
        yield int(_steps(run, epoch)), run.load(folder)
    yield len(run.history), run.model


def _steps(run: Run, epochs: Any) -> Any:
    return np.round(epochs * len(run.history) / run.arm.parts[-1].epochs).astype(int)


def _validation_pictures(data: Catalog) -> Benchmark:
    """Those of a captioned benchmark, whose pictures are the ones that captions describe."""
    return max(data.benchmarks["val"], key=lambda each: (each.task == "t2i", len(each.gallery)))
