"""Which device to use, in which precision, and how long it takes."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from unireid.utils.errors import UserError

Precision = Literal["auto", "bf16", "fp32"]


def pick_device(name: str | torch.device = "auto") -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kinds = [kind for kind in present if present[kind]]
    if name == "auto":
        return torch.device(kinds[0])
    kinds += [f"cuda:{index}" for index in range(torch.cuda.device_count())] + ["mps:0"] * present["mps"]
    if str(name) not in kinds:
        raise UserError(f"There is no device {str(name)!r} here. Choose from: auto, {', '.join(kinds)}.")
    return torch.device(name)


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32, so only native support counts."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    abilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    enabled = precision == "bf16" or (precision == "auto" and has_fast_bf16(device))
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the host to the device. On a GPU the host does not wait for the copy."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def best_seconds(
    works: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device
) -> dict[str, float]:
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
