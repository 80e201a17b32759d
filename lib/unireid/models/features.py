"""The one interface of all towers."""

from typing import NamedTuple

import torch
from torch import Tensor

from unireid.errors import UserError


class Features(NamedTuple):
    pooled: Tensor  # [batch, dim]
    tokens: Tensor  # [batch, length, dim]
    attention: Tensor  # [batch, length], in [0, 1]; NOT_A_CANDIDATE for tokens that must not be selected

    def top(self, count: int) -> Tensor:
        """The `count` tokens that the tower attends to most, the first one first."""
        index = self.attention.topk(min(count, self.attention.shape[1]), dim=1).indices
        return self.tokens.gather(1, index[..., None].expand(-1, -1, self.tokens.shape[2]))


NOT_A_CANDIDATE = -1.0


def likeness(tokens: Tensor, pooled: Tensor) -> Tensor:
    """What a CNN has in place of attention: each token's cosine with the pooled feature, moved to [0, 1]."""
    return (
        1 + torch.cosine_similarity(tokens.detach().float(), pooled.detach().float()[:, None], dim=-1)
    ) / 2


def require_blocks(wanted: int, available: int) -> None:
    if wanted > available:
        raise UserError(
            f"heads.branch is {wanted}, but this image trunk has {available} blocks that can be copied. "
            "Those of open_clip can, and those of a plain chain in timm, such as a ResNet."
        )
