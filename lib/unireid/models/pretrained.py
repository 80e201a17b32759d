"""Published models that go by a name. They are downloaded on first use, and need no training."""

from unireid.models.specs import HeadSpec, ImageSpec, ModelSpec, TextSpec

_CLIP = {"library": "open_clip", "name": "ViT-B-16-quickgelu", "pretrained": "openai"}
_SIGLIP = {"library": "transformers", "name": "google/siglip-base-patch16-224"}
# Stretched to the square that they were trained on, people are found better than in a tall image.
# scripts/input_size.py shows that on validation people.
PRETRAINED = {
    "clip": ModelSpec(
        image=ImageSpec.parse(_CLIP | {"size": (224, 224)}),
        text=TextSpec.parse(_CLIP),
        heads=HeadSpec(token_dim=0),
    ),
    "siglip": ModelSpec(
        image=ImageSpec.parse(_SIGLIP | {"size": (224, 224), "mean": [0.5] * 3, "std": [0.5] * 3}),
        text=TextSpec.parse(_SIGLIP | {"context": 65}),
        heads=HeadSpec(token_dim=0),
    ),
}
