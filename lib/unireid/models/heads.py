"""What reads a tower's tokens: RDE's token selection (TSE), and the decoder of stage 1's reconstruction."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from unireid.models.specs import ImageSpec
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
        shape, flat = tokens.shape[:2], tokens.flatten(0, 1)
        if counts is None:
            slots = self._embed(flat)
        elif torch.compiler.is_exporting():  # An exported graph cannot have shapes that depend on its input.
            is_padding = torch.arange(shape[1]) >= counts[:, None]
            slots = self._embed(flat).masked_fill(is_padding.flatten()[:, None], -torch.inf)
        else:  # Unlike in RDE's code, padding stays out of the batch-norm statistics too.
            real = send((torch.arange(shape[1]) < counts[:, None]).flatten().nonzero()[:, 0], flat.device)
            embedded = self._embed(flat.index_select(0, real))
            padding = embedded.new_full((len(flat), embedded.shape[1]), -torch.inf)
            slots = padding.index_copy(0, real, embedded)
        return slots.unflatten(0, shape).max(dim=1).values

    def _embed(self, tokens: Tensor) -> Tensor:
        tokens = tokens / (tokens.norm(dim=-1, keepdim=True) + 1e-8)
        return self.skip(tokens) + self.mlp(tokens)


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
        """A whole picture, in normalised pixels."""
        slots = self.slots.expand(len(image_tokens), -1, -1)
        states = torch.cat([slots, self.read_image(image_tokens)], dim=1)
        caption = self.read_text(text_tokens)
        for block in self.blocks:
            states = block(states, caption, memory_key_padding_mask=padding)
        patches = self.paint(states[:, : len(self.slots)])
        return pixel_shuffle(patches.transpose(1, 2).unflatten(2, self.spec.grid), self.spec.patch)
