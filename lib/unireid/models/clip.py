"""open_clip's trunks, opened up to give every token and the last block's attention."""

from typing import Any

import open_clip
import torch
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.transformer import QuickGELU, TextTransformer, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import interpolate

from unireid.models import hub
from unireid.models.specs import Features, ImageSpec, TextSpec, TowerSpec, load_pretrained
from unireid.models.trunks import Top, Transformer, as_patches, attended, attention_from, through
from unireid.utils.errors import UserError

# What an architecture's config may set. With anything else, the trunk would not be the one that we run.
PLAIN = {"width", "layers", "heads", "head_width", "mlp_ratio"}
PLAIN |= {"image_size", "patch_size", "context_length", "vocab_size"}


class _Clip(Transformer):
    net: Any

    @property
    def blocks(self) -> Any:
        return self.net.transformer.resblocks


class ClipImage(_Clip):
    def __init__(self, spec: ImageSpec, pretrained: bool) -> None:
        super().__init__()
        shape = _shape(spec, "vision_cfg", pretrained)
        self.dim = shape["output_dim" if spec.projected else "width"]
        self.net = VisionTransformer(spec.size, spec.patch, **shape)
        if not spec.projected:
            self.net.proj = None
        if pretrained:
            weights = _pretrained(spec).visual.state_dict()
            weights["positional_embedding"] = resize_positions(weights["positional_embedding"], spec.grid)
            load_pretrained(self.net, weights, spec)

    def early(self, blocks: Any, pixels: Tensor, visible: Tensor | None = None) -> Tensor:
        net = self.net
        patches = as_patches(net.conv1(pixels), net.positional_embedding[1:], visible)
        first = (net.class_embedding + net.positional_embedding[0]).expand(pixels.shape[0], 1, -1)
        return through(blocks, net.ln_pre(torch.cat([first, patches], 1)))

    def top(self, blocks: Any) -> Top:
        return _ImageTop(blocks=blocks, norm=self.net.ln_post, projection=self.net.proj)


class ClipText(_Clip):
    is_causal = True  # So padding changes no word's state.

    def __init__(self, spec: TextSpec, pretrained: bool) -> None:
        super().__init__()
        shape = _shape(spec, "text_cfg", pretrained)
        self.dim = shape["output_dim"]
        self.net = TextTransformer(spec.context, **shape)
        if pretrained:
            weights = _pretrained(spec).state_dict()
            weights["positional_embedding"] = weights["positional_embedding"][: spec.context]
            load_pretrained(self.net, weights, spec)
        self.net.token_embedding.requires_grad_(not spec.frozen_words)

    def early(self, blocks: Any, ids: Tensor, present: Tensor) -> Tensor:
        states = self.net.token_embedding(ids) + self.net.positional_embedding[: ids.shape[1]]
        return through(blocks, states, attn_mask=_causal(states))

    def top(self, blocks: Any) -> Top:
        return _Top(blocks=blocks, norm=self.net.ln_final, projection=self.net.text_projection)


class _Top(Top):
    """One token, the reader, gives the pooled feature. It is a text's last, or else the class token."""

    projection: Any

    def forward(self, states: Tensor, present: Tensor | None = None) -> Features:
        states, reader, mask = self._before_last(states, present)
        last = self.blocks[-1]
        with torch.no_grad():  # One row is cheap to redo, and the block itself keeps its fused kernel.
            attention = _attention(last.attn, last.ln_1(states), reader, mask).mean(dim=1)
        tokens = self._projected(last(states, attn_mask=mask))
        return Features(_at(tokens, reader), tokens, attention)

    def pooled(self, states: Tensor, present: Tensor | None = None) -> Tensor:
        """The same pooled feature. The last block computes only the reader, which costs next to nothing."""
        states, reader, mask = self._before_last(states, present)
        last = self.blocks[-1]
        normed = last.ln_1(states)
        state = _at(states, reader) + attended(last.attn, _attention(last.attn, normed, reader, mask), normed)
        return self._projected(state + last.mlp(last.ln_2(state)))

    def _before_last(self, states: Tensor, present: Tensor | None) -> tuple:
        """The last block's input, each row's reader, and the mask by which no word sees a later one."""
        if present is None:
            return through(self.blocks[:-1], states), states.new_zeros(states.shape[0]).long(), None
        mask = _causal(states)
        return through(self.blocks[:-1], states, attn_mask=mask), present.sum(dim=1) - 1, mask

    def _projected(self, states: Tensor) -> Tensor:
        states = self.norm(states)
        return states if self.projection is None else states @ self.projection


class _ImageTop(_Top):
    def forward(self, states: Tensor, visible: Any = None) -> Features:
        return super().forward(states).without_first()

    def pooled(self, states: Tensor, visible: Any = None) -> Tensor:
        return super().pooled(states)


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """CLIP's square grid at person proportions: bilinear and not antialiased, as in RDE."""
    side = round((len(positions) - 1) ** 0.5)
    square = positions[1:].T.reshape(1, -1, side, side)
    return torch.cat([positions[:1], interpolate(square, grid, mode="bilinear")[0].flatten(1).T])


def _attention(layer: Any, normed: Tensor, reader: Tensor, mask: Tensor | None) -> Tensor:
    return attention_from(layer, _at(normed, reader), normed, None if mask is None else mask[reader])


def _causal(states: Tensor) -> Tensor:
    length = states.shape[1]
    return torch.full((length, length), -torch.inf, device=states.device).triu(1)


def _at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _shape(spec: TowerSpec, side: str, pretrained: bool) -> dict[str, Any]:
    if spec.name not in open_clip.list_models():
        raise UserError(f"open_clip has no architecture {spec.name!r}. Try ViT-B-16-quickgelu.")
    config = open_clip.get_model_config(spec.name)
    tower = config.get(side, {})
    unlike = tower.keys() - PLAIN
    if not isinstance(tower.get("layers"), int):  # as in a ResNet
        unlike.add("layers")
    if unlike and (pretrained or not spec.head_width):
        raise UserError(
            f"The {side} of {spec.name} differs from a plain CLIP transformer in {sorted(unlike)}, which "
            "is not supported. Choose a plain one, such as ViT-B-16, ViT-L-14 or ViT-H-14."
        )
    width = spec.width or tower["width"]
    head_width = width // tower["heads"] if "heads" in tower else tower.get("head_width", 64)
    if width != tower.get("width"):
        head_width = 64
    # OpenAI's weights load under plain GELU without an error, and give other features.
    weights = open_clip.get_pretrained_cfg(spec.name, spec.tag) if spec.pretrained else {}
    return {
        "width": width,
        "layers": spec.layers or tower["layers"],
        "heads": max(width // (spec.head_width or head_width), 2),
        "mlp_ratio": spec.mlp_ratio or tower.get("mlp_ratio", 4.0),
        "output_dim": spec.dim or spec.width or config["embed_dim"],
        "act_layer": QuickGELU if config.get("quick_gelu") or weights.get("quick_gelu") else nn.GELU,
    }


def _pretrained(spec: TowerSpec) -> Any:
    weights = spec.tag
    if revision := hub.revision(spec):
        weights = download_pretrained_from_hf(hub.source(spec), revision=revision)
    return open_clip.create_model(spec.name, pretrained=weights)
