"""A score is a fact: an immutable file, keyed by the run, the benchmark and the scoring code."""

import platform
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import torch

from unireid.data.benchmarks import Benchmark
from unireid.data.catalog import Catalog
from unireid.evaluation import score
from unireid.metrics import METRICS
from unireid.study.cache import RunCache
from unireid.study.runs import SCORING_CODE, Run
from unireid.utils.digests import digest, revision
from unireid.utils.errors import UserError
from unireid.utils.files import read_json, write_json
from unireid.utils.precision import has_fast_bf16

LIBRARIES = ("torch", "timm", "open_clip_torch", "transformers", "numpy", "pillow")
Score = dict[str, Any]  # the metrics, each person's AP, and the `chain` of runs behind them


def benchmarks_of(run: Run, catalog: Catalog, split: str) -> list[Benchmark]:
    """Every photo benchmark. Of the caption ones, the run's target, or all if none is its target."""
    targets = [run.arm.target] if run.arm.target in catalog.roles.t2i else catalog.roles.t2i
    if not run.arm.parts[-1].reads_captions:
        targets = []
    return [each for each in catalog.benchmarks[split] if each.task == "i2i" or each.name in targets]


def scored_run(run: Run, benchmark: Benchmark) -> Run:
    """Runs that share an image encoder share its photo scores."""
    return run.encoder if benchmark.task == "i2i" else run


def stored_score(run: Run, benchmark: Benchmark) -> Score | None:
    run = scored_run(run, benchmark)
    return _stored(run, _stem(run, benchmark), read_score)


def score_of(runs: RunCache, run: Run, benchmark: Benchmark) -> Score:
    """The stored score, or else a new one, for which the run is trained if need be."""
    if stored := stored_score(run, benchmark):
        return stored
    run = runs.train(scored_run(run, benchmark).arm)
    about = {"task": benchmark.task, "benchmark": benchmark.name}
    return read_score(_store(run, _stem(run, benchmark), about | score(run.model, benchmark)))


def stored_curve(run: Run) -> Score | None:
    return _stored(run, _curve_stem(run), _read_curve)


def curve_of(runs: RunCache, run: Run) -> Score:
    """The validation scores that it had as it trained. Like a score, they outlast the run."""
    if stored := stored_curve(run):
        return stored
    run = runs.train(run.arm)
    table = run.validation.reset_index().rename(columns=lambda name: name.removeprefix("val_"))
    steps = table["epoch"] * len(run.history) / run.arm.parts[-1].epochs
    points = table.assign(step=steps.round().astype(int)).to_dict("records") if run.record["before"] else []
    return _read_curve(_store(run, _curve_stem(run), {"points": points}))


def _stored(run: Run, stem: Path, read: Callable[[Path], Score]) -> Score | None:
    """The run need not be there any more. If it is, the fact must be about its present weights."""
    present = {each.folder.name: each.fingerprint for each in run.chain if each.is_finished}
    found = []
    for file in stem.parent.glob(f"{stem.name}-*.json"):
        with suppress(UserError):  # A damaged one is computed again.
            found.append(read(file))
    fitting = [each for each in found if present.items() <= weights_of(each).items()]
    return max(fitting, key=lambda each: each["made"]["date"], default=None)


def _store(run: Run, stem: Path, content: dict[str, Any]) -> Path:
    chain = [_summary(each) for each in run.chain]
    # The same arm can end in other weights on another machine.
    file = Path(f"{stem}-{digest([each['weights'] for each in chain])}.json")
    about = {
        "name": f"{file.parent.name}/{file.stem}",
        "arm": str(run.arm),
        "chain": chain,
        "made": _circumstances(run.device),
    }
    write_json(file, "scores", about | content)
    return file


def _read_curve(file: Path) -> Score:
    return read_json(file, "scores", ["name", "chain", "made", "points"])


def read_score(file: Path) -> Score:
    return read_json(file, "scores", ["name", "task", "benchmark", "chain", "made", "people", *METRICS])


def weights_of(score: Score) -> dict[str, str]:
    return {each["run"]: each["weights"] for each in score["chain"]}


def _stem(run: Run, benchmark: Benchmark) -> Path:
    key = digest([run.folder.name, benchmark.name, benchmark.fingerprint, SCORING_CODE])
    return run.folder.parents[1] / f"scores/seed-{run.arm.seed}/{benchmark.split}-{benchmark.task}-{key}"


def _curve_stem(run: Run) -> Path:
    """A run's own key already covers its validation people and the scoring code."""
    return run.folder.parents[1] / f"scores/seed-{run.arm.seed}/curve-{run.folder.name}"


def _summary(run: Run) -> dict[str, Any]:
    """What the tables need of a run, once the run is deleted."""
    history = run.history
    return {
        "run": run.folder.name,
        "steps": len(history),
        "images": int(history.filter(["pictures"]).to_numpy().sum()),
        **{key: run.record[key] for key in ("weights", "seconds", "revision")},
    }


def _circumstances(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        machine = torch.cuda.get_device_name(device)
    else:
        known: Any = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch does not name the CPU.
        machine = f"{known.get('cpu_name', platform.machine())}, {joblib.cpu_count()} cores"
    versions = [f"{name} {version(name)}" for name in LIBRARIES]
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "revision": revision(),
        "hardware": f"{machine}, {'with' if has_fast_bf16(device) else 'no'} bf16",
        "versions": ", ".join([f"Python {platform.python_version()}", *versions]),
    }
