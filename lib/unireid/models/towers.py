"""The two towers: any trunk, behind the same pooling, neck and freezing."""

import copy
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from unireid.data.augment import PAD
from unireid.models.feature_cache import FeatureCache
from unireid.models.small import SmallImage, SmallText
from unireid.models.specs import NOT_A_CANDIDATE, Features, ImageSpec, TextSpec
from unireid.models.tokenizer import Tokenizer
from unireid.models.trunks import TimmImage, TransformersImage, TransformersText, hub_config, is_siglip
from unireid.utils.devices import send
from unireid.utils.errors import UserError, lacks_memory


class Tower(nn.Module):
    """It can train its last blocks alone, and take what the earlier ones give from a cache."""

    spec: Any
    trunk: Any
    blocks: int | None = None  # the last ones, which alone are trained; None is the whole tower
    early_cache: FeatureCache | None = None  # of what goes into those blocks

    def train_last(self, blocks: int | None) -> None:
        self.blocks = blocks
        for weight in self.early_weights():
            weight.requires_grad_(False)

    def cache_early_blocks(self, folder: Path, gib: float) -> FeatureCache:
        """In half precision, since it holds every token."""
        settings = self.spec.model_dump(exclude={"neck", "projected", "pooling", "frozen_words", "dropout"})
        self.early_cache = FeatureCache(folder, self.early_weights(), settings, "float16", gib, at_once=8)
        return self.early_cache

    def early_weights(self) -> list[Tensor]:
        last = self.trunk.cut(self.blocks)[1] if self.blocks else self.trunk
        trained = set(last.state_dict(keep_vars=True).values())
        return [weight for weight in self.trunk.state_dict(keep_vars=True).values() if weight not in trained]


class ImageTower(Tower):
    """Pixels from 0 to 255 in; the pooled feature that comes out is the I2I embedding.

    `saved` is a stored model's folder for this tower. With it, nothing is downloaded.
    """

    mean: Tensor
    std: Tensor
    output_cache: FeatureCache | None = None  # of what `read` gives, while the whole tower is frozen
    token_dropout = 0.0  # the share of patches that skip the last blocks in training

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

    def forward(self, pixels: Tensor, visible: Tensor | None = None, pooled_only: bool = False) -> Features:
        """`visible` lists the patches to encode. CLIP drops the others; other trunks see them blank."""
        if self.blocks and visible is None:
            last = self.trunk.cut(self.blocks)[1]
            pooled, tokens, attention = through(last, self.states(pixels, self.blocks), pooled_only)
        else:
            pixels = self._normalised(pixels)
            pixels = pixels if visible is None else pixels * self.pixel_mask(visible)
            pooled, tokens, attention = self.trunk(pixels, visible)
        return Features(self.neck(pooled.float()), tokens, attention)

    def read(self, pixels: Tensor, share: float = 0) -> Tensor:
        """The pooled feature, and then this share of the tokens: all that any head reads."""

        def encode(pixels: Tensor) -> Tensor:
            return self(pixels, pooled_only=not share).selected(share)

        return self._cached(None if self.training else self.output_cache, encode, pixels, f"{share:g}")

    def states(self, pixels: Tensor, blocks: int) -> Tensor:
        """What goes into so many last blocks."""
        early, cache = self.trunk.cut(blocks)[0], self.early_cache if blocks == self.blocks else None
        states = self._cached(cache, lambda pixels: early(self._normalised(pixels)), pixels)
        if self.training and self.token_dropout:
            order = torch.rand(states.shape[:2], device=states.device)
            order[:, 0] = 1  # A class token always stays.
            kept = order.topk(math.ceil((1 - self.token_dropout) * order.shape[1]), dim=1).indices
            states = states.take_along_dim(kept[..., None], dim=1)
        return states

    def cache_output(self, folder: Path, gib: float) -> FeatureCache:
        weights = self.state_dict(keep_vars=True).values()
        self.output_cache = FeatureCache(folder, weights, self.spec.model_dump(), "float32", gib)
        return self.output_cache

    def _cached(
        self, cache: FeatureCache | None, encode: Callable[[Tensor], Tensor], pixels: Tensor, part: str = ""
    ) -> Tensor:
        # Only images as they were decoded come again. Computed ones, such as painted ones, do not.
        if not (cache and cache.applies and pixels.dtype == torch.uint8 and len(pixels)):
            return encode(pixels)
        images = list(pixels.permute(0, 2, 3, 1).numpy(force=True))
        features = torch.stack(cache(images, lambda rows: encode(pixels[rows]).cpu(), part))
        return send(features, self.mean.device)

    def _normalised(self, pixels: Tensor) -> Tensor:
        return (send(pixels, self.mean.device) - self.mean) / self.std

    def pixel_mask(self, patches: Tensor) -> Tensor:
        flat = patches.new_zeros(len(patches), math.prod(self.spec.grid), dtype=torch.bool)
        grid = flat.scatter(1, patches, True).view(-1, 1, *self.spec.grid)
        return grid.repeat_interleave(self.spec.patch, dim=2).repeat_interleave(self.spec.patch, dim=3)

    def freeze(self) -> None:
        self.fixed_statistics = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        # Batch norm learns without gradients, so to keep its statistics a tower must stay in eval mode.
        is_learning = mode and not self.fixed_statistics
        super().train(is_learning)
        if is_learning and self.blocks:
            self.trunk.eval().cut(self.blocks)[1].train()
        return self


