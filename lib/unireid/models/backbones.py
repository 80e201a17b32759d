"""Which backbones give their own library's embeddings here. Any other is refused, with no weights fetched."""

from contextlib import suppress
from typing import Any

import numpy as np

from unireid.models import hub
from unireid.models.specs import ImageSpec
from unireid.models.trunks import hub_config, is_siglip
from unireid.utils.errors import require

# Hugging Face's kinds of model that pool as we do. A test compares each with the library.
IMAGE_KINDS = "vit deit dinov2 dinov2_with_registers dinov3_vit siglip_vision_model"
TEXT_KINDS = "bert distilbert roberta xlm-roberta mpnet electra albert camembert modernbert siglip_text_model"
SIGLIP = {"mean": [0.5] * 3, "std": [0.5] * 3}


def require_supported(spec: Any) -> None:
    hub.source(spec)
    is_image = isinstance(spec, ImageSpec)
    needs: dict = {}  # what the weights were trained with
    if spec.library == "transformers":
        config = hub_config(spec, None)
        kinds = IMAGE_KINDS if is_image else TEXT_KINDS
        require(
            config.model_type in kinds.split(),
            f"{spec.name} is a {config.model_type}, which this tower cannot be. It takes: {kinds}.",
        )
        if is_image and spec.pretrained:
            needs = SIGLIP if is_siglip(config.model_type) else _preprocessing(spec)
            needs = needs | {"patch": config.patch_size}
    elif spec.library == "timm":
        config = hub.timm_config(spec)
        require(
            config and not config.fixed_input_size,
            f"Of timm's models only CNNs that take any size are supported, and {spec.name} is none. For a "
            "transformer, use open_clip or transformers.",
        )
        require(config.has_weights or not spec.pretrained, f"timm has no pretrained weights for {spec.name}.")
        needs = {"mean": config.mean, "std": config.std}
    elif spec.library == "open_clip" and is_image and spec.pretrained:
        import open_clip

        needs = open_clip.get_pretrained_cfg(spec.name, spec.tag).copy()
        with suppress(TypeError, KeyError):  # The trunk refuses what is no plain transformer.
            needs["patch"] = open_clip.get_model_config(spec.name)["vision_cfg"]["patch_size"]
    wrong = [
        f"{name}: {np.array(needs[name]).tolist()}"
        for name in ("mean", "std", "patch")
        if spec.pretrained and name in needs and not np.allclose(getattr(spec, name), needs[name], atol=1e-4)
    ]
    require(not wrong, f"The weights of {spec.name} need {', '.join(wrong)}.")


def _preprocessing(spec: ImageSpec) -> dict:
    from transformers import ImageProcessingMixin

    with suppress(OSError, KeyError):  # A folder of the user's need not say.
        known, _ = ImageProcessingMixin.get_image_processor_dict(
            spec.name, **hub.pinned(spec, "preprocessor_config.json")
        )
        return {"mean": known["image_mean"], "std": known["image_std"]}
    return {}
