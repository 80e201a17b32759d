"""Which device to use, in which precision, and how long it takes."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch

from unireid.utils.errors import UserError

Precision = Literal["auto", "bf16", "fp16", "fp32"]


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
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def training_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    is_half = (dtype := training_dtype(device, precision)) != torch.float32
    return torch.autocast(device.type, dtype if is_half else None, enabled=is_half)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """True fp32: no autocast, and no TF32, which a GPU's convolutions use unless they are told not to."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9 on, the old flags cannot be read once the new ones are set.
        before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    else:
        before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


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
