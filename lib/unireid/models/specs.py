"""What describes a model: the settings that rebuild it, and the features that all its towers return."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, SerializationInfo, model_serializer
from torch import Tensor, nn

from unireid.utils.errors import UserError, require
from unireid.utils.settings import Settings

# Far above any real model, so that a damaged one is refused before its memory is asked for.
Side = Annotated[int, Field(gt=0, le=2048)]
Width = Annotated[int, Field(gt=0, le=16384)]


class TowerSpec(Settings):
    library: str
    name: str  # an open_clip architecture, a timm or Hugging Face model, or unireid's own "small"
    pretrained: bool | str = True  # for open_clip, a tag ("openai") or a file
    layers: Annotated[int, Field(gt=0, le=128)] | None = None  # keep this many blocks, or stages of a CNN
    width: Width | None = None  # for a tower trained from scratch; a CNN doubles it at each stage
    dim: Width | None = None  # of CLIP's output projection, or of a layer added to a CNN
    head_width: Width | None = None  # These two overrule an open_clip architecture's own.
    mlp_ratio: Annotated[float, Field(gt=0, le=64)] | None = None
    neck: bool = False  # batch norm on the pooled feature

    @model_serializer(mode="wrap")
    def _dump(self, usual: Callable, info: SerializationInfo) -> dict:
        """A dump with a list as its `context` leaves its encoders there, in place of their fields."""
        if info.context is None:
            return usual(self)
        info.context.append(self)
        return {}

    @property
    def tag(self) -> str:
        return "openai" if self.pretrained is True else str(self.pretrained)

    def check(self) -> None:
        is_small = self.name == "small" and not self.layers
        fault = 'unireid has only the tower "small", with fixed layers; give another `library`'
        require(is_small or self.library != "unireid", fault)


class ImageSpec(TowerSpec):
    library: Literal["open_clip", "timm", "transformers", "unireid"]
    size: tuple[Side, Side]  # height, width
    patch: PositiveInt = 16  # a transformer's patch, and the square that reconstruction hides
    projected: bool = True  # False drops CLIP's output projection
    steady: bool | None = None  # whether a CPU may embed in bf16; None goes by the architecture
    mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    def check(self) -> None:
        super().check()
        is_whole = not any(side % self.patch for side in self.size)
        require(is_whole, f"size {self.size} is not a whole number of {self.patch}-pixel patches")

    @property
    def grid(self) -> tuple[int, int]:
        return self.size[0] // self.patch, self.size[1] // self.patch

    @property
    def is_clip_like(self) -> bool:
        """Made to be aligned with a text tower, and built of blocks that a branch can copy."""
        return self.library in ("open_clip", "unireid") or "siglip" in self.name.lower()

    @property
    def is_steady(self) -> bool:
        """Whether bf16 keeps every embedding's cosine above 0.999. docs/performance.md has the figures."""
        if self.steady is not None:
            return self.steady
        return self.library == "timm" or (self.is_clip_like and self.size == (224, 224) and not self.neck)

    @property
    def has_batch_norm(self) -> bool:
        return self.neck or self.library == "timm"


class TextSpec(TowerSpec):
    library: Literal["open_clip", "transformers", "unireid"]
    context: Annotated[int, Field(ge=3, le=2048)] = 77  # tokens, the start and end ones included
    pooling: Literal["token", "max"] = "token"  # CLIP's end token or BERT's first; or the maximum over all
    frozen_words: bool = False  # keep the word embeddings as pretrained
    dropout: bool = True  # where the architecture has any; it is slow on a CPU

    is_steady: ClassVar = True


class HeadSpec(Settings):
    shared_dim: Width | None = None  # project images too; None matches text in the photo space
    token_dim: Width | Literal[0] = 1024  # the token-selection heads' output; 0 leaves them out
    token_ratio: Annotated[float, Field(gt=0, le=1)] = 0.3
    branch: NonNegativeInt = 0  # so many of the image tower's last blocks get a copy for text queries alone


class ModelSpec(Settings):
    image: ImageSpec
    text: TextSpec | None
    heads: HeadSpec
    simulated: bool = False  # trained on simulated people


class Features(NamedTuple):
    pooled: Tensor  # [batch, dim]
    tokens: Tensor  # [batch, length, dim]
    attention: Tensor  # [batch, length], in [0, 1]; NOT_A_CANDIDATE for tokens that must not be selected

    def with_neck(self, neck: nn.Module) -> Self:
        return self._replace(pooled=neck(self.pooled.float()))

    def without_first(self) -> "Features":
        """A class token is pooled, and is no patch."""
        return Features(self.pooled, self.tokens[:, 1:], self.attention[:, 1:])

    def top(self, count: int) -> Tensor:
        """The `count` tokens that the tower attends to most, the first one first."""
        index = self.attention.topk(min(count, self.attention.shape[1])).indices
        return self.tokens.gather(1, index[..., None].expand(-1, -1, self.tokens.shape[2]))

    def selected(self, share: float) -> Tensor:
        """The pooled feature, and then that share of the tokens."""
        parts = [self.pooled[:, None]]
        if share:
            parts.append(self.top(max(int(share * self.tokens.shape[1]), 1)).float())
        return torch.cat(parts, dim=1)


NOT_A_CANDIDATE = -1.0


def likeness(tokens: Tensor, pooled: Tensor) -> Tensor:
    """What a CNN has in place of attention: each token's cosine with the pooled feature, moved to [0, 1]."""
    cosines = torch.cosine_similarity(tokens.detach().float(), pooled.detach().float()[:, None], dim=-1)
    return (1 + cosines) / 2


def load_pretrained(trunk: nn.Module, weights: dict[str, Tensor], spec: TowerSpec, prefix: str = "") -> None:
    """Weights that the trunk has no place for, such as those of blocks that were cut off, are left."""
    try:
        trunk.load_state_dict({name: weights[prefix + name] for name in trunk.state_dict()})
    except (KeyError, RuntimeError) as error:
        misfit = str(error).splitlines()[:2][-1].strip()
        raise UserError(
            f"The pretrained {spec.name} does not fit this tower's size, patch, layers, width or dim. Mend "
            f"those, or give the tower `pretrained: false`. The first misfit: {misfit}"
        ) from None


def require_blocks(wanted: int, available: int) -> None:
    if wanted > available:
        raise UserError(
            f"{wanted} last blocks are to be trained or copied (image_blocks, text_blocks or heads.branch), "
            f"but this trunk has {available} that can be set apart. Those of open_clip and SigLIP can, and "
            "those of a plain chain in timm, such as a ResNet."
        )
