"""The one place that chooses the arithmetic: for training, caching, scoring, indexing and the explorer."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from unireid.utils.devices import temporarily
from unireid.utils.kernels import Kernels

Precision = Literal["auto", "bf16", "fp16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float}
LARGE = 2_000_000  # weights; fewer gain nothing from half precision or from other kernels


def is_large(weights: Iterable[torch.Tensor]) -> bool:
    return sum(weight.numel() for weight in weights) > LARGE


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32, so only native support counts."""
    if device.type == "cuda" and device.index:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cuda":  # This asks only the GPU that is in use.
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def training_dtype(device: torch.device, precision: Precision) -> torch.dtype:
    if precision != "auto":
        return DTYPES[precision]
    if has_fast_bf16(device):
        return torch.bfloat16
    return torch.half if device.type == "cuda" else torch.float


def embedding_dtype(device: torch.device, precision: Precision, large: bool, steady: bool) -> torch.dtype:
    """On a GPU fp16 is as fast as bf16 and rounds less. A CPU has only bf16, which needs a `steady` model."""
    if precision == "fp32" or not large:
        return torch.float
    if device.type == "cuda":
        return torch.half
    return torch.bfloat16 if steady and has_fast_bf16(device) else torch.float


@contextmanager
def computing(device: torch.device, dtype: torch.dtype, own_kernels: bool = False) -> Iterator[None]:
    """The context in which to call an encoder."""
    is_half = dtype != torch.float
    # Older versions of torch can reuse a cast that was made under `no_grad`, and so lose its gradient.
    may_reuse = torch.__version__ >= "2.14"
    autocast = torch.autocast(device.type, dtype if is_half else None, is_half, cache_enabled=may_reuse)
    with autocast, Kernels() if own_kernels else nullcontext():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU's fp32 convolutions round to TF32 unless they are told not to."""
    backends: Any = torch.backends
    flags: list = [(each, "allow_tf32", False) for each in (backends.cuda.matmul, backends.cudnn)]
    if hasattr(backends.cudnn, "conv"):  # From torch 2.9 on, those cannot be read once these are set.
        kernels = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv
        flags = [(each, "fp32_precision", "ieee") for each in kernels]
    with temporarily(flags):
        yield


def attention_for_any_length() -> AbstractContextManager:
    """cuDNN's attention compiles itself for each new length of caption: 0.7 s on an H100, for no gain."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def embedding(
    device: torch.device, precision: Precision, large: bool = False, steady: bool = False
) -> Iterator[None]:
    """The context for embeddings and scores, whatever a caller has set."""
    dtype = embedding_dtype(device, precision, large, steady)
    with without_tf32(), attention_for_any_length(), computing(device, dtype, large):
        yield
