"""Our own pair of towers for simulated people, small enough to train in seconds on one core.

Their pretrained weights play CLIP's part: image and text start out aligned. scripts/pretrain.py makes them.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import pad

from unireid.models.specs import Features, ImageSpec, TextSpec, likeness, load_pretrained, require_blocks
from unireid.models.tokenizer import WordTokenizer

WEIGHTS = Path(__file__).with_name("small.safetensors")
WIDTH, DIM = 64, 64


class SmallImage(nn.Module):
    """A CNN of three layers with no batch norm. Its tokens are horizontal stripes, 8 pixels high.

    Its windows do not overlap, so each layer is one matrix product, which a CPU does far faster.
    """

    def __init__(self, spec: ImageSpec, pretrained: bool) -> None:
        super().__init__()
        width = spec.width or WIDTH
        self.dim = spec.dim or DIM
        self.stem = nn.Sequential(_LogLight(), _Windows((4, 3), 3, width // 2))
        self.blocks = nn.Sequential(_Windows((2, 2), width // 2, width), _Residual(width, width))
        self.top = _Stripes(spec.size[0] // 8, spec.size[1] // 6, width, self.dim)
        if pretrained:
            load_pretrained(self, load_file(WEIGHTS), spec, "image.")

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        return self.top(self.blocks(self.stem(pixels)))

    def cut(self, blocks: int) -> tuple[nn.Module, nn.Module]:
        """Two parts that share its weights. The second starts `blocks` blocks from the end."""
        require_blocks(blocks, len(self.blocks))
        return nn.Sequential(self.stem, *self.blocks[:-blocks]), nn.Sequential(
            *self.blocks[-blocks:], self.top
        )


class _LogLight(nn.Module):
    """A camera's light multiplies colours. After a logarithm it adds to them, which is quicker to learn."""

    def forward(self, pixels: Tensor) -> Tensor:
        above_black = pixels.permute(0, 2, 3, 1) + 2.2  # Normalised, black is about -1.8.
        return 2 * above_black.clamp(min=0.1).log() - 1.4


class _Windows(nn.Linear):
    """A convolution whose stride is its size, on cells of [batch, row, column, channel]."""

    def __init__(self, size: tuple[int, int], channels: int, width: int) -> None:
        super().__init__(size[0] * size[1] * channels, width)
        self.size = size

    def forward(self, cells: Tensor) -> Tensor:
        down, across = self.size
        _, height, width, _ = cells.shape
        whole = cells[:, : height - height % down, : width - width % across]
        windows = whole.unflatten(2, (-1, across)).unflatten(1, (-1, down)).transpose(2, 3)
        return super().forward(windows.flatten(3)).relu()


class _Residual(nn.Linear):
    def forward(self, cells: Tensor) -> Tensor:
        return cells + super().forward(cells).relu()


class _Stripes(nn.Module):
    """Each stripe has weights of its own, since height tells a black coat from black shoes."""

    def __init__(self, stripes: int, columns: int, width: int, dim: int) -> None:
        super().__init__()
        # How much each column counts for each feature. At first the middle ones do, where the person is.
        across = torch.linspace(-1, 1, columns)[:, None]
        self.focus = nn.Parameter(-2 * across.square().repeat(stripes, 1, width))
        self.norm = nn.LayerNorm([stripes, width])
        self.maps = nn.Parameter(torch.randn(stripes, width, dim) / (3 * stripes * width) ** 0.5)

    def forward(self, cells: Tensor) -> Features:
        stripes = (cells * self.focus.softmax(dim=1)).sum(dim=2)
        tokens = torch.einsum("bsw,swd->bsd", self.norm(stripes), self.maps)
        pooled = tokens.sum(dim=1)
        return Features(pooled, tokens, likeness(tokens, pooled))


class SmallText(nn.Module):
    """It reads three words at a time, enough to tie a colour to a garment, and keeps each feature's peak."""

    def __init__(self, spec: TextSpec, pretrained: bool) -> None:
        super().__init__()
        width = spec.width or WIDTH
        self.dim = spec.dim or DIM
        self.words = nn.Embedding(WordTokenizer.SIZE, width // 2)
        self.window = nn.Linear(3 * (width // 2), 2 * width)
        self.projection = nn.Linear(2 * width, self.dim)
        if pretrained:
            load_pretrained(self, load_file(WEIGHTS), spec, "text.")
        self.words.requires_grad_(not spec.frozen_words)

    def forward(self, ids: Tensor, present: Tensor) -> Features:
        words = pad(self.words(ids) * present[..., None], (0, 0, 1, 1))
        windows = torch.cat([words[:, :-2], words[:, 1:-1], words[:, 2:]], dim=2)
        states = self.window(windows).relu() * present[..., None]
        peaks = states.max(dim=1).values
        attention = states.detach().sum(dim=2) / (peaks.detach().sum(dim=1, keepdim=True) + 1e-8)
        return Features(self.projection(peaks), self.projection(states), attention.float())
