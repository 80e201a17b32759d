"""Trunks from timm and transformers. How they rank their tokens is our own reconstruction.

Each library takes seconds to import, so only a trunk that needs one imports it.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unireid.models.specs import Features, ImageSpec, TextSpec, TowerSpec, likeness, require_blocks
from unireid.utils.errors import UserError


class TimmImage(nn.Module):
    """A CNN. Its tokens are the cells of its last feature map, ranked by their cosine with the mean."""

    def __init__(self, spec: ImageSpec, pretrained: bool) -> None:
        import timm

        super().__init__()
        if not timm.is_model(spec.name):
            raise UserError(f"timm has no model {spec.name!r}. Try resnet18.a1_in1k.")
        narrow: dict[str, Any] = {}
        if width := spec.width:
            narrow = {"channels": (width, 2 * width, 4 * width, 8 * width), "stem_width": width // 2}
        self.net: Any = timm.create_model(
            spec.name, pretrained=pretrained, features_only=True, out_indices=[spec.layers or -1], **narrow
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

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        return _Cells()(self.widen(self.net(pixels)[-1]))

    def cut(self, blocks: int) -> tuple[nn.Module, nn.Module]:
        """Two parts that share its weights. The second starts `blocks` blocks from the end."""
        stages = (part if isinstance(part, nn.Sequential) else [part] for part in self.net.children())
        layers = [layer for stage in stages for layer in stage]
        require_blocks(blocks, self.is_a_chain * sum(any(layer.children()) for layer in layers))
        return nn.Sequential(*layers[:-blocks]), nn.Sequential(*layers[-blocks:], self.widen, _Cells())


class _Cells(nn.Module):
    def forward(self, feature_map: Tensor) -> Features:
        tokens = feature_map.flatten(2).transpose(1, 2)
        pooled = tokens.mean(dim=1)
        return Features(pooled, tokens, likeness(tokens, pooled))


class TransformersImage(nn.Module):
    """A vision transformer with one class token, such as DINOv2."""

    def __init__(self, spec: ImageSpec, config: Any, pretrained: bool) -> None:
        super().__init__()
        self.net = _transformer(spec, config, pretrained)
        self.config, self.dim = self.net.config, config.hidden_size

    def forward(self, pixels: Tensor, visible: Tensor | None = None) -> Features:
        output = self.net(pixels, output_attentions=True, interpolate_pos_encoding=True)
        tokens = output.last_hidden_state
        return Features(tokens[:, 0], tokens[:, 1:], _first_row(output)[:, 1:])

    def cut(self, blocks: int) -> None:
        require_blocks(blocks, 0)


class TransformersText(nn.Module):
    """A BERT-like tower, which pools in its first token and ranks words by that token's attention."""

    def __init__(self, spec: TextSpec, config: Any, pretrained: bool) -> None:
        super().__init__()
        self.net = _transformer(spec, config, pretrained)
        self.config, self.dim = self.net.config, config.hidden_size
        self.net.get_input_embeddings().requires_grad_(not spec.frozen_words)
        for part in self.net.modules():
            if isinstance(part, nn.Dropout) and not spec.dropout:
                part.p = 0.0

    def forward(self, ids: Tensor, present: Tensor) -> Features:
        # A finished mask suits both kinds of attention, and is not inspected from the host.
        mask = torch.where(present, 0.0, -torch.inf)[:, None, None].expand(-1, 1, ids.shape[1], -1)
        output = self.net(input_ids=ids, attention_mask=mask, output_attentions=True)
        return Features(output.last_hidden_state[:, 0], output.last_hidden_state, _first_row(output))


def _first_row(output: Any) -> Tensor:
    return output.attentions[-1][:, :, 0].detach().float().mean(dim=1)


def hub_config(spec: ImageSpec | TextSpec, saved: Path | None) -> Any:
    """What a Hugging Face model says of itself, or of this tower if it has two."""
    import transformers

    transformers.logging.set_verbosity_error()  # Cutting layers off is meant, and needs no report.
    transformers.logging.disable_progress_bar()
    fields, _ = transformers.PretrainedConfig.get_config_dict(saved or spec.name)
    for name in ("out_features", "out_indices", "stage_names"):  # DINOv2's may name blocks that are cut off.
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
    if spec.pretrained and not saved and (spec.layers or 0) > config.num_hidden_layers:
        raise UserError(f"{spec.name} has {config.num_hidden_layers} layers, not {spec.layers}.")
    config.num_hidden_layers = spec.layers or config.num_hidden_layers
    config._attn_implementation = None  # A stored one could name a kernel to download and run.
    return config


def is_siglip(model_type: str) -> bool:
    return model_type.partition("_")[0] == "siglip"


def _transformer(spec: TowerSpec, config: Any, pretrained: bool) -> Any:
    import transformers

    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    if pretrained:
        net = transformers.AutoModel.from_pretrained(spec.name, config=config, **options)
    else:
        net = transformers.AutoModel.from_config(config, **options)
    net.pooler = None
    # Fused attention gives no weights, so the last block alone does without it.
    blocks = [each for each in net.modules() if "Attention" in type(each).__name__]
    for last in [each for each in blocks if hasattr(each, "config")][-1:]:
        last.config = copy.deepcopy(last.config)
        last.config._attn_implementation = "eager"
    return net