class Branch(nn.Module):
    """A copy of an image tower's last blocks. It learns from captions, and photo queries never pass it."""

    def __init__(self, tower: ImageTower, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks
        self.trunk, self.neck = copy.deepcopy((tower.trunk.cut(blocks)[1], tower.neck))

    def forward(
        self, tower: ImageTower, pixels: Tensor, tasks: Collection[Any], pooled_only: bool = False
    ) -> dict[Any, Features]:
        """Its own features for `t2i`, and the tower's for `i2i`. The shared blocks run once."""
        states, last, found = tower.states(pixels, self.blocks), tower.trunk.cut(self.blocks)[1], {}
        for task in tasks:
            trunk, neck = (self.trunk, self.neck) if task == "t2i" else (last, tower.neck)
            pooled, tokens, attention = through(trunk, states, pooled_only and bool(tower.blocks))
            found[task] = Features(neck(pooled.float()), tokens, attention)
        return found


class TextTower(Tower):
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

    def forward(self, ids: Tensor, pooled_only: bool = False) -> Features:
        """`ids` are on the host."""
        is_exporting, pooled_only = (
            torch.compiler.is_exporting(),
            pooled_only and self.spec.pooling == "token",
        )
        pooled, tokens, attention = self._encode(ids) if is_exporting else self._grouped(ids, pooled_only)
        return Features(self.neck(pooled.float()), tokens, attention)

    def _grouped(self, ids: Tensor, pooled_only: bool) -> Features:
        """Captions of like length run together, to spend less on padding."""
        lengths, device = (ids != PAD).sum(dim=1), next(self.parameters()).device
        order, longest = lengths.argsort(stable=True), int(lengths.max())
        # On a GPU, in a tiny tower or for a few captions, another group's calls cost more than padding does.
        is_cheap = device.type == "cuda" or self.spec.library == "unireid" or len(ids) < 8
        chunks = order.chunk(1 if is_cheap else min(self.length_groups, len(ids) // 8))
        parts = [self._encode(ids[rows, : int(lengths[rows[-1]])], longest, pooled_only) for rows in chunks]
        back = send(order.argsort(), device)
        return Features(*(torch.cat(by).index_select(0, back) for by in zip(*parts, strict=True)))

    def steady_neck(self) -> None:
        """Max pooling can make a feature the start token's, which is the same in every caption. Its running
        mean lags, and at test time that lag over a variance near 0 would drown all other features."""
        if self.spec.neck:
            variances = self.neck.get_buffer("running_var")
            variances.clamp_(min=0.01 * variances.mean())

    def train_last(self, blocks: int | None) -> None:
        if blocks and not hasattr(self.trunk, "cut"):
            raise UserError(f"text_blocks is for CLIP and SigLIP, and not {self.spec.name}. Set it to null.")
        super().train_last(blocks)

    def _states(self, ids: Tensor, words: Tensor, present: Tensor) -> Tensor:
        """What goes into the last blocks. `ids` are on the host, and the other two on the device."""
        early, cache = self.trunk.cut(self.blocks)[0], self.early_cache
        if not (cache and cache.applies):
            return early(words, present)
        captions = [row[row != PAD] for row in ids.numpy().astype(np.int32)]

        def encode(rows: list[int]) -> Iterator[Tensor]:
            for row, states in zip(rows, early(words[rows], present[rows]).cpu(), strict=True):
                yield states[: len(captions[row])] if self.trunk.is_causal else states

        return send(pad_sequence(cache(captions, encode), batch_first=True), words.device)

    def _encode(self, ids: Tensor, padded_length: int = 0, pooled_only: bool = False) -> Features:
        sent = send(ids, next(self.parameters()).device)
        words, present = sent.clamp(min=0).long(), sent != PAD
        if self.blocks:
            last = self.trunk.cut(self.blocks)[1]
            pooled, tokens, attention = through(last, self._states(ids, words, present), pooled_only, present)
            if not tokens.shape[1]:
                return Features(self.projection(pooled), tokens, attention)
        else:
            pooled, tokens, attention = self.trunk(words, present)
        tokens = self.projection(tokens)
        if self.spec.pooling == "max":
            pooled = tokens.masked_fill(~present[..., None], -torch.inf).max(dim=1).values
        else:
            pooled = self.projection(pooled)
        place, end = torch.arange(ids.shape[1], device=sent.device), present.sum(dim=1, keepdim=True) - 1
        # Only words are candidates, but an empty caption falls back on its end token.
        attention = attention.masked_fill((place == 0) | (place >= end.clamp(min=2)), NOT_A_CANDIDATE)
        missing = (0, max(padded_length - ids.shape[1], 0))
        return Features(pooled, pad(tokens, (0, 0, *missing)), pad(attention, missing, value=NOT_A_CANDIDATE))


def through(last: Any, states: Tensor, pooled_only: bool, *more: Tensor) -> Features:
    """The last blocks' features. Some have a quicker way to the pooled one alone, which gives no tokens."""
    if not (pooled_only and hasattr(last, "pooled")):
        return last(states, *more)
    pooled = last.pooled(states, *more)
    return Features(pooled, pooled[:, None][:, :0], pooled[:, :0])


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
