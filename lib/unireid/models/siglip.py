"""Hugging Face's SigLIP trunks, opened up to give every token and the attention that pools them."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from unireid.models.specs import Features, ImageSpec, TextSpec
from unireid.models.trunks import Top, Transformer, as_patches, attended, attention_from, hub_network, through
from unireid.utils.errors import require
from unireid.utils.kernels import linear_gelu

END = 1  # the token that ends a text, and pads it too


class SiglipImage(Transformer):
    """It has no class token. A learnt query attends to the patches, and that gives the pooled feature."""

    def __init__(self, spec: ImageSpec, config: Any, pretrained: bool) -> None:
        super().__init__()
        require(spec.patch == config.patch_size, f"{spec.name} needs patch: {config.patch_size}.")
        net = _network(transformers.SiglipVisionModel, spec, config, pretrained)
        self.config = config
        self.dim = config.hidden_size
        self.patches = net.embeddings.patch_embedding
        self.blocks = net.encoder.layers
        resized = net.embeddings.interpolate_pos_encoding(torch.empty(1, 0, self.dim), *spec.size)
        self.positions = nn.Parameter(resized[0].detach().contiguous())
        self.norm = net.post_layernorm
        self.head = net.head

    def early(self, blocks: Any, pixels: Tensor, visible: Tensor | None = None) -> Tensor:
        return through(blocks, as_patches(self.patches(pixels), self.positions, visible), attention_mask=None)

    def top(self, blocks: Any) -> Top:
        return _ImageTop(blocks=blocks, norm=self.norm, head=self.head)


class _ImageTop(Top):
    head: Any

    def forward(self, states: Tensor, visible: Any = None) -> Features:
        head = self.head
        tokens = self.norm(through(self.blocks, states, attention_mask=None))
        attention = attention_from(head.attention, head.probe[0].expand(tokens.shape[0], -1), tokens)
        pooled = attended(head.attention, attention, tokens)
        pooled = pooled + head.mlp(head.layernorm(pooled))
        return Features(pooled, tokens, attention.detach().mean(dim=1))


class SiglipText(Transformer):
    """It was trained on texts padded to full length, with no mask and no start token, and pools the last."""

    is_causal = False

    def __init__(self, spec: TextSpec, config: Any, pretrained: bool) -> None:
        super().__init__()
        net = _network(transformers.SiglipTextModel, spec, config, pretrained)
        self.config = config
        self.dim = net.head.out_features
        self.embeddings = net.embeddings
        self.blocks = net.encoder.layers
        self.norm = net.final_layer_norm
        self.head = net.head
        self.embeddings.token_embedding.requires_grad_(not spec.frozen_words)

    def early(self, blocks: Any, ids: Tensor, present: Tensor) -> Tensor:
        words = ids.masked_fill(~present, END)[:, 1:]
        padded = pad(words, (0, self.config.max_position_embeddings - words.shape[1]), value=END)
        return through(blocks, self.embeddings(padded), attention_mask=None)

    def top(self, blocks: Any) -> Top:
        return _TextTop(blocks=blocks, norm=self.norm, head=self.head)


class _TextTop(Top):
    head: Any

    def forward(self, states: Tensor, present: Tensor) -> Features:
        states = through(self.blocks[:-1], states, attention_mask=None)
        last = self.blocks[-1]
        layer = last.self_attn
        with torch.no_grad():  # One row is cheap to redo, and the block itself keeps its fused kernel.
            normed = last.layer_norm1(states)
            products = layer.q_proj(normed[:, -1:]).float() * layer.k_proj(normed)
            logits = products.unflatten(-1, (layer.num_heads, -1)).sum(dim=-1) * layer.scale
            attention = logits.softmax(dim=1).mean(dim=-1)
        tokens = self.head(self.norm(last(states, None)))
        words = present.shape[1] - 1  # Our start token gets an empty place before them.
        return Features(
            tokens[:, -1], pad(tokens[:, :words], (0, 0, 1, 0)), pad(attention[:, :words], (1, 0))
        )

    def pooled(self, states: Tensor, present: Tensor) -> Tensor:
        """The same pooled feature. The last block computes only the token that gives it."""
        states = through(self.blocks[:-1], states, attention_mask=None)
        last = self.blocks[-1]
        layer = last.self_attn
        normed = last.layer_norm1(states)
        parts = layer.q_proj(normed[:, -1:]), layer.k_proj(normed), layer.v_proj(normed)
        heads = (part.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2) for part in parts)
        state = states[:, -1] + layer.out_proj(scaled_dot_product_attention(*heads).flatten(1))
        return self.head(self.norm(state + last.mlp(last.layer_norm2(state))))


def _network(*given: Any) -> Any:
    """We keep its parts under names of our own, since the library's differ between its versions."""
    net = next(part for part in hub_network(*given).modules() if hasattr(part, "encoder"))
    if net.config.hidden_act == "gelu_pytorch_tanh":
        for block in net.encoder.layers:
            block.mlp = _Mlp(block.mlp.fc1, block.mlp.fc2)
    return net


class _Mlp(nn.Module):
    """The library's, in a form whose activation can be fused."""

    def __init__(self, fc1: nn.Linear, fc2: nn.Linear) -> None:
        super().__init__()
        self.fc1 = fc1
        self.fc2 = fc2

    def forward(self, states: Tensor) -> Tensor:
        if type(self.fc1) is nn.Linear and not self.fc1._forward_hooks:  # No adapter has been put on it.
            return self.fc2(linear_gelu(states, self.fc1.weight, self.fc1.bias))
        return self.fc2(gelu(self.fc1(states), approximate="tanh"))
