"""Which device to use, and how long it takes."""

import re
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch

from unireid.utils.errors import UserError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *gpus] if gpus and not _gpu_fault() else []
    if torch.backends.mps.is_available():
        present += "mps", "mps:0"
    present.append("cpu")
    if name == "auto":
        name = present[0]
        if name == "cpu" and (gpus or shutil.which("nvidia-smi")):
            warnings.warn(f"The GPU cannot be used, so the CPU is. {_gpu_fault()}", stacklevel=1)
    if str(name) not in present:
        cause = _gpu_fault() if "cuda" in str(name) else ""
        raise UserError(
            f"There is no device {str(name)!r} here. Choose from: auto, {', '.join(present)}. {cause}"
        )
    return torch.device(name)


def _gpu_fault() -> str:
    """Why torch cannot use a GPU, if it cannot."""
    try:
        major, minor = torch.cuda.get_device_capability()
    except Exception as error:  # no CUDA in this torch, no driver, or too old a one
        return "" if torch.cuda.is_available() else str(error)
    built_for = re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if built_for and 10 * major + minor < min(map(int, built_for)):
        return (
            f"This torch has no code for a GPU of capability {major}.{minor}. Install one for an older CUDA."
        )
    return ""


@contextmanager
def temporarily(changes: Iterable[tuple]) -> Iterator[None]:
    """Each change is an object, the name of its attribute, and that one's value for a while."""
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host to the device. On a GPU the host does not wait for the copy."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def best_seconds(works: Mapping, rounds: int, device: torch.device) -> dict:
    """They take turns, and the best round counts, so neither a busy moment nor warming up favours one."""
    best = dict.fromkeys(works, float("inf"))
    for _ in range(rounds):
        for name, work in works.items():
            began = time.perf_counter()
            work()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            best[name] = min(best[name], time.perf_counter() - began)
    return best
