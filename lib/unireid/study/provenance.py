"""What made a notebook's scores: the code, the libraries, the machine and the time."""

import platform
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import joblib
import torch

from unireid.files import revision
from unireid.hardware import has_fast_bf16
from unireid.study.run import Run

LIBRARIES = ("torch", "timm", "open_clip_torch", "transformers", "numpy", "pillow")


def provenance(runs: Iterable[Run], device: torch.device) -> dict[str, Any]:
    """The machine is the one that scores `runs`. A run that several notebooks share counts in each."""
    records = {run.folder: run.record for run in runs}.values()
    libraries = (f"{name} {version(name)}" for name in LIBRARIES)
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "revision": revision(),
        "trained_by": " ".join(sorted({record["revision"] for record in records})),
        "training_seconds": round(sum(record["seconds"] for record in records)),
        "hardware": f"{_name(device)}, {'with' if has_fast_bf16(device) else 'no'} bf16",
        "versions": ", ".join([f"Python {platform.python_version()}", *libraries]),
    }


def _name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {joblib.cpu_count()} cores"
