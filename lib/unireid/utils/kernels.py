"""Quicker kernels for large encoders on an x86 CPU, put in place of torch's usual ones for a while.

Each computes the same function. docs/performance.md says what they gain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

HAS_ONEDNN = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_PACKED = WeakIdKeyDictionary()


class Kernels(TorchFunctionMode):
    def __torch_function__(self, usual: Callable, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        chosen = usual
        if usual is functional.conv2d:
            chosen = _convolution
        elif usual in ON_A_CPU and HAS_ONEDNN and args and args[0].is_cpu and args[0].numel():
            chosen = ON_A_CPU[usual]
        return chosen(*args, **kwargs or {})


def _convolution(input: Tensor, weight: Tensor, *others: Any, **options: Any) -> Tensor:
    """Pixels are read in fp32 on any device. In CLIP, rounding them causes nine tenths of bf16's error."""
    if input.shape[-3] != 3:
        return functional.conv2d(input, weight, *others, **options)
    with torch.autocast(input.device.type, enabled=False):
        return functional.conv2d(input.to(weight.dtype), weight, *others, **options)


def linear_gelu(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A layer and SigLIP's activation as one call, so that `Kernels` can fuse them."""
    if has_torch_function([input]):
        return handle_torch_function(linear_gelu, [input], input, weight, bias)
    return functional.gelu(functional.linear(input, weight, bias), approximate="tanh")


def _linear_gelu(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _needs_gradient(input, weight, bias) or not (_is_bf16() or _is_fp32(input)):
        return functional.gelu(_linear(input, weight, bias), approximate="tanh")
    return _fused(input, weight, bias, "gelu", "tanh")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch gives fp32 products to MKL, which is slow on AMD, and casts a weight to bf16 at every call."""
    if weight.ndim != 2 or (bias is not None and bias.stride() != (1,)):
        return functional.linear(input, weight, bias)
    if _needs_gradient(input, weight, bias):
        return (_as_convolution if _is_fp32(input) else functional.linear)(input, weight, bias)
    return (_fused if _is_bf16() or _is_fp32(input) else functional.linear)(input, weight, bias)


def _fused(input: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none", how: str = "") -> Tensor:
    if _is_bf16():
        input = input.bfloat16()
        weight = _packed(weight)
        bias = None if bias is None else bias.bfloat16()
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, then, [], how)


def _as_convolution(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """That reaches oneDNN on the way back too. Without the dilation, it would not on a single thread."""
    column = rows.reshape(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)
    result = functional.conv2d(column, weight[:, :, None, None], bias, dilation=2)
    return result.permute(0, 2, 3, 1).reshape(*rows.shape[:-1], -1)


def _packed(weight: Tensor) -> Tensor:
    """Its bf16 copy in oneDNN's layout, made again once it has changed. It may be a slice of a parameter."""
    slices = _PACKED.setdefault(weight if weight._base is None else weight._base, {})
    place = weight.storage_offset(), weight.shape, weight.stride()
    packed, version, diagonal = slices.get(place, (None, None, None))
    values = weight.detach()
    # torch counts a tensor's changes, but not those made through `.data`. The diagonal shows those.
    changes = 0 if weight.is_inference() else weight._version
    if version != changes or not values.diagonal().equal(diagonal):
        packed = torch.ops.mkldnn._reorder_linear_weight(values.bfloat16().contiguous())
        slices[place] = packed, changes, values.diagonal().clone()
    return packed


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Tensor:
    """In bf16, the formula as it stands is twice as fast as the fused kernel, and on the way back 5 times."""
    mask = options.get("attn_mask")
    is_plain = not (others or any(map(options.get, ("dropout_p", "is_causal", "enable_gqa"))))
    if not (_is_bf16() and is_plain and (mask is None or mask.is_floating_point())):
        return functional.scaled_dot_product_attention(query, key, value, *others, **options)
    logits = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT
    if mask is not None:
        logits += mask
    return logits.softmax(dim=-1) @ value


def _needs_gradient(*parts: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in parts)


def _is_fp32(input: Tensor) -> bool:
    return input.dtype == torch.float and not torch.is_autocast_enabled("cpu")


def _is_bf16() -> bool:
    is_asked_for = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return is_asked_for and torch.cpu._is_avx512_bf16_supported()


ON_A_CPU: dict[Callable, Callable] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
    linear_gelu: _linear_gelu,
}
