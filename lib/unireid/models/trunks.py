"""Trunks from timm and transformers. How they rank their tokens is our own reconstruction.

Each library takes seconds to import, so only a trunk that needs one imports it.
"""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from unireid.models import hub
from unireid.models.specs import Features, ImageSpec, TextSpec, likeness, require_blocks
from unireid.utils.errors import UserError, require


class Transformer(nn.Module):
    """What the trunks of CLIP and SigLIP share. `mask` lists an image's visible patches, or marks the words.

    A subclass has `blocks`, an `early` that embeds its input and runs some of them, and a `top` for the rest.
    """

    blocks: Any
    early: Callable
    top: Callable

    def forward(self, inputs: Tensor, mask: Tensor | None = None, pooled_only: bool = False) -> Features:
        early, top = self.cut(1)
        return run_last(top, pooled_only, early(inputs, mask), mask)

    def cut(self, blocks: int) -> tuple[Callable, nn.Module]:
        """Two parts that share its weights. The second starts `blocks` blocks from the end."""
        require_blocks(blocks, len(self.blocks))
        return partial(self.early, self.blocks[:-blocks]), self.top(self.blocks[-blocks:])


class Top(nn.Module):
    """A transformer's last blocks, and the parts that follow them."""

    blocks: Any
    norm: Any

    def __init__(self, **parts: Any) -> None:
        super().__init__()
        for name in parts:
            setattr(self, name, parts[name])


def run_last(last: Any, pooled_only: bool, *inputs: Any) -> Features:
    """The last blocks' features. Some have a quicker way to the pooled one alone, which gives no tokens."""
    if pooled_only and hasattr(last, "pooled"):
        pooled = last.pooled(*inputs)
        return Features(pooled, pooled[:, None][:, :0], pooled[:, :0])
    return last(*inputs)


def through(blocks: Any, states: Tensor, **mask: Any) -> Tensor:
    for block in blocks:
        states = block(states, **mask)
    return states


