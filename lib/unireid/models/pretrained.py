"""Published models that go by a name. They are downloaded on first use, and need no training."""

from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec

_CLIP = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": "openai"}
_SIGLIP = {"library": "transformers", "name": "google/siglip-base-patch16-224"}
# Each image size is the best of those tried on validation people: see docs/findings.md.
PRETRAINED = {
    "clip": ModelSpec(
        image=ImageSpec.parse(_CLIP | {"size": (256, 128)}),
        text=TextSpec.parse(_CLIP),
        heads=HeadSpec(token_dim=0),
    ),
    "siglip": ModelSpec(
        image=ImageSpec.parse(_SIGLIP | {"size": (256, 128), "mean": [0.5] * 3, "std": [0.5] * 3}),
        text=TextSpec.parse(_SIGLIP | {"context": 65}),
        heads=HeadSpec(token_dim=0),
    ),
}
