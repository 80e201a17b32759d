"""A score is a fact: an immutable file, keyed by the run, the benchmark and the scoring code."""

import platform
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
    """The run need not be there any more. If it is, the score must be that of its present weights."""
    run = scored_run(run, benchmark)
    present = {each.folder.name: each.fingerprint for each in run.chain if each.is_finished}
    stem = _stem(run, benchmark)
    found = []
    for file in stem.parent.glob(f"{stem.name}-*.json"):
        with suppress(UserError):  # A damaged one is computed again.
            found.append(read_score(file))
    fitting = [each for each in found if present.items() <= weights_of(each).items()]
    return max(fitting, key=lambda each: each["made"]["date"], default=None)


def score_of(runs: RunCache, run: Run, benchmark: Benchmark) -> Score:
    """The stored score, or else a new one, for which the run is trained if need be."""
    if stored := stored_score(run, benchmark):
        return stored
    run = runs.train(scored_run(run, benchmark).arm)
    chain = [_summary(each) for each in run.chain]
    # The same arm can end in other weights on another machine.
    file = Path(f"{_stem(run, benchmark)}-{digest([each['weights'] for each in chain])}.json")
    about = {
        "name": f"{file.parent.name}/{file.stem}",
        "arm": str(run.arm),
        "task": benchmark.task,
        "benchmark": benchmark.name,
        "chain": chain,
        "made": _circumstances(run.device),
    }
    write_json(file, "scores", about | score(run.model, benchmark))
    return read_score(file)


def read_score(file: Path) -> Score:
    return read_json(file, "scores", ["name", "task", "benchmark", "chain", "made", "people", *METRICS])


def weights_of(score: Score) -> dict[str, str]:
    return {each["run"]: each["weights"] for each in score["chain"]}


def _stem(run: Run, benchmark: Benchmark) -> Path:
    key = digest([run.folder.name, benchmark.name, benchmark.fingerprint, SCORING_CODE])
    return run.folder.parents[1] / f"scores/seed-{run.arm.seed}/{benchmark.split}-{benchmark.task}-{key}"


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
