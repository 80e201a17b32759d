"""What is built on a tower: RDE's token selection (TSE), a branch, and stage 1's reconstruction decoder."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from unireid.models.shortcuts import QuickImageTower
from unireid.models.specs import ImageSpec
from unireid.models.trunks import run_last
from unireid.utils.devices import send


class TokenHead(nn.Module):
    """Embeds each of the selected tokens, and keeps the maximum of every dimension."""

    def __init__(self, dim: int, output_dim: int) -> None:
        super().__init__()
        hidden = max(output_dim // 2, 1)
        self.skip = nn.Linear(dim, output_dim)
        self.mlp = nn.Sequential(
            nn.Linear(dim, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, output_dim)
        )

    def forward(self, tokens: Tensor, counts: Tensor | None = None) -> Tensor:
        """`counts`, on the host, says how many of each row's tokens are real; the rest are padding."""
        flat = tokens.flatten(0, 1)
        if counts is None:
            slots = self._embed(flat)
        else:
            slots = self._embed_real(flat, (torch.arange(tokens.shape[1]) < counts[:, None]).flatten())
        return slots.unflatten(0, tokens.shape[:2]).max(dim=1).values

    def _embed_real(self, flat: Tensor, is_real: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # An exported graph cannot have shapes that depend on its input.
            return self._embed(flat).masked_fill(~is_real[:, None], -math.inf)
        # Unlike in RDE's code, padding stays out of the batch-norm statistics too.
        real = send(is_real.nonzero()[:, 0], flat.device)
        embedded = self._embed(flat.index_select(0, real))
        return embedded.new_full((len(flat), embedded.shape[1]), -math.inf).index_copy(0, real, embedded)

    def _embed(self, tokens: Tensor) -> Tensor:
        tokens = tokens / (tokens.norm(dim=-1, keepdim=True) + 1e-8)
        return self.skip(tokens) + self.mlp(tokens)


class Branch(nn.Module):
    """A copy of an image tower's last blocks. It learns from captions, and photo queries never pass it."""

    def __init__(self, tower: QuickImageTower, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks
        self.trunk = copy.deepcopy(tower.trunk.cut(blocks)[1])
        self.neck = copy.deepcopy(tower.neck)

    def forward(
        self, tower: QuickImageTower, pixels: Tensor, tasks: Iterable, pooled_only: bool = False
    ) -> dict:
        """By task: its own features for `t2i`, and the tower's for `i2i`. The shared blocks run once."""
        states = tower.states(pixels, self.blocks)
        lasts = {"t2i": self.trunk, "i2i": tower.trunk.cut(self.blocks)[1]}
        necks = {"t2i": self.neck, "i2i": tower.neck}
        pooled = {"t2i": pooled_only, "i2i": True}  # A photo query reads no tokens.
        return {task: run_last(lasts[task], pooled[task], states).with_neck(necks[task]) for task in tasks}


class PatchDecoder(nn.Module):
    """Reconstructed. It paints every patch from the visible patches' tokens, attending to the caption."""

    def __init__(self, spec: ImageSpec, image_dim: int, text_dim: int, width: int, layers: int) -> None:
        super().__init__()
        self.spec = spec
        self.slots = nn.Parameter(0.02 * torch.randn(math.prod(spec.grid), width))  # mask token + position
        self.read_image = nn.Linear(image_dim, width)
        self.read_text = nn.Linear(text_dim, width)
        self.blocks = nn.ModuleList(
            nn.TransformerDecoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.paint = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * spec.patch**2))

    def forward(self, image_tokens: Tensor, text_tokens: Tensor, padding: Tensor) -> Tensor:
        """A whole image, in normalised pixels."""
        slots = self.slots.expand(len(image_tokens), -1, -1)
        states = torch.cat([slots, self.read_image(image_tokens)], dim=1)
        caption = self.read_text(text_tokens)
        for block in self.blocks:
            states = block(states, caption, memory_key_padding_mask=padding)
        patches = self.paint(states[:, : len(self.slots)])
        return pixel_shuffle(patches.transpose(1, 2).unflatten(2, self.spec.grid), self.spec.patch)
