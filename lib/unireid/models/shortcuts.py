"""The towers, wrapped so that they cost less: only the last blocks are trained, frozen layers are read from
a cache, and captions of like length run together. docs/method.md explains the first two.

With `pooled_only`, a caller says that it reads no tokens, so a tower may leave them out.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from unireid.data.augment import PAD
from unireid.models.feature_cache import FeatureCache
from unireid.models.specs import NOT_A_CANDIDATE, Features, ImageSpec
from unireid.models.towers import ImageTower, TextTower
from unireid.models.trunks import Transformer, run_last
from unireid.utils.devices import send
from unireid.utils.errors import UserError
from unireid.utils.precision import Precision


class LastBlocks:
    """A trunk's `cut(blocks)` gives its early part and its last blocks. This trains only the latter."""

    spec: Any
    trunk: Any
    blocks: int | None = None  # None trains the whole tower
    early_cache: FeatureCache | None = None  # of what goes into the last blocks
    output_cache: FeatureCache | None = None  # of what a frozen image tower's `read` gives

    def train_last(self, blocks: int | None) -> None:
        if blocks and not hasattr(self.trunk, "cut"):
            raise UserError(f"text_blocks is for CLIP and SigLIP, and not {self.spec.name}. Set it to null.")
        self.blocks = blocks
        for weight in self.early_weights():
            weight.requires_grad = False

    def early_weights(self) -> list[Tensor]:
        last = self.trunk.cut(self.blocks)[1] if self.blocks else self.trunk
        trained = set(_weights(last))
        return [weight for weight in _weights(self.trunk) if weight not in trained]

    def cache_early_blocks(self, folder: Path, gib: float, precision: Precision) -> FeatureCache:
        """In half precision, since it holds every token."""
        settings = self.spec.model_dump(exclude={"neck", "projected", "pooling", "frozen_words", "dropout"})
        weights = self.early_weights()
        self.early_cache = FeatureCache(
            folder, weights, settings, "float16", precision, gib, at_once=8, steady=self.spec.is_steady
        )
        return self.early_cache


class QuickImageTower(LastBlocks, ImageTower):
    token_dropout = 0.0  # the share of patches that skip the last blocks in training

    def __init__(self, spec: ImageSpec, saved: Path | None = None) -> None:
        super().__init__(spec, saved)
        self.patch_dropout = nn.Dropout(0)  # Only its share and its mode are used.

    def forward(self, pixels: Tensor, visible: Tensor | None = None, pooled_only: bool = False) -> Features:
        if visible is not None or not (self.blocks or isinstance(self.trunk, Transformer)):
            return super().forward(pixels, visible)
        if self.blocks:
            _, last = self.trunk.cut(self.blocks)
            return run_last(last, pooled_only, self.states(pixels, self.blocks)).with_neck(self.neck)
        if self.patch_dropout.training and self.patch_dropout.p:
            visible = self._kept(pixels.shape[0], math.prod(self.spec.grid), self.patch_dropout.p)
        return self.trunk(self.normalised(pixels), visible, pooled_only).with_neck(self.neck)

    def read(self, pixels: Tensor, share: float = 0) -> Tensor:
        """The pooled feature, and then this share of the tokens: all that any head reads."""
        cache = None if self.training else self.output_cache
        return self._cached(
            cache, lambda some: self(some, pooled_only=not share).selected(share), pixels, f"{share:g}"
        )

    def states(self, pixels: Tensor, blocks: int) -> Tensor:
        """What goes into so many last blocks."""
        early, _ = self.trunk.cut(blocks)
        cache = self.early_cache if blocks == self.blocks else None
        states = self._cached(cache, lambda some: early(self.normalised(some)), pixels)
        if not (self.training and self.token_dropout):
            return states
        kept = self._kept(
            states.shape[0], states.shape[1], self.token_dropout, keep_first=True
        )  # It may be a class token.
        return states.take_along_dim(kept[..., None], 1)

    def _kept(self, images: int, tokens: int, dropout: float, keep_first: bool = False) -> Tensor:
        order = torch.rand(images, tokens, device=self.mean.device)
        if keep_first:
            order[:, 0] = 1
        return order.topk(math.ceil((1 - dropout) * tokens)).indices

    def cache_output(self, folder: Path, gib: float, precision: Precision) -> FeatureCache:
        settings = self.spec.model_dump()
        self.output_cache = FeatureCache(folder, _weights(self), settings, "float32", precision, gib)
        return self.output_cache

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.patch_dropout.train(mode)  # also where batch norm is fixed
        if self.training and self.blocks:  # Early batch norm keeps its statistics.
            self.trunk.eval().cut(self.blocks)[1].train()
        return self

    def _cached(self, cache: FeatureCache | None, encode: Callable, pixels: Tensor, part: str = "") -> Tensor:
        # Only images as they were decoded come again. Computed ones, such as painted ones, do not.
        if not (cache and cache.applies and pixels.dtype == torch.uint8 and len(pixels)):
            return encode(pixels)
        images = pixels.permute(0, 2, 3, 1).cpu()
        features = cache(images, lambda rows: encode(pixels[rows]).cpu(), part)
        return send(torch.stack(features), self.mean.device)


class QuickTextTower(LastBlocks, TextTower):
    length_groups = 4

    def forward(self, ids: Tensor, pooled_only: bool = False) -> Features:
        if torch.compiler.is_exporting():  # An exported graph cannot have shapes that depend on its input.
            return super().forward(ids)
        lengths = (ids != PAD).sum(dim=1)
        order = lengths.argsort(stable=True)
        groups = min(self.length_groups, len(ids) // 8)
        # On a GPU, in a tiny tower or for a few captions, another group's calls cost more than padding does.
        if self.device.type == "cuda" or self.spec.library == "unireid" or not groups:
            groups = 1
        parts = []
        for rows in order.chunk(groups):
            pooled, tokens, attention = self._encode(ids[rows, : lengths[rows[-1]]], pooled_only)
            missing = 0, int(lengths.max()) - tokens.shape[1]
            parts.append(
                (pooled, pad(tokens, (0, 0, *missing)), pad(attention, missing, value=NOT_A_CANDIDATE))
            )
        back = send(order.argsort(), self.device)
        joined = (torch.cat(field).index_select(0, back) for field in zip(*parts, strict=True))
        return Features(*joined).with_neck(self.neck)

    def _encode(self, ids: Tensor, pooled_only: bool) -> Features:
        words, present = self.inputs(ids)
        pooled_only &= self.spec.pooling == "token"
        if not isinstance(self.trunk, Transformer):
            return self.project(self.trunk(words, present), present)
        if not (self.blocks and self.early_cache and self.early_cache.applies):
            return self.project(self.trunk(words, present, pooled_only), present)
        early, last = self.trunk.cut(self.blocks)
        captions = [row[row != PAD].int() for row in ids]

        def encode(rows: list[int]) -> Any:
            for row, states in zip(rows, early(words[rows], present[rows]).cpu(), strict=True):
                yield states[: len(captions[row])] if self.trunk.is_causal else states

        states = nn.utils.rnn.pad_sequence(self.early_cache(captions, encode), batch_first=True)
        return self.project(run_last(last, pooled_only, send(states, self.device), present), present)


def _weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
