"""The two towers, which the papers call encoders: a trunk of any library, then pooling and a neck.

`saved` is a stored model's folder for a tower. With it, nothing is downloaded.
"""

import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from unireid.data.augment import PAD
from unireid.models import small, trunks
from unireid.models.backbones import require_supported
from unireid.models.hub import fetching
from unireid.models.specs import NOT_A_CANDIDATE, Features, ImageSpec, TextSpec
from unireid.models.tokenizer import Tokenizer
from unireid.utils.devices import send


class ImageTower(nn.Module):
    """Pixels from 0 to 255 in; the pooled feature that comes out is the I2I embedding."""

    mean: Tensor
    std: Tensor
    fixed_statistics = False  # Batch norm learns without gradients, so this keeps the tower in eval mode.

    def __init__(self, spec: ImageSpec, saved: Path | None = None) -> None:
        super().__init__()
        self.spec = spec
        with fetching(spec, saved):
            self.trunk = _trunk(spec, saved)
        self.dim = self.trunk.dim
        self.neck = _neck(self.dim, spec.neck)
        for name, values in ("mean", spec.mean), ("std", spec.std):
            # A whole row, channels last like the images. A CPU is slow to broadcast three numbers.
            row = 255 * torch.tensor(values).repeat(1, spec.size[1], 1).permute(2, 0, 1)
            self.register_buffer(name, row, persistent=False)

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        """`visible` lists the patches to encode. CLIP drops the others; other trunks see them blank."""
        pixels = self.normalised(pixels)
        if visible is not None:
            pixels = pixels * self.pixel_mask(visible)
        return self.trunk(pixels, visible).with_neck(self.neck)

    def normalised(self, pixels: Tensor) -> Tensor:
        return (send(pixels, self.mean.device) - self.mean) / self.std

    def pixel_mask(self, patches: Tensor) -> Tensor:
        spec = self.spec
        flat = patches.new_zeros(len(patches), math.prod(spec.grid), dtype=torch.bool)
        grid = flat.scatter(1, patches, True).view(-1, 1, *spec.grid)
        return grid.repeat_interleave(spec.patch, 2).repeat_interleave(spec.patch, 3)

    def freeze(self) -> None:
        self.fixed_statistics = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.fixed_statistics)


class TextTower(nn.Module):
    """Token ids in, on the host; features of `dim` numbers out."""

    def __init__(self, spec: TextSpec, dim: int, saved: Path | None = None) -> None:
        super().__init__()
        self.spec = spec
        with fetching(spec, saved):
            self.trunk = trunk = _trunk(spec, saved)
            self.tokenizer = Tokenizer(spec, saved)
        # A trunk that was aligned with images ends in a projection of its own, which is all that RDE has.
        is_projected = trunk.dim == dim and not isinstance(trunk, trunks.TransformersText)
        self.projection = nn.Identity() if is_projected else nn.Linear(trunk.dim, dim)
        self.neck = _neck(dim, spec.neck)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, ids: Tensor) -> Features:
        words, present = self.inputs(ids)
        return self.project(self.trunk(words, present), present).with_neck(self.neck)

    def inputs(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """What a trunk takes: the ids on its device, and where they are not padding."""
        ids = send(ids, self.device)
        return ids.clamp(min=0).long(), ids != PAD

    def project(self, features: Features, present: Tensor) -> Features:
        """A trunk's features in the shared space."""
        pooled, tokens, attention = features
        tokens = self.projection(tokens)
        if self.spec.pooling == "max":
            pooled = tokens.masked_fill(~present[..., None], -math.inf).max(dim=1).values
        else:
            pooled = self.projection(pooled)
        # Only words are candidates for selection, but an empty caption falls back on its end token.
        place = torch.arange(tokens.shape[1], device=tokens.device)
        end = present.sum(dim=1, keepdim=True) - 1
        is_no_word = (place == 0) | (place >= end.clamp(min=2))
        return Features(pooled, tokens, attention.masked_fill(is_no_word, NOT_A_CANDIDATE))

    def steady_neck(self) -> None:
        """Max pooling can make a feature the start token's, which is the same in every caption. Its running
        mean lags, and at test time that lag over a variance near 0 would drown all other features."""
        if self.spec.neck:
            variances = self.neck.get_buffer("running_var")
            variances.clamp_(min=0.01 * variances.mean())


def _trunk(spec: Any, saved: Path | None) -> Any:
    if not saved:
        require_supported(spec)
    pretrained = spec.pretrained and not saved
    is_image = isinstance(spec, ImageSpec)
    kind: Any
    if spec.library == "unireid":
        kind = small.SmallImage if is_image else small.SmallText
    elif spec.library == "timm":
        kind = trunks.TimmImage
    elif spec.library == "open_clip":
        from unireid.models import clip  # slow to import

        kind = clip.ClipImage if is_image else clip.ClipText
    else:
        from unireid.models import siglip

        config = trunks.hub_config(spec, saved)
        if trunks.is_siglip(config.model_type):
            kind = siglip.SiglipImage if is_image else siglip.SiglipText
        else:
            kind = trunks.TransformersImage if is_image else trunks.TransformersText
        return kind(spec, config, pretrained)
    return kind(spec, pretrained)


def _neck(dim: int, wanted: bool) -> nn.Module:
    if not wanted:
        return nn.Identity()
    neck = nn.BatchNorm1d(dim)
    neck.bias.requires_grad = False  # Cosines tell most when the features stay centred.
    return neck