def as_patches(embedded: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
    """A convolution's output as tokens, of which only the `visible` ones stay."""
    patches = embedded.flatten(2).mT + positions
    return patches if visible is None else patches.take_along_dim(visible[..., None], 1)


def attention_from(layer: Any, reader: Tensor, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
    """[batch, head, token], from one reader. The keys' weights go onto its query, and not on every token."""
    to_query, to_keys, _ = layer.in_proj_weight.chunk(3)
    by_head = layer.num_heads, -1
    query = linear(reader, to_query, layer.in_proj_bias.chunk(3)[0]).unflatten(-1, by_head)
    probes = torch.einsum("bhd,hdw->bhw", query, to_keys.unflatten(0, by_head))
    logits = (probes @ tokens.mT).float() / query.shape[-1] ** 0.5  # The keys' bias would cancel.
    if mask is not None:
        logits = logits + mask[:, None]
    return logits.softmax(dim=-1)


def attended(layer: Any, attention: Tensor, tokens: Tensor) -> Tensor:
    """What that reader gets. Values are linear in the tokens, so each head can average the tokens first."""
    to_values = layer.in_proj_weight.chunk(3)[2].unflatten(0, (layer.num_heads, -1))
    values = torch.einsum("bhw,hdw->bhd", attention @ tokens, to_values).flatten(1)
    return layer.out_proj(values + layer.in_proj_bias.chunk(3)[2])


class TimmImage(nn.Module):
    """A CNN. Its tokens are the cells of its last feature map, ranked by their cosine with the mean."""

    def __init__(self, spec: ImageSpec, pretrained: bool) -> None:
        import timm

        super().__init__()
        options: dict = {}
        if width := spec.width:
            options = {"channels": (width, 2 * width, 4 * width, 8 * width), "stem_width": width // 2}
        if pretrained and hub.revision(spec):
            options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{hub.source(spec)}@{hub.revision(spec)}"}
        self.net: Any = timm.create_model(
            spec.name, pretrained=pretrained, features_only=True, out_indices=[spec.layers or -1], **options
        )
        self.is_a_chain = isinstance(self.net, timm.models.FeatureListNet)
        channels = self.net.feature_info.channels()[-1]  # type: ignore[union-attr, operator]
        self.dim: int = spec.dim or channels
        self.widen: nn.Module = nn.Identity()
        if spec.dim:
            self.widen = nn.Sequential(
                nn.Conv2d(channels, spec.dim, 1, bias=False), nn.BatchNorm2d(spec.dim), nn.ReLU()
            )
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor, visible: Any = None) -> Features:
        return _Cells()(self.widen(self.net(pixels)[-1]))

    def cut(self, blocks: int) -> tuple[nn.Module, nn.Module]:
        """Two parts that share its weights. The second starts `blocks` blocks from the end."""
        stages = (part if isinstance(part, nn.Sequential) else [part] for part in self.net.children())
        layers = [layer for stage in stages for layer in stage]
        available = sum(any(layer.children()) for layer in layers)
        require_blocks(blocks, available if self.is_a_chain else 0)
        return nn.Sequential(*layers[:-blocks]), nn.Sequential(*layers[-blocks:], self.widen, _Cells())


class _Cells(nn.Module):
    def forward(self, feature_map: Tensor) -> Features:
        tokens = feature_map.flatten(2).mT
        pooled = tokens.mean(dim=1)
        return Features(pooled, tokens, likeness(tokens, pooled))


class _Transformers(nn.Module):
    """It pools in its first token, and ranks the others by that token's attention in the last block."""

    def __init__(self, spec: Any, config: Any, pretrained: bool) -> None:
        from transformers import AutoModel

        super().__init__()
        self.net = hub_network(AutoModel, spec, config, pretrained)
        self.net.pooler = None
        self.config = self.net.config
        self.dim = config.hidden_size
        # Fused attention gives no weights, so the last block alone does without it.
        layers: list = [each for each in self.modules() if "Attention" in type(each).__name__]
        for last in [each for each in layers if hasattr(each, "config")][-1:]:
            last.config = copy.deepcopy(last.config)
            last.config._attn_implementation = "eager"

    def features(self, inputs: Tensor, **options: Any) -> Features:
        output = self.net(inputs, output_attentions=True, **options)
        tokens = output.last_hidden_state
        return Features(tokens[:, 0], tokens, output.attentions[-1][:, :, 0].detach().float().mean(dim=1))


class TransformersImage(_Transformers):
    """A vision transformer with one class token, such as DINOv2."""

    def forward(self, pixels: Tensor, visible: Any = None) -> Features:
        return self.features(pixels, interpolate_pos_encoding=True).without_first()

    def cut(self, blocks: int) -> None:
        require_blocks(blocks, 0)


class TransformersText(_Transformers):
    """BERT and its like."""

    def __init__(self, spec: TextSpec, config: Any, pretrained: bool) -> None:
        super().__init__(spec, config, pretrained)
        self.net.get_input_embeddings().requires_grad_(not spec.frozen_words)
        for part in self.modules():
            if isinstance(part, nn.Dropout) and not spec.dropout:
                part.p = 0.0

    def forward(self, ids: Tensor, present: Tensor) -> Features:
        # A finished mask suits both kinds of attention, and is not inspected from the host.
        mask = torch.where(present, 0.0, -torch.inf)[:, None, None].expand(-1, 1, ids.shape[1], -1)
        return self.features(ids, attention_mask=mask)


def hub_network(kind: Any, spec: Any, config: Any, pretrained: bool) -> Any:
    if not pretrained:
        return getattr(kind, "from_config", kind)(config).float()
    options = hub.pinned(spec, "model.safetensors") | {"dtype": torch.float, "output_loading_info": True}
    net, found = kind.from_pretrained(spec.name, config=config, **options)
    missing = sorted(name for name in found["missing_keys"] if "pooler" not in name)  # We use no pooler.
    require(not missing, f"The weights of {spec.name} lack {len(missing)} tensors, such as {missing[:1]}.")
    return net


def hub_config(spec: ImageSpec | TextSpec, saved: Path | None) -> Any:
    """What a Hugging Face model says of itself, or of this tower if it has two."""
    import transformers

    transformers.logging.set_verbosity_error()  # Cutting layers off is meant, and needs no report.
    transformers.logging.disable_progress_bar()
    fields, _ = transformers.PretrainedConfig.get_config_dict(
        saved or spec.name, revision=None if saved else hub.revision(spec)
    )
    # DINOv2's may name blocks that are cut off, and any may name code to download and run.
    for name in "out_features", "out_indices", "stage_names", "auto_map":
        fields.pop(name, None)
    if is_siglip(fields.get("model_type", "")):
        side = "Vision" if isinstance(spec, ImageSpec) else "Text"
        config = getattr(transformers, f"Siglip{side}Config")(**fields.get(f"{side.lower()}_config", fields))
    elif "vision_config" in fields:
        raise UserError(
            f"{spec.name} has two towers, and of such models only SigLIP is read through transformers. For "
            "CLIP, write `clip` in place of this tower's settings, or give `library: open_clip`."
        )
    else:
        config = transformers.AutoConfig.for_model(**fields)
    if spec.layers:
        require(
            saved or not spec.pretrained or spec.layers <= config.num_hidden_layers,
            f"{spec.name} has {config.num_hidden_layers} layers, not {spec.layers}.",
        )
        config.num_hidden_layers = spec.layers
    config._attn_implementation = None  # A stored one could name a kernel to download and run.
    return config


def is_siglip(model_type: str) -> bool:
    return model_type.partition("_")[0] == "siglip"
