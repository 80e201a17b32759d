"""One image tower that serves both kinds of query, and a text tower aligned to it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from unireid.data.augment import PAD
from unireid.data.pictures import read_pictures
from unireid.errors import UserError
from unireid.models.features import Features
from unireid.models.heads import TokenHead
from unireid.models.specs import ModelSpec
from unireid.models.towers import Branch, ImageTower, TextTower

Task = Literal["i2i", "t2i"]
EMBEDDING_BATCH = 64


class ReidModel(nn.Module):
    def __init__(self, spec: ModelSpec, image: ImageTower | None = None, saved: Path | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.image = image or ImageTower(spec.image, saved and saved / "image")
        self.shared_dim = dim = spec.heads.shared_dim or self.image.dim
        self.text = TextTower(spec.text, dim, saved and saved / "text") if spec.text else None
        self.projection = (
            nn.Linear(self.image.dim, dim, bias=False) if spec.heads.shared_dim else nn.Identity()
        )
        self.branch = Branch(self.image, spec.heads.branch) if spec.heads.branch else None
        if spec.heads.token_dim:
            self.image_head = TokenHead(dim, spec.heads.token_dim)
            self.text_head = TokenHead(dim, spec.heads.token_dim)

    @property
    def device(self) -> torch.device:
        return self.image.mean.device

    @property
    def text_tower(self) -> TextTower:
        if self.text is None:
            raise UserError("This model was trained without captions, so it answers photo queries only.")
        return self.text

    def look(self, pixels: Tensor, for_photos_too: bool = False) -> list[Features]:
        """The first features are for text queries, and the last for photo queries. Most models have one."""
        return self.branch(self.image, pixels, for_photos_too) if self.branch else [self.image(pixels)]

    def see(self, pixels: Tensor) -> Tensor:
        """The pooled feature, then the selected tokens: all that the heads need, and a frozen run stores."""
        return self._selected(self.look(pixels)[0])

    def _selected(self, features: Features) -> Tensor:
        selected = features.top(self.kept(features.tokens.shape[1]))
        return torch.cat([features.pooled[:, None], selected.float()], dim=1)

    def image_heads(self, seen: Tensor) -> dict[str, Tensor]:
        seen = self.projection(seen)
        heads = {"global": seen[:, 0]}
        if self.spec.heads.token_dim:
            heads["tokens"] = self.image_head(seen[:, 1:])
        return heads

    def text_heads(self, ids: Tensor, groups: int = 1) -> dict[str, Tensor]:
        features = self.text_tower(ids, groups)
        heads = {"global": features.pooled}
        if self.spec.heads.token_dim:
            selected = features.top(self.kept(self.text_tower.spec.context - 2))
            heads["tokens"] = self.text_head(selected, counts=((ids != PAD).sum(dim=1) - 2).clamp(min=1))
        return heads

    def embed_images(self, paths: Iterable[str | Path], task: Task = "i2i") -> np.ndarray:
        """Unit rows, to compare with other photos (`i2i`) or with descriptions (`t2i`)."""
        if task not in ("i2i", "t2i"):
            raise UserError(f"task must be 'i2i' or 't2i', not {task!r}.")

        def encode(batch: list[str | Path]) -> dict[str, Tensor]:
            pixels = read_pictures(batch, self.spec.image.size).to(self.device)
            return (
                {"global": self.image(pixels).pooled} if task == "i2i" else self.image_heads(self.see(pixels))
            )

        return self._embed(paths, encode, task)

    def embed_texts(self, strings: Iterable[str]) -> np.ndarray:
        """Unit rows, to compare with `embed_images(paths, task="t2i")`."""
        tokenizer = self.text_tower.tokenizer
        return self._embed(strings, lambda batch: self.text_heads(tokenizer(batch), 4), "t2i")

    def embed_pixels(self, pixels: Tensor) -> dict[Task, Tensor]:
        """What `embed_images` gives for each task that this model serves, from one pass through the tower."""
        with evaluating(self), torch.autocast(self.device.type, enabled=False):
            features = self.look(pixels.to(self.device), for_photos_too=True)
            rows: dict[Task, Tensor] = {"i2i": normalize(features[-1].pooled, dim=1).cpu()}
            if self.text:
                rows["t2i"] = fuse(self.image_heads(self._selected(features[0]))).cpu()
        return rows

    def head_columns(self) -> dict[str, slice]:
        """Where each head lies in a fused T2I embedding."""
        tokens = {"tokens": slice(self.shared_dim, None)} if self.spec.heads.token_dim else {}
        return {"global": slice(self.shared_dim), **tokens}

    def kept(self, candidates: int) -> int:
        """How many tokens a token-selection head takes."""
        return max(int(self.spec.heads.token_ratio * candidates), 1) if self.spec.heads.token_dim else 0

    def _embed(self, items: Any, encode: Callable[[list[Any]], dict[str, Tensor]], task: Task) -> np.ndarray:
        items = [items] if isinstance(items, str | Path) else list(items)
        dim = self.image.dim if task == "i2i" else self.shared_dim + self.spec.heads.token_dim
        rows = np.empty((len(items), dim), dtype=np.float32)
        # In fp32 everywhere, so that a score does not depend on the hardware's precision.
        with evaluating(self), torch.autocast(self.device.type, enabled=False):
            for start in range(0, len(items), EMBEDDING_BATCH):
                batch = slice(start, start + EMBEDDING_BATCH)
                rows[batch] = fuse(encode(items[batch])).cpu().numpy()
        return rows


def fuse(heads: dict[str, Tensor]) -> Tensor:
    """One unit vector, whose cosine with another is the mean of the heads' cosines."""
    return torch.cat([normalize(head, dim=1) for head in heads.values()], dim=1) / len(heads) ** 0.5


@contextmanager
def evaluating(module: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Eval mode for a while; afterwards every part is in the mode that it had."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.set_grad_enabled(gradients):
            yield
    finally:
        for part, mode in modes:
            part.training = mode
