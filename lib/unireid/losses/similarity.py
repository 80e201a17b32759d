"""What the losses share: full-precision cosines and sums over masked entries."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Stands in for minus infinity, whose gradients are NaN in a row with nothing else.
ABSENT = -1e9


def cosine(rows: Tensor, columns: Tensor) -> Tensor:
    """All pairwise cosines, never in half precision: a temperature of 0.015 magnifies its rounding."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    with torch.autocast(rows.device.type, enabled=False):
        return normalize(rows.to(dtype), dim=1) @ normalize(columns.to(dtype), dim=1).T


def same_person(identity: Tensor, like: Tensor) -> Tensor:
    identity = torch.as_tensor(identity, device=like.device)
    return identity[:, None] == identity[None, :]


def diagonal_mask(like: Tensor) -> Tensor:
    return torch.eye(len(like), dtype=torch.bool, device=like.device)


def masked_logsumexp(logits: Tensor, mask: Tensor) -> Tensor:
    logits = logits.masked_fill(~mask, ABSENT)
    # What lies further below the peak adds nothing, and on a CPU an exp that underflows is very slow.
    return logits.clamp(min=logits.detach().amax(dim=1, keepdim=True) - 50).logsumexp(dim=1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the last axis where `mask` holds, and zero where it never does."""
    return (values * mask).sum(dim=-1) / mask.sum(dim=-1).clamp(min=1)
