"""open_clip's towers, opened up to give every token and the last block's attention."""

from collections.abc import Callable
from typing import Any

import open_clip
import torch
from open_clip.transformer import QuickGELU, TextTransformer, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import interpolate, linear

from unireid.models.specs import Features, ImageSpec, TextSpec, TowerSpec, load_pretrained, require_blocks
from unireid.utils.errors import UserError

# What an architecture's config may set. With anything else, the tower would not be the one that we run.
PLAIN = {"width", "layers", "heads", "head_width", "mlp_ratio"}
PLAIN |= {"image_size", "patch_size", "context_length", "vocab_size"}


class ClipImage(nn.Module):
    def __init__(self, spec: ImageSpec, pretrained: bool) -> None:
        super().__init__()
        shape = _shape(spec, "vision_cfg", pretrained)
        self.dim: int = shape["output_dim" if spec.projected else "width"]
        self.net = VisionTransformer(spec.size, spec.patch, **shape)
        if not spec.projected:
            self.net.proj = None
        if pretrained:
            known = open_clip.get_pretrained_cfg(spec.name, _tag(spec))
            if spec.mean == open_clip.OPENAI_DATASET_MEAN != tuple(known.get("mean", spec.mean)):
                raise UserError(f"These weights need mean: {list(known['mean'])}, std: {list(known['std'])}.")
            weights = _pretrained(spec).visual.state_dict()
            weights["positional_embedding"] = resize_positions(weights["positional_embedding"], spec.grid)
            load_pretrained(self.net, weights, spec)

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        net = self.net
        return _read(self._patches(pixels, visible), net.transformer.resblocks, net.ln_post, net.proj)

    def cut(self, blocks: int) -> tuple[Callable[[Tensor], Tensor], nn.Module]:
        """Two parts that share its weights. The second starts `blocks` blocks from the end."""
        net, every = self.net, self.net.transformer.resblocks
        require_blocks(blocks, len(every))
        early = nn.Sequential(*every[:-blocks])
        return lambda pixels: early(self._patches(pixels, None)), _Top(every[-blocks:], net.ln_post, net.proj)

    def _patches(self, pixels: Tensor, visible: Tensor | None) -> Tensor:
        net = self.net
        patches = net.conv1(pixels).flatten(2).transpose(1, 2) + net.positional_embedding[1:]
        if visible is not None:
            patches = patches.take_along_dim(visible[..., None], dim=1)
        first = (net.class_embedding + net.positional_embedding[0]).expand(pixels.shape[0], 1, -1)
        return net.ln_pre(torch.cat([first, patches], 1))


class _Top(nn.Module):
    def __init__(self, blocks: nn.ModuleList, norm: nn.Module, projection: Tensor | None) -> None:
        super().__init__()
        self.blocks, self.norm, self.projection = blocks, norm, projection

    def forward(self, states: Tensor) -> Features:
        return _read(states, self.blocks, self.norm, self.projection)


def _read(states: Tensor, blocks: nn.ModuleList, norm: nn.Module, projection: Tensor | None) -> Features:
    reader = states.new_zeros(states.shape[0], dtype=torch.long)
    states, attention = _run_blocks(blocks, states, reader)
    tokens = norm(states) if projection is None else norm(states) @ projection
    return Features(tokens[:, 0], tokens[:, 1:], attention[:, 1:])


class ClipText(nn.Module):
    def __init__(self, spec: TextSpec, pretrained: bool) -> None:
        super().__init__()
        shape = _shape(spec, "text_cfg", pretrained)
        self.dim: int = shape["output_dim"]
        self.net = TextTransformer(spec.context, **shape)
        if pretrained:
            weights = _pretrained(spec).state_dict()
            weights["positional_embedding"] = weights["positional_embedding"][: spec.context]
            load_pretrained(self.net, weights, spec)
        self.net.token_embedding.requires_grad_(not spec.frozen_words)

    def forward(self, ids: Tensor, present: Tensor) -> Features:
        net, length = self.net, ids.shape[1]
        end = present.sum(dim=1) - 1
        states = net.token_embedding(ids) + net.positional_embedding[:length]
        causal = net.attn_mask[:length, :length]
        states, attention = _run_blocks(net.transformer.resblocks, states, end, causal)
        tokens = net.ln_final(states) @ net.text_projection
        return Features(_at(tokens, end), tokens, attention)


def resize_positions(positions: Tensor, grid: tuple[int, int]) -> Tensor:
    """CLIP's square grid at person proportions: bilinear and not antialiased, as in RDE."""
    side = round((len(positions) - 1) ** 0.5)
    square = positions[1:].T.reshape(1, -1, side, side)
    return torch.cat([positions[:1], interpolate(square, grid, mode="bilinear")[0].flatten(1).T])


def _run_blocks(
    blocks: Any, states: Tensor, reader: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The final states, and the last block's attention from position `reader`, averaged over heads."""
    *early, last = blocks
    for block in early:
        states = block(states, attn_mask=mask)
    with torch.no_grad():  # One row is cheap to redo, and the block itself keeps its fused kernel.
        weight, bias = last.attn.in_proj_weight.chunk(3), last.attn.in_proj_bias.chunk(3)
        normed, heads = last.ln_1(states), last.attn.num_heads
        query = linear(_at(normed, reader), weight[0], bias[0]).unflatten(-1, (heads, -1))
        keys = linear(normed, weight[1], bias[1]).unflatten(-1, (heads, -1))
        logits = (query[:, None].float() * keys).sum(dim=-1) / query.shape[-1] ** 0.5
        if mask is not None:
            logits = logits + mask[reader][..., None]
        attention = logits.softmax(dim=1).mean(dim=-1)
    return last(states, attn_mask=mask), attention


def _at(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.gather(1, places[:, None, None].expand(-1, 1, tokens.shape[2]))[:, 0]


def _shape(spec: TowerSpec, side: str, pretrained: bool) -> dict[str, Any]:
    if spec.name not in open_clip.list_models():
        raise UserError(f"open_clip has no architecture {spec.name!r}. Try ViT-B-16-quickgelu.")
    config = open_clip.get_model_config(spec.name)
    tower = config.get(side, {})
    unlike = sorted(tower.keys() - PLAIN) or ["layers"] * (not isinstance(tower.get("layers"), int))
    if unlike and (pretrained or not spec.head_width):
        raise UserError(
            f"The {side} of {spec.name} differs from a plain CLIP transformer in {', '.join(unlike)}, "
            "which is not supported. Choose a plain one, such as ViT-B-16, ViT-L-14 or ViT-H-14."
        )
    width = spec.width or tower["width"]
    head_width = width // tower["heads"] if "heads" in tower else tower.get("head_width", 64)
    head_width = spec.head_width or (head_width if width == tower.get("width") else 64)
    # OpenAI's weights load under plain GELU without an error, and give other features.
    weights = open_clip.get_pretrained_cfg(spec.name, _tag(spec)) if spec.pretrained else {}
    return {
        "width": width,
        "layers": spec.layers or tower["layers"],
        "heads": max(width // head_width, 2),
        "mlp_ratio": spec.mlp_ratio or tower.get("mlp_ratio", 4.0),
        "output_dim": spec.dim or spec.width or config["embed_dim"],
        "act_layer": QuickGELU if config.get("quick_gelu") or weights.get("quick_gelu") else nn.GELU,
    }


def _pretrained(spec: TowerSpec) -> Any:
    return open_clip.create_model(spec.name, pretrained=_tag(spec))


def _tag(spec: TowerSpec) -> str:
    return "openai" if spec.pretrained is True else str(spec.pretrained)
