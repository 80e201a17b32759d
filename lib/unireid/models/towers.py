"""The two towers: any trunk, behind the same pooling, neck and freezing."""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from unireid.data.augment import PAD
from unireid.models.small import SmallImage, SmallText
from unireid.models.specs import NOT_A_CANDIDATE, Features, ImageSpec, TextSpec
from unireid.models.tokenizer import Tokenizer
from unireid.models.trunks import TimmImage, TransformersImage, TransformersText, hub_config, is_siglip
from unireid.utils.devices import send
from unireid.utils.errors import UserError, lacks_memory


class ImageTower(nn.Module):
    """Pixels from 0 to 255 in; the pooled feature that comes out is the I2I embedding.

    `saved` is a stored model's folder for this tower. With it, nothing is downloaded.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ImageSpec, saved: Path | None = None) -> None:
        super().__init__()
        self.spec, self.fixed_statistics = spec, False
        with _fetching(spec, saved):
            self.trunk = _trunk(spec, saved)
        self.dim: int = self.trunk.dim
        self.neck = _neck(self.dim, spec.neck)
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            # A whole row, channels last like the pictures. A CPU is slow to broadcast three numbers.
            row = 255 * torch.tensor(values).repeat(1, spec.size[1], 1).permute(2, 0, 1)
            self.register_buffer(name, row, persistent=False)

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        """`visible` lists the patches to encode. CLIP drops the others; other trunks see them blank."""
        pixels = (pixels - self.mean) / self.std
        if visible is not None:
            pixels = pixels * self.pixel_mask(visible)
        pooled, tokens, attention = self.trunk(pixels, visible)
        return Features(self.neck(pooled.float()), tokens, attention)

    def pixel_mask(self, patches: Tensor) -> Tensor:
        flat = patches.new_zeros(len(patches), math.prod(self.spec.grid), dtype=torch.bool)
        grid = flat.scatter(1, patches, True).view(-1, 1, *self.spec.grid)
        return grid.repeat_interleave(self.spec.patch, dim=2).repeat_interleave(self.spec.patch, dim=3)

    def freeze(self) -> None:
        self.fixed_statistics = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        # Batch norm learns without gradients, so to keep its statistics a tower must stay in eval mode.
        return super().train(mode and not self.fixed_statistics)


class Branch(nn.Module):
    """A copy of an image tower's last blocks. It learns from captions, and photo queries never pass it."""

    def __init__(self, tower: ImageTower, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks
        self.trunk, self.neck = copy.deepcopy((tower.trunk.cut(blocks)[1], tower.neck))

    def forward(self, tower: ImageTower, pixels: Tensor, tasks: Collection[Any]) -> dict[Any, Features]:
        """Its own features for `t2i`, and the tower's for `i2i`. The shared blocks run once."""
        shared, last = tower.trunk.cut(self.blocks)
        states, found = shared((pixels - tower.mean) / tower.std), {}
        for task in tasks:
            trunk, neck = (self.trunk, self.neck) if task == "t2i" else (last, tower.neck)
            pooled, tokens, attention = trunk(states)
            found[task] = Features(neck(pooled.float()), tokens, attention)
        return found


class TextTower(nn.Module):
    """Token ids in; features of the image side's dimension out."""

    def __init__(self, spec: TextSpec, dim: int, saved: Path | None = None) -> None:
        super().__init__()
        self.spec, self.length_groups = spec, 4
        with _fetching(spec, saved):
            self.tokenizer = Tokenizer(spec, saved)
            self.trunk = _trunk(spec, saved)
        # A tower that was aligned with pictures ends in a projection of its own, which is all that RDE has.
        is_projected = not isinstance(self.trunk, TransformersText) and self.trunk.dim == dim
        self.projection = nn.Identity() if is_projected else nn.Linear(self.trunk.dim, dim)
        self.neck = _neck(dim, spec.neck)

    def forward(self, ids: Tensor) -> Features:
        """`ids` are on the host."""
        pooled, tokens, attention = self._encode(ids) if torch.compiler.is_exporting() else self._grouped(ids)
        return Features(self.neck(pooled.float()), tokens, attention)

    def _grouped(self, ids: Tensor) -> Features:
        """Captions of like length run together, to spend less on padding."""
        lengths, device = (ids != PAD).sum(dim=1), next(self.parameters()).device
        order, longest = lengths.argsort(stable=True), int(lengths.max())
        # On a GPU, in a tiny tower or for a few captions, another group's calls cost more than padding does.
        is_cheap = device.type == "cuda" or self.spec.library == "unireid" or len(ids) < 8
        chunks = order.chunk(1 if is_cheap else min(self.length_groups, len(ids) // 8))
        parts = [self._encode(send(ids[rows, : int(lengths[rows[-1]])], device), longest) for rows in chunks]
        back = send(order.argsort(), device)
        return Features(*(torch.cat(by).index_select(0, back) for by in zip(*parts, strict=True)))

    def steady_neck(self) -> None:
        """Max pooling can make a feature the start token's, which is the same in every caption. Its running
        mean lags, and at test time that lag over a variance near 0 would drown all other features."""
        if self.spec.neck:
            variances = self.neck.get_buffer("running_var")
            variances.clamp_(min=0.01 * variances.mean())

    def _encode(self, ids: Tensor, padded_length: int = 0) -> Features:
        present = ids != PAD
        pooled, tokens, attention = self.trunk(ids.clamp(min=0).long(), present)
        tokens = self.projection(tokens)
        if self.spec.pooling == "max":
            pooled = tokens.masked_fill(~present[..., None], -torch.inf).max(dim=1).values
        else:
            pooled = self.projection(pooled)
        place, end = torch.arange(ids.shape[1], device=ids.device), present.sum(dim=1, keepdim=True) - 1
        # Only words are candidates, but an empty caption falls back on its end token.
        attention = attention.masked_fill((place == 0) | (place >= end.clamp(min=2)), NOT_A_CANDIDATE)
        missing = (0, max(padded_length - ids.shape[1], 0))
        return Features(pooled, pad(tokens, (0, 0, *missing)), pad(attention, missing, value=NOT_A_CANDIDATE))


def _trunk(spec: ImageSpec | TextSpec, saved: Path | None) -> Any:
    pretrained = bool(spec.pretrained) and saved is None
    if spec.library == "open_clip":
        from unireid.models.clip import ClipImage, ClipText  # open_clip takes seconds to import

        return ClipImage(spec, pretrained) if isinstance(spec, ImageSpec) else ClipText(spec, pretrained)
    if spec.library == "unireid":
        return SmallImage(spec, pretrained) if isinstance(spec, ImageSpec) else SmallText(spec, pretrained)
    if isinstance(spec, ImageSpec) and spec.library == "timm":
        return TimmImage(spec, pretrained)
    kinds: Any = TransformersImage, TransformersText
    if is_siglip((config := hub_config(spec, saved)).model_type):
        from unireid.models.siglip import SiglipImage, SiglipText

        kinds = SiglipImage, SiglipText
    return kinds[isinstance(spec, TextSpec)](spec, config, pretrained)


@contextmanager
def _fetching(spec: ImageSpec | TextSpec, saved: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library wraps a failed download in errors of its own.
        needs_hub = saved is None and (spec.pretrained or spec.library == "transformers")
        if not needs_hub or isinstance(error, UserError) or lacks_memory(error):
            raise
        raise UserError(
            f"Cannot get the pretrained {spec.name}. Check its name, and connect to the network once: it is "
            f"then kept in the Hugging Face cache. The cause: {str(error).partition(chr(10))[0]}"
        ) from None


def _neck(dim: int, wanted: bool) -> nn.Module:
    if not wanted:
        return nn.Identity()
    neck = nn.BatchNorm1d(dim)
    neck.bias.requires_grad_(False)  # Cosines tell most when the features stay centred.
    return neck
