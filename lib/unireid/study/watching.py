"""What happens to both tasks during stage 2, on the validation people."""

from collections.abc import Callable

import numpy as np

from unireid.data.catalog import Catalog
from unireid.models.model import ReidModel
from unireid.models.storage import save
from unireid.study.run import Run
from unireid.study.scoring import score
from unireid.training.arms import Arm, Stage2

DRIFT_PICTURES = 64


def watcher(run: Run, model: ReidModel, catalog: Catalog) -> Callable[[int], dict[str, float]]:
    """A function of the epoch, which keeps the run's snapshots and gives its validation scores."""
    validate = _validator(run.arm, model, catalog)

    def watch(epoch: int) -> dict[str, float]:
        if epoch in run.snapshots:
            save(model, run.snapshots[epoch])
        return validate(epoch)

    return watch


def _validator(arm: Arm, model: ReidModel, catalog: Catalog) -> Callable[[int], dict[str, float]]:
    """It answers at 0 and at `watches` evenly spaced epochs up to the last."""
    benchmarks = catalog.benchmarks["val"]
    if not (benchmarks and isinstance(arm, Stage2) and arm.watches and arm.target in catalog.roles.t2i):
        return lambda epoch: {}
    photo = [benchmark for benchmark in benchmarks if benchmark.task == "i2i"]
    text = [benchmark for benchmark in benchmarks if benchmark.task == "t2i" and benchmark.name == arm.target]
    due = np.ceil(np.linspace(0, arm.epochs, arm.watches + 1))
    probe = benchmarks[0].gallery["path"].sample(frac=1, random_state=0)[:DRIFT_PICTURES]
    origin, latest = model.embed_images(probe), {}

    def watch(epoch: int) -> dict[str, float]:
        if epoch not in due:
            return {}
        # For unit rows this is 1 - cosine, but exactly 0 if nothing moved.
        latest["drift"] = float(np.square(model.embed_images(probe) - origin).sum(axis=1).mean() / 2)
        if photo and (epoch == 0 or latest["drift"]):
            latest["val_i2i"] = float(np.mean([score(model, benchmark)["map"] for benchmark in photo]))
        if text:
            latest["val_t2i"] = score(model, text[0], by_head=False)["map"]
        return dict(latest)

    return watch
