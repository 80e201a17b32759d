"""The model: one image tower that serves both kinds of query, and a text tower aligned to it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from unireid.data.augment import PAD
from unireid.data.images import ImageSource, as_batch, is_one_image, read_image
from unireid.data.loader import read_ahead
from unireid.models.heads import Branch, TokenHead
from unireid.models.shortcuts import LastBlocks, QuickImageTower, QuickTextTower
from unireid.models.specs import Features, ModelSpec
from unireid.utils.devices import temporarily
from unireid.utils.errors import UserError
from unireid.utils.precision import Precision, embedding, is_large

Task = Literal["i2i", "t2i"]
Heads = dict[str, Tensor]  # by head, the features of a batch
EMBEDDING_BATCH = 64
GPU_BATCH = 256
CPU_PIXELS = 4 * 224 * 224  # in a batch; a larger one no longer fits the processor's cache
OVERSHOOT = 0.1  # Resizing can take colours this share past their range.


class ReidModel(nn.Module):
    """A photo query compares the image tower's pooled features. A text query compares each head's."""

    precision: Precision = "auto"  # of embedding

    def __init__(
        self, spec: ModelSpec, image: QuickImageTower | None = None, saved: Path | None = None
    ) -> None:
        super().__init__()
        heads = spec.heads
        self.spec = spec
        self.image = image = image or QuickImageTower(spec.image, saved and saved / "image")
        self.shared_dim = dim = heads.shared_dim or image.dim
        self.text = QuickTextTower(spec.text, dim, saved and saved / "text") if spec.text else None
        self.projection = nn.Linear(image.dim, dim, bias=False) if heads.shared_dim else nn.Identity()
        self.branch = Branch(image, heads.branch) if heads.branch else None
        self.token_dim = heads.token_dim  # 0 leaves the token heads out
        if self.token_dim:
            self.image_head = TokenHead(dim, self.token_dim)
            self.text_head = TokenHead(dim, self.token_dim)

    @property
    def device(self) -> torch.device:
        return self.image.mean.device

    @property
    def is_large(self) -> bool:
        return is_large(self.image.parameters())

    @property
    def text_tower(self) -> QuickTextTower:
        if not self.text:
            raise UserError("This model was trained without captions, so it answers photo queries only.")
        return self.text

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("i2i", "t2i") if self.text else ("i2i",)

    def train_last(self, image_blocks: int | None, text_blocks: int | None) -> None:
        """Freezes all that comes before so many last blocks of each tower. None freezes nothing."""
        self.image.train_last(image_blocks)
        if self.text:
            self.text.train_last(text_blocks)

    # What training calls.

    def image_tokens(self, pixels: Tensor) -> Tensor:
        """The pooled feature, then the selected tokens: what the heads read."""
        return self._tokens_by_task(pixels, ["t2i"])["t2i"]

    def image_heads(self, tokens: Tensor) -> Heads:
        tokens = self.projection(tokens)
        heads = {"global": tokens[:, 0]}
        if self.token_dim:
            heads["tokens"] = self.image_head(tokens[:, 1:])
        return heads

    def text_heads(self, ids: Tensor) -> Heads:
        tower = self.text_tower
        features = tower(ids, pooled_only=not self.token_dim)
        heads = {"global": features.pooled}
        if self.token_dim:
            words = (ids != PAD).sum(dim=1) - 2  # less the start and the end
            selected = features.top(self.kept(tower.spec.context - 2))
            heads["tokens"] = self.text_head(selected, words.clamp(min=1))
        return heads

    def kept(self, candidates: int) -> int:
        """How many tokens a token head takes."""
        return max(int(self.spec.heads.token_ratio * candidates), 1) if self.token_dim else 0

    def image_features(self, pixels: Tensor, tasks: Sequence[Task]) -> dict[Task, Features]:
        """From one pass through the tower. Only a branch makes the tasks' features differ."""
        if self.branch:
            return self.branch(self.image, pixels, tasks)
        return dict.fromkeys(tasks, self.image(pixels))

    def _tokens_by_task(self, pixels: Tensor, tasks: Sequence[Task]) -> dict[Task, Tensor]:
        share = self.spec.heads.token_ratio if self.token_dim and "t2i" in tasks else 0
        if self.branch and "t2i" in tasks:
            by_task = self.branch(self.image, pixels, tasks, pooled_only=not share)
            return {task: by_task[task].selected(share) for task in tasks}
        return dict.fromkeys(tasks, self.image.read(pixels, share))

    # What scoring and searching call.

    def embed_images(self, paths: Iterable[ImageSource] | ImageSource, task: Task = "i2i") -> np.ndarray:
        """Unit rows, to compare with other photos (`i2i`) or with descriptions (`t2i`).

        Each of `paths` is a file, a PIL image, or an RGB array of (height, width, channels).
        """
        if task not in ("i2i", "t2i"):
            raise UserError(f"task must be 'i2i' or 't2i', not {task!r}.")
        images: Any = [paths] if is_one_image(paths) else paths
        read = partial(read_image, size=self.spec.image.size)
        return self.embed_pixels(read_ahead(read, map(_unnormalised, images), self.device), [task])[task]

    def embed_pixels(
        self, images: Iterable, tasks: Sequence[Task], report: Callable = int
    ) -> dict[Task, np.ndarray]:
        """`embed_images` for several tasks, on what `read_image` gave. `report` gets each batch's size."""

        def encode(batch: list) -> list[Heads]:
            heads = list(self.heads_by_task(as_batch(np.stack(batch)), tasks))
            report(len(batch))
            return heads

        on_a_cpu = min(EMBEDDING_BATCH, math.ceil(CPU_PIXELS / math.prod(self.spec.image.size)))
        return self._embed(images, encode, tasks, self.spec.image.is_steady, on_a_cpu)

    def embed_texts(self, strings: Iterable[str]) -> np.ndarray:
        """Unit rows, to compare with `embed_images(paths, task="t2i")`."""
        ids = self.text_tower.tokenizer([strings] if isinstance(strings, str) else list(strings))
        order = (ids != PAD).sum(dim=1).argsort(stable=True)  # Captions of like length need little padding.

        def encode(batch: list) -> list[Heads]:
            return [self.text_heads(torch.stack(batch))]

        rows = self._embed(ids[order], encode, ["t2i"], True, EMBEDDING_BATCH)["t2i"]
        return rows[order.argsort().numpy()]

    def heads_by_task(self, pixels: Tensor, tasks: Sequence[Task]) -> Iterator[Heads]:
        for task, tokens in self._tokens_by_task(pixels, tasks).items():
            yield {"global": tokens[:, 0]} if task == "i2i" else self.image_heads(tokens)

    def head_columns(self) -> dict[str, slice]:
        """Where each head lies in a fused T2I embedding."""
        columns = {"global": slice(self.shared_dim)}
        if self.token_dim:
            columns["tokens"] = slice(self.shared_dim, None)
        return columns

    def _embed(
        self, items: Iterable, encode: Callable, tasks: Sequence[Task], steady: bool, cpu_batch: int
    ) -> dict[Task, np.ndarray]:
        """The one embedding loop."""
        steady = steady and not self.token_dim  # Rounding could change which tokens a token head selects.
        size = cpu_batch if self.device.type == "cpu" else GPU_BATCH
        dims = {"i2i": self.image.dim, "t2i": self.shared_dim + self.token_dim}
        parts = {task: [np.empty((0, dims[task]), np.float32)] for task in tasks}
        stream = iter(items)
        with evaluating(self), embedding(self.device, self.precision, self.is_large, steady):
            while batch := list(islice(stream, size)):
                for task, heads in zip(tasks, encode(batch), strict=True):
                    parts[task].append(fuse(heads).numpy(force=True))
        return {task: np.concatenate(parts[task]) for task in tasks}


def fuse(heads: Heads) -> Tensor:
    """One unit vector, whose cosine with another is the mean of the heads' cosines."""
    return torch.cat([normalize(head.float()) for head in heads.values()], dim=1) / len(heads) ** 0.5


def _unnormalised(image: Any) -> Any:
    """The tower normalises. Colours that have been through that lie below 0, or a little above 1."""
    if getattr(image, "shape", ())[2:] == (3,) and "float" in str(image.dtype):
        high = image.max()
        if image.min() < -OVERSHOOT * high or 1 + OVERSHOOT < high < 3:
            raise UserError("This array looks normalised. Give its RGB values from 0 to 255, or from 0 to 1.")
    return image


def modules_of(module: nn.Module, kind: Any) -> list:
    return [part for part in module.modules() if isinstance(part, kind)]


def whole(models: Iterable[nn.Module]) -> Any:
    """A context in which they run as they would once saved: through every block, with no feature cache."""
    towers = modules_of(nn.ModuleList(models), LastBlocks)
    return temporarily((tower, name, None) for tower in towers for name in ("blocks", "output_cache"))


@contextmanager
def evaluating(module: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Eval mode for a while; afterwards every part is in the mode that it had."""
    with (
        temporarily((part, "training", False) for part in module.modules()),
        torch.set_grad_enabled(gradients),
    ):
        yield
